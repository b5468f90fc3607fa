"""The Bessel function of the Rician density, in a form that vectorises."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import compile_inline

_MAPPING_SCALE = 3.0


def _compute_i0_correction(u: Floats) -> Floats:
    """Return I0(x) exp(-x) sqrt(1 + 2 pi x) ≈ 1, at x = _MAPPING_SCALE (1 + u) / (1 - u)."""
    x = _MAPPING_SCALE * (1 + u) / (1 - u)
    clipped = np.minimum(x, 500)
    asymptotic = (1 + 1 / (8 * x) + 9 / (128 * x**2)) / np.sqrt(2 * np.pi * x)
    scaled = np.where(x < 500, np.i0(clipped) * np.exp(-clipped), asymptotic)
    return scaled * np.sqrt(1 + 2 * np.pi * x)


def _fit_polynomial() -> tuple[np.float32, ...]:
    fitted = np.polynomial.Chebyshev.interpolate(
        lambda u: (
            _compute_i0_correction(u) ** 2
            * (1 - u + _MAPPING_SCALE * (1 + u))
            / (1 - u + 2 * np.pi * _MAPPING_SCALE * (1 + u))
        ),
        10,
    )
    return tuple(fitted.convert(kind=np.polynomial.Polynomial).coef[::-1].astype(np.float32))


_POLYNOMIAL_COEFFICIENTS = _fit_polynomial()
_F = np.float32


@compile_inline
def compute_scaled_i0_squared(x: np.float32) -> np.float32:
    """Return (I0(x) exp(-x))² for x ≥ 0, to 1e-4."""
    u = (x - _F(_MAPPING_SCALE)) / (x + _F(_MAPPING_SCALE))
    total = _F(0.0)
    for k in range(len(_POLYNOMIAL_COEFFICIENTS)):
        total = total * u + _POLYNOMIAL_COEFFICIENTS[k]
    return total / (_F(1.0) + x)
