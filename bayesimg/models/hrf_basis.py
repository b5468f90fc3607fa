"""Haemodynamic response function (HRF) basis sets, and their convolution with events."""

import math
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.models.stimulus import Condition

HRF_TIME_STEP = 0.05
HRF_DURATION = 32.0
BASIS_NAMES = ("canonical", "derivative", "dispersion", "gamma", "fourier", "fir")


def make_lag_times(step: float = HRF_TIME_STEP, window: float = HRF_DURATION) -> Floats:
    """Return the centres of the bins of `step` seconds that cover `window`."""
    return (np.arange(max(round(window / step), 1)) + 0.5) * step


@dataclass(frozen=True, eq=False)
class HrfBasis:
    """Impulse responses [lag, function], sampled at the centres of bins of `step` seconds.

    They are linearly interpolated between samples, unless `is_piecewise_constant`.
    """

    names: tuple[str, ...]
    curves: Floats
    step: float = HRF_TIME_STEP
    is_piecewise_constant: bool = False

    @property
    def times(self) -> Floats:
        """The lags in seconds."""
        return make_lag_times(self.step, self.step * len(self.curves))

    def build_regressors(self, condition: Condition, times: Floats) -> Floats:
        """Convolve a condition with each function, at the volumes' times: [volume, function]."""
        # Extending an event to the bin width interpolates linearly between two samples.
        events = (
            condition if self.is_piecewise_constant else condition.extend_short_events(self.step)
        )
        return events.build_lag_matrix(times, self.step, len(self.curves)) @ self.curves


def compute_gamma_density(times: Floats, shape: float, scale: float = 1.0) -> Floats:
    """Return the gamma density, which is 0 up to time 0."""
    scaled = np.maximum(times / scale, 1e-300)
    return (times > 0) * np.exp((shape - 1) * np.log(scaled) - scaled - math.lgamma(shape)) / scale


def compute_double_gamma(times: Floats, delay: float = 0.0, dispersion: float = 1.0) -> Floats:
    """Return the canonical double-gamma HRF (Friston et al. 1998).

    It integrates to 1, so the plateau of a long block equals its effect size.
    """
    peak = compute_gamma_density(times - delay, 6 / dispersion, dispersion)
    return 1.2 * (peak - compute_gamma_density(times - delay, 16) / 6)


def build_canonical_basis(derivative_count: int = 0) -> HrfBasis:
    """Return the canonical HRF, with its temporal and then its dispersion derivative.

    Each is orthogonalised to the preceding ones.
    """
    times = make_lag_times()
    canonical = compute_double_gamma(times)
    temporal = canonical - compute_double_gamma(times, delay=1.0)
    dispersion = (canonical - compute_double_gamma(times, dispersion=1.01)) / 0.01
    orthonormal, triangular = np.linalg.qr(
        np.column_stack([canonical, temporal, dispersion][: derivative_count + 1])
    )
    names = ("canonical", "derivative", "dispersion")[: derivative_count + 1]
    return HrfBasis(names, orthonormal * np.diag(triangular))


def build_gamma_basis(order: int = 3, window: float = HRF_DURATION) -> HrfBasis:
    """Return gamma densities of shapes 4, 8, 16 and so on."""
    if 2.0 ** min(order + 1, 64) > window:
        raise InputError(
            f"gamma basis of order {order}: expected a window of at least "
            f"{2.0 ** min(order + 1, 64):g} s, found {window:g} s"
        )
    curves = [
        compute_gamma_density(make_lag_times(window=window), 2.0 ** (k + 2)) for k in range(order)
    ]
    return HrfBasis(tuple(f"gamma{k + 1}" for k in range(order)), np.column_stack(curves))


def build_fourier_basis(order: int = 4, window: float = HRF_DURATION) -> HrfBasis:
    """Return a constant and `order` pairs of sines and cosines, under a Hann window."""
    phase = 2 * np.pi * make_lag_times(window=window) / window
    waves = {"hann": np.ones_like(phase)}
    for k in range(1, order + 1):
        waves |= {f"sin{k}": np.sin(k * phase), f"cos{k}": np.cos(k * phase)}
    taper = (1 - np.cos(phase)) / window
    return HrfBasis(tuple(waves), np.column_stack([taper * wave for wave in waves.values()]))


def build_fir_basis(bin_count: int, window: float = HRF_DURATION) -> HrfBasis:
    """Return a finite impulse response basis: the indicator functions of equal bins."""
    return HrfBasis(
        tuple(f"bin{k + 1}" for k in range(bin_count)), np.eye(bin_count), window / bin_count, True
    )


def build_named_basis(
    name: str, tr: float, order: int | None = None, window: float = HRF_DURATION
) -> HrfBasis:
    """Return the basis `name` of `BASIS_NAMES`. By default, FIR bins are one `tr` wide."""
    if name == "gamma":
        return build_gamma_basis(order or 3, window)
    if name == "fourier":
        return build_fourier_basis(order or 4, window)
    if name == "fir":
        bin_count = order or max(round(window / tr), 1)
        return build_fir_basis(bin_count, window if order else bin_count * tr)
    if name not in BASIS_NAMES:
        raise InputError(f"HRF basis: expected one of {', '.join(BASIS_NAMES)}; found {name}")
    return build_canonical_basis(BASIS_NAMES.index(name))
