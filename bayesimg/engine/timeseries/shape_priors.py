"""Replace one group's Gaussian prior by a Gaussian amplitude times a response shape.

The other groups keep their Gaussian priors. This is the first sweep of expectation propagation
(Minka 2001), and is exact for uncorrelated groups. Voxels are the first axis of each array.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.engine.timeseries.grouped_linear import WeightGroupPosterior
from bayesimg.stats.evidence import compute_softmax, logsumexp

# The numbers of shapes to try in turn, until a voxel's effective sample size is sufficient.
_SHAPE_COUNTS = (512, 4096, 32768)
_MIN_EFFECTIVE_SHAPES = 6.0
_MAX_CHUNK_ELEMENTS = 2**16
# The logarithmic spacing and the minimum of a Gaussian shape's amplitudes, in noise SDs.
_LOG_AMPLITUDE_STEP, _MIN_AMPLITUDE = 0.3, 0.01


@dataclass(frozen=True, eq=False)
class ResponseShapeSamples:
    """Samples that represent a prior on a group's weights, at unit amplitude."""

    weights: Floats  # [shape, weight]
    log_prior: Floats  # normalised
    invariant_features: Floats  # [shape, feature]: independent of the amplitude
    scaled_features: Floats  # [shape, feature]: proportional to the amplitude


@dataclass(frozen=True, eq=False)
class ResponseShapePosterior:
    """A group's posterior as an amplitude times a shape. Scaled features precede invariant ones."""

    mean: Floats
    variance: Floats
    log_bayes_factor: Floats  # relative to the Gaussian prior
    effective_sample_size: Floats


