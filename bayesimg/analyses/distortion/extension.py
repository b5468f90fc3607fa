"""Extend a field map beyond its mask."""

import numpy as np

from bayesimg.analyses.distortion.multigrid import Coarsening, build_coarsenings
from bayesimg.arrays import Floats, Mask


def _sum_neighbourhood(volume: Floats) -> Floats:
    """Sum over 3x3x3 voxels, with weights that favour the nearest."""
    for axis in range(3):
        lines = volume.swapaxes(0, axis)
        total = 4 * lines
        total[1:] += lines[:-1]
        total[:-1] += lines[1:]
        volume = total.swapaxes(0, axis)
    return volume


def _fill_level(field: Floats, mask: Mask, coarsenings: list[Coarsening]) -> Floats:
    """Fill one layer around `mask` from its neighbours, and the rest from a coarser level."""
    weights = _sum_neighbourhood(mask.astype(np.float32))
    field = np.where(mask, field, _sum_neighbourhood(field) / np.maximum(weights, 1))
    if (mask := weights > 0).all():
        return field
    coarsening, *remaining = coarsenings
    weights = coarsening.restrict(mask.astype(np.float32))
    coarse = coarsening.restrict(field) / np.maximum(weights, 1e-6)
    return np.where(mask, field, coarsening.prolong(_fill_level(coarse, weights > 0, remaining)))


def extend_field(field: Floats, mask: Mask, spacing: tuple[float, ...] = (1, 1, 1)) -> Floats:
    """Fill the voxels outside `mask` with averages of the nearest values inside it.

    This is push-pull interpolation (Gortler et al. 1996). It stays within the range of the
    measured values, however small or noisy the mask.

    Parameters
    ----------
    field, mask : ndarray
        [x, y, z]. `mask` must not be empty, and `field` is ignored outside it.
    spacing : tuple of float
        The voxel size along each axis.

    Returns
    -------
    ndarray
        float32, and equal to `field` inside `mask`.
    """
    masked = np.asfortranarray(np.where(mask, field, 0), np.float32)
    return _fill_level(masked, np.asfortranarray(mask), build_coarsenings(mask.shape, spacing))
