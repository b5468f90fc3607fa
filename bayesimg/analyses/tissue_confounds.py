"""Confound regressors from white matter and CSF, and the detection of non-steady-state volumes."""

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.models.drift import DEFAULT_HIGH_PASS, build_cosine_drift

COMPONENT_COUNT = 6
MIN_VOXEL_COUNT = 10
_MIN_TISSUE_FRACTION = 0.9
# Iglewicz and Hoaglin's threshold on the modified z score.
MAX_MODIFIED_Z = 3.5
DETECTION_VOLUME_COUNT = 50


def compute_modified_z(values: Floats) -> Floats:
    """Return each value's deviation from the median, in robust SDs; 0 if most values are equal."""
    deviations = values - np.median(values)
    scale = 1.4826 * np.median(np.abs(deviations))
    return deviations / scale if scale else np.zeros(len(values))


def count_non_steady_volumes(global_signal: Floats) -> int:
    """Return how many leading volumes are brighter than the steady state."""
    is_bright = compute_modified_z(global_signal[:DETECTION_VOLUME_COUNT]) > MAX_MODIFIED_Z
    return int(np.argmin(is_bright))


def find_tissue_core(fraction: Floats, grey_fraction: Floats) -> Mask:
    """Return a tissue's voxels that do not touch grey matter, and so do not share its signal."""
    return (fraction > _MIN_TISSUE_FRACTION) & ~scipy.ndimage.binary_dilation(grey_fraction > 0.5)


def build_drift(volume_count: int, tr: float) -> Floats:
    """Return the cosines of the default high-pass filter, with unit norm, [volume, cosine]."""
    period = DEFAULT_HIGH_PASS * (4 * tr < DEFAULT_HIGH_PASS)
    return build_cosine_drift(volume_count, tr, period) * np.sqrt(2 / volume_count)


def compute_compcor(series: Floats, tr: float, skipped_count: int = 0) -> tuple[Floats, Floats]:
    """Return the principal components of detrended, standardised voxels (Behzadi et al. 2007).

    Parameters
    ----------
    series
        [volume, voxel].
    tr
        The repetition time in seconds.
    skipped_count
        The number of non-steady-state volumes, at which the components are 0.

    Returns
    -------
    components, explained_variances
        [volume, component] with unit norm, and the fraction of the variance that each explains.
    """
    steady = series[skipped_count:].astype(float)
    drift = np.column_stack([np.ones(len(series)), build_drift(len(series), tr)])[skipped_count:]
    basis = scipy.linalg.orth(drift)
    steady -= basis @ (basis.T @ steady)
    steady /= np.maximum(steady.std(axis=0), np.finfo(np.float32).tiny)
    variances, vectors = np.linalg.eigh(steady @ steady.T)
    count = max(min(COMPONENT_COUNT, len(steady) - basis.shape[1], series.shape[1]), 0)
    components = np.pad(vectors[:, ::-1][:, :count], ((skipped_count, 0), (0, 0)))
    return components, variances[::-1][:count] / variances.sum()
