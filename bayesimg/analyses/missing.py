"""Find zeros that represent missing data, as resampling leaves outside the field of view."""

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Zeros are not rounded or clipped measurements if the voxel's other values all exceed these
# fractions of their maximum and their median, and this many quantisation steps.
MIN_FRACTION_OF_MAXIMUM, MIN_FRACTION_OF_MEDIAN, MIN_STEP_COUNT = 0.05, 0.25, 20
MAX_SAMPLE_VOXELS = 1000


def find_zero_filled_voxels(series: Floats) -> Mask:
    """Return which voxels of [volume, voxel] hold zeros far below all of their other values."""
    is_zero_filled = np.zeros(series.shape[1], bool)
    columns = np.flatnonzero((series.min(axis=0) == 0) & (series.max(axis=0) > 0))
    if not len(columns):
        return is_zero_filled
    sample = series[:, columns[:: len(columns) // MAX_SAMPLE_VOXELS + 1]]
    step = np.diff(np.unique(sample[np.isfinite(sample)]), append=np.inf).min()
    for block in np.array_split(columns, len(columns) // MAX_SAMPLE_VOXELS + 1):
        values = np.sort(series[:, block], axis=0)
        zero_counts, indices = np.sum(values == 0, axis=0), np.arange(len(block))
        median = values[(zero_counts + len(values)) // 2, indices]
        threshold = np.maximum(
            MIN_FRACTION_OF_MAXIMUM * values[-1], MIN_FRACTION_OF_MEDIAN * median
        )
        is_zero_filled[block] = values[zero_counts, indices] > np.maximum(
            threshold, MIN_STEP_COUNT * step
        )
    if np.sum((series < 0) & (series > -1.5 * step)) >= is_zero_filled.sum():
        is_zero_filled[:] = False  # in signed integers, such as differences, 0 is an ordinary value
    return is_zero_filled


def exclude_voxels(series: Floats, columns: Integers, label: str) -> None:
    """Set zero-filled `columns` of [volume, voxel] to NaN, so that a fit excludes them."""
    if len(columns):
        series[:, columns] = np.nan
        log.warning(
            "%s: %d voxel(s) are zero-filled in some volumes, as after motion "
            "correction at the edge of the field of view; they are excluded",
            label,
            len(columns),
        )


def find_empty_volumes(series: Floats) -> Mask:
    """Return which volumes of [volume, voxel] have no finite value other than 0."""
    return np.array([not np.any(volume[np.isfinite(volume)]) for volume in series])


def reject_empty_volumes(is_empty: Mask, label: str) -> None:
    """Reject a series in which some volumes, but not all, are empty."""
    if is_empty.any() and not is_empty.all():
        indices = ", ".join(map(str, np.flatnonzero(is_empty)))
        raise InputError(
            f"{label}: expected data in every volume, found only 0 or NaN inside the mask in "
            f"volume(s) {indices} (counting from 0); remove them, and their entries in the other "
            "inputs"
        )


def exclude_missing_data(series: Floats, label: str) -> None:
    """Reject empty volumes and exclude zero-filled voxels, in magnitude images [volume, voxel]."""
    reject_empty_volumes(find_empty_volumes(series), label)
    exclude_voxels(series, np.flatnonzero(find_zero_filled_voxels(series)), label)