def _iterate_shape_moments(
    group: WeightGroupPosterior, shapes: ResponseShapeSamples, voxels: Integers
) -> Iterator[tuple[Floats, ...]]:
    """Yield the fields of `ResponseShapePosterior` for successive chunks of `voxels`."""
    cavity_precision, information_vectors, gaussian_occam = group.compute_cavity()
    precision = (
        np.maximum(np.vecdot(shapes.weights @ cavity_precision, shapes.weights), 0)
        + group.prior_scale**-2
    )
    log_occam = (shapes.log_prior - np.log(group.prior_scale**2 * precision) / 2).astype(np.float32)
    directions = (shapes.weights.T / np.sqrt(precision)).astype(np.float32)
    scaled = (shapes.scaled_features / np.sqrt(precision)[:, None]).astype(np.float32)
    squared, centre = scaled**2, shapes.invariant_features[0]
    invariant = np.hstack(
        [shapes.invariant_features - centre, (shapes.invariant_features - centre) ** 2]
    ).astype(np.float32)

    chunk_size = max(_MAX_CHUNK_ELEMENTS // len(precision), 16)
    for chunk in np.split(voxels, range(chunk_size, len(voxels), chunk_size)):
        information = information_vectors[chunk]
        null_squares = group.residual_sum_of_squares[chunk] + np.vecdot(
            information, group.mean[chunk]
        )
        cross = (information / np.sqrt(null_squares)[:, None]).astype(np.float32) @ directions
        explained = cross * cross
        unexplained = np.maximum(1 - explained, np.float32(1e-6))
        log_weights = log_occam - np.float32(group.dof / 2) * np.log(unexplained)
        weights, log_total = compute_softmax(log_weights, axis=1, cutoff=30)

        scaled_mean = (weights * cross) @ scaled
        within = (weights * unexplained) @ squared / (group.dof - 2)
        between = np.maximum((weights * explained) @ squared - scaled_mean**2, 0)
        offset, offset_square = np.split(weights @ invariant, 2, axis=1)
        log_ratio = group.dof / 2 * np.log(group.residual_sum_of_squares[chunk] / null_squares)
        yield (
            np.hstack([scaled_mean * np.sqrt(null_squares)[:, None], centre + offset]),
            np.hstack(
                [
                    (within + between) * null_squares[:, None],
                    np.maximum(offset_square - offset**2, 0),
                ]
            ),
            log_total + log_ratio - gaussian_occam,
            1 / np.vecdot(weights, weights),
        )


def compute_shape_posterior(
    group: WeightGroupPosterior, generate_shapes: Callable[[int], ResponseShapeSamples]
) -> ResponseShapePosterior:
    """Return the posterior over the shapes that `generate_shapes(count)` samples."""

    def compute_moments(shape_count: int, voxels: Integers) -> list[Floats]:
        chunks = _iterate_shape_moments(group, generate_shapes(shape_count), voxels)
        return [np.concatenate(arrays) for arrays in zip(*chunks, strict=True)]

    fields = compute_moments(_SHAPE_COUNTS[0], np.arange(len(group.mean)))
    for shape_count in _SHAPE_COUNTS[1:]:
        if len(coarse := np.flatnonzero(fields[-1] < _MIN_EFFECTIVE_SHAPES)):
            for field, finer in zip(fields, compute_moments(shape_count, coarse), strict=True):
                field[coarse] = finer
    return ResponseShapePosterior(*fields)


class GaussianShapePosterior:
    """The posterior under a Gaussian prior on the shape, which is Gaussian at each amplitude.

    `relative_mean_square` is the amplitude's posterior mean square divided by its prior variance.
    """

    def __init__(self, group: WeightGroupPosterior, mean: Floats, covariance: Floats) -> None:
        magnitudes = np.exp(
            np.arange(np.log(_MIN_AMPLITUDE), np.log(7 * group.prior_scale), _LOG_AMPLITUDE_STEP)
        )
        amplitudes = np.concatenate([-magnitudes[::-1], magnitudes])[:, None]
        log_prior = (
            np.log(np.abs(amplitudes[:, 0])) - (amplitudes[:, 0] / group.prior_scale) ** 2 / 2
        )
        # The variance is inflated to cover the interval between adjacent amplitudes.
        factor = np.linalg.cholesky(
            covariance + (0.6 * _LOG_AMPLITUDE_STEP) ** 2 * np.outer(mean, mean)
        )
        cavity_precision, information, gaussian_occam = group.compute_cavity()
        gaussian_fit = np.vecdot(information, group.mean) / group.noise_variance / 2
        eigenvalues, rotation = np.linalg.eigh(factor.T @ cavity_precision @ factor)
        self._eigenbasis = factor @ rotation
        self._information_vector = (
            information @ self._eigenbasis / np.sqrt(group.noise_variance)[:, None]
        )

        centres = amplitudes * np.linalg.solve(self._eigenbasis, mean)
        shrinkage = 1 / (1 + amplitudes**2 * np.maximum(eigenvalues, 0))
        self._variances, self._offsets = amplitudes**2 * shrinkage, centres * shrinkage
        constant = (np.log(shrinkage) - centres * self._offsets * eigenvalues).sum(axis=1) / 2
        fit = (
            self._information_vector**2 @ self._variances.T / 2
            + self._information_vector @ self._offsets.T
        )
        log_weights = log_prior - logsumexp(log_prior) + constant + fit
        # The probabilities are [voxel, amplitude].
        self._amplitude_probabilities, log_total = compute_softmax(log_weights, axis=1)
        self.log_bayes_factor = log_total - gaussian_fit - gaussian_occam
        self.relative_mean_square = (
            self._amplitude_probabilities @ (amplitudes[:, 0] / group.prior_scale) ** 2
        )

    def draw_weights(self, standard_draws: Floats) -> Floats:
        """Return weights per row of `standard_draws`, as [voxel, draw, weight] in noise SDs."""
        (voxel_count, amplitude_count) = self._amplitude_probabilities.shape
        (draw_count, weight_count) = standard_draws.shape
        # Draws are allocated to the amplitudes in proportion to their probabilities.
        ends = np.rint(
            np.nan_to_num(self._amplitude_probabilities.cumsum(axis=1), nan=1) * draw_count
        ).astype(int)
        indices = np.tile(np.arange(amplitude_count), voxel_count)
        selected = indices.repeat(np.diff(ends, prepend=0).ravel()).reshape(voxel_count, -1)
        deviations = np.sqrt(self._variances)[:, None] * standard_draws
        shifted = ((self._offsets[:, None] + deviations) @ self._eigenbasis.T).reshape(
            -1, weight_count
        )
        means = (
            (self._variances * self._information_vector[:, None]) @ self._eigenbasis.T
        ).reshape(-1, weight_count)
        draws = shifted.take(selected * draw_count + np.arange(draw_count), 0)
        draws += means.take(selected + amplitude_count * np.arange(voxel_count)[:, None], 0)
        return draws
