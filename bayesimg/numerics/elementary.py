"""Vectorisable `exp` and `log` by bit manipulation. A call to libm prevents vectorisation."""

import math
from collections.abc import Callable

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import compile_inline

# ln 2 in two parts, the first short enough that its product with an exponent is exact.
_LN2_HIGH = math.floor(math.log(2) * 2**32) / 2**32
_LN2_LOW = 1.9082149292705877e-10
# Adding this rounds a small float to an integer, which is stored in the low bits of the sum.
_ROUNDING_SHIFT = 1.5 * 2**52
_ROUNDING_SHIFT_BITS = int(np.float64(_ROUNDING_SHIFT).view(np.int64))
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
_EXP_COEFFICIENTS = tuple(1 / math.factorial(n) for n in range(12))
_ATANH_COEFFICIENTS = tuple(2 / (2 * n + 1) for n in range(9))


@compile_inline
def exp(x: float) -> float:
    """Return exp(x), to 1e-14. The result is 0 below 1e-307 and infinite above 1e307."""
    shifted = x * (1 / math.log(2)) + _ROUNDING_SHIFT
    exponent = shifted - _ROUNDING_SHIFT
    r = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
    # Estrin's scheme: independent pairs of terms give instruction-level parallelism.
    c, r2 = _EXP_COEFFICIENTS, r * r
    r4 = r2 * r2
    low = c[0] + c[1] * r + r2 * (c[2] + c[3] * r)
    middle = c[4] + c[5] * r + r2 * (c[6] + c[7] * r)
    high = c[8] + c[9] * r + r2 * (c[10] + c[11] * r)
    scale = np.int64((np.float64(shifted).view(np.int64) + 1023) << 52).view(np.float64)
    value: float = (low + r4 * (middle + r4 * high)) * scale
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.0 else value


@compile_inline
def log(x: float) -> float:
    """Return the natural logarithm, to 1e-14."""
    subnormal = x < 2.0**-1022
    bits = np.float64(x * 2.0**54 if subnormal else x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    mantissa = np.int64(bits - (exponent << 52)).view(np.float64)
    float_exponent = np.int64(exponent + _ROUNDING_SHIFT_BITS).view(np.float64) - _ROUNDING_SHIFT
    float_exponent -= 54.0 if subnormal else 0.0
    s = (mantissa - 1.0) / (mantissa + 1.0)
    c, s2 = _ATANH_COEFFICIENTS, s * s
    s4 = s2 * s2
    low = c[0] + c[1] * s2 + s4 * (c[2] + c[3] * s2)
    high = c[4] + c[5] * s2 + s4 * (c[6] + c[7] * s2 + s4 * c[8])
    value: float = float_exponent * math.log(2) + s * (low + s4 * s4 * high)
    value = value if x < math.inf else x
    value = -math.inf if x == 0.0 else value
    return math.nan if x < 0.0 else value


@compile_inline
def power(x: float, y: float) -> float:
    """Return x ** y, as `math.pow` does, to about 1e-13."""
    magnitude = exp(y * log(math.fabs(x)))
    is_odd = np.floor(y / 2.0) * 2.0 != y
    signed = (-magnitude if is_odd else magnitude) if np.floor(y) == y else math.nan
    return 1.0 if y == 0.0 else signed if x < 0.0 else magnitude


def _fit_float32_polynomial(
    function: Callable[[Floats], Floats], degree: int, low: float, high: float
) -> tuple[np.float32, ...]:
    """Interpolate at Chebyshev nodes, which is close to the minimax polynomial."""
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, [low, high])
    return tuple(fitted.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32))


_F = np.float32
_EXP2_COEFFICIENTS = _fit_float32_polynomial(lambda x: (np.exp2(x) - 1) / x, 3, -0.5, 0.5)
_LOG2_COEFFICIENTS = _fit_float32_polynomial(
    lambda x: np.log2(1 + x) / x, 4, math.sqrt(0.5) - 1, math.sqrt(2) - 1
)
_FLOAT32_SQRT_HALF_BITS = int(_F(math.sqrt(0.5)).view(np.int32))
_LOG2_E, _LN2, _FLOAT32_ROUNDING_SHIFT = _F(1 / math.log(2)), _F(math.log(2)), _F(1.5 * 2**23)


@compile_inline
def _exp2_float32(x: np.float32) -> np.float32:
    x = x if x > _F(-125.0) else _F(-125.0)
    shifted = x + _FLOAT32_ROUNDING_SHIFT
    r, c = x - (shifted - _FLOAT32_ROUNDING_SHIFT), _EXP2_COEFFICIENTS
    mantissa = _F(1.0) + r * (c[0] + r * (c[1] + r * (c[2] + r * c[3])))
    return np.int32(_F(mantissa).view(np.int32) + (_F(shifted).view(np.int32) << 23)).view(
        np.float32
    )


@compile_inline
def _log2_float32(x: np.float32) -> np.float32:
    bits = _F(x).view(np.int32)
    exponent = np.int32(np.int32(bits - _FLOAT32_SQRT_HALF_BITS) >> 23)
    t, c = np.int32(bits - (exponent << 23)).view(np.float32) - _F(1.0), _LOG2_COEFFICIENTS
    return _F(exponent) + t * (c[0] + t * (c[1] + t * (c[2] + t * (c[3] + t * c[4]))))


@compile_inline
def exp_float32(x: np.float32) -> np.float32:
    """Return exp(x) in float32, to 2e-5, for finite x up to 88. It is exact at 0."""
    return _exp2_float32(_LOG2_E * x)


@compile_inline
def log_float32(x: np.float32) -> np.float32:
    """Return the logarithm of a positive, normal float32, to a relative error of 1e-4."""
    return _LN2 * _log2_float32(x)


@compile_inline
def pow_float32(x: np.float32, y: np.float32) -> np.float32:
    """Return x ** y for x > 0, within the ranges of `log_float32` and `exp_float32`."""
    return _exp2_float32(y * _log2_float32(x))
