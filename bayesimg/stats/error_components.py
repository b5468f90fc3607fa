"""Error components: a few maps whose outer products sum to the covariance of a map's errors.

For components e[k, v], the sampling variance of a weighted mean w'x is estimated by the sum over k
of (w'e[k])², whatever the dependence between voxels. Each component is the estimate's linear
response to a group of residuals, as in a cluster-robust covariance (Liang and Zeger 1986).
"""

import numpy as np

from bayesimg.arrays import Floats, Integers

MAX_COMPONENT_COUNT = 24
# The residual of an observation with a higher leverage does not show its error.
MAX_LEVERAGE = 0.9
_MAX_SAMPLE_SIZE = 4000


def build_folding_matrix(observation_count: int) -> Floats:
    """Return the matrix [component, observation] that sums independent errors into components.

    Fixed pseudo-random signs cancel the negative correlations between residuals.
    """
    indices = np.arange(observation_count)
    matrix = np.zeros((min(observation_count, MAX_COMPONENT_COUNT), observation_count), np.float32)
    matrix[indices % len(matrix), indices] = np.random.default_rng(0).choice([-1, 1], len(indices))
    return matrix


def build_replicate_matrix(measurement_indices: Integers) -> Floats:
    """Return the matrix [component, volume] that sums consecutive repeats of every measurement.

    It is scaled for residuals about each measurement's mean. With one repeat it has one row.
    """
    repeat_counts = np.bincount(measurement_indices)
    count = min(int(repeat_counts.min()), MAX_COMPONENT_COUNT)
    groups = np.empty(len(measurement_indices), int)
    for measurement, repeat_count in enumerate(repeat_counts):
        groups[measurement_indices == measurement] = np.arange(repeat_count) * count // repeat_count
    indicators = np.arange(count)[:, None] == groups
    return (indicators * np.sqrt(count / max(count - 1, 1))).astype(np.float32)


def select_by_weight(weights: Floats, count: int) -> tuple[Integers, Floats]:
    """Sample up to `count` indices systematically, in proportion to `weights` (Madow 1949).

    Returns the indices and their inclusion probabilities.
    """
    probabilities = (weights > 0).astype(float)
    is_certain = np.zeros(len(weights), bool)
    while np.count_nonzero(weights) > count:
        factor = (count - is_certain.sum()) / weights[~is_certain].sum()
        probabilities = np.where(is_certain, 1, factor * weights)
        if not (is_new := probabilities > 1).any():
            break
        is_certain |= is_new
    indices = np.flatnonzero(np.diff(np.floor(np.cumsum(probabilities) + 0.5), prepend=0))
    return indices, probabilities[indices]


def estimate_component_dof(components: Floats) -> float:
    """Return the degrees of freedom of a variance from [component, voxel] (Satterthwaite 1946)."""
    sample = components[:, :: components.shape[1] // _MAX_SAMPLE_SIZE + 1].astype(float)
    norms = np.linalg.norm(sample, axis=0)
    sample = sample[:, norms > 0] / norms[norms > 0]
    if (voxel_count := sample.shape[1]) < 2:
        return 0.0
    # Omitting each voxel's product with itself makes the trace of the square unbiased.
    trace = (np.sum((sample @ sample.T) ** 2) - voxel_count) / (voxel_count * (voxel_count - 1))
    return float(1 / max(trace, 1 / len(components)))
