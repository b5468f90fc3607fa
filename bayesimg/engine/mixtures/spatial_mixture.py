"""Classify a map's voxels as null, activated or deactivated, with a spatial mixture model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.activation import (
    MIN_GAMMA_MEAN_OFFSET,
    MIN_GAMMA_SHAPE,
    MIN_LOG_LIKELIHOOD_GAIN,
    NULL,
    UNBOUNDED,
    ActivationComponent,
    ActivationMixture,
    SdBounds,
    clip_outliers,
    create_null,
    fit_activation_mixture,
    propose_centred_null_sds,
    shift_null_towards_class,
)
from bayesimg.engine.mixtures.local_mixture import LocalMixture, NeighbourhoodFeatures
from bayesimg.engine.mixtures.mixture import (
    GammaComponent,
    GaussianComponent,
    Mixture,
    get_component_dof,
    normalise_log_joint,
)
from bayesimg.engine.mixtures.neighbourhood import NeighbourhoodShells, NoiseCorrelation
from bayesimg.geometry.domain import Domain
from bayesimg.stats.thresholds import MAX_GLOBAL_P_VALUE, compute_global_p_value

# Noise can put an active voxel below the null mean, so a gamma's origin is at least this many SDs
# on the other side.
_MIN_ORIGIN_OFFSET = 2.0
# A gamma with its origin this many SDs away is effectively Gaussian.
_MAX_ORIGIN_OFFSET = 20.0
# The candidate degrees of freedom of a Student's t null, and the log prior odds against it.
_CANDIDATE_NULL_DOFS, _STUDENT_T_PENALTY = (16.0, 8.0, 5.0), 2.0


@dataclass(frozen=True, eq=False)
class ClassProbabilityMaps:
    """Arrays [class, voxel] for null, activation and deactivation. A dropped class is all 0.

    `log_evidence` is the log Bayes factor for each class against its absence.
    """

    prior: Floats
    posterior: Floats
    components: dict[int, ActivationComponent]
    log_evidence: Floats
    noise_correlation: NoiseCorrelation


def _match_shifted_gamma(
    null: ActivationComponent, component: ActivationComponent
) -> GammaComponent:
    """Return a gamma with the same mean and SD, and the skew of a gamma effect plus null noise.

    More skew would thin the inner tail, and underestimate active voxels with low values.
    """
    effect = component.mean - null.mean
    effect_fraction = max(1 - (null.sd / component.sd) ** 2, 1e-3)  # of the variance
    matched_offset = abs(effect) / null.sd * (effect_fraction**-2 - 1)
    offset = min(max(matched_offset, _MIN_ORIGIN_OFFSET), _MAX_ORIGIN_OFFSET) * null.sd
    origin = null.mean - math.copysign(offset, effect)
    mean_offset = component.mean - origin
    shape = max((mean_offset / component.sd) ** 2, MIN_GAMMA_SHAPE)
    bounds = offset + MIN_GAMMA_MEAN_OFFSET * null.sd, MIN_GAMMA_SHAPE, null.sd
    return GammaComponent(
        origin, mean_offset, shape, *bounds, margin=offset - _MIN_ORIGIN_OFFSET * null.sd
    )


@dataclass(frozen=True, eq=False)
class _SpatialMixtureState:
    """The state of an iteration, whose features come from the previous iteration."""

    values: Floats
    model: LocalMixture
    posterior: Floats
    log_likelihood: float = -math.inf

    @classmethod
    def from_histogram_fit(
        cls, values: Floats, histogram: ActivationMixture, class_count: int
    ) -> _SpatialMixtureState:
        components = list(histogram.mixture.components)
        mixing_weights = histogram.mixture.mixing_weights
        model = LocalMixture.from_mixing_weights(
            components[:class_count], mixing_weights[:class_count]
        )
        return cls(values, model, histogram.compute_posterior(values)[:class_count])

    @cached_property
    def null(self) -> ActivationComponent:
        """The null distribution, including the shared noise."""
        weights = self.posterior[NULL] + 1e-30
        return self.model.components[NULL].update_parameters(self.values, weights / weights.sum())

    def estimate_noise_correlation(self, voxels: Domain) -> NoiseCorrelation:
        scores = (self.values - self.null.mean) / self.null.sd
        return NoiseCorrelation.from_null_voxels(voxels, scores, self.posterior[NULL] > 0.5)

    def drop_classes(self, rows: list[int]) -> _SpatialMixtureState:
        """Merge the classes with indices `rows` into the null."""
        retained = [row for row in range(len(self.posterior)) if row not in rows]
        posterior = self.posterior[retained]
        posterior[NULL] += self.posterior[rows].sum(axis=0)
        weights = self.model.logit_weights[[row - 1 for row in retained[1:]]]
        components = [self.model.components[row] for row in retained]
        return _SpatialMixtureState(
            self.values, LocalMixture(components, weights, self.model.noise_weights), posterior
        )

    def refit_model(
        self, shells: NeighbourhoodShells, *, use_prior: bool
    ) -> tuple[LocalMixture, NeighbourhoodFeatures]:
        """Recompute the neighbourhood features from this state, and fit the model to them.

        With `use_prior`, the spatial posterior separates noise from signal. That estimates the
        shared noise better, but feeds each voxel's value back into its features, so the likelihood
        is not valid for model comparison.
        """
        others: list[ActivationComponent] = [
            _match_shifted_gamma(self.null, component) for component in self.model.components[1:]
        ]
        nonspatial = Mixture([self.null, *others], self.posterior.mean(axis=1))
        posterior = self.posterior if use_prior else nonspatial.compute_posterior(self.values)
        null_weights = posterior[NULL]
        neighbourhood = NeighbourhoodFeatures.from_shells(
            shells, self.values, list(nonspatial.components), null_weights
        )
        initial = replace(self.model, components=[self.model.components[NULL], *others])
        sample, counts = neighbourhood.subsample_voxels(1 - self.posterior[NULL])
        correlation_volume = shells.noise_correlation.compute_correlation_volume(2)
        return initial.fit_parameters(sample, counts, correlation_volume), neighbourhood

    def run_iteration(
        self, shells: NeighbourhoodShells, *, use_prior: bool = False
    ) -> _SpatialMixtureState:
        model, neighbourhood = self.refit_model(shells, use_prior=use_prior)
        _, posterior, log_likelihoods = model.compute_posterior(neighbourhood)
        return _SpatialMixtureState(self.values, model, posterior, float(log_likelihoods.sum()))


def _try_narrower_null(
    state: _SpatialMixtureState, shells: NeighbourhoodShells, null_sd_bounds: SdBounds
) -> _SpatialMixtureState:
    """If the null is off centre, replace it by a narrower zero-mean one if that fits better."""
    values, class_count = state.values, len(state.posterior)
    if not (sds := propose_centred_null_sds(values, state.null)):
        return state
    centred_null = create_null(0.0, sds[1], null_sd_bounds)
    constrained = fit_activation_mixture(
        values, deactivation=class_count == 3, null=centred_null, keep_all=True
    )
    candidate = _SpatialMixtureState.from_histogram_fit(
        values, constrained, class_count
    ).run_iteration(shells)
    unconstrained = replace(
        candidate,
        model=replace(candidate.model, components=[centred_null, *candidate.model.components[1:]]),
    )
    candidate = unconstrained.run_iteration(shells).run_iteration(shells)
    threshold = state.log_likelihood + MIN_LOG_LIKELIHOOD_GAIN * len(values)
    return candidate if candidate.log_likelihood > threshold else state


def _replace_null(
    state: _SpatialMixtureState,
    shells: NeighbourhoodShells,
    dof: float,
    sd_bounds: SdBounds = UNBOUNDED,
) -> _SpatialMixtureState:
    """Refit with a null of `dof` degrees of freedom."""
    null, *others = state.model.components
    components = [create_null(null.mean, null.sd, sd_bounds).to_student_t(dof), *others]
    return replace(state, model=replace(state.model, components=components)).run_iteration(shells)


def _select_null_dof(state: _SpatialMixtureState, shells: NeighbourhoodShells) -> float:
    """Return the null's degrees of freedom: finite if a Student's t fits clearly better.

    The SD is unbounded here, since a t would otherwise win by its narrower peak.
    """
    normal = best = _replace_null(state, shells, math.inf)
    for dof in _CANDIDATE_NULL_DOFS:
        if (candidate := _replace_null(state, shells, dof)).log_likelihood < best.log_likelihood:
            break
        best = candidate
    correlation_volume = shells.noise_correlation.compute_correlation_volume(2)
    improvement = (best.log_likelihood - normal.log_likelihood) / correlation_volume
    return get_component_dof(best.null) if improvement > _STUDENT_T_PENALTY else math.inf


def _fit_all_classes(
    voxels: Domain,
    state: _SpatialMixtureState,
    noise: NoiseCorrelation,
    *,
    is_null_fixed: bool = False,
    null_sd_bounds: SdBounds = UNBOUNDED,
) -> tuple[_SpatialMixtureState, NeighbourhoodShells]:
    """Fit the spatial model with every class, and the noise correlation unless `is_null_fixed`."""
    shells = NeighbourhoodShells(voxels, noise)
    state = state.run_iteration(shells, use_prior=True)
    if not is_null_fixed:
        shells = NeighbourhoodShells(voxels, state.estimate_noise_correlation(voxels))
    return _try_narrower_null(state.run_iteration(shells), shells, null_sd_bounds), shells


def estimate_null_dof(voxels: Domain, values: Floats) -> float:
    """Return the degrees of freedom of a map's null, which are infinite if it is Gaussian."""
    histogram_fit = fit_activation_mixture(values, keep_all=True)
    values = clip_outliers(values, histogram_fit.null)
    state = _SpatialMixtureState.from_histogram_fit(values, histogram_fit, 3)
    state, shells = _fit_all_classes(voxels, state, state.estimate_noise_correlation(voxels))
    return _select_null_dof(state, shells)


