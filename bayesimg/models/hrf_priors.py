"""Priors on a haemodynamic response that is a weighted sum of basis functions.

Each basis is scaled so that standard normal weights give responses with a height of about 1.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.timeseries.shape_priors import ResponseShapeSamples
from bayesimg.errors import InputError
from bayesimg.models.hrf_basis import HRF_DURATION, HrfBasis, make_lag_times
from bayesimg.models.hrf_shapes import (
    compute_double_gammas,
    compute_fwhm,
    compute_half_cosines,
    find_peaks,
)
from bayesimg.numerics.quasi_random import generate_halton_normal, generate_halton_points
from bayesimg.stats.evidence import logsumexp

# The times at which responses are reported, and the finer grid on which peaks are measured.
CURVE_TIMES = np.arange(0.0, HRF_DURATION - 1)
FINE_TIMES = np.arange(0.0, HRF_DURATION - 1, 0.5)
CONSTRAINED_ORDER = 9
_PARAMETRIC_ORDER, _SMOOTH_ORDER = 12, 14
_TRAINING_SHAPE_COUNT = 256
# Shapes are sampled with this multiple of the prior SD, to cover its tails.
_PROPOSAL_INFLATION = 1.3
# The smooth prior's time warp: when its rate peaks (in seconds), and the weight of its linear part.
_TIME_WARP_PEAK, _TIME_WARP_LINEAR_FRACTION = 3.3, 0.25
# A ridge penalty on the curve, without which the lowest mode would dominate the scale.
_RIDGE_PENALTY = 2.0
# Above this mode the fourth-derivative penalty exceeds the second. Without it the posterior
# contains implausible oscillations, which make the time to peak unstable.
_FOURTH_DERIVATIVE_CUTOFF = 6.0


class LearntBasis(NamedTuple):
    """The principal components of training shapes, and the moments of their weights."""

    basis: HrfBasis
    mean: Floats
    covariance: Floats


class PeakTimeError(NamedTuple):
    """The time to peak of a shape minus that of its projection onto a basis."""

    coefficients: Floats  # of the mean error on the basis weights, at a height of 1
    max_error: float
    variance: float  # of the Gaussian around that mean that covers 95% of the errors


def sample_basis(basis: HrfBasis, times: Floats) -> Floats:
    """Interpolate `basis` at `times`, as [function, time]."""
    return np.array([np.interp(times, basis.times, curve, left=0) for curve in basis.curves.T])


def _learn_pca_basis(examples: Floats, order: int) -> LearntBasis:
    examples = examples / examples.max(axis=1, keepdims=True)
    eigenvectors = np.linalg.eigh(examples @ examples.T)[1][:, : -order - 1 : -1]
    weights = eigenvectors * np.where(eigenvectors[0] < 0, -1, 1) * np.sqrt(len(examples))
    names = tuple(f"shape{k + 1}" for k in range(order))
    basis = HrfBasis(names, examples.T @ weights / len(examples))
    return LearntBasis(basis, weights.mean(axis=0), np.atleast_2d(np.cov(weights.T)))


def _sample_double_gammas(shape_count: int) -> Floats:
    return compute_double_gammas(generate_halton_normal(shape_count, 2), make_lag_times())


@cache
def build_parametric_basis() -> HrfBasis:
    """Return a basis that spans the double gammas."""
    return _learn_pca_basis(_sample_double_gammas(_TRAINING_SHAPE_COUNT), _PARAMETRIC_ORDER).basis


@cache
def build_parametric_shapes(shape_count: int) -> ResponseShapeSamples:
    """Return double gammas in the parametric basis.

    Their linear outputs are the height and the curve, and their features time to peak and width.
    """
    deviates = generate_halton_normal(shape_count, 2)
    log_prior = (1 - _PROPOSAL_INFLATION**2) * np.vecdot(deviates, deviates) / 2
    curves = compute_double_gammas(_PROPOSAL_INFLATION * deviates, FINE_TIMES)
    height, time = find_peaks(curves, FINE_TIMES)
    curves /= height[:, None]
    return ResponseShapeSamples(
        curves @ np.linalg.pinv(sample_basis(build_parametric_basis(), FINE_TIMES)),
        log_prior - logsumexp(log_prior),
        np.column_stack([time, compute_fwhm(curves, FINE_TIMES[1])]),
        np.column_stack([np.ones(shape_count), curves[:, np.isin(FINE_TIMES, CURVE_TIMES)]]),
    )


def _sample_training_shapes() -> Floats:
    """Return as many half-cosine shapes as double gammas (after Woolrich et al. 2004)."""
    cosines = compute_half_cosines(
        generate_halton_points(_TRAINING_SHAPE_COUNT // 2, 5), make_lag_times()
    )
    return np.vstack([cosines, _sample_double_gammas(_TRAINING_SHAPE_COUNT // 2)])


@cache
def learn_constrained_basis(order: int = CONSTRAINED_ORDER) -> LearntBasis:
    """Learn a basis of `order` functions from the training shapes, by PCA."""
    if not 1 <= order <= _PARAMETRIC_ORDER:
        raise InputError(f"expected 1 to {_PARAMETRIC_ORDER} constrained shapes, found {order}")
    return _learn_pca_basis(_sample_training_shapes(), order)


def estimate_peak_time_error() -> PeakTimeError:
    """Estimate the time-to-peak error of the constrained basis on its training shapes."""
    shapes, basis = _sample_training_shapes(), learn_constrained_basis().basis
    weights = shapes @ np.linalg.pinv(basis.curves).T
    heights, times = find_peaks(weights @ sample_basis(basis, FINE_TIMES), FINE_TIMES)
    errors = find_peaks(shapes, basis.times)[1] - times
    weights /= heights[:, None]
    coefficients = np.linalg.lstsq(weights, errors)[0]
    sd = np.quantile(np.abs(errors - weights @ coefficients), 0.95) / 1.96
    return PeakTimeError(coefficients, np.abs(errors).max(), sd**2)


def build_smooth_basis() -> HrfBasis:
    """Return the modes of a Gaussian smoothness prior, constrained to 0 at both ends.

    They are defined on a warped time axis, which is densest where a response rises and falls.
    """
    warp_rate = make_lag_times() * np.exp(-make_lag_times() / _TIME_WARP_PEAK)
    linear_rate = _TIME_WARP_LINEAR_FRACTION / len(warp_rate)
    warp_rate = (1 - _TIME_WARP_LINEAR_FRACTION) * warp_rate / warp_rate.sum() + linear_rate
    orders = np.arange(1, _SMOOTH_ORDER + 1)
    sds = 2 / (orders**2 + _RIDGE_PENALTY) / (1 + (orders / _FOURTH_DERIVATIVE_CUTOFF) ** 2)
    curves = np.sin(np.pi * np.outer(np.cumsum(warp_rate) - warp_rate / 2, orders)) * sds
    return HrfBasis(tuple(f"mode{k}" for k in orders), curves)
