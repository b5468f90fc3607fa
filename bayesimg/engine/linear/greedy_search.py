"""Regression with nested variance components, selected by greedy search (Friston et al. 2008).

All weights share the first component. Each further component adds variance to half of the previous
subset: the weights with the largest posterior means.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import blas, lapack

from bayesimg.arrays import Floats, Mask

# These values are relative to the variance of the target.
_MIN_NOISE_VARIANCE = math.exp(-2)
_PRIOR_MEAN, _PRIOR_VARIANCE = -4.0, 16.0
_MIN_SEARCH_STEPS = 8
_MAX_ITERATIONS = 32
_TOLERANCE = 0.01
_INITIAL_LOG_STEP_TIME = 4.0
# Above this ratio of weights to rows, the dual (row by row) system is faster.
_DUAL_FORM_RATIO = 2.0


def _invert_cholesky_factor(columns: Floats, noise_variance: float) -> tuple[Floats, float]:
    """Return the inverse Cholesky factor of CC' + noise, and that matrix's log determinant."""
    covariance = blas.dsyrk(1.0, columns, lower=True)
    covariance.flat[:: len(covariance) + 1] += noise_variance
    cholesky_factor, _ = lapack.dpotrf(covariance, lower=True, overwrite_a=True)
    log_determinant = 2 * np.log(np.diag(cholesky_factor)).sum()
    return lapack.dtrtri(cholesky_factor, lower=True, overwrite_c=True)[0], log_determinant


@dataclass(frozen=True, eq=False)
class GreedySearchFit:
    """The step of a greedy search with the highest evidence."""

    mean: Floats
    prior_variance: Floats  # [weight]
    noise_variance: float
    design: Floats  # rotated to the minimum number of rows
    subset_sizes: list[int]
    log_evidence: list[float]  # [step]
    null_log_evidence: float

    def compute_contrast_variance(self, contrasts: Any) -> Floats:
        """Return the posterior variances of `contrasts`, [contrast, weight], dense or sparse."""
        inverse, _ = _invert_cholesky_factor(
            self.design * np.sqrt(self.prior_variance), self.noise_variance
        )
        reduction = contrasts @ (inverse @ self.design * self.prior_variance).T
        return np.maximum(contrasts**2 @ self.prior_variance - np.sum(reduction**2, axis=1), 0)


class _CovarianceSolution(NamedTuple):
    """Terms of the likelihood, for target covariance C and a subset's component V."""

    precision_weighted_target: Floats  # C⁻¹ y
    log_determinant: float
    traces: Floats  # of C⁻¹ V
    pairwise_traces: Floats  # the traces of C⁻¹ V C⁻¹ V, for each pair


@dataclass(frozen=True, eq=False)
class _LikelihoodDerivatives:
    """The log likelihood and its derivatives with respect to the log variances."""

    log_likelihood: float
    gradient: Floats
    information: Floats
    mean_over_prior_variance: Floats  # [weight]