def _compute_spatial_evidence(
    state: _SpatialMixtureState, shells: NeighbourhoodShells, row: int
) -> float:
    """Return the BIC log evidence for class `row`: its weight, mean, SD and spatial coupling."""
    improvement = (
        state.log_likelihood - state.drop_classes([row]).run_iteration(shells).log_likelihood
    )
    correlation_volume = shells.noise_correlation.compute_correlation_volume()
    sample_size = max(len(state.values) / correlation_volume, 10)
    return improvement / correlation_volume - 2 * math.log(sample_size)


def _find_significant_classes(values: Floats, null: ActivationComponent) -> list[int]:
    """Return the null, and each class whose tail rejects a zero-mean null of the same SD.

    Long-range noise skews a histogram and forms large regions, which the model would take for a
    class. It leaves each voxel's marginal distribution, on which this test rests, unchanged.
    """
    p_values = (0.0, *(compute_global_p_value(sign * values / null.sd) for sign in (1, -1)))
    return [k for k, p_value in enumerate(p_values) if p_value <= MAX_GLOBAL_P_VALUE]


def _classify_by_histogram(
    values: Floats, histogram: ActivationMixture, candidates: list[int], noise: NoiseCorrelation
) -> ClassProbabilityMaps:
    """Classify voxels into the supported `candidates`, without a spatial prior."""
    mixture, null = histogram.mixture, histogram.null
    retained = {k: mixture.components[k] for k in candidates if histogram.log_evidence[k] > 0}
    weights, log_odds = np.zeros(3), np.full((3, len(values)), -np.inf)
    for k, component in retained.items():
        weights[k] = mixture.mixing_weights[k]
        log_odds[k] = np.log(weights[k] + 1e-300) + component.log_density(values)
        log_odds[k] -= shift_null_towards_class(null, component).log_density(values)
    prior = np.broadcast_to(weights[:, None] / weights.sum(), log_odds.shape)
    posterior = (weights > 0)[:, None] * normalise_log_joint(log_odds)[0]
    return ClassProbabilityMaps(prior, posterior, retained, histogram.log_evidence, noise)


