"""Initial values of the chains: a tensor fit, then nonlinear fits with one more fibre each."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.forward_model.noise import VoxelNoiseModel
from bayesimg.engine.forward_model.problem import InferenceProblem, VoxelBlock
from bayesimg.engine.methods.gauss_newton import find_modes
from bayesimg.models.ball_and_sticks import (
    BallAndSticksVariant,
    build_ball_and_sticks,
    compute_apparent_diffusivity,
    select_diffusivity_cv_sd,
)
from bayesimg.models.diffusion import build_unconstrained_sticks
from bayesimg.models.fibre_prior import (
    MAX_DIFFUSIVITY,
    MIN_DIFFUSIVITY_CV,
    MIN_VOLUME_FRACTION,
    TissuePrior,
)

MAX_ITERATIONS = 5
# Fibres under 30° apart start as one, which the sampler may split.
MAX_CROSSING_COSINE = np.cos(np.radians(30))


def _select_diffusivity_cv(gradients: Gradients, variant: BallAndSticksVariant) -> float:
    return (
        MIN_DIFFUSIVITY_CV
        if variant.model == 1
        else select_diffusivity_cv_sd(gradients.scaled_vectors) / 2
    )


def _fit_tensor(gradients: Gradients, series: Floats) -> tuple[Floats, Floats]:
    """Return the largest and mean diffusivity, and the axes [rank, xyz, voxel], largest first."""
    floor = 0.01 * np.abs(series).max(axis=0)
    coefficients = np.linalg.pinv(gradients.build_tensor_design()) @ np.log(
        np.maximum(series, floor)
    )
    tensors = np.zeros((series.shape[1], 3, 3))
    tensors[:, *np.triu_indices(3)] = coefficients[1:].T
    values, vectors = np.linalg.eigh(tensors, UPLO="U")
    return np.clip([values[:, 2], values.mean(axis=1)], 1e-5, MAX_DIFFUSIVITY), vectors.T[::-1]


def _fit_sticks(
    model: Model, series: Floats, data_scale: float, d: Floats, axes: Floats
) -> tuple[Floats, Floats]:
    """Run Gauss-Newton from `d` and `axes`; return the parameters and the log likelihood."""
    voxel_count = len(d)
    sticks = np.concatenate([np.zeros((len(axes), 1, voxel_count)), axes], axis=1).reshape(
        -1, voxel_count
    )
    initial_values = np.vstack([np.log(d), np.zeros(voxel_count), sticks])
    model, noise = model.resolve_relative_priors(data_scale), VoxelNoiseModel()
    problem = InferenceProblem.from_model(model, noise, len(series), data_scale)
    block = VoxelBlock.from_series(
        problem, series, noise, np.arange(voxel_count), np.empty((0, voxel_count)), initial_values
    )
    modes = find_modes(block, max_iterations=MAX_ITERATIONS, tolerance=0.1)
    return modes.location, block.compute_log_likelihood(modes.residual_sum_of_squares)


def _split_dominant_fibre(axes: Floats, second: Floats) -> Floats:
    """Add a fibre by splitting the first, since a crossing resembles one fibre on its bisector.

    A single fibre splits towards the tensor's `second` axis, and one of two out of their plane.
    """
    split_direction = second if len(axes) == 1 else np.cross(axes[0], axes[1], axis=0)
    split_direction = split_direction / np.maximum(np.linalg.norm(split_direction, axis=0), 1e-9)
    return np.array(
        [0.91 * axes[0] - 0.42 * split_direction, 0.71 * (axes[0] + split_direction), *axes[1:]]
    )


def _estimate_initial_values(
    gradients: Gradients,
    variant: BallAndSticksVariant,
    smooth_models: list[Model],
    series: Floats,
    data_scale: float,
) -> dict[str, ArrayLike]:
    """Return the parameters of whichever of `smooth_models` best fits each voxel of `series`."""
    (d, mean_d), (first, second, third) = _fit_tensor(gradients, series)
    voxel_count = len(d)
    directions, fractions = np.array([first, second, third]), np.zeros((3, voxel_count))
    s0, best_score = np.abs(series).max(axis=0), np.full(voxel_count, -np.inf)
    axes = first[None]
    for fibre_count, model in enumerate(smooth_models, 1):
        # Three fibres give a nearly isotropic signal, whose tensor underestimates d.
        parameters, score = _fit_sticks(
            model, series, data_scale, np.maximum(d, 2.5 * mean_d * (fibre_count == 3)), axes
        )
        sticks = parameters[2:].reshape(fibre_count, 4, voxel_count)
        amplitudes, axes = (
            sticks[:, 0],
            sticks[:, 1:] / np.linalg.norm(sticks[:, 1:], axis=1, keepdims=True),
        )
        total = parameters[1] + amplitudes.sum(axis=0)
        score -= 1.5 * fibre_count * np.log(len(series))  # BIC, with three parameters per fibre
        is_better = (
            (score > best_score)
            & (total > 0)
            & ((fibre_count == 1) | (amplitudes > MIN_VOLUME_FRACTION * total).all(axis=0))
        )
        for axis_a, axis_b in itertools.combinations(axes, 2):
            is_better &= np.abs(np.sum(axis_a * axis_b, axis=0)) < MAX_CROSSING_COSINE
        order = np.argsort(-amplitudes, axis=0)
        np.copyto(
            fractions[:fibre_count],
            np.take_along_axis(amplitudes, order, 0) / total,
            where=is_better,
        )
        np.copyto(
            directions[:fibre_count], np.take_along_axis(axes, order[:, None], 0), where=is_better
        )
        for current, candidate in ((best_score, score), (s0, total), (d, np.exp(parameters[0]))):
            np.copyto(current, candidate, where=is_better)
        axes = _split_dominant_fibre(np.take_along_axis(axes, order[:, None], 0), second)

    d = np.clip(d, 1e-6, 0.98 * MAX_DIFFUSIVITY)
    diffusivity_cv, fractions = _select_diffusivity_cv(gradients, variant), np.maximum(fractions, 0)
    fractions *= 0.85 / np.maximum(fractions.sum(axis=0), 0.85)
    values: dict[str, ArrayLike] = {
        "S0": s0,
        "apparent": d
        if variant.model == 1
        else compute_apparent_diffusivity(d, diffusivity_cv, gradients.scaled_vectors),
        "spread": diffusivity_cv,
        "R": variant.ratio[0],
        # An absent f0 is slow to appear, since the diffusivity must change with it.
        "latent0": 0.08,
    }
    for fibre, fraction in enumerate(fractions, 1):
        values[f"latent{fibre}"] = np.maximum(fraction, MIN_VOLUME_FRACTION / 2)
    values |= {f"{axis}{k + 1}": directions[k, i] for k in range(3) for i, axis in enumerate("xyz")}
    return values


def build_fibre_model(
    gradients: Gradients,
    variant: BallAndSticksVariant,
    coil: Floats | None = None,
    prior: TissuePrior | None = None,
) -> Model:
    """Return the ball-and-sticks model with its initialiser, which `analyses.fit.fit` accepts.

    `coil` is as for `fibres`. Only `fibres` estimates the `prior` from the data, and
    matches the labels of the sticks between draws.
    """
    diffusivity_cv = _select_diffusivity_cv(gradients, variant)
    smooth_models = [
        build_unconstrained_sticks(gradients.scaled_vectors, fibre_count, diffusivity_cv)
        for fibre_count in range(1, variant.fibres + 1)
    ]
    return replace(
        build_ball_and_sticks(gradients.scaled_vectors, variant, coil, prior),
        initialise=partial(_estimate_initial_values, gradients, variant, smooth_models),
    )
