"""One subject's maps: validation, the removal of the brain's edge, and resampling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator
from bayesimg.geometry.transforms import (
    BLOCK_VOXEL_COUNT,
    AffineTransform,
    Transform,
    compose_transforms,
)
from bayesimg.parallel.runner import split_into_blocks

# A tensor with a negative eigenvalue has an FA of up to √(3/2).
_MAX_FA = 1.23
# Wide enough for a newborn's brain, and for a map that is masked to white matter.
_MEDIAN_RANGE, _MIN_99TH_PERCENTILE, _MAX_80TH_PERCENTILE = (0.03, 0.6), 0.25, 0.8
_MAX_BRAIN_MM3 = 3e6


@dataclass(frozen=True, eq=False)
class Subject:
    """An FA map, [x, y, z], that is 0 outside `mask`. `label` names it in messages."""

    label: str
    fa: Floats
    mask: Mask
    grid: Grid


def validate_fa(values: Floats, grid: Grid, label: str) -> None:
    """Raise `InputError` unless `values`, [x, y, z], are distributed like a brain's FA."""
    samples = values[np.isfinite(values) & (values != 0)]
    if not samples.size:
        raise InputError(f"{label}: expected an FA map, found only zeros or non-finite values")
    low, median, upper, high = np.percentile(samples, [1, 50, 80, 99])
    if not (low > -0.01 and _MIN_99TH_PERCENTILE < high < _MAX_FA):
        raise InputError(
            f"{label}: expected an FA map, with values from 0 to 1 that exceed "
            f"{_MIN_99TH_PERCENTILE} in white matter; found 98% of the non-zero values between "
            f"{low:.3g} and {high:.3g}"
        )
    if (volume := samples.size * grid.voxel_volume) > _MAX_BRAIN_MM3:
        raise InputError(
            f"{label}: expected an FA map that is 0 outside the brain, found {volume / 1e6:.1f} "
            "litres of non-zero voxels: apply a brain mask"
        )
    if not (_MEDIAN_RANGE[0] < median < _MEDIAN_RANGE[1] and upper < _MAX_80TH_PERCENTILE):
        raise InputError(
            f"{label}: expected an FA map, with a median of about 0.2 and few values above "
            f"{_MAX_80TH_PERCENTILE}; found a median of {median:.3g} and 20% above {upper:.3g}"
        )


def _average_neighbours(values: Floats | Mask) -> Floats:
    return scipy.ndimage.uniform_filter(values, 3, np.float32, "constant")


def fill_gaps(values: Floats, is_valid: Mask, mask: Mask) -> Floats:
    """Return `values` within `mask`, with the mean of the valid neighbours where not `is_valid`."""
    result = np.where(is_valid, values, np.float32(0))
    if (is_gap := mask & ~is_valid).any():
        fractions = np.maximum(_average_neighbours(is_valid)[is_gap], 1 / 27)
        result[is_gap] = _average_neighbours(result)[is_gap] / fractions
    return result * mask


def prepare_subject(values: Floats, grid: Grid, label: str) -> Subject:
    """Clip an FA map at 1, fill isolated gaps, and erode the brain's noisy edge by one voxel."""
    is_valid = np.isfinite(values) & (values > 0)
    # Without the closing, erosion would enlarge each failed fit to a hole in every subject's mask.
    dilated = scipy.ndimage.maximum_filter(is_valid, 3)
    mask = scipy.ndimage.minimum_filter(dilated, 5)
    mask[[0, -1]] = mask[:, [0, -1]] = mask[:, :, [0, -1]] = False
    if not mask.any():
        raise InputError(f"{label}: expected the FA of a whole brain, found no interior voxel")
    return Subject(label, fill_gaps(np.minimum(values, 1), is_valid, mask), mask, grid)


def sample_subject(
    subject: Subject, volumes: Sequence[Floats], transform: Transform, points: Floats
) -> tuple[Floats, Mask]:
    """Interpolate `volumes`, which are 0 outside the subject's mask, from within that mask alone.

    Parameters
    ----------
    transform : Transform
        Maps `points`, [point, 3], to the subject's world coordinates.

    Returns
    -------
    ndarray, ndarray
        The values, [volume, point], and whether each point is in the mask. Others have the value 0.
    """
    to_indices = compose_transforms(transform, AffineTransform(subject.grid.affine).invert())
    interpolators = [Interpolator(volume) for volume in (subject.mask, *volumes)]
    samples = np.empty((len(interpolators), len(points)), np.float32)
    for block in split_into_blocks(len(points), BLOCK_VOXEL_COUNT):
        indices = to_indices.map_points(points[block])
        samples[:, block] = [each.sample_indices(indices) for each in interpolators]
    is_covered = samples[0] > 0.5
    return samples[1:] * (is_covered / np.maximum(samples[0], 0.5)), is_covered
