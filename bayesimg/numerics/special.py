"""The incomplete gamma function in plain Python, with fixed loops so that it vectorises."""

from math import exp, log, pi


def compute_log_factorial(x: float) -> float:
    """Return log Γ(x + 1) for x ≥ 0, to 1e-10, by Stirling's series at x + 6."""
    y = x + 6.0
    w = 1.0 / (y * y)
    series = (1 / 12 - w * (1 / 360 - w * (1 / 1260 - w / 1680))) / y
    rising_factorial = (x + 1.0) * (x + 2.0) * (x + 3.0) * (x + 4.0) * (x + 5.0) * y
    return (y + 0.5) * log(y) - y + log((2 * pi) ** 0.5 / rising_factorial) + series


def _sum_lower_gamma_series(shape: float, x: float) -> float:
    """Sum x^n / ((shape + 1)...(shape + n)), as one fraction."""
    numerator, denominator = 1.0, 1.0
    for n in range(32, 0, -1):
        denominator *= shape + n
        numerator = denominator + numerator * x
    return numerator / denominator


def _evaluate_upper_gamma_fraction(shape: float, x: float) -> float:
    """Return Γ(shape, x) / (x^shape e^-x), by Legendre's continued fraction."""
    numerator, denominator = x + 25.0 - shape, 1.0
    for n in range(12, 0, -1):
        numerator, denominator = (
            (x + 2 * n - 1 - shape) * numerator - n * (n - shape) * denominator,
            numerator,
        )
    return denominator / numerator


def compute_decayed_gamma_cdf(time: float, shape: float, rate: float, decay: float) -> float:
    """Integrate the gamma density at s, times exp(-decay (time - s)), from 0 to `time`.

    With no decay this is the distribution function. It is accurate to 1e-7 for shapes from 1 to 11,
    while (decay - rate) time is below 6.
    """
    time = max(time, 1e-100)
    x = (rate - decay) * time
    prefactor = exp(shape * log(rate * time) - rate * time - compute_log_factorial(shape))
    complete = exp(shape * log(rate / (rate - decay) if x > 0.0 else 1.0) - decay * time)
    series_value = prefactor * _sum_lower_gamma_series(shape, x)
    fraction_value = complete - prefactor * shape * _evaluate_upper_gamma_fraction(
        shape, max(x, shape)
    )
    return series_value if x < shape + 4.0 else fraction_value
