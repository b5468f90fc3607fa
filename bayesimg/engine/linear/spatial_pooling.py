"""Spatial pooling of noisy maps, with weights that minimise the estimated error."""

import itertools
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.geometry.domain import Domain

# The SDs of the smoothing kernels, in voxels.
_SMOOTHING_SDS = (1.0, 2.5)
# The component variances of the z scores: the null, then increasing effect sizes.
_COMPONENT_VARIANCES = np.array([1, 5, 25, 125, 2500])[:, None]
_EM_ITERATION_COUNT = 50


@dataclass(frozen=True, eq=False)
class PooledMaps:
    """Pooled maps, with error terms relative to the sampling variance of one voxel."""

    maps: Floats
    relative_error_variance: float  # the remaining mean squared error
    leverage: float  # the weight of a voxel's own noise in its pooled value


def _build_smoothing_stack(maps: Floats, voxels: Domain) -> Floats:
    """Return the demeaned maps and their smoothed versions, as [kernel, map, voxel]."""
    centred = maps - maps.mean(axis=1, keepdims=True)
    kernel_sds = _SMOOTHING_SDS if voxels.has_neighbours else ()
    return np.array([centred, *(voxels.smooth_maps(centred, sd) for sd in kernel_sds)])


def _solve_simplex_quadratic(gram: Floats, linear_term: Floats) -> Floats:
    """Minimise w'Gw - 2 b'w subject to w ≥ 0 and Σw ≤ 1, where b is `linear_term`.

    Every face of the simplex is solved exactly, because a discontinuity in the weights would shift
    the evidence of every voxel.
    """
    vertices, candidates = np.eye(len(linear_term) + 1, len(linear_term), -1), []
    for vertex_count in range(1, len(vertices) + 1):
        for face in map(np.array, itertools.combinations(vertices, vertex_count)):
            edges = face[1:] - face[0]
            gradient = edges @ (linear_term - gram @ face[0])
            coordinates = np.linalg.lstsq(edges @ gram @ edges.T, gradient)[0]
            if (coordinates >= 0).all() and coordinates.sum() <= 1:
                candidates.append(face[0] + coordinates @ edges)
    return min(candidates, key=lambda weights: weights @ (gram @ weights - 2 * linear_term))


def pool_spatially(maps: Floats, noise_draw: Floats, voxels: Domain) -> PooledMaps:
    """Mix each voxel with local and global means, to minimise the error of the maps' sum.

    `noise_draw` is one draw of that sum's sampling error, and so has its spatial correlation. It
    makes Stein's (1981) risk estimate unbiased for any mixing weights.
    """
    stack = _build_smoothing_stack(np.vstack([maps, noise_draw]), voxels)
    totals, noises = stack[:, :-1].sum(axis=1), stack[:, -1]
    weights = _solve_simplex_quadratic(totals @ totals.T, totals @ totals[0] - noises @ noise_draw)
    pooled_noise = weights @ noises + noise_draw.mean()
    noise_power = noise_draw @ noise_draw + 1e-300
    error = (
        np.sum((weights @ totals - totals[0]) ** 2) + 2 * pooled_noise @ noise_draw - noise_power
    )
    return PooledMaps(
        maps.mean(axis=1, keepdims=True) + np.tensordot(weights, stack[:, :-1], 1),
        float(min(max(error, pooled_noise @ pooled_noise) / noise_power, 1.0)),
        float(pooled_noise @ noise_draw / noise_power),
    )


def estimate_noise_magnitude(z_scores: Floats) -> Floats:
    """Return the posterior root mean square of the standard normal noise in each z score.

    The distribution of effect sizes is estimated from all the scores by EM.
    """
    grid = np.linspace(0, 30, 601)
    bins = np.minimum(np.abs(z_scores) / grid[1] + 0.5, len(grid) - 1).astype(np.intp)
    counts = np.bincount(bins, minlength=len(grid))
    densities = np.exp(-(grid**2) / _COMPONENT_VARIANCES / 2) / np.sqrt(_COMPONENT_VARIANCES)
    mixing_weights = _COMPONENT_VARIANCES**-2.0
    for _ in range(_EM_ITERATION_COUNT):
        responsibilities = mixing_weights * densities / np.sum(mixing_weights * densities, axis=0)
        mixing_weights = responsibilities @ counts[:, None] / len(z_scores) + 1e-9
    mean_squares = np.sum(
        responsibilities * ((grid / _COMPONENT_VARIANCES) ** 2 + 1 - 1 / _COMPONENT_VARIANCES),
        axis=0,
    )
    return np.interp(np.abs(z_scores), grid, np.sqrt(mean_squares))
