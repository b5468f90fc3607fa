"""Low-discrepancy and antithetic point sets, for variance reduction."""

from statistics import NormalDist

import numpy as np

from bayesimg.arrays import Floats

_PRIMES = (2, 3, 5, 7, 11, 13, 17, 19)


def generate_halton_points(point_count: int, dimension_count: int) -> Floats:
    """Return Halton points [point, dimension], in up to 8 dimensions."""
    points = np.zeros((point_count, dimension_count))
    for column, base in zip(points.T, _PRIMES, strict=False):
        quotient, digit_weight = np.arange(1, point_count + 1), 1.0
        while quotient[-1]:
            quotient, digit = np.divmod(quotient, base)
            digit_weight /= base
            column += digit * digit_weight
    return points


def generate_halton_normal(point_count: int, dimension_count: int) -> Floats:
    """Return Halton points transformed by the standard normal quantile function."""
    deviates = np.linspace(-5, 5, 1001)
    return np.interp(
        generate_halton_points(point_count, dimension_count),
        list(map(NormalDist().cdf, deviates)),
        deviates,
    )


def draw_antithetic_normal(
    rng: np.random.Generator, draw_count: int, dimension_count: int
) -> Floats:
    """Return antithetic normal draws [draw, dimension] with exact mean and covariance."""
    half = np.linalg.qr(rng.standard_normal((draw_count // 2, dimension_count)))[0]
    return np.stack([half, -half], axis=1).reshape(-1, dimension_count) * np.sqrt(draw_count // 2)
