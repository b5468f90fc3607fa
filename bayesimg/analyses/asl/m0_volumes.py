"""Select the volumes of a calibration image: in steady state, and without outliers."""

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Repeats of M0 may differ by this fraction of their mean; perfusion changes by as much.
_MEAN_TOLERANCE = 0.1
# An outlier's mean absolute deviation exceeds this fraction of M0, and this multiple of the median.
_MIN_OUTLIER_DEVIATION = 0.05
_OUTLIER_DEVIATION_RATIO = 3.0
# An upper limit, in seconds, for the apparent T1 of a whole brain with its CSF.
_MAX_MEAN_T1 = 2.5


def _gather_foreground(m0: Floats) -> Floats:
    """Return [voxel, volume] for the finite voxels of at least average intensity."""
    values = m0.reshape(-1, m0.shape[-1], order="F")
    values = np.nan_to_num(values[:: len(values) // 50_000 + 1], posinf=0, neginf=0).astype(float)
    reference = np.median(values, axis=1)
    return values[reference >= min(reference.mean(), reference.max())]


def _find_inliers(values: Floats, indices: Integers) -> Integers:
    """Return those of the volume `indices` that agree with their voxelwise median."""
    median = np.median(values[:, indices], axis=1, keepdims=True)
    deviations = np.abs(values[:, indices] - median).mean(axis=0)
    threshold = max(
        _MIN_OUTLIER_DEVIATION * abs(median.mean()),
        _OUTLIER_DEVIATION_RATIO * np.median(deviations),
    )
    return indices[deviations <= threshold]


def _describe_means(means: Floats, indices: Integers) -> str:
    listed_indices = indices if len(indices) <= 6 else indices[np.argsort(means[indices])[[0, -1]]]
    return ", ".join(f"{means[index]:.4g} in volume {index}" for index in listed_indices)


def select_m0_volumes(
    m0: Floats, repetition_times: Floats, label: str, *, trust_order: bool = False
) -> Mask:
    """Return which volumes of `m0`, [x, y, z, volume], to average. `label` names it in messages.

    Volumes are compared within each of the `repetition_times`. If the first volume has a repeat,
    it is discarded as not in steady state. A single repeat that contradicts it is an error, or with
    `trust_order` a warning.
    """
    if m0.shape[3] == 1:
        return np.ones(1, bool)
    values = _gather_foreground(m0)
    means, selected = values.mean(axis=0), np.zeros(m0.shape[3], bool)
    advice = "remove the volume that is corrupted or is not an M0 image (indices start at 0)"
    for repetition_time in np.unique(repetition_times):
        indices = np.flatnonzero(repetition_times == repetition_time)
        if indices[0] == 0 and len(indices) > 1:
            log.info("%s: the first volume is discarded, as it is not in steady state", label)
            # The first volume lies between the steady state and full relaxation.
            low = (1 - _MEAN_TOLERANCE) * means[indices[1]]
            high = (1 + _MEAN_TOLERANCE) * means[indices[1]]
            high /= -np.expm1(-repetition_time / _MAX_MEAN_T1)
            if len(indices) == 2 and not low <= means[0] <= high:
                problem = (
                    f"{label}: its two volumes differ by more than relaxation explains, with means "
                    f"of {_describe_means(means, indices)}"
                )
                if not trust_order:
                    raise InputError(f"{problem}: {advice}")
                log.warning("%s; only the second is used", problem)
            indices = indices[1:]
        inliers = _find_inliers(values, indices)
        if np.ptp(means[inliers]) > _MEAN_TOLERANCE * abs(means[inliers].mean()):
            raise InputError(
                f"{label}: expected volumes within {_MEAN_TOLERANCE:.0%} of each other, found "
                f"means of {_describe_means(means, inliers)}: {advice}"
            )
        if outliers := np.setdiff1d(indices, inliers).tolist():
            log.warning("%s: outlier volume(s) %s are excluded (from 0)", label, outliers)
        selected[inliers] = True
    return selected