def classify_voxels(
    voxels: Domain,
    values: Floats,
    *,
    deactivation: bool = True,
    spatial: bool = True,
    null: GaussianComponent | None = None,
    null_sd_bounds: SdBounds = UNBOUNDED,
) -> ClassProbabilityMaps:
    """Estimate each voxel's probabilities of null, activation and deactivation.

    A class is retained if its tail is significant, and the histogram or the spatial model
    supports it.

    Parameters
    ----------
    voxels
        The domain of `values`.
    values
        Finite values in any units, [voxel].
    deactivation
        Whether to include a deactivation class.
    spatial
        Whether the mixing weights depend on each voxel's neighbourhood.
    null
        A fixed null distribution, or None to estimate it.
    null_sd_bounds
        The range of the SD of an estimated null.
    """
    fit = partial(
        fit_activation_mixture,
        values,
        deactivation=deactivation,
        null=null,
        null_sd_bounds=null_sd_bounds,
    )
    class_count = 2 + deactivation
    histogram_fit = fit(keep_all=True)
    values = clip_outliers(values, histogram_fit.null)
    state = _SpatialMixtureState.from_histogram_fit(values, histogram_fit, class_count)
    # A fixed null with the wrong SD would bias the estimate of the noise correlation.
    unconstrained = (
        _SpatialMixtureState.from_histogram_fit(
            values, fit(null=None, null_sd_bounds=UNBOUNDED, keep_all=True), class_count
        )
        if null
        else state
    )
    noise = unconstrained.estimate_noise_correlation(voxels)
    if not spatial:
        histogram = fit(correlation_volume=noise.compute_correlation_volume(2))
        candidates = _find_significant_classes(values, histogram.null)
        return _classify_by_histogram(values, histogram, candidates, noise)

    state, shells = _fit_all_classes(
        voxels, state, noise, is_null_fixed=null is not None, null_sd_bounds=null_sd_bounds
    )
    log_evidence = fit(
        correlation_volume=shells.noise_correlation.compute_correlation_volume(2)
    ).log_evidence
    for k in np.flatnonzero(log_evidence[:class_count] <= 0).tolist():
        log_evidence[k] = max(log_evidence[k], _compute_spatial_evidence(state, shells, k))
    candidates = _find_significant_classes(values, state.null)
    present = [k for k in candidates if log_evidence[k] > 0]
    # Classes are selected first: against a t null, even clear activation in a small map lacks
    # evidence. Heavy-tailed noise is significant on both sides.
    if not null and len(present) > 1 and len(candidates) == 3:
        state = _replace_null(state, shells, _select_null_dof(state, shells), null_sd_bounds)
    state = state.drop_classes([k for k in range(class_count) if k not in present])
    model, neighbourhood = state.run_iteration(shells, use_prior=True).refit_model(
        shells, use_prior=True
    )
    prior, posterior = np.zeros((2, 3, len(values)))
    prior[present], posterior[present] = model.compute_conservative_posterior(neighbourhood)
    # The reported components include the shared noise, as the histogram does.
    marginal = Mixture(model.components, np.empty(0)).update_parameters(values, posterior[present])
    retained = dict(zip(present, marginal.components, strict=True))
    return ClassProbabilityMaps(prior, posterior, retained, log_evidence, shells.noise_correlation)
