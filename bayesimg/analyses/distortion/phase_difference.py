"""Estimate an off-resonance field and its SD from the phase difference of two echoes."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.distortion.filters import despike_field
from bayesimg.analyses.distortion.unwrapping import unwrap_volume
from bayesimg.analyses.masking import estimate_brain_mask
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError

_SPIKE_THRESHOLD = 3.0
_UNIFORM_PHASE_SD = np.pi / np.sqrt(3)
_NORMAL_MEDIAN_ABSOLUTE_VALUE = 0.67449
# An image has a background if this fraction of its positive voxels is under a tenth of the bright.
_MIN_BACKGROUND_FRACTION = 0.2


@dataclass(frozen=True, eq=False)
class MeasuredField:
    """A `field` and its `sd` in rad/s, both 0 outside `mask`, and the median that was removed."""

    field: Floats
    sd: Floats
    mask: Mask
    median: float


def find_field_mask(magnitude: Floats, spacing: tuple[float, ...]) -> Mask:
    """Return the positive voxels of a brain-extracted `magnitude`, or else estimate the brain."""
    values = magnitude[magnitude > 0]
    if np.mean(values < np.quantile(values, 0.98) / 10) < _MIN_BACKGROUND_FRACTION:
        return magnitude > 0
    # The root keeps the centre of the brain, where a coil array is least sensitive.
    return estimate_brain_mask(np.sqrt(np.maximum(magnitude, 0)), spacing) & (magnitude > 0)


def _estimate_phase_sd(
    phase: Floats, magnitude: Floats, mask: Mask, spacing: tuple[float, ...]
) -> tuple[Floats, Mask]:
    """Return the SD of `phase`, which is inversely proportional to `magnitude`, and the interior.

    The true field is harmonic, so its Laplacian in the interior of `mask` measures the noise.
    """
    variance = np.divide(1, magnitude**2, out=np.zeros_like(magnitude), where=mask)
    laplacian, total_variance = np.zeros_like(phase), np.zeros_like(phase)
    interior, centre = mask.copy("K"), 0.0
    for axis in (axis for axis, size in enumerate(mask.shape) if size > 2):
        interior.swapaxes(0, axis)[[0, -1]] = False
        for step in (1, -1):
            interior &= np.roll(mask, step, axis)
            laplacian += (np.roll(phase, step, axis) - phase) / spacing[axis] ** 2
            total_variance += np.roll(variance, step, axis) / spacing[axis] ** 4
            centre += spacing[axis] ** -2
    if not (centre and interior.any()):
        raise InputError(
            f"expected a mask with interior voxels, found none among its {mask.sum()} voxels"
        )
    scores = laplacian[interior] / np.sqrt((total_variance + centre**2 * variance)[interior])
    scale = np.median(np.abs(scores)) / _NORMAL_MEDIAN_ABSOLUTE_VALUE
    return np.minimum(scale * np.sqrt(variance), _UNIFORM_PHASE_SD), interior


def measure_field(
    difference: Floats, magnitude: Floats, mask: Mask, spacing: tuple[float, ...], delta_te: float
) -> MeasuredField:
    """Unwrap a phase difference, despike its boundary, and remove its median.

    Parameters
    ----------
    difference : ndarray
        The phase of the second echo less that of the first, in radians, [x, y, z].
    magnitude, mask : ndarray
        `magnitude` is positive in `mask`.
    spacing : tuple of float
        The voxel size along each axis.
    delta_te : float
        The second echo time less the first, in seconds.
    """
    phase = unwrap_volume(difference, magnitude, mask)
    sd, interior = _estimate_phase_sd(phase, magnitude / np.median(magnitude[mask]), mask, spacing)
    phase = despike_field(phase, mask, _SPIKE_THRESHOLD, mask & ~interior)
    median = float(np.median(phase[mask]))
    field = np.where(mask, (phase - median) / delta_te, 0)
    return MeasuredField(field, (sd / abs(delta_te)).astype(np.float32), mask, median / delta_te)
