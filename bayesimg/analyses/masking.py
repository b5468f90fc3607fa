"""Estimate a brain mask by thresholding and morphology."""

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError

_OPENING_RADIUS_MM = 8.0
# Both relative to the brain's.
_MIN_SCALP_INTENSITY, _MIN_SCALP_VOLUME = 0.05, 0.01


def _compute_otsu_threshold(values: Floats) -> float:
    """Return the threshold that maximises the between-class variance (Otsu 1979)."""
    from skimage.filters import threshold_otsu

    counts, edges = np.histogram(np.minimum(values, np.quantile(values, 0.98)), 256)
    is_constant = np.count_nonzero(counts) < 2
    return float(edges[1] if is_constant else threshold_otsu(hist=(counts, edges[1:])))


def _fill_slice_holes(mask: Mask) -> Mask:
    return np.stack([scipy.ndimage.binary_fill_holes(plane) for plane in mask.T]).T


def estimate_brain_mask(
    image: Floats, spacing: tuple[float, ...], smoothing_mm: float = 0.0
) -> Mask:
    """Threshold `image`, [x, y, z], and remove the scalp by a morphological opening of 8 mm."""
    image = scipy.ndimage.gaussian_filter(
        np.nan_to_num(image, posinf=0, neginf=0), smoothing_mm / np.array(spacing)
    )
    threshold = _compute_otsu_threshold(image)
    background, foreground = image[image <= threshold], image[image > threshold]
    if not (len(foreground) and foreground.mean() > 0):
        raise InputError(
            "cannot estimate a mask: the image has no foreground with a positive mean above the "
            f"Otsu threshold {threshold:.3g}; pass `mask`"
        )
    if not len(background) or background.mean() > 0.5 * foreground.mean():
        return image > 0  # there is no background
    head = image > 0.75 * threshold + 0.25 * background.mean()
    eroded = scipy.ndimage.distance_transform_edt(image > threshold, spacing) > _OPENING_RADIUS_MM
    labels, component_count = scipy.ndimage.label(eroded if eroded.any() else image > threshold)
    sizes = np.bincount(labels.ravel(), minlength=component_count + 1) * (
        np.arange(component_count + 1) > 0
    )
    brain = (sizes > 0.2 * sizes.max())[labels]
    dilated = scipy.ndimage.distance_transform_edt(~brain, spacing) <= _OPENING_RADIUS_MM + max(
        spacing
    )
    # Fragments of scalp near the brain are a voxel or two wide.
    structure = scipy.ndimage.generate_binary_structure(2, 1)[..., None]
    opened = scipy.ndimage.binary_dilation(
        scipy.ndimage.binary_opening(dilated & head, structure), structure
    )
    return _fill_slice_holes(dilated & head & (opened | ~opened.any()))


def has_signal_outside(image: Floats, mask: Mask) -> bool:
    """Return whether `image` shows anything, such as scalp or eyes, over 2 voxels from `mask`."""
    outside = ~scipy.ndimage.binary_dilation(mask, iterations=2)
    if not (outside.any() and mask.any()):
        return False
    values = scipy.ndimage.uniform_filter(image * outside, (3, 3, 1))[outside]
    threshold = np.median(values) + _MIN_SCALP_INTENSITY * np.median(image[mask])
    return bool(np.sum(values > threshold) > _MIN_SCALP_VOLUME * mask.sum())
