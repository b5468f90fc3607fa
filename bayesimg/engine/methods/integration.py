"""The asymptotically exact methods: grid integration and importance sampling.

Both start from a variational fit, and repeat with more points in the voxels whose error estimate
exceeds the tolerance.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.engine.forward_model.problem import VoxelBlock
from bayesimg.engine.methods.gauss_newton import find_modes
from bayesimg.engine.methods.gaussian import build_gaussian_posterior
from bayesimg.engine.methods.initialisation import initialise_by_grid_search
from bayesimg.engine.methods.quadrature import (
    QuadraturePoints,
    integrate_posterior,
    split_parameters,
)
from bayesimg.engine.posterior import Posterior, Status
from bayesimg.numerics.linalg import compute_cholesky, diagonal, matmul
from bayesimg.numerics.random_streams import draw_voxel_uniforms

MAX_GRID_DIMENSIONS = 3
# The initial points per axis, and their growth per refinement, indexed by the number of axes.
_INITIAL_GRID_POINTS = (1, 24, 24, 20)
_GRID_GROWTH_FACTORS = (1.0, 2.5, 1.7, 1.45)
_MAX_REFINEMENTS = 4
# The maximum relative difference between the sums over alternate points and over all points. The
# error of the full grid is a quarter of this where the signal has kinks, and far less elsewhere.
_GRID_TOLERANCE = 0.02
_GRID_HALF_WIDTH_SDS = 6.0
# In nats. A grid whose log evidence is this far below the free energy has missed the mode.
MAX_EVIDENCE_DEFICIT = 5.0

# The fraction of a pruned ARD parameter's posterior precision that comes from its prior is at
# least 1 / 1.1, by the floor on its prior variance.
_MIN_PRUNED_PRIOR_FRACTION = 0.9

# Generates the points of one iteration, given a block, the indices of the parameters to integrate,
# their centre and their covariance.
_PointGenerator = Callable[[VoxelBlock, list[int], Floats, Floats, int], QuadraturePoints]
# Returns the voxels whose integral over a given number of dimensions needs no refinement.
_AccuracyTest = Callable[[Posterior, int], Mask]


def _find_active_parameters(block: VoxelBlock, variational: Posterior) -> Mask:
    """Return [parameter, voxel]: the nonlinear parameters, except those of pruned terms only."""
    free = block.problem.free_parameters
    prior_fractions = block.prior_precision * diagonal(variational.fitted_covariance)
    is_retained = {
        parameter.name: prior_fractions[p] < _MIN_PRUNED_PRIOR_FRACTION
        for p, parameter in enumerate(free)
        if parameter.prior == "ard" and not np.any(parameter.mean)
    }
    is_active = np.zeros(prior_fractions.shape, bool)
    for p in split_parameters(block)[1]:
        terms = [t for t in block.problem.model.terms if free[p].name in t.arguments.values()]
        is_active[p] = not terms  # an amplitude, or the AR coefficient
        for term in terms:
            is_active[p] |= is_retained.get(term.amplitude or "", True)
    return is_active


def _integrate_adaptively(
    block: VoxelBlock, generate_points: _PointGenerator, is_accurate: _AccuracyTest
) -> tuple[Posterior, Posterior]:
    """Return the integrated posterior, and the variational posterior that initialised it."""
    modes = find_modes(initialise_by_grid_search(block))
    variational = build_gaussian_posterior(block, modes)
    block = replace(block, prior_precision=modes.prior_precision)
    patterns, pattern_indices = np.unique(
        _find_active_parameters(block, variational), axis=1, return_inverse=True
    )
    groups = [np.flatnonzero(pattern_indices.ravel() == k) for k in range(patterns.shape[1])]
    posteriors = [
        _refine_integral(
            block.take(columns),
            variational.take(columns),
            np.flatnonzero(pattern).tolist(),
            generate_points,
            is_accurate,
        )
        for columns, pattern in zip(groups, patterns.T, strict=True)
    ]
    return Posterior.concatenate(posteriors).take(np.argsort(np.concatenate(groups))), variational


def _refine_integral(
    block: VoxelBlock,
    variational: Posterior,
    nonlinear: list[int],
    generate_points: _PointGenerator,
    is_accurate: _AccuracyTest,
) -> Posterior:
    """Integrate over the parameters at `nonlinear`, with more points until accurate."""
    submatrix = np.ix_(nonlinear, nonlinear)
    guess, covariance = variational, variational.fitted_covariance[submatrix]
    pending = np.arange(len(block.pure_error_squares))
    for iteration in range(_MAX_REFINEMENTS):
        estimate = integrate_posterior(
            block,
            guess,
            generate_points(block, nonlinear, guess.fitted_mean[nonlinear], covariance, iteration),
        )
        inaccurate = np.flatnonzero(~is_accurate(estimate, len(nonlinear)))
        estimate.status[inaccurate] = Status.UNCONVERGED
        if iteration == 0:
            result = estimate
        else:
            result.update_voxels(pending, estimate)
        if not len(inaccurate):
            break
        # Where one point has all the weight, the previous covariance is the only available scale.
        covariance = (estimate.fitted_covariance[submatrix] + 0.05 * covariance)[..., inaccurate]
        pending = pending[inaccurate]
        block = block.take(inaccurate)
        guess = estimate.take(inaccurate)
    return result


def fit_by_grid(block: VoxelBlock, points_per_axis: int | None = None) -> Posterior:
    """Integrate on a grid that is fine near the posterior mode and spans the prior.

    `points_per_axis` is the initial number of points for each nonlinear parameter.
    """

    def generate_points(
        block: VoxelBlock, nonlinear: list[int], centre: Floats, covariance: Floats, iteration: int
    ) -> QuadraturePoints:
        axis_count = len(nonlinear)
        point_count = 2 * round(
            (points_per_axis or _INITIAL_GRID_POINTS[axis_count])
            * _GRID_GROWTH_FACTORS[axis_count] ** iteration
            / 2
        )
        index = np.array(
            list(itertools.product(range(point_count), repeat=axis_count)), dtype=float
        )
        _, whitening = compute_cholesky(covariance)
        prior_variance = 1 / block.prior_precision[nonlinear]
        half_width = _GRID_HALF_WIDTH_SDS * np.sqrt(matmul(whitening**2, prior_variance))
        half_width += np.abs(matmul(whitening, block.prior_mean[nonlinear] - centre))
        half_width = np.maximum(half_width, _GRID_HALF_WIDTH_SDS)
        return QuadraturePoints(
            nonlinear,
            (index + 0.5) / point_count,
            1 - 2 * (index % 2),
            centre,
            covariance,
            half_width,
            is_grid=True,
        )

    def is_accurate(estimate: Posterior, _axis_count: int) -> Mask:
        return estimate.diagnostics["imbalance"] < _GRID_TOLERANCE

    result, variational = _integrate_adaptively(block, generate_points, is_accurate)
    missed_mode = result.log_evidence < variational.log_evidence - MAX_EVIDENCE_DEFICIT
    result.status[missed_mode] = Status.UNCONVERGED
    return replace(result, diagnostics={"grid_error": result.diagnostics["imbalance"]})


def _generate_kronecker_points(point_count: int, dimensions: int) -> Floats:
    """Return a low-discrepancy sequence in the unit cube, from the generalised golden ratio."""
    if dimensions == 1:
        return np.linspace(0, 1, point_count, endpoint=False)[:, None]
    ratio = 2.0
    for _ in range(60):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    return np.outer(np.arange(float(point_count)), ratio ** -np.arange(1.0, dimensions + 1)) % 1


def fit_by_importance_sampling(
    block: VoxelBlock, seed: int, sample_count: int | None = None
) -> Posterior:
    """Importance-sample from a Student's t proposal at the VB fit, and report the error of VB.

    The points are a lattice with a random shift for each voxel, so the evidence is unbiased.
    """

    def get_initial_count(axis_count: int) -> int:
        return (sample_count or min(64 << 2 * (axis_count - 1), 4096)) if axis_count else 1

    def generate_points(
        block: VoxelBlock, nonlinear: list[int], centre: Floats, covariance: Floats, iteration: int
    ) -> QuadraturePoints:
        axis_count = len(nonlinear)
        point_count = get_initial_count(axis_count) * 2**iteration
        shifts = draw_voxel_uniforms(seed, block.voxel_ids, _MAX_REFINEMENTS * axis_count)
        shift = shifts[iteration * axis_count :][:axis_count]
        return QuadraturePoints(
            nonlinear,
            _generate_kronecker_points(point_count, axis_count),
            np.zeros((point_count, 0)),
            centre,
            covariance,
            shift,
            is_grid=False,
        )

    def is_accurate(estimate: Posterior, axis_count: int) -> Mask:
        # For a Gaussian posterior, the proposal is 85% efficient along each axis.
        return (
            estimate.diagnostics["effective_samples"]
            > get_initial_count(axis_count) * max(0.7**axis_count, 0.05) - 0.5
        )

    result, variational = _integrate_adaptively(block, generate_points, is_accurate)
    variance = diagonal(result.fitted_covariance)
    vb_variance = diagonal(variational.fitted_covariance)
    error = np.abs(variational.fitted_mean - result.fitted_mean) / np.sqrt(variance)
    diagnostics = {
        "effective_samples": result.diagnostics["effective_samples"],
        "vb_evidence_gap": result.log_evidence - variational.log_evidence,
        "vb_mean_error": error.max(axis=0),
        "vb_sd_ratio": np.sqrt(vb_variance / variance).min(axis=0),
    }
    return replace(result, diagnostics=diagnostics)
