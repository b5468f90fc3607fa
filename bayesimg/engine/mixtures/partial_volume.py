"""Gaussian classes with partial volume mixing (Santago and Gage 1993; Van Leemput 2003).

A voxel with fractions f has mean Σ f μ and covariance Σ f Σ. The continuum between two classes is
discretised into steps, each with extra variance that covers its interval.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesimg.arrays import Floats, Integers

_COVARIANCE_SHRINKAGE = 0.002
# The mean of a thin class is biased towards its neighbours, so pure voxels lie beyond it.
_MAX_EXTRAPOLATION = 2.0


@dataclass(frozen=True, eq=False)
class PartialVolumeStates:
    """The pure classes, then `step_count` partial volume states for each pair."""

    class_count: int
    pairs: Sequence[tuple[int, int]]
    step_count: int

    @cached_property
    def mixel_types(self) -> Integers:
        """Each state's class index or, numbered after the classes, its pair index."""
        pair_indices = np.repeat(np.arange(len(self.pairs)), self.step_count)
        return np.concatenate([np.arange(self.class_count), self.class_count + pair_indices])

    @cached_property
    def fractions(self) -> Floats:
        """The class fractions of each state, [state, class]."""
        pure = np.eye(self.class_count)
        fraction = (np.arange(self.step_count)[:, None] + 0.5) / self.step_count
        return np.vstack(
            [pure, *(fraction * pure[a] + (1 - fraction) * pure[b] for a, b in self.pairs)]
        )

    @cached_property
    def fraction_sds(self) -> Floats:
        """The signed SD of the fractions within each state, [state, class]."""
        pure = np.eye(self.class_count)
        directions = [np.tile(pure[a] - pure[b], (self.step_count, 1)) for a, b in self.pairs]
        return np.vstack([0 * pure, *directions]) * 0.45 / self.step_count

    @cached_property
    def mixel_type_indicators(self) -> Floats:
        """The indicator matrix of `mixel_types`, [state, mixel type]."""
        return np.eye(self.class_count + len(self.pairs))[self.mixel_types]

    @cached_property
    def log_state_weights(self) -> Floats:
        """The log weight of each state within its mixel type."""
        return -np.log(np.bincount(self.mixel_types))[self.mixel_types]


def compute_quadratic_features(values: Floats) -> Floats:
    """Return the channels and their products, in which a Gaussian log density is linear."""
    products = [values[c] * values[c:] for c in range(len(values))]
    return np.concatenate([values, *products])


@dataclass(frozen=True, eq=False)
class GaussianClasses:
    """The pure classes' means [class, channel] and covariances [class, channel, channel]."""

    means: Floats
    covariances: Floats

    def mix_partial_volumes(self, states: PartialVolumeStates) -> GaussianClasses:
        """Return the Gaussian of every state."""
        offsets = states.fraction_sds @ self.means
        covariances = np.tensordot(states.fractions, self.covariances, 1)
        return GaussianClasses(
            states.fractions @ self.means, covariances + offsets[:, None] * offsets[:, :, None]
        )

    @cached_property
    def precisions(self) -> Floats:
        """The inverse covariances."""
        return np.linalg.inv(self.covariances)

    @cached_property
    def information_vectors(self) -> Floats:
        """Each precision times its mean."""
        return np.einsum("kab,kb->ka", self.precisions, self.means)

    @cached_property
    def log_density_coefficients(self) -> Floats:
        """The coefficients of `compute_quadratic_features`, [class, 1 + feature]."""
        a, b = np.triu_indices(self.means.shape[1])
        log_determinant = np.linalg.slogdet(2 * np.pi * self.covariances)[1]
        constant = -0.5 * (log_determinant + np.sum(self.information_vectors * self.means, axis=1))
        return np.column_stack(
            [constant, self.information_vectors, -self.precisions[:, a, b] / (1 + (a == b))]
        )

    def compute_squared_mahalanobis(self, values: Floats) -> Floats:
        """Return the squared Mahalanobis distances of [channel, sample], as [class, sample]."""
        deviations = values - self.means[:, :, None].astype(values.dtype)
        return np.sum(deviations * (self.precisions.astype(values.dtype) @ deviations), axis=1)

    @property
    def min_separation(self) -> float:
        """The minimum Mahalanobis distance between two class means."""
        a, b = np.triu_indices(len(self.means), 1)
        differences = self.means[a] - self.means[b]
        covariances = (self.covariances[a] + self.covariances[b]) / 2
        solutions = np.linalg.solve(covariances, differences[..., None])[..., 0]
        return float(np.vecdot(differences, solutions).min() ** 0.5)

    def compute_outlier_distances(self, values: Floats) -> Floats:
        """Return each sample's squared distance from the nearest extended line between two means.

        The metric is the mean precision of the classes, which one broad class cannot dominate.
        """
        cholesky_factor = np.linalg.cholesky(self.precisions.mean(axis=0)).astype(values.dtype)
        points = cholesky_factor.T @ values
        centres = self.means.astype(values.dtype) @ cholesky_factor
        min_distances = np.full(values.shape[1], np.inf, values.dtype)
        for start, end in itertools.combinations(centres, 2):
            direction, deviations = end - start, points - start[:, None]
            position = np.clip(
                direction @ deviations / (direction @ direction + 1e-20),
                -_MAX_EXTRAPOLATION,
                1 + _MAX_EXTRAPOLATION,
            )
            min_distances = np.minimum(
                min_distances, np.sum((deviations - direction[:, None] * position) ** 2, axis=0)
            )
        return min_distances

    @classmethod
    def from_weighted_samples(
        cls, values: Floats, weights: Floats, variance_floor: Floats
    ) -> GaussianClasses:
        """Match the moments of `values` [channel, sample] under `weights` [class, sample].

        Covariances are shrunk towards the pooled covariance, which matters for a class with little
        weight. `variance_floor` is added to each variance.
        """
        totals = weights.sum(axis=1, dtype=float) + 1e-30
        means = (weights @ values.T) / totals[:, None]
        deviations = values - means[:, :, None].astype(values.dtype)
        scatter = (deviations * weights[:, None]) @ deviations.swapaxes(1, 2)
        pooled = scatter + _COVARIANCE_SHRINKAGE * scatter.sum(axis=0)
        counts = totals + _COVARIANCE_SHRINKAGE * totals.sum()
        return cls(means, pooled / counts[:, None, None] + np.diag(variance_floor))

    def __getitem__(self, order: Integers) -> GaussianClasses:
        return GaussianClasses(self.means[order], self.covariances[order])
