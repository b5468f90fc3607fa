"""Detect that time series have been low-pass filtered."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.logs import get_logger
from bayesimg.models.drift import build_dct_basis

log = get_logger(__name__)

# The fall in power, over two octaves, that marks a low-pass filter. Drift, whose
# power falls as 1/f⁴ at the most, reaches half of this.
MIN_ATTENUATION = 100.0
SMOOTHING_WIDTH = 9
MAX_SAMPLED_VOXELS = 200


def sample_voxels(series: Floats) -> Floats:
    """Return enough columns of [volume, voxel] to estimate the median voxel's spectrum."""
    return series[:, :: series.shape[1] // MAX_SAMPLED_VOXELS + 1].astype(float)


def _build_cosines(volume_count: int) -> Floats:
    return build_dct_basis(volume_count, volume_count - 1) * np.sqrt(2 / volume_count)


def find_cutoff(*residuals: Floats) -> int | None:
    """Return the number of cosines below a low-pass filter's half-power frequency, if there is one.

    `residuals` are [volume, voxel]: those of the nuisance, then any of the whole model. Signal
    inflates the spectrum of the first, and unfiltered regressors that of the second, so the lesser
    power counts at each frequency.
    """
    cosines, scale = _build_cosines(len(residuals[0])), residuals[0].var(axis=0) + 1e-300
    power = np.min([np.median((cosines.T @ r) ** 2 / scale, axis=1) for r in residuals], axis=0)
    padded = np.pad(power, SMOOTHING_WIDTH // 2, "reflect")
    smoothed = np.convolve(padded, np.ones(SMOOTHING_WIDTH) / SMOOTHING_WIDTH, "valid")
    max_power_above = np.maximum.accumulate(smoothed[::-1])[::-1]
    for index in range(SMOOTHING_WIDTH, len(power) // 2):
        pass_band_power = np.median(power[index // 2 : index])
        if pass_band_power > MIN_ATTENUATION * max_power_above[2 * index]:
            return int(np.argmax(max_power_above < pass_band_power / 2))
    return None


def find_stop_band(*residuals: Floats) -> Floats:
    """Return the orthonormal cosines above `find_cutoff`, if any, as [volume, cosine]."""
    volume_count = len(residuals[0])
    if (cutoff := find_cutoff(*residuals)) is None:
        return np.empty((volume_count, 0))
    log.info(
        "the noise is low-pass filtered: only the %d lowest-frequency cosines are fitted", cutoff
    )
    return _build_cosines(volume_count)[:, cutoff:]


def downsample_series(series: Floats, sample_count: int) -> Floats:
    """Resample [volume, column] to `sample_count` rows, by its slowest cosines, less its mean."""
    weights = _build_cosines(len(series))[:, : sample_count - 1].T @ series
    return _build_cosines(sample_count) @ weights
