"""Filter a field map within its mask."""

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.pyramid import downsample_image
from bayesimg.parallel.runner import split_into_blocks

_BLOCK_VOXEL_COUNT = 2**15


def _compute_local_quartiles(field: Floats, mask: Mask, selected: Mask) -> Floats:
    """Return the quartiles in `mask` of the 3x3x3 voxels around each selected one, [3, voxel]."""
    padded = np.pad(np.where(mask, field, np.nan), 1, constant_values=np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 3))
    indices = np.array(np.nonzero(selected))
    quartiles = np.empty((3, indices.shape[1]), np.float32)
    for block in split_into_blocks(indices.shape[1], _BLOCK_VOXEL_COUNT):
        values = np.sort(windows[tuple(indices[:, block])].reshape(-1, 27), axis=1)  # NaN is last
        ranks = np.outer(np.count_nonzero(~np.isnan(values), axis=1) - 1, (0.25, 0.5, 0.75))
        low, high = (
            np.take_along_axis(values, f(ranks).astype(int), 1) for f in (np.floor, np.ceil)
        )
        quartiles[:, block] = (low + high).T / 2
    return quartiles


def despike_field(
    field: Floats, mask: Mask, threshold: float, selected: Mask | None = None
) -> Floats:
    """Replace a voxel by the local median if it is over `threshold` interquartile ranges from it.

    Only the `selected` voxels of `mask` can change. A `threshold` of 0 is a median filter.
    """
    selected = mask if selected is None else selected
    low, median, high = _compute_local_quartiles(field, mask, selected)
    result, values = field.copy("K"), field[selected]
    result[selected] = np.where(np.abs(values - median) > threshold * (high - low), median, values)
    return result


def smooth_field(field: Floats, mask: Mask, grid: Grid, sd_mm: ArrayLike) -> Floats:
    """Apply a Gaussian filter that is normalised within `mask`. The result is 0 outside it."""
    total, weight = (downsample_image(v, grid, 0, sd_mm)[0] for v in (field * mask, mask))
    return np.divide(total, weight, out=np.zeros_like(total), where=mask)