class _NestedSubsetRegression:
    """The regression projected onto the column space of the design.

    The orthogonal complement contains only noise. The weights are ordered so that each subset is a
    prefix.
    """

    def __init__(self, design: Floats, target: Floats, dof: int) -> None:
        self.dof, self.scale = dof, math.sqrt(target @ target / dof)
        target = target / self.scale
        if design.shape[1] < len(design):
            rotated = np.asarray(np.linalg.qr(np.column_stack([design, target]), "r"))
            design, target = rotated[:-1, :-1], rotated[:-1, -1]
        self.design, self.target = np.array(design, order="F"), target
        self.order = np.arange(design.shape[1])
        self.subset_sizes: list[int] = []
        self._column_factor_cache: dict[tuple[int, int], Floats] = {}
        self._gram = np.empty((0, 0))  # of the leading columns; cached during one fit
        # [subset, weight]: the variance per weight that adds 1 to the target's variance.
        self.component_variances = np.empty((0, design.shape[1]))

    def add_component(self, size: int) -> None:
        """Add a component for the first `size` weights."""
        subset_mask = np.arange(len(self.order)) < size
        power = np.einsum("ij,ij->", self.design[:, :size], self.design[:, :size]) / self.dof
        self.subset_sizes.append(size)
        self.component_variances = np.vstack(
            [self.component_variances, subset_mask / max(power, 1e-300)]
        )

    def sort_last_subset(self, keys: Floats) -> None:
        """Sort the weights of the last subset by descending key."""
        permutation = np.argsort(-keys[: self.subset_sizes[-1]], kind="stable")
        self.order[: len(permutation)] = self.order[permutation]
        self.design[:, : len(permutation)] = self.design[:, permutation]
        self._gram = np.empty((0, 0))

    def _solve_primal(self, priors: Floats, noise_variance: float) -> _CovarianceSolution:
        """Solve in weight space. `priors` holds the prior variances, [subset, weight]."""
        weight_count, total_variance = priors.shape[1], priors.sum(axis=0)
        columns, scales = self.design[:, :weight_count], np.sqrt(total_variance / noise_variance)
        if len(self._gram) < weight_count:
            self._gram = columns.T @ columns
        matrix = self._gram[:weight_count, :weight_count] * scales
        matrix *= scales[:, None]
        matrix.flat[:: weight_count + 1] += 1
        cholesky_factor, _ = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        log_determinant = 2 * np.log(np.diag(cholesky_factor)).sum()
        log_determinant += len(columns) * math.log(noise_variance)
        weights = (
            scales * lapack.dpotrs(cholesky_factor, scales * (self.target @ columns), lower=True)[0]
        )
        inverse, _ = lapack.dpotri(cholesky_factor, lower=True, overwrite_c=True)
        determinacy, fractions = 1 - np.diag(inverse), priors / total_variance
        inverse *= inverse
        inverse.flat[:: weight_count + 1] = determinacy**2 / 2
        half_traces = fractions @ inverse @ fractions.T
        residuals = self.target - columns @ weights
        return _CovarianceSolution(
            residuals / noise_variance,
            log_determinant,
            fractions @ determinacy,
            half_traces + half_traces.T,
        )

    def _get_column_factor(self, low: int, high: int) -> Floats:
        """Return a minimal F with FF' = XX', where X is design columns `low` to `high`.

        Sorting moves no weight across a subset boundary, so F is valid for the whole search.
        """
        if (low, high) not in self._column_factor_cache:
            columns = self.design[:, low:high]
            is_wide = high - low > len(columns)
            self._column_factor_cache[low, high] = (
                np.array(np.linalg.qr(columns.T, "r")).T if is_wide else columns.copy()
            )
        return self._column_factor_cache[low, high]

    def _solve_dual(self, priors: Floats, noise_variance: float) -> _CovarianceSolution:
        """Solve in row space, which is faster when there are far fewer rows than weights."""
        # Between consecutive subset sizes, all weights have the same variances.
        edges = [0, *sorted({size for size in self.subset_sizes if size <= priors.shape[1]})]
        group_variances = priors[:, edges[:-1]]
        factors = [*itertools.starmap(self._get_column_factor, itertools.pairwise(edges))]
        columns = np.vstack([factor.T for factor in factors]).T
        widths = [factor.shape[1] for factor in factors]
        scales = np.repeat(np.sqrt(group_variances.sum(axis=0)), widths)
        inverse, log_determinant = _invert_cholesky_factor(columns * scales, noise_variance)
        whitened = blas.dtrmm(1.0, inverse, columns, lower=True, overwrite_b=True)
        groups = np.split(whitened, np.cumsum(widths[:-1], dtype=int), axis=1)
        products = np.array([(group @ group.T).ravel() for group in groups])
        return _CovarianceSolution(
            inverse @ self.target @ inverse,
            log_determinant,
            group_variances @ products[:, :: len(columns) + 1].sum(axis=1),
            group_variances @ (products @ products.T) @ group_variances.T,
        )

    def evaluate_likelihood(self, log_variances: Floats, active: Mask) -> _LikelihoodDerivatives:
        """Evaluate the likelihood with only the `active` components. Component 0 is noise."""
        variances, row_count = np.exp(log_variances) * active, len(self.target)
        noise_variance = _MIN_NOISE_VARIANCE + variances[0]
        priors = variances[1:, None] * self.component_variances
        if weight_count := max(itertools.compress(self.subset_sizes, active[1:]), default=0):
            use_primal = weight_count < _DUAL_FORM_RATIO * row_count
            solve = self._solve_primal if use_primal else self._solve_dual
            weighted_target, log_determinant, traces, pairwise_traces = solve(
                priors[:, :weight_count], noise_variance
            )
        else:
            weighted_target = self.target / noise_variance
            log_determinant = row_count * math.log(noise_variance)
            traces, pairwise_traces = np.zeros(len(priors)), np.zeros((len(priors), len(priors)))
        projections = weighted_target @ self.design
        quadratic_forms = priors @ projections**2
        chi_squared = (
            weighted_target @ self.target + (self.dof - self.target @ self.target) / noise_variance
        )
        full_log_determinant = (self.dof - row_count) * math.log(noise_variance) + log_determinant

        # The noise and subset components sum to C, so the noise terms follow by subtraction.
        noise_fraction, noise_trace = variances[0] / noise_variance, self.dof - traces.sum()
        cross_traces = traces - pairwise_traces.sum(axis=0)
        information = np.empty((len(log_variances), len(log_variances)))
        information[1:, 1:] = pairwise_traces
        information[0] = information[:, 0] = (
            noise_fraction
            * np.r_[noise_fraction * (noise_trace - cross_traces.sum()), cross_traces]
        )
        noise_gradient = noise_fraction * (chi_squared - quadratic_forms.sum() - noise_trace)
        gradient = np.r_[noise_gradient, quadratic_forms - traces]
        log_normaliser = self.dof * math.log(2 * math.pi * self.scale**2)
        return _LikelihoodDerivatives(
            -(chi_squared + full_log_determinant + log_normaliser) / 2,
            gradient / 2,
            information / 2,
            projections,
        )

    def fit(self) -> tuple[float, Floats, _LikelihoodDerivatives]:
        """Return the log evidence, log variances and final derivatives, by Fisher scoring.

        Each step integrates the gradient flow for a time that increases while the predicted
        improvement decreases. A component below its prior mean is deactivated.
        """
        log_variances = np.zeros(len(self.subset_sizes) + 1)
        log_step_time, improvement = _INITIAL_LOG_STEP_TIME, math.inf
        for _ in range(_MAX_ITERATIONS):
            active, offset = log_variances > _PRIOR_MEAN, log_variances - _PRIOR_MEAN
            derivatives = self.evaluate_likelihood(log_variances, active)
            curvature = derivatives.information[np.ix_(active, active)]
            eigenvalues, eigenvectors = np.linalg.eigh(
                curvature + np.eye(active.sum()) / _PRIOR_VARIANCE
            )
            gradient = (derivatives.gradient - offset / _PRIOR_VARIANCE)[active]
            step_time = math.exp(
                log_step_time - (np.log(eigenvalues).mean() if len(eigenvalues) > 1 else 0)
            )
            step_sizes = -np.expm1(-step_time * eigenvalues) / eigenvalues
            step = eigenvectors @ (step_sizes * (gradient @ eigenvectors))
            log_variances[active] += step
            log_step_time += -1 if gradient @ step > improvement else 1 / 8
            if (improvement := float(gradient @ step)) < _TOLERANCE:
                break
        complexity = offset @ offset / _PRIOR_VARIANCE + np.log(_PRIOR_VARIANCE * eigenvalues).sum()
        return float(derivatives.log_likelihood - complexity / 2), log_variances, derivatives


