"""Missing data in a functional run, as after zero padding, censoring or motion correction."""

import numpy as np

from bayesimg.analyses.missing import MAX_SAMPLE_VOXELS, exclude_voxels, find_zero_filled_voxels
from bayesimg.analyses.scaling import MIN_BASELINE_SNR
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Real runs have a few zero-filled voxels, which are only logged.
MAX_UNREPORTED_FRACTION = 1e-3


def _find_missing_volumes(series: Floats) -> list[int]:
    """Return the volumes that are 0 or NaN throughout, except zeros in a run with no baseline."""
    # A sample of the voxels rules out most volumes without a pass over the run.
    sample = series[:, :: max(1, series.shape[1] // MAX_SAMPLE_VOXELS)]
    candidates = np.flatnonzero(~(np.abs(sample) > 0).any(axis=1)).tolist()
    indices = [index for index in candidates if not (np.abs(series[index]) > 0).any()]
    if not 0 < len(indices) < len(series) - 1:
        return []
    others = np.delete(sample, indices, axis=0).astype(float)
    others = others[:, np.isfinite(others).all(axis=0)]
    if np.sum(others.mean(axis=0) ** 2) > MIN_BASELINE_SNR**2 * np.sum(others.var(axis=0)):
        return indices
    return [index for index in indices if np.isnan(series[index]).all()]


def _impute_missing_volumes(series: Floats, label: str, nuisance: Floats | None) -> None:
    """Set the missing volumes of [volume, voxel] to the mean of the others, in place.

    Raise InputError unless `nuisance`, as [volume, regressor], spans an indicator of each, so
    that the imputed values do not affect a fit.
    """
    if not (indices := _find_missing_volumes(series)):
        return
    unmodelled, remedy = indices, "remove such volumes"
    if nuisance is not None:
        regressors = np.column_stack([np.ones(len(series)), nuisance])
        leverages = np.einsum("tr,rt->t", regressors, np.linalg.pinv(regressors))
        unmodelled = [index for index in indices if leverages[index] < 1 - 1e-6]
        remedy = "crop the run, or give each such volume an indicator column as a confound"
    if unmodelled:
        raise InputError(
            f"{label}: expected data in every volume, but {len(unmodelled)} of {len(series)} are 0 "
            f"or NaN throughout, the first at index {unmodelled[0]}; {remedy}"
        )
    series[indices] = 0
    series[indices] = series.sum(axis=0, dtype=float) / (len(series) - len(indices))


def screen_run(series: Floats, label: str, nuisance: Floats | None = None) -> None:
    """Impute or reject missing volumes, and set zero-filled voxels to NaN, in place.

    `series` is [volume, voxel], and `nuisance` is [volume, regressor].
    """
    _impute_missing_volumes(series, label, nuisance)
    columns = np.flatnonzero(find_zero_filled_voxels(series))
    if len(columns) > MAX_UNREPORTED_FRACTION * series.shape[1]:
        exclude_voxels(series, columns, label)
    elif len(columns):
        series[:, columns] = np.nan
        log.info("%s: %d zero-filled voxel(s) are excluded", label, len(columns))
