"""Estimate the effects under the flat and shrinkage priors."""

from dataclasses import dataclass, field

import numpy as np

from bayesimg.analyses.glm.posterior import ExplicitCovariance, ImplicitCovariance
from bayesimg.arrays import Floats
from bayesimg.engine.linear.shrinkage import (
    MultiRunRegression,
    build_tying_matrix,
    compute_shrinkage_moments,
    compute_shrinkage_posterior,
    estimate_prior_precision,
    solve_flat_prior,
)
from bayesimg.engine.posterior import Status
from bayesimg.geometry.domain import Domain
from bayesimg.parallel.runner import Runner

PRIORS = ("flat", "shrinkage", "spatial", "laplacian", "adaptive")


@dataclass(frozen=True, eq=False)
class EffectsEstimate:
    """The effects' posterior under one prior, and that prior's parameters for each effect."""

    mean: Floats
    covariance: ImplicitCovariance | ExplicitCovariance
    prior_variance: Floats | None = None
    log_evidence: Floats | None = None
    prior_parameters: dict[str, Floats] = field(default_factory=dict)
    status: Status = Status.FITTED


def _compute_variance_inflation(runs: MultiRunRegression) -> float:
    """Return the factor by which estimated weights for the runs add variance (Meier 1953)."""
    return 1 + 4 * (len(runs.fits) - 1) / runs.degrees_of_freedom.compute_effective_dof(
        np.eye(len(runs.effect_indices))
    )


def fit_flat_prior(runs: MultiRunRegression, runner: Runner) -> EffectsEstimate:
    """Estimate by generalised least squares."""
    if len(runs.fits) == 1:
        fit = runs.fits[0]
        mean = np.linalg.inv(fit.design.loadings[:, runs.effect_indices]) @ fit.coefficients
        scale = np.ones(len(runs))
    else:
        blocks = runner.map(
            lambda block_slice: solve_flat_prior(runs.compute_likelihood(block_slice)),
            runs.block_slices,
            "runs",
        )
        means, scale = map(np.concatenate, zip(*blocks, strict=True))
        mean = means.T
    precision = np.zeros(len(runs.effect_indices))
    return EffectsEstimate(
        mean, ImplicitCovariance(runs, precision, scale * _compute_variance_inflation(runs))
    )


def _fit_local_scales(
    runs: MultiRunRegression, voxels: Domain, precision: Floats, tied: int, runner: Runner
) -> tuple[Floats, Floats]:
    """Return the Student-t field's precision, [voxel, effect], and its scales' log Occam factor."""
    # Imported late, since compiled code is slow to load.
    from bayesimg.engine.fields.graph import NeighbourGraph
    from bayesimg.engine.fields.local_shrinkage import estimate_local_precision

    blocks = runner.map(
        lambda block_slice: compute_shrinkage_moments(
            runs.compute_likelihood(block_slice), precision
        ),
        runs.block_slices,
        "shrinkage",
    )
    mean, variance = (np.concatenate(arrays).T for arrays in zip(*blocks, strict=True))
    # Dividing out an effect's prior gives its data precision and its squared t statistic.
    data_fraction = np.maximum(1 - variance * precision[:, None], 1e-12)
    dof = runs.degrees_of_freedom.compute_effective_dof(np.eye(len(precision)))
    information = data_fraction / variance
    squared_scores = mean**2 / (variance * data_fraction) * max(1 - 2 / dof, 1 / 3)
    graph, tying_matrix = NeighbourGraph.from_domain(voxels), build_tying_matrix(runs, tied)
    groups = runner.map(
        lambda members: estimate_local_precision(
            information[members], squared_scores[members], precision[members][0], graph
        ),
        list(tying_matrix.T > 0),
        "local scales",
    )
    precisions, log_occam_factors = map(np.array, zip(*groups, strict=True))
    return precisions.T @ tying_matrix.T, log_occam_factors.sum(axis=0)


def fit_shrinkage_prior(
    runs: MultiRunRegression, voxels: Domain, sd: float | None, tied: int, runner: Runner
) -> EffectsEstimate:
    """Shrink towards 0, by a Gaussian of fixed `sd` or a Student-t field per `tied` effects."""
    effect_count = len(runs.effect_indices)
    precision = np.full(effect_count, sd**-2.0) if sd else estimate_prior_precision(runs, tied)
    parameters = {"sd": precision**-0.5}
    local_precision = precision
    log_occam_factor: Floats = np.zeros(len(runs))
    if not sd:
        local_precision, log_occam_factor = _fit_local_scales(runs, voxels, precision, tied, runner)
        parameters["relaxed"] = np.mean(local_precision < precision / 2, axis=0)
    voxel_precision = np.broadcast_to(local_precision, (len(runs), effect_count))
    blocks = runner.map(
        lambda block_slice: compute_shrinkage_posterior(
            runs.compute_likelihood(block_slice), voxel_precision[block_slice]
        ),
        runs.block_slices,
        "evidence",
    )
    mean, log_evidence = map(np.concatenate, zip(*blocks, strict=True))
    covariance = ImplicitCovariance(
        runs, local_precision, np.full(len(runs), _compute_variance_inflation(runs))
    )
    return EffectsEstimate(
        mean.T, covariance, 1 / precision, log_evidence + log_occam_factor, parameters
    )
