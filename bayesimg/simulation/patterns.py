"""Simulated block-design runs with a multivoxel activation pattern."""

import numpy as np
from scipy import ndimage

from bayesimg.arrays import Floats
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.models.stimulus import Condition
from bayesimg.simulation.noise import draw_ar1_noise

TR = 2.0


def simulate_block_contrast(rng: np.random.Generator, volume_count: int) -> Floats:
    """Return the response to randomly ordered blocks of two conditions, weighted +1 and -1."""
    onsets = np.arange(6.0, TR * volume_count - 20, 24.0)
    signs = rng.permutation((-1.0) ** np.arange(len(onsets)))
    blocks = Condition("blocks", onsets, np.full(len(onsets), 16.0), signs)
    return build_canonical_basis().build_regressors(blocks, TR * np.arange(volume_count))[:, 0]


def make_two_blob_pattern(shape: tuple[int, ...]) -> Floats:
    """Return a positive and a negative blob, each of height 1."""
    positions = np.moveaxis(np.indices(shape), 0, -1) / np.array(shape)
    positive, negative = (
        np.exp(-np.sum((positions - centre) ** 2, axis=-1) / 0.03) for centre in (0.3, 0.65)
    )
    return positive - negative


def simulate_pattern_run(
    rng: np.random.Generator, target: Floats, pattern: Floats, ar_coefficient: float = 0.4
) -> Floats:
    """Return [scan, x, y, z] with drift, and noise of SD 1 that is correlated in time and space."""
    noise = ndimage.gaussian_filter(
        draw_ar1_noise(rng, (len(target), *pattern.shape), ar_coefficient), (0, 0.5, 0.5, 0.5)
    )
    drift = np.multiply.outer(np.linspace(-1, 1, len(target)), rng.standard_normal(pattern.shape))
    return np.multiply.outer(target, pattern) + noise / noise.std() + drift
