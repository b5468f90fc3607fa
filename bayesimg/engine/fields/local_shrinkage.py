"""The Student-t field of order 0, which shrinks each voxel towards 0 by a local prior variance."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.fields.graph import NeighbourGraph
from bayesimg.engine.fields.scale_mixture import WindowSums, has_converged_scales

_MAX_ITERATIONS = 40


def estimate_local_precision(
    information: Floats, squared_scores: Floats, initial_precision: float, graph: NeighbourGraph
) -> tuple[Floats, Floats]:
    """Estimate the prior precision of maps that share one field of scales.

    Parameters
    ----------
    information : ndarray, shape (map, voxel)
        The precision of each value's likelihood.
    squared_scores : ndarray, shape (map, voxel)
        Each squared maximum-likelihood estimate, times `information`.
    initial_precision : float
        The estimated precision of a Gaussian prior.
    graph : NeighbourGraph
        The adjacency that defines the windows of the scales.

    Returns
    -------
    precision, log_occam_factor : ndarray, shape (voxel,)
        The prior precision, and the scales' term of the log evidence.
    """
    # A smaller prior variance than its standard error cannot be distinguished from 0.
    max_precision = max(np.median(information) * np.sqrt(len(graph) / 2), initial_precision)
    precision = np.full(len(graph), initial_precision)
    for _ in range(_MAX_ITERATIONS):
        fractions = information / (information + precision)
        squared_means = fractions**2 * squared_scores / information
        sums = WindowSums.from_voxels(graph, fractions.sum(axis=0), squared_means.sum(axis=0))
        mean_precision = min(sums.estimate_precision(), max_precision)
        scales = sums.compute_scales(mean_precision)
        previous, precision = precision, mean_precision * scales
        if has_converged_scales(previous, precision):
            break
    data_fraction = np.average(fractions, axis=0, weights=fractions)
    return precision, sums.compute_log_occam_factor(scales, data_fraction)
