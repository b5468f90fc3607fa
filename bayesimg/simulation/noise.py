"""Temporally autocorrelated noise."""

from itertools import pairwise

import numpy as np

from bayesimg.arrays import Floats


def apply_ar1_filter(white_noise: Floats, coefficient: Floats | float) -> Floats:
    """Filter white noise to AR(1) along its first axis, in place, preserving its variance."""
    for previous, current in pairwise(white_noise):
        current[:] = coefficient * previous + (1 - coefficient**2) ** 0.5 * current
    return white_noise


def draw_ar1_noise(rng: np.random.Generator, shape: tuple[int, ...], coefficient: float) -> Floats:
    """Return noise of unit variance that is AR(1) along its first axis."""
    return apply_ar1_filter(rng.standard_normal(shape), coefficient)


def draw_voxelwise_ar1_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Floats:
    """Return [volume, ..., voxel] of SD 1, with each voxel's AR(1) coefficient from 0.1 to 0.5."""
    coefficients = np.asarray(rng.uniform(0.1, 0.5, shape[-1]), np.float32)
    return apply_ar1_filter(rng.standard_normal(shape, np.float32), coefficients)
