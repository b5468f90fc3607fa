"""Finite mixtures of arbitrary components, fitted to weighted samples by EM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.stats.evidence import compute_softmax

# A finite substitute for log(0).
LOG_ZERO = -1e30
_TINY = 1e-300


class MixtureComponent(Protocol):
    """The density of one class. Samples run along the last axis."""

    def log_density(self, samples: Floats) -> Floats:
        """Return the log density of each sample."""

    def update_parameters(self, samples: Floats, weights: Floats) -> Self:
        """Return the maximum-likelihood component of this family. The weights sum to 1."""


@dataclass(frozen=True)
class GaussianComponent:
    """A normal density. With `is_fixed` its parameters are not updated."""

    mean: float
    sd: float
    min_sd: float = 0.0
    is_fixed: bool = False
    max_sd: float = math.inf

    def log_density(self, samples: Floats) -> Floats:
        """Return the log density of each sample."""
        return -0.5 * ((samples - self.mean) / self.sd) ** 2 - math.log(self.sd * math.tau**0.5)

    def update_parameters(self, samples: Floats, weights: Floats) -> Self:
        """Match the weighted moments."""
        if self.is_fixed:
            return self
        mean = float(weights @ samples)
        sd = math.sqrt(weights @ (samples - mean) ** 2)
        return replace(self, mean=mean, sd=min(max(sd, self.min_sd), self.max_sd))

    def compute_p_values(self, samples: Floats) -> Floats:
        """Return the probability of exceeding each sample."""
        return scipy.special.ndtr((self.mean - samples) / self.sd)

    def to_student_t(self, dof: float) -> GaussianComponent:
        """Return the Student's t with the same mean and SD, or a Gaussian if `dof` is infinite."""
        fields = self.mean, self.sd, self.min_sd, self.is_fixed, self.max_sd
        return GaussianComponent(*fields) if dof == math.inf else StudentTComponent(*fields, dof)


@dataclass(frozen=True)
class StudentTComponent(GaussianComponent):
    """A Student's t density, parameterised by its SD. `dof` is fixed and must exceed 2.

    It is tapered beyond 6 SDs; otherwise its tails would dominate those of every other class.
    """

    dof: float = 8.0

    def log_density(self, samples: Floats) -> Floats:
        """Return the log density of each sample."""
        half_dof, x = self.dof / 2, np.abs(samples - self.mean) / self.sd
        scale = self.sd * math.sqrt(math.pi * (self.dof - 2))
        log_constant = math.lgamma(half_dof + 0.5) - math.lgamma(half_dof) - math.log(scale)
        taper = 2 * np.maximum(x - 6, 0) ** 2
        return log_constant - (half_dof + 0.5) * np.log1p(x**2 / (self.dof - 2)) - taper

    def compute_p_values(self, samples: Floats) -> Floats:
        """Return the probability of exceeding each sample, by the midpoint rule."""
        edges = self.mean + self.sd * np.linspace(-12, 12, 2401)
        masses = np.exp(self.log_density(edges + (edges[1] - edges[0]) / 2))
        return np.interp(samples, edges, np.cumsum(masses[::-1])[::-1] / masses.sum())

    def update_parameters(self, samples: Floats, weights: Floats) -> Self:
        """Apply one EM step, which downweights distant samples (Kent et al. 1994)."""
        if self.is_fixed:
            return self
        robust_weights = weights / (self.dof - 2 + ((samples - self.mean) / self.sd) ** 2)
        gaussian = GaussianComponent(self.mean, self.sd).update_parameters(
            samples, robust_weights / robust_weights.sum()
        )
        sd = gaussian.sd * math.sqrt(self.dof / (self.dof - 2))
        return replace(self, mean=gaussian.mean, sd=min(max(sd, self.min_sd), self.max_sd))


def get_component_dof(component: MixtureComponent) -> float:
    """Return the degrees of freedom of a Student's t, or infinity for any other density."""
    return component.dof if isinstance(component, StudentTComponent) else math.inf


STANDARD_NORMAL = GaussianComponent(0.0, 1.0)


