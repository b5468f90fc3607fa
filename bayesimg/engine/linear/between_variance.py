"""REML estimate and full posterior of the between-subject variance σ² of a `MixedModel`.

Every function of σ² here is analytic in u = log(1 + σ²/min v) for |Im u| < π, for any number of
rows. A few solves at Chebyshev nodes therefore interpolate it to any u, and the fine quadrature
grid that a narrow posterior needs costs one matrix product.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.polynomial import chebyshev

from bayesimg.arrays import Floats
from bayesimg.engine.linear.mixed_model import MixedModel
from bayesimg.engine.linear.scale_mixtures import ScaleMixture
from bayesimg.stats.evidence import logsumexp

# The posterior is truncated this many nats below its maximum.
_LOG_POSTERIOR_CUTOFF = 14.0
_MAX_LOG_SPAN = 100.0


@functools.cache
def _build_chebyshev_transform(node_count: int) -> Floats:
    """Return the matrix that maps values at Chebyshev nodes to series coefficients."""
    return np.linalg.inv(chebyshev.chebvander(chebyshev.chebpts2(node_count), node_count - 1))


@functools.cache
def _build_fejer_quadrature(node_count: int, fine_node_count: int) -> tuple[Floats, Floats, Floats]:
    """Return the nodes and log weights of Fejér quadrature, and the interpolation matrix."""
    angles = (np.arange(fine_node_count) + 0.5) * np.pi / fine_node_count
    even = np.arange(2, fine_node_count, 2)
    nodes, weights = np.cos(angles), 1 - np.cos(np.outer(angles, even)) @ (2 / (even**2 - 1))
    matrix = chebyshev.chebvander(nodes, node_count - 1) @ _build_chebyshev_transform(node_count)
    return nodes[:, None], np.log(weights)[:, None], matrix


@dataclass(frozen=True, eq=False)
class _VarianceAxis:
    """A voxelwise mapping from x in [-1, 1] to σ²."""

    min_variance: Floats
    log_span: Floats  # the range of u

    @classmethod
    def from_model(
        cls, model: MixedModel, max_variance: Floats, log_margin: Floats | float = 0.0
    ) -> _VarianceAxis:
        min_variance = np.minimum(model.variances.min(axis=0), model.geometric_mean_variance)
        return cls(
            min_variance,
            np.fmin(np.log1p(max_variance / min_variance) + log_margin + 0.01, _MAX_LOG_SPAN),
        )

    def compute_variance(self, x: Floats | float) -> Floats:
        return self.min_variance * np.expm1((x + 1) / 2 * self.log_span)


def _find_max_variance(model: MixedModel) -> Floats:
    return np.where(model.observed_mask, model.variances, 0).max(axis=0)


def estimate_reml_variance(model: MixedModel) -> Floats:
    """Return the σ² at the global maximum of the restricted likelihood (REML)."""
    # With S the residual sum of squares of any fit, the likelihood decreases beyond σ² = S, and
    # wherever S/σ⁴ < dof/(σ² + max v).
    sum_of_squares = np.einsum("iv,iv->v", model.values, model.values)
    half_mean_square = sum_of_squares / np.maximum(2 * model.dof, 1)
    half_width = np.sqrt(half_mean_square * (half_mean_square + 2 * _find_max_variance(model)))
    axis = _VarianceAxis.from_model(model, np.fmin(sum_of_squares, half_mean_square + half_width))
    node_count = math.ceil(4 + 1.3 * axis.log_span.max())
    terms = np.empty((2, node_count, len(axis.log_span)))
    for k, x in enumerate(chebyshev.chebpts2(node_count)):
        solution = model.solve_gls(axis.compute_variance(x))
        terms[:, k] = solution.log_determinant, np.log(solution.residual_sum_of_squares)
    return axis.compute_variance(_minimise_deviance(terms))


@functools.cache
def _build_search_grid(node_count: int) -> tuple[Floats, Floats, Floats]:
    """Return a uniform grid in x, its interpolation matrix, and the derivative transforms."""
    grid, series = np.linspace(-1, 1, 2 * node_count + 1), _build_chebyshev_transform(node_count)
    differentiation = np.vstack([chebyshev.chebder(np.eye(node_count)), np.zeros(node_count)])
    derivatives = np.array(
        [series, differentiation @ series, differentiation @ differentiation @ series]
    )
    return grid, series.T @ chebyshev.chebvander(grid, node_count - 1).T, derivatives


def _minimise_deviance(terms: Floats) -> Floats:
    """Return the x of minimum deviance, by grid search and two Newton steps.

    `terms` holds the log determinant and the log residual sum of squares, [2, node, voxel].
    """
    node_count = terms.shape[1]
    grid, interpolation, derivatives = _build_search_grid(node_count)
    x = grid[np.argmin(terms[0].T @ interpolation + np.exp(terms[1].T @ interpolation), axis=1)]
    low, high = np.maximum(x - 1 / node_count, -1), np.minimum(x + 1 / node_count, 1)
    determinant_series, residual_series = derivatives[1:] @ terms[0], derivatives @ terms[1]
    for _ in range(2):
        polynomials = chebyshev.chebvander(x, node_count - 1).T
        gradient, curvature = np.einsum("dkv,kv->dv", determinant_series, polynomials)
        log_rss, log_gradient, log_curvature = np.einsum("dkv,kv->dv", residual_series, polynomials)
        rss = np.exp(log_rss)
        curvature = np.abs(curvature + rss * (log_curvature + log_gradient**2)) + 1e-30
        x = np.clip(x - (gradient + rss * log_gradient) / curvature, low, high)
    return x


@dataclass(frozen=True, eq=False)
class BetweenVariancePosterior:
    """The posterior under the prior p(σ²) ∝ √Σw², at quadrature nodes [node, voxel]."""

    log_weights: Floats
    between_variance: Floats  # the σ² that gives a typical row its posterior mean weight
    reml_variance: Floats
    effects: Floats  # [regressor]: the posterior mean
    _mode_means: Floats  # [contrast]: the means at the REML estimate
    _mean_offsets: Floats  # [coarse node, contrast]: the means minus `_mode_means`
    _covariances: Floats  # [coarse node, contrast, contrast]
    _interpolation_matrix: Floats  # [node, coarse node]
    _total_variances: tuple[Floats, Floats]  # σ² + min v, at the coarse and the fine nodes
    _mode_total_variance: Floats

    def _interpolate_detrended(self, values: Floats, scale: Callable[[Floats], Floats]) -> Floats:
        """Interpolate `values` / `scale`, so that errors at distant nodes do not dominate."""
        coarse_scale, fine_scale = map(scale, self._total_variances)
        return self._interpolation_matrix @ (values / coarse_scale) * fine_scale

    def compute_contrast_posterior(self, row: int) -> ScaleMixture:
        """Return the posterior of the contrast with index `row`."""
        variances = np.exp(self._interpolation_matrix @ np.log(self._covariances[:, row, row]))
        shifts = self._interpolate_detrended(
            self._mean_offsets[:, row], lambda s: np.sqrt(s + self._mode_total_variance)
        )
        return ScaleMixture(self.log_weights, self._mode_means[row] + shifts, variances)

    def compute_squared_mahalanobis(self, rows: list[int]) -> Floats:
        """Return the squared Mahalanobis distance of contrasts `rows` from 0, at each node."""
        means = (self._mode_means + self._mean_offsets)[:, rows].swapaxes(0, 1)
        whitened = whiten_means(means, np.moveaxis(self._covariances[:, rows][:, :, rows], 0, 2))
        scores = self._interpolate_detrended(
            whitened, lambda s: np.sqrt(1 + self._mode_total_variance / s)
        )
        return (scores**2).sum(axis=0)


def whiten_means(means: Floats, covariances: Floats) -> Floats:
    """Whiten `means` [row, ...] by the Cholesky factor of `covariances` [row, row, ...]."""
    means, covariances = means.copy(), covariances.copy()
    for k in range(len(means)):
        multipliers = covariances[k + 1 :, k] / covariances[k, k]
        means[k + 1 :] -= multipliers * means[k]
        covariances[k + 1 :, k + 1 :] -= multipliers[:, None] * covariances[k, k + 1 :]
        means[k] /= np.sqrt(covariances[k, k])
    return means


def integrate_between_variance(
    model: MixedModel,
    contrasts: Floats,
    total_sum_of_squares: Floats,
    extra_covariance: Floats | float = 0.0,
) -> BetweenVariancePosterior:
    """Integrate the posterior of β and of its contrasts over σ².

    Parameters
    ----------
    model
        A block of voxels.
    contrasts
        Contrast weights, [contrast, regressor].
    total_sum_of_squares
        The data's sum of squares about 0, [voxel]. The nodes extend beyond it, because the far tail
        of an effect gets its mass from a σ² large enough to explain that effect.
    extra_covariance
        Added to the covariance of the contrasts, [contrast, contrast, voxel].
    """
    dof = np.maximum(model.dof, 1)
    limit = 1e10 * (total_sum_of_squares + model.geometric_mean_variance)
    max_variance = total_sum_of_squares + np.minimum(_find_max_variance(model), limit)
    axis = _VarianceAxis.from_model(model, max_variance, 2 * _LOG_POSTERIOR_CUTOFF / dof)
    node_count, voxel_count = math.ceil(5 + 1.5 * axis.log_span.max()), len(dof)
    terms = np.empty((3, node_count, voxel_count))
    effects = np.empty((node_count, *model.initial_effects.shape))
    covariances = np.empty((node_count, len(contrasts), len(contrasts), voxel_count))
    for k, x in enumerate(chebyshev.chebpts2(node_count)):
        solution = model.solve_gls(axis.compute_variance(x))
        log_prior = np.log(solution.squared_weight_sum + 1e-300) + (x + 1) * axis.log_span
        terms[:, k] = solution.log_determinant, np.log(solution.residual_sum_of_squares), log_prior
        effects[k] = solution.effects
        covariances[k] = solution.compute_contrast_covariance(contrasts) + extra_covariance
    # The node spacing is at most the posterior SD in u, which is at least √(2/dof).
    fine_node_count = max(math.pi / 2 * float((axis.log_span * np.sqrt(dof / 2)).max()), node_count)
    nodes, log_weights, interpolation = _build_fejer_quadrature(
        node_count, 8 * math.ceil(fine_node_count / 8)
    )
    log_determinant, log_rss, log_prior = interpolation @ terms
    log_weights = log_weights + (log_prior - log_determinant - np.exp(log_rss)) / 2
    log_weights -= logsumexp(log_weights)
    weights = np.exp(np.maximum(log_weights, -300))
    total_variances = (
        axis.compute_variance(chebyshev.chebpts2(node_count)[:, None]) + axis.min_variance,
        axis.compute_variance(nodes) + axis.min_variance,
    )
    offset = model.geometric_mean_variance - axis.min_variance
    between_variance = (
        1 / (weights / (total_variances[1] + offset)).sum(axis=0) - model.geometric_mean_variance
    )
    reml_variance = axis.compute_variance(_minimise_deviance(terms[:2]))
    mode_effects = model.solve_gls(reml_variance).effects
    mode_variance = reml_variance + axis.min_variance
    effects -= mode_effects
    coarse_scale, fine_scale = (np.sqrt(total + mode_variance) for total in total_variances)
    coarse_weights = interpolation.T @ (weights * fine_scale) / coarse_scale
    mean = mode_effects + np.einsum("kv,kpv->pv", coarse_weights, effects)
    moments = contrasts @ mode_effects, contrasts @ effects, covariances
    return BetweenVariancePosterior(
        log_weights,
        np.maximum(between_variance, 0),
        reml_variance,
        mean,
        *moments,
        interpolation,
        total_variances,
        mode_variance,
    )