def run_greedy_search(design: Floats, target: Floats, dof: int) -> GreedySearchFit:
    """Regress `target` on `design`, [row, weight], with `dof` left after confound removal."""
    null_log_evidence, *_ = _NestedSubsetRegression(np.zeros((len(target), 1)), target, dof).fit()
    regression, subset_size = _NestedSubsetRegression(design, target, dof), design.shape[1]
    scale = regression.scale
    log_evidences: list[float] = []
    for _ in range(max(_MIN_SEARCH_STEPS, math.ceil(math.log2(subset_size)))):
        regression.add_component(subset_size)
        log_evidence, log_variances, derivatives = regression.fit()
        log_evidences.append(log_evidence)
        prior = np.exp(log_variances[1:]) @ regression.component_variances
        if log_evidence == max(log_evidences):
            inverse_order = np.argsort(regression.order)
            best_fit = GreedySearchFit(
                mean=scale * (prior * derivatives.mean_over_prior_variance)[inverse_order],
                prior_variance=scale**2 * prior[inverse_order],
                noise_variance=scale**2 * (_MIN_NOISE_VARIANCE + math.exp(log_variances[0])),
                design=regression.design[:, inverse_order],
                subset_sizes=list(regression.subset_sizes),
                log_evidence=log_evidences,
                null_log_evidence=null_log_evidence,
            )
        regression.sort_last_subset(np.abs(prior * derivatives.mean_over_prior_variance))
        if (subset_size := (subset_size + 1) // 2) < 2:
            break
    return best_fit
