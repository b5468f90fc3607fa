"""Gaussian scale mixtures: sums, tail probabilities and moment-matched t distributions."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import kernel
from bayesimg.numerics.tail_probabilities import f_to_z, log_tail_to_z
from bayesimg.stats.evidence import logsumexp

# Terms this many nats below the largest are omitted from a sum.
_LOG_WEIGHT_CUTOFF = 16.0
_MAX_DOF = 1e6


def _compute_log_expectation(
    log_weights: Floats, compute_log_probability: Callable[..., Floats], *nodes: Floats
) -> Floats:
    """Return the log mean of an expensive probability, skipping nodes of negligible weight."""
    mode_index = log_weights.argmax(axis=0), np.arange(log_weights.shape[1])
    log_probability = compute_log_probability(*(values[mode_index] for values in nodes))
    floor = log_weights[mode_index] + log_probability
    relevant_mask = ~(log_weights < floor - _LOG_WEIGHT_CUTOFF)
    terms = np.full_like(log_weights, -np.inf)
    log_probability = compute_log_probability(*(values[relevant_mask] for values in nodes))
    terms[relevant_mask] = log_weights[relevant_mask] + log_probability
    return logsumexp(terms)


@kernel
def _convolve_mixtures(
    left: Floats, right: Floats, floors: Floats, limits: Floats, bins: Floats
) -> None:
    """Convolve two mixtures, each [voxel, node, (log weight, mean, variance)].

    Node pairs of similar variance share one of `bins` [voxel, bin], which holds the maximum log
    weight and, relative to it, the sums of the weights and of the first and second moments.
    """
    voxel_count, bin_count, _ = bins.shape
    for k in range(voxel_count):
        low, high = limits[0, k], limits[1, k]
        for i in range(left.shape[1]):
            for j in range(right.shape[1] if left[k, i, 0] >= floors[k] else 0):
                log_weight = left[k, i, 0] + right[k, j, 0]
                if log_weight >= floors[k]:
                    mean, variance = left[k, i, 1] + right[k, j, 1], left[k, i, 2] + right[k, j, 2]
                    position = (math.log(variance) - low) / (high - low) * bin_count
                    sums = bins[k, min(int(position), bin_count - 1) if position > 0 else 0]
                    ratio = math.exp(-abs(log_weight - sums[0]))
                    old_scale, new_scale = (ratio, 1.0) if log_weight > sums[0] else (1.0, ratio)
                    sums[0] = max(log_weight, sums[0])
                    sums[1] = old_scale * sums[1] + new_scale
                    sums[2] = old_scale * sums[2] + new_scale * mean
                    sums[3] = old_scale * sums[3] + new_scale * (variance + mean * mean)


@dataclass(frozen=True, eq=False)
class ScaleMixture:
    """A Gaussian mixture in each voxel, as [node, voxel]. The weights sum to 1."""

    log_weights: Floats
    means: Floats
    variances: Floats

    def _get_max_weight_node(self) -> tuple[Floats, Floats, Floats]:
        index = self.log_weights.argmax(axis=0), np.arange(self.means.shape[1])
        return self.log_weights[index], self.means[index], self.variances[index]

    @staticmethod
    def from_independent_sum(mixtures: list[ScaleMixture]) -> ScaleMixture:
        """Return the mixture of a sum of independent terms, accurate in the tail beyond 0."""
        if len(mixtures) == 1:
            return mixtures[0]
        modes = np.array([term._get_max_weight_node() for term in mixtures])
        log_weight, centre, variance = modes.sum(axis=0)
        log_tail = scipy.special.log_ndtr(-np.abs(centre) / np.sqrt(variance))
        floors = log_weight + log_tail - _LOG_WEIGHT_CUTOFF
        total, *remaining = (
            np.stack([term.log_weights.T, (term.means - mode[1]).T, term.variances.T], axis=-1)
            for term, mode in zip(mixtures, modes, strict=True)
        )
        bin_count = 64 + 2 * max(len(term.means) for term in mixtures)
        for term in remaining:
            node_variances = [
                np.where(floors <= p[..., 0].T, p[..., 2].T, np.nan) for p in (total, term)
            ]
            limits = np.log(
                [sum(extremum.reduce(s) for s in node_variances) for extremum in (np.fmin, np.fmax)]
            )
            bins = np.zeros((len(floors), bin_count, 4))
            bins[..., 0] = floors[:, None] - 1
            _convolve_mixtures(
                np.ascontiguousarray(total), np.ascontiguousarray(term), floors, limits, bins
            )
            max_log_value, weight, mean, second_moment = np.moveaxis(bins, -1, 0)
            mean, second_moment = (
                moment / np.maximum(weight, 1) for moment in (mean, second_moment)
            )
            bin_variances = np.where(weight > 0, second_moment - mean**2, variance[:, None])
            total = np.stack([max_log_value + np.log(weight), mean, bin_variances], axis=-1)
        log_weights, means, variances = np.ascontiguousarray(total.T)
        return ScaleMixture(log_weights - logsumexp(log_weights), means + centre, variances)

    def compute_t_approximation(self) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the mean, a matched t's squared scale and dof, and the z of the tail beyond 0.

        A t distribution is a Gaussian with gamma-distributed precision. The gamma is matched to the
        mean and variance of the nodes' precisions about the common mean, which exist at any dof.
        """
        weights = np.exp(np.maximum(self.log_weights, -300))
        mean = np.einsum("nv,nv->v", weights, self.means)
        precisions = 1 / (self.variances + (self.means - mean) ** 2)
        precision = np.einsum("nv,nv->v", weights, precisions)
        relative_variance = np.einsum("nv,nv->v", weights, (precisions / precision - 1) ** 2)
        sign = np.where(mean < 0, -1.0, 1.0)
        scores = -sign * self.means / np.sqrt(self.variances)
        log_tail = _compute_log_expectation(self.log_weights, scipy.special.log_ndtr, scores)
        z = sign * log_tail_to_z(log_tail)
        return mean, 1 / precision, 2 / np.maximum(relative_variance, 2 / _MAX_DOF), z


def mahalanobis_to_z(log_weights: Floats, squared_distances: Floats, rank: int) -> Floats:
    """Return the z of the posterior probability that an effect is further from its mean than 0.

    `squared_distances` are Mahalanobis distances, [node, voxel]. With equal weights this is the F
    test.
    """

    def compute_log_probability(distance: Floats) -> Floats:
        return scipy.special.log_ndtr(-f_to_z(distance / rank, rank, np.inf))

    log_tail = _compute_log_expectation(log_weights, compute_log_probability, squared_distances)
    return log_tail_to_z(np.minimum(log_tail, -1e-12))
