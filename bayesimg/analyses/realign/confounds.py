"""Confound regressors of a realigned series, with fMRIPrep's names and definitions."""

import numpy as np

from bayesimg.analyses.realign.parameters import FslMotion
from bayesimg.arrays import Floats, Mask

# Power et al. 2012.
HEAD_RADIUS_MM = 50.0
# The defaults of fMRIPrep.
OUTLIER_DISPLACEMENT_MM = 0.5
OUTLIER_STANDARDISED_DVARS = 1.5
_NORMALISED_MEDIAN = 1000.0
_INTERQUARTILE_RANGE_IN_SDS = 1.349
# The median intensity and the mean SD over voxels need only a sample of them.
_MAX_SAMPLED_VOXEL_COUNT = 8000
_PARAMETER_COLUMNS = {"trans_x": 3, "trans_y": 4, "trans_z": 5, "rot_x": 0, "rot_y": 1, "rot_z": 2}


def _prepend_nan(values: Floats) -> Floats:
    return np.concatenate([[np.nan], values])


def _predict_difference_sd(sample: Floats) -> float:
    """Return the DVARS of stationary AR(1) noise like `sample`, [volume, voxel] (Nichols 2013)."""
    ordered, last = np.sort(sample.T, axis=1), len(sample) - 1
    sds = (ordered[:, 3 * last // 4] - ordered[:, last // 4]) / _INTERQUARTILE_RANGE_IN_SDS
    if not np.any(sds > 0):
        return np.nan
    deviations = (sample - sample.mean(axis=0))[:, sds > 0].astype(float)
    lagged = np.einsum("tv,tv->v", deviations[1:], deviations[:-1])
    autocorrelations = lagged / np.einsum("tv,tv->v", deviations, deviations)
    return float(np.mean(np.sqrt(2 * (1 - autocorrelations)) * sds[sds > 0]))


def _compute_intensity_confounds(series: Floats, mask: Mask) -> dict[str, Floats]:
    rows, indices = series.reshape(-1, series.shape[3], order="F").T, np.flatnonzero(mask.T)
    means, differences, previous = [], [], None
    for row in rows:
        values = row.take(indices).astype(float)
        means.append(values.mean())
        if previous is not None:
            differences.append(np.sqrt((change := values - previous) @ change / len(change)))
        previous = values
    sample = rows.take(indices[:: len(indices) // _MAX_SAMPLED_VOXEL_COUNT + 1], axis=1)
    dvars, median = _prepend_nan(np.array(differences)), abs(float(np.median(sample))) or np.nan
    return {
        "global_signal": np.array(means),
        "dvars": dvars * _NORMALISED_MEDIAN / median,
        "std_dvars": dvars / _predict_difference_sd(sample),
    }


def compute_confounds(
    motion: FslMotion, series: Floats, mask: Mask, has_failed: Mask
) -> dict[str, Floats]:
    """Return the columns of a confounds table, each [volume]. A first difference is NaN.

    Parameters
    ----------
    motion : FslMotion
        The motion of each volume.
    series : ndarray
        The realigned volumes, [x, y, z, volume].
    mask : ndarray
        The voxels of the global signal and DVARS, [x, y, z].
    has_failed : ndarray
        Volumes to mark as outliers whatever their motion, [volume].
    """
    columns = _compute_intensity_confounds(series, mask)
    steps = np.abs(np.diff(motion.parameters, axis=0)) @ np.repeat([HEAD_RADIUS_MM, 1], 3)
    columns["framewise_displacement"] = _prepend_nan(steps)
    columns["rmsd"] = _prepend_nan(motion.relative_rms)
    for name, index in _PARAMETER_COLUMNS.items():
        values = motion.parameters[:, index]
        for suffix, column in (("", values), ("_derivative1", _prepend_nan(np.diff(values)))):
            columns[name + suffix], columns[f"{name}{suffix}_power2"] = column, column**2
    is_outlier = has_failed | (columns["framewise_displacement"] > OUTLIER_DISPLACEMENT_MM)
    is_outlier |= columns["std_dvars"] > OUTLIER_STANDARDISED_DVARS
    for number, index in enumerate(np.flatnonzero(is_outlier).tolist()):
        columns[f"motion_outlier{number:02}"] = 1.0 * (np.arange(len(is_outlier)) == index)
    return columns
