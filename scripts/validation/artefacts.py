"""Kinds of noise, as [volume, x, ...] with an SD of about 1 apart from their artefact."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from bayesimg.arrays import Floats
from bayesimg.simulation.noise import draw_ar1_noise

Shape = tuple[int, ...]


def draw_white_noise(rng: Generator, shape: Shape) -> Floats:
    """Return independent Gaussians."""
    return rng.standard_normal(shape)


def draw_short_memory_noise(rng: Generator, shape: Shape) -> Floats:
    """Return AR(1) noise of 0.3."""
    return draw_ar1_noise(rng, shape, 0.3)


def draw_long_memory_noise(rng: Generator, shape: Shape) -> Floats:
    """Return about 1/f: half is white, and the rest AR(1) of 0.6 and of 0.95 in equal parts."""
    return 0.5**0.5 * draw_white_noise(rng, shape) + sum(
        0.5 * draw_ar1_noise(rng, shape, a) for a in (0.6, 0.95)
    )


def draw_spike_noise(rng: Generator, shape: Shape) -> Floats:
    """Return Student's t of 4 degrees of freedom, five times as large in one volume of 30."""
    noise = rng.standard_t(4, shape) / 2**0.5
    noise[rng.choice(len(noise), len(noise) // 30, replace=False)] *= 5
    return noise


def draw_drift_noise(rng: Generator, shape: Shape) -> Floats:
    """Add to `short_memory` a random walk that strays by 3 over the run."""
    return (
        draw_short_memory_noise(rng, shape)
        + 3 * draw_white_noise(rng, shape).cumsum(axis=0) / shape[0] ** 0.5
    )


def smooth_in_space(noise: Floats) -> Floats:
    """Blur each volume by a FWHM of two voxels, and restore its variance."""
    blurred = ndimage.gaussian_filter(noise, 0.85, mode="wrap", axes=range(1, noise.ndim))
    return blurred * noise.std() / blurred.std()


def add_rician_noise(rng: Generator, signal: Floats, sd: float) -> Floats:
    """Return the magnitude of a signal in complex noise."""
    return np.hypot(rng.normal(signal, sd), rng.normal(0, sd, signal.shape))


TEMPORAL_NOISE_MODELS = {
    "model": draw_short_memory_noise,
    "spikes": draw_spike_noise,
    "long memory": draw_long_memory_noise,
    "drift": draw_drift_noise,
}
