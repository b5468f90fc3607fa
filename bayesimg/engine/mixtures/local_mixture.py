"""A mixture whose voxelwise mixing weights are a fitted function of the neighbourhood.

The neighbourhood excludes the voxel and all voxels whose noise is correlated with it. Prior and
likelihood are then independent evidence, and Bayes' rule holds for regions of any shape. The part
of a voxel's noise that the neighbourhood still predicts (the shared noise) is regressed out. All
parameters maximise the pseudolikelihood (Besag 1975).
"""

from dataclasses import dataclass, replace

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.engine.mixtures.activation import NULL, ActivationComponent, shift_null_towards_class
from bayesimg.engine.mixtures.mixture import Mixture, normalise_log_joint
from bayesimg.engine.mixtures.neighbourhood import SHELL_COUNT, NeighbourhoodShells

_FEATURE_COUNT = 1 + 2 * SHELL_COUNT
_LOGIT_WEIGHT_PRIOR_SD, _NOISE_WEIGHT_PRIOR_SD = 5.0, 3.0
_MAX_ITERATIONS = 100
# The approximate number of voxels to which the parameters are fitted.
_VOXEL_SAMPLE_SIZE = 20_000


@dataclass(frozen=True, eq=False)
class NeighbourhoodFeatures:
    """Each voxel's value and the features of its neighbourhood."""

    values: Floats  # [voxel]
    features: Floats  # [non-null class, feature, voxel]
    shell_noise: Floats  # [shell, voxel]

    @classmethod
    def from_shells(
        cls,
        shells: NeighbourhoodShells,
        values: Floats,
        components: list[ActivationComponent],
        null_weights: Floats,
    ) -> NeighbourhoodFeatures:
        """Compute each shell's class fractions, and its mean noise under `null_weights`."""
        null, *others = components
        features = np.ones((len(others), _FEATURE_COUNT, len(values)), np.float32)
        for rows, component in zip(features, others, strict=True):
            log_ratio = np.clip(component.log_density(values) - null.log_density(values), -30, 30)
            fractions = np.maximum(shells.compute_shell_means(1 / (1 + np.exp(1 - log_ratio))), 0)
            rows[1:] = np.vstack([fractions, 0.3 * np.log(fractions + 0.03)])
            rows[1:] -= rows[1:].mean(axis=1, keepdims=True)
        return cls(
            values, features, shells.compute_shell_means((values - null.mean) * null_weights)
        )

    def subsample_voxels(self, importance: Floats) -> tuple[NeighbourhoodFeatures, Floats]:
        """Sample voxels, most densely in and near the classes. Also return their weights."""
        importance = (
            importance + np.maximum(self.features[:, 1:3].mean(axis=1), 0).sum(axis=0) + 1e-9
        )
        probability = np.minimum(
            _VOXEL_SAMPLE_SIZE * (importance / importance.sum() + 0.5 / len(importance)), 1
        )
        # A golden-ratio sequence does not alias with the rows of the image.
        indices: Integers = np.flatnonzero(
            np.arange(len(probability)) * (5**0.5 - 1) / 2 % 1 < probability
        )
        arrays = (array.take(indices, axis=-1).astype(float) for array in vars(self).values())
        return NeighbourhoodFeatures(*arrays), 1 / probability[indices]


