"""Estimate the head motion that remains in the fitted series, for its report."""

import numpy as np
import scipy

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.resampling import Interpolator

_TARGET_VOXEL_SIZE_MM = 5.0
_MAX_POINT_COUNT = 2000
_ITERATION_COUNT = 4


def _downsample_volume(volume: Floats, factors: Integers) -> Floats:
    """Average blocks of voxels, then smooth, so that linearisation holds over a few millimetres."""
    for axis, factor in enumerate(factors):
        swapped = volume.swapaxes(0, axis)
        end = len(swapped) // factor * factor
        volume = sum(
            (swapped[k:end:factor] for k in range(1, factor)), swapped[:end:factor]
        ).swapaxes(0, axis)
    mean = np.nan_to_num(volume / np.float32(factors.prod()), posinf=0, neginf=0)
    return scipy.ndimage.gaussian_filter(mean, 0.7, truncate=3)


def estimate_rms_displacement(
    data: Floats, groups: list[Integers], mask: Mask, spacing: tuple[float, ...]
) -> Floats:
    """Return each volume's RMS displacement within `mask` in mm, or NaN if it is not estimable.

    Each volume is registered rigidly to the median of its group, which must share one contrast.
    """
    displacements = np.full(data.shape[3], np.nan)
    factors = np.maximum(np.round(_TARGET_VOXEL_SIZE_MM / np.array(spacing)), 1).astype(int)
    if np.any(np.array(mask.shape) // factors < 6):
        return displacements
    voxel_size = (factors * spacing)[:, None]
    coarse_mask = _downsample_volume(mask * 1.0, factors) > 0.1
    # Voxels on the boundary of the image have no central difference.
    points = np.argwhere(coarse_mask[1:-1, 1:-1, 1:-1]) + 1
    points = points[:: len(points) // _MAX_POINT_COUNT + 1].T
    if points.shape[1] < 50:
        return displacements
    offsets = (points - points.mean(axis=1, keepdims=True)) * voxel_size
    axes = np.eye(3)[:, :, None] * np.ones(points.shape[1])
    motion_basis = np.concatenate(
        [axes, np.cross(axes, offsets[None], axis=1)]
    )  # [parameter, axis, point]
    for group in groups:
        volumes = [_downsample_volume(data[..., volume], factors) for volume in group]
        template = np.median(volumes, axis=0)
        gradients = np.array(
            [gradient[tuple(points)] for gradient in np.gradient(template, *voxel_size.ravel())]
        )
        values = template[tuple(points)]
        design = np.vstack(
            [np.einsum("map,ap->mp", motion_basis, gradients), values, np.ones_like(values)]
        ).T
        scales = np.maximum(np.linalg.norm(design, axis=0), 1e-30)
        pseudoinverse = np.linalg.pinv(design / scales, rcond=1e-4) / scales[:, None]
        for volume, image in zip(group, volumes, strict=True):
            interpolator, shift = Interpolator(image, fill_value=None), np.zeros_like(offsets)
            for _ in range(_ITERATION_COUNT):
                resampled = interpolator.sample_indices((points + shift / voxel_size).T)
                shift -= np.tensordot(pseudoinverse[:6] @ (resampled - values), motion_basis, 1)
            displacements[volume] = np.sqrt(np.mean(np.sum(shift**2, axis=0)))
    return displacements
