"""The discrete cosine transform (DCT-II), which nearly diagonalises stationary noise."""

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats


def get_dct_frequencies(volume_count: int) -> Floats:
    """Return the frequencies of the DCT, in radians per volume."""
    return np.pi * np.arange(volume_count) / volume_count


def build_dct_basis(volume_count: int, volume_indices: ArrayLike | None = None) -> Floats:
    """Return the orthonormal DCT basis as [frequency, volume], at all or some volumes."""
    times = np.arange(volume_count) if volume_indices is None else np.asarray(volume_indices)
    normalisation = np.sqrt(np.where(np.arange(volume_count), 2, 1) / volume_count)
    return normalisation[:, None] * np.cos(np.outer(get_dct_frequencies(volume_count), times + 0.5))


def compute_dct(series: Floats) -> Floats:
    """Return the coefficients of [..., volume, column] in `build_dct_basis`, by the FFT."""
    return scipy.fft.dct(series, norm="ortho", axis=-2)


def compute_lag_one_correlation(power: Floats, frequencies: Floats) -> Floats:
    """Return the lag-1 autocorrelation of spectra [..., frequency], in radians per volume."""
    return np.sum(power * np.cos(frequencies), axis=-1) / power.sum(axis=-1)
