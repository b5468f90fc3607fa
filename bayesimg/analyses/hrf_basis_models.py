"""The response models that are sums of basis functions, for one condition at a time."""

from typing import NamedTuple, Protocol

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.engine.timeseries.grouped_linear import WeightGroupPosterior
from bayesimg.engine.timeseries.shape_priors import GaussianShapePosterior, compute_shape_posterior
from bayesimg.models import hrf_priors as priors
from bayesimg.models.hrf_basis import HrfBasis
from bayesimg.models.hrf_priors import CURVE_TIMES, FINE_TIMES, PeakTimeError, sample_basis
from bayesimg.models.hrf_shapes import MAX_PEAK_TIME, find_peaks
from bayesimg.numerics.quasi_random import draw_antithetic_normal

_DRAW_COUNT = 128


class HrfPosterior(NamedTuple):
    """A condition's posterior."""

    moments: Floats  # [mean or variance, voxel]: height, the curve, time to peak, and any width
    is_resolved: Mask


class HrfBasisModel(Protocol):
    """A basis, and the conversion of its Gaussian-prior posterior to the model's posterior."""

    basis: HrfBasis
    min_scale_margin: int  # the minimum number of grid steps by which the prior is widened

    def compute_posterior(self, weights: WeightGroupPosterior) -> HrfPosterior:
        """Return the model's posterior."""

    def compute_evidence_terms(self, weights: WeightGroupPosterior) -> tuple[Floats, Floats]:
        """Return the terms for `PriorScalePosterior.compute_alternative_evidence`."""


class _CurveSummariser:
    """Computes the height, curve and time to peak from the weights of a basis."""

    def __init__(self, basis: HrfBasis, seed: int, error: PeakTimeError | None = None) -> None:
        self.standard_normal_draws = draw_antithetic_normal(
            np.random.default_rng(seed), _DRAW_COUNT, len(basis.names)
        )
        coarse = sample_basis(basis, CURVE_TIMES)
        self._coarse_basis, self._basis_products = (
            coarse,
            (coarse[:, None] * coarse).reshape(-1, len(CURVE_TIMES)),
        )
        self._peak_search_basis = sample_basis(
            basis, FINE_TIMES[FINE_TIMES <= MAX_PEAK_TIME]
        ).astype(np.float32)
        self._peak_time_error = error

    def summarise_draws(
        self, draws: Floats, mean: Floats, covariance: Floats, noise_sd: Floats
    ) -> HrfPosterior:
        """Summarise draws and moments of weights that are in noise SDs."""
        flat_draws = draws.reshape(-1, draws.shape[2]).astype(np.float32)
        height, time = find_peaks(flat_draws @ self._peak_search_basis, FINE_TIMES)
        error_variance = 0.0
        if self._peak_time_error:
            coefficients, max_correction, error_variance = self._peak_time_error
            time += np.clip(
                flat_draws @ coefficients.astype(np.float32) / height,
                -max_correction,
                max_correction,
            )
        height, time = noise_sd * height.reshape(draws.shape[:2]), time.reshape(draws.shape[:2])
        curve_variance = (
            covariance.reshape(-1, len(self._basis_products)) @ self._basis_products * noise_sd**2
        )
        means = height.mean(axis=1), noise_sd * mean @ self._coarse_basis, time.mean(axis=1)
        variances = height.var(axis=1), curve_variance, time.var(axis=1) + error_variance
        moments = np.array([np.column_stack(means), np.column_stack(variances)])
        return HrfPosterior(moments, np.ones(len(draws), bool))


class _ParametricHrfModel:
    min_scale_margin = 0

    def __init__(self) -> None:
        self.basis = priors.build_parametric_basis()

    def compute_posterior(self, weights: WeightGroupPosterior) -> HrfPosterior:
        posterior = compute_shape_posterior(weights, priors.build_parametric_shapes)
        return HrfPosterior(
            np.array([posterior.mean, posterior.variance]), ~(posterior.effective_sample_size < 1.5)
        )

    def compute_evidence_terms(self, weights: WeightGroupPosterior) -> tuple[Floats, Floats]:
        posterior = compute_shape_posterior(weights, priors.build_parametric_shapes)
        mean_square = (
            posterior.mean[:, 0] ** 2 + posterior.variance[:, 0]
        ) / weights.noise_variance
        return (
            posterior.log_bayes_factor,
            mean_square / weights.prior_scale**2 - 1 - weights.log_scale_gradient,
        )


class _ConstrainedHrfModel:
    min_scale_margin = 0

    def __init__(self, seed: int) -> None:
        self.basis, *self._shape_moments = priors.learn_constrained_basis()
        self._summariser = _CurveSummariser(self.basis, seed, priors.estimate_peak_time_error())

    def compute_posterior(self, weights: WeightGroupPosterior) -> HrfPosterior:
        draws = GaussianShapePosterior(weights, *self._shape_moments).draw_weights(
            self._summariser.standard_normal_draws
        )
        mean = np.full(_DRAW_COUNT, 1 / _DRAW_COUNT) @ draws
        covariance = draws.swapaxes(1, 2) @ draws / _DRAW_COUNT - mean[:, None] * mean[..., None]
        noise_sd = np.sqrt(weights.noise_variance)[:, None]
        return self._summariser.summarise_draws(draws, mean, covariance, noise_sd)

    def compute_evidence_terms(self, weights: WeightGroupPosterior) -> tuple[Floats, Floats]:
        posterior = GaussianShapePosterior(weights, *self._shape_moments)
        return (
            posterior.log_bayes_factor,
            posterior.relative_mean_square - 1 - weights.log_scale_gradient,
        )


class _SmoothHrfModel:
    # The scale is also averaged over the basis functions, of which an atypical curve uses few.
    min_scale_margin = 2

    def __init__(self, seed: int) -> None:
        self.basis = priors.build_smooth_basis()
        self._summariser = _CurveSummariser(self.basis, seed)

    def compute_posterior(self, weights: WeightGroupPosterior) -> HrfPosterior:
        noise_sd = np.sqrt(weights.noise_variance)[:, None]
        mean = weights.mean / noise_sd
        draws = (
            mean[:, None]
            + self._summariser.standard_normal_draws @ np.linalg.cholesky(weights.covariance).T
        )
        return self._summariser.summarise_draws(draws, mean, weights.covariance, noise_sd)

    def compute_evidence_terms(self, weights: WeightGroupPosterior) -> tuple[Floats, Floats]:
        return np.zeros(len(weights.mean)), np.zeros(len(weights.mean))


def build_basis_model(name: str, seed: int) -> HrfBasisModel:
    """Return the constrained or the smooth model, or else the parametric one."""
    if name == "constrained":
        return _ConstrainedHrfModel(seed)
    return _SmoothHrfModel(seed) if name == "smooth" else _ParametricHrfModel()