@dataclass(frozen=True, eq=False)
class LocalMixture:
    """Classes, the null first, with the weights that map features to prior log odds."""

    components: list[ActivationComponent]
    logit_weights: Floats  # [non-null class, feature]
    noise_weights: Floats  # [shell]

    @classmethod
    def from_mixing_weights(
        cls, components: list[ActivationComponent], mixing_weights: Floats
    ) -> LocalMixture:
        """Initialise with uniform mixing weights, floored so that a rare class can grow."""
        weights = np.zeros((len(components) - 1, _FEATURE_COUNT))
        weights[:, 0] = np.log(mixing_weights[1:] / mixing_weights[NULL] + 0.02)
        return cls(components, weights, np.zeros(SHELL_COUNT))

    def _compute_prior_logits(self, neighbourhood: NeighbourhoodFeatures) -> Floats:
        logits = np.zeros((len(self.components), len(neighbourhood.values)))
        features = neighbourhood.features
        logits[1:] = (self.logit_weights[:, None].astype(features.dtype) @ features)[:, 0]
        return logits

    def _remove_shared_noise(self, neighbourhood: NeighbourhoodFeatures) -> Floats:
        return (
            neighbourhood.values
            - self.noise_weights.astype(neighbourhood.shell_noise.dtype) @ neighbourhood.shell_noise
        )

    def compute_posterior(
        self, neighbourhood: NeighbourhoodFeatures
    ) -> tuple[Floats, Floats, Floats]:
        """Return the prior, the posterior and each voxel's log likelihood."""
        logits = self._compute_prior_logits(neighbourhood)
        values = self._remove_shared_noise(neighbourhood)
        log_densities = np.array([component.log_density(values) for component in self.components])
        prior, log_normaliser = normalise_log_joint(logits)
        posterior, log_marginal = normalise_log_joint(logits + log_densities)
        return prior, posterior, log_marginal - log_normaliser

    def compute_conservative_posterior(
        self, neighbourhood: NeighbourhoodFeatures
    ) -> tuple[Floats, Floats]:
        """Return the prior, and a posterior that removing shared noise can only lower.

        In real maps the shared noise is partly signal, and a neighbouring deactivation must not
        make a voxel active.
        """
        null = self.components[NULL]
        logits = self._compute_prior_logits(neighbourhood)
        denoised = self._remove_shared_noise(neighbourhood)
        prior, _ = normalise_log_joint(logits)
        for row, component in zip(logits[1:], self.components[1:], strict=True):
            values = (np.minimum if component.mean > null.mean else np.maximum)(
                denoised, neighbourhood.values
            )
            row += component.log_density(values)
            row -= shift_null_towards_class(null, component).log_density(values)
        return prior, normalise_log_joint(logits)[0]

    def _update_parameters(
        self,
        neighbourhood: NeighbourhoodFeatures,
        responsibilities: Floats,
        correlation_volume: float,
    ) -> LocalMixture:
        """Update the noise weights and the classes, given `responsibilities` [class, voxel]."""
        design = np.vstack([np.ones(len(neighbourhood.values)), neighbourhood.shell_noise])
        penalty = correlation_volume * (self.components[NULL].sd / _NOISE_WEIGHT_PRIOR_SD) ** 2
        ridge = np.diag([1e-9, *[penalty] * SHELL_COUNT])
        weighted = design * responsibilities[NULL]
        gram = weighted @ design.T + ridge
        noise_weights = np.linalg.solve(gram, weighted @ neighbourhood.values)[1:]
        updated = replace(self, noise_weights=noise_weights)
        mixture = Mixture(self.components, np.empty(0)).update_parameters(
            updated._remove_shared_noise(neighbourhood), responsibilities
        )
        return replace(updated, components=list(mixture.components))

    def fit_parameters(
        self,
        neighbourhood: NeighbourhoodFeatures,
        counts: Floats,
        correlation_volume: float,
    ) -> LocalMixture:
        """Alternate an EM step on the classes with a BHHH step on the weights (Berndt 1974).

        `correlation_volume` is the number of voxels per independent observation.
        """
        precision = np.full(
            self.logit_weights.shape, correlation_volume / _LOGIT_WEIGHT_PRIOR_SD**2
        )
        precision[:, 0] = 0.01

        def evaluate_model(model: LocalMixture) -> tuple[Floats, Floats, float]:
            prior, posterior, log_likelihoods = model.compute_posterior(neighbourhood)
            objective = log_likelihoods @ counts
            objective -= np.vdot(precision, model.logit_weights**2) / 2
            return prior, posterior, float(objective)

        best = self
        prior, posterior, objective = evaluate_model(best)
        for _ in range(_MAX_ITERATIONS):
            scores = ((posterior - prior)[1:, None] * neighbourhood.features).reshape(
                -1, len(counts)
            )
            gradient = scores @ counts - (precision * best.logit_weights).ravel()
            curvature = scores * counts @ scores.T + np.diag(precision.ravel())
            step = np.linalg.solve(curvature, gradient).reshape(precision.shape)
            updated = best._update_parameters(neighbourhood, posterior * counts, correlation_volume)
            previous_objective = objective
            for step_size in 0.3 ** np.arange(6):
                trial = replace(updated, logit_weights=updated.logit_weights + step_size * step)
                if (evaluation := evaluate_model(trial))[2] > objective:
                    best, (prior, posterior, objective) = trial, evaluation
                    break
            if objective - previous_objective < max(
                0.01 * correlation_volume, 1e-6 * float(counts.sum())
            ):
                break
        return best