@dataclass(frozen=True)
class GammaComponent:
    """A gamma density on one side of `origin`, with its mean at a signed `mean_offset`.

    The bounds prevent it from mimicking a class at the origin or collapsing onto one sample. The
    density is 0 within `margin` of the origin, which should truncate negligible mass.
    """

    origin: float
    mean_offset: float
    shape: float
    min_mean_offset: float = 0.0
    min_shape: float = 1.0
    min_sd: float = 1e-100
    margin: float = 0.0

    @property
    def mean(self) -> float:
        """The density's mean."""
        return self.origin + self.mean_offset

    @property
    def sd(self) -> float:
        """The density's standard deviation."""
        return abs(self.mean_offset) / math.sqrt(self.shape)

    def log_density(self, samples: Floats) -> Floats:
        """Return the log density of each sample."""
        k, x = self.shape, (samples - self.origin) / self.mean_offset
        log_constant = k * math.log(k) - math.lgamma(k) - math.log(abs(self.mean_offset))
        log_densities = (k - 1) * np.log(np.maximum(x, 1e-30)) - k * x + log_constant
        return np.where(x > self.margin / abs(self.mean_offset), log_densities, LOG_ZERO)

    def update_parameters(self, samples: Floats, weights: Floats) -> Self:
        """Maximise the weighted likelihood within the bounds."""
        x = np.maximum((samples - self.origin) / self.mean_offset, 1e-30)
        mean = float(weights @ x)
        scale = max(mean, self.min_mean_offset / abs(self.mean_offset))
        log_mean_ratio = max(math.log(scale) + mean / scale - 1 - float(weights @ np.log(x)), 1e-12)
        # Solve log k - digamma(k) = log_mean_ratio by its series to k^-2: within 0.2% for k ≥ 3.
        shape = (3 + math.sqrt(9 + 12 * log_mean_ratio)) / (12 * log_mean_ratio)
        mean_offset = self.mean_offset * scale
        shape = max(min(shape, (mean_offset / self.min_sd) ** 2), self.min_shape)
        return replace(self, mean_offset=mean_offset, shape=shape)


def normalise_log_joint(log_joint: Floats) -> tuple[Floats, Floats]:
    """Return the posterior of `log_joint` [class, sample], and each sample's log marginal."""
    return compute_softmax(log_joint, cutoff=60)


@dataclass(frozen=True, eq=False)
class Mixture[Part: MixtureComponent]:
    """Components and their mixing weights. `run_em` also sets `log_likelihood`."""

    components: Sequence[Part]
    mixing_weights: Floats
    log_likelihood: float = -math.inf

    def compute_log_densities(self, samples: Floats) -> Floats:
        """Return the log density of each component, as [class, sample]."""
        return np.array([component.log_density(samples) for component in self.components])

    def compute_log_joint(self, samples: Floats) -> Floats:
        """Return the log of mixing weight times density, as [class, sample]."""
        return self.compute_log_densities(samples) + np.log(self.mixing_weights + _TINY)[:, None]

    def compute_posterior(self, samples: Floats) -> Floats:
        """Return the probability of each class, as [class, sample]."""
        return normalise_log_joint(self.compute_log_joint(samples))[0]

    def update_parameters(self, samples: Floats, responsibilities: Floats) -> Mixture[Part]:
        """Apply the M step, given `responsibilities` [class, sample]."""
        totals = responsibilities.sum(axis=1, dtype=float)
        components = [
            component.update_parameters(samples, weights / total) if total > 1e-12 else component
            for component, weights, total in zip(
                self.components, responsibilities, totals, strict=True
            )
        ]
        return Mixture(components, totals / totals.sum())

    def run_em(
        self, samples: Floats, counts: Floats, tolerance: float = 1e-7, max_iterations: int = 100
    ) -> Mixture[Part]:
        """Iterate until the log likelihood improves by less than `tolerance` nats per count.

        An iteration is two EM steps, an extrapolation and a third step (SQUAREM: Varadhan and
        Roland 2008). It extrapolates log densities, so components need not expose their parameters.
        """

        def apply_em_step(log_joint: Floats) -> tuple[Mixture[Part], Floats]:
            mixture = self.update_parameters(samples, normalise_log_joint(log_joint)[0] * counts)
            return mixture, mixture.compute_log_joint(samples)

        best, log_joint, log_likelihood = self, self.compute_log_joint(samples), -math.inf
        for _ in range(max_iterations):
            _, first = apply_em_step(log_joint)
            best, second = apply_em_step(first)
            probabilities, log_marginals = normalise_log_joint(second)
            difference = first - log_joint
            curvature = second - 2 * first + log_joint
            weights = probabilities * counts
            squared_curvature = np.vdot(weights * curvature, curvature) + _TINY
            ratio = np.vdot(weights * difference, difference) / squared_curvature
            step_size = min(max(math.sqrt(ratio), 1.0), 50.0)
            extrapolated, third = apply_em_step(
                log_joint + 2 * step_size * difference + step_size**2 * curvature
            )
            previous = log_likelihood
            log_likelihood = float(log_marginals @ counts)
            log_joint = second
            if (candidate := float(normalise_log_joint(third)[1] @ counts)) > log_likelihood:
                best, log_joint, log_likelihood = extrapolated, third, candidate
            if log_likelihood - previous < tolerance * counts.sum():
                break
        return replace(best, log_likelihood=log_likelihood)
