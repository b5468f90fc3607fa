"""Histogram mixture of a Gaussian null and gamma activation and deactivation (Woolrich 2005)."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.mixture import (
    GammaComponent,
    GaussianComponent,
    Mixture,
    get_component_dof,
    normalise_log_joint,
)
from bayesimg.errors import InputError
from bayesimg.stats.evidence import logsumexp

ActivationComponent = GaussianComponent | GammaComponent
type SdBounds = tuple[float, float]
UNBOUNDED = (0.0, math.inf)
NULL, ACTIVE, DEACTIVATED = range(3)
# The minimum mean of a gamma class, in null SDs. Its SD is at least that of the null.
MIN_GAMMA_MEAN_OFFSET = 2.0
MIN_GAMMA_SHAPE = 3.0
# The Bayes factor at which a single extreme voxel retains its class.
_SINGLE_VOXEL_BAYES_FACTOR = 200.0
# In nats per voxel.
MIN_LOG_LIKELIHOOD_GAIN = 0.002
_SD_PER_MAD = 1.4826


@dataclass(frozen=True, eq=False)
class ActivationMixture:
    """A mixture of null, activation and deactivation. A dropped class has a mixing weight of 0.

    `log_evidence` is the log Bayes factor for each class against its absence.
    """

    mixture: Mixture[ActivationComponent]
    log_evidence: Floats

    @property
    def null(self) -> ActivationComponent:
        """The null class."""
        return self.mixture.components[NULL]

    def compute_posterior(self, values: Floats) -> Floats:
        """Return the probabilities of null, activation and deactivation, as [class, value]."""
        log_joint = self.mixture.compute_log_joint(clip_outliers(values, self.null))
        log_joint = np.where(self.mixture.mixing_weights[:, None] > 0, log_joint, -np.inf)
        return normalise_log_joint(log_joint)[0]


def clip_outliers(values: Floats, null: ActivationComponent) -> Floats:
    """Clip extreme values, whose class is certain but which would distort its parameters."""
    return np.clip(values, null.mean - 40 * null.sd, null.mean + 40 * null.sd)


def shift_null_towards_class(
    null: ActivationComponent, component: ActivationComponent
) -> ActivationComponent:
    """Return the null against which `component` is classified: at mean 0, if that is nearer.

    A null mean on the other side of 0 may be an effect of the opposite sign rather than noise.
    """
    is_opposite = null.mean * (component.mean - null.mean) < 0
    return replace(null, mean=0.0) if is_opposite and isinstance(null, GaussianComponent) else null


def compute_histogram(values: Floats, initial_null: GaussianComponent) -> tuple[Floats, Floats]:
    """Return the mean and count of each non-empty bin. Bins widen away from the null."""
    values = clip_outliers(values, initial_null)
    scaled = (values - initial_null.mean) / (3 * initial_null.sd)
    bins = (np.arcsinh(scaled) * 30 + 100).astype(np.intp)
    counts = np.bincount(bins).astype(float)
    return np.bincount(bins, values)[counts > 0] / counts[counts > 0], counts[counts > 0]


def create_null(mean: float, sd: float, sd_bounds: SdBounds = UNBOUNDED) -> GaussianComponent:
    """Return an initial null, whose SD stays within `sd_bounds` and above a fifth of `sd`."""
    sd, min_sd = np.clip([sd, sd / 5], *sd_bounds).tolist()
    return GaussianComponent(mean, sd, min_sd, max_sd=sd_bounds[1])


def _estimate_robust_null(values: Floats) -> GaussianComponent:
    median = float(np.median(values)) if len(values) else 0.0
    sd = _SD_PER_MAD * float(np.median(np.abs(values - median))) if len(values) else 0.0
    if not sd > 0:
        raise InputError(
            f"expected an unthresholded map, but half or more of its voxels are {median:g}"
        )
    return create_null(median, sd)


def _fit_central_peak(
    bin_means: Floats, counts: Floats, estimate: GaussianComponent
) -> GaussianComponent:
    """Fit a Gaussian to the histogram under a matched window, which suppresses the tails."""
    for _ in range(8):
        weights = counts * np.exp(estimate.log_density(bin_means))
        windowed = estimate.update_parameters(bin_means, weights / weights.sum())
        estimate = replace(
            windowed, mean=2 * windowed.mean - estimate.mean, sd=windowed.sd * math.sqrt(2)
        )
    return estimate


def _initialise_mixture(null: GaussianComponent) -> Mixture[ActivationComponent]:
    """Return initial parameters for all three classes."""
    bounds = MIN_GAMMA_MEAN_OFFSET * null.sd, MIN_GAMMA_SHAPE, null.sd
    tails = [GammaComponent(null.mean, 3.5 * sign * null.sd, 6.0, *bounds) for sign in (1, -1)]
    return Mixture([null, *tails], np.array([0.9, 0.05, 0.05]))


def _fit_class_subset(
    initial: Mixture[ActivationComponent],
    present: tuple[bool, ...],
    bin_means: Floats,
    counts: Floats,
) -> Mixture[ActivationComponent]:
    """Fit the classes that are `present`. The others get a mixing weight of 0."""
    class_indices = np.flatnonzero(present).tolist()
    weights = initial.mixing_weights[class_indices] + 1e-3
    components = [initial.components[k] for k in class_indices]
    fit = Mixture(components, weights / weights.sum()).run_em(bin_means, counts, 1e-6)
    fitted = dict(zip(class_indices, fit.components, strict=True))
    return Mixture(
        [fitted.get(k, component) for k, component in enumerate(initial.components)],
        np.bincount(class_indices, fit.mixing_weights, 3).astype(float),
        fit.log_likelihood,
    )


def propose_centred_null_sds(values: Floats, null: ActivationComponent) -> list[float]:
    """Return candidate SDs for a zero-mean null, if `null` is off centre and may be signal."""
    sides = [-values[values < 0], values[values > 0]]
    if abs(null.mean) < 0.25 * null.sd or min(map(len, sides)) < 0.03 * len(values):
        return []
    return [factor * _SD_PER_MAD * float(min(map(np.median, sides))) for factor in (1, 0.6, 0.35)]


def _try_centred_null(
    default_fit: Mixture[ActivationComponent],
    sample: Floats,
    present: tuple[bool, ...],
    bin_means: Floats,
    counts: Floats,
    null_sd_bounds: SdBounds,
) -> Mixture[ActivationComponent]:
    """Refit with a null near 0, in case the central peak is widespread activation."""
    null, fits = default_fit.components[NULL], []
    for sd in propose_centred_null_sds(sample, null):
        centred_null = create_null(0.0, sd, null_sd_bounds).to_student_t(get_component_dof(null))
        constrained = _fit_class_subset(
            _initialise_mixture(replace(centred_null, is_fixed=True)), present, bin_means, counts
        )
        unconstrained = Mixture(
            [centred_null, *constrained.components[1:]], constrained.mixing_weights
        )
        fits.append(_fit_class_subset(unconstrained, present, bin_means, counts))
    best = max(fits, key=lambda fit: fit.log_likelihood, default=default_fit)
    # Three classes can also approximate one Gaussian, so a minimum improvement is required.
    is_better = (
        best.log_likelihood > default_fit.log_likelihood + MIN_LOG_LIKELIHOOD_GAIN * counts.sum()
    )
    is_mislabelled = abs(null.mean) > 2 * null.sd
    return best if is_better or is_mislabelled else default_fit


def compute_single_voxel_evidence(
    bin_means: Floats, counts: Floats, null: ActivationComponent, sign: int
) -> float:
    """Return the log Bayes factor for one active voxel against none, under any dependence."""
    active = GammaComponent(null.mean, 6 * sign * null.sd, 6.0)
    log_ratios = active.log_density(bin_means) - null.log_density(bin_means)
    return float(logsumexp(log_ratios + np.log(counts / counts.sum())))


def fit_activation_mixture(
    values: Floats,
    *,
    deactivation: bool = True,
    correlation_volume: float = 1.0,
    null: GaussianComponent | None = None,
    null_sd_bounds: SdBounds = UNBOUNDED,
    dof: float = math.inf,
    keep_all: bool = False,
) -> ActivationMixture:
    """Fit a histogram mixture, and drop each class that the evidence does not support.

    The evidence is the larger of the BIC approximation and that of a single extreme voxel.

    Parameters
    ----------
    values
        Finite values in any units, [voxel].
    deactivation
        Whether to include a deactivation class.
    correlation_volume
        The number of voxels per independent observation: 1 for white noise.
    null
        A fixed null distribution, or None to estimate it.
    null_sd_bounds
        The range of the SD of an estimated null.
    dof
        The degrees of freedom of a Student's t null; infinite for a Gaussian.
    keep_all
        Return the fit with every class, whatever the evidence.
    """
    sample = values[:: len(values) // 20_000 + 1]
    estimate = null or _estimate_robust_null(sample)
    bin_means, counts = compute_histogram(values, estimate)
    subsets = list(itertools.product([True], [True, False], [True, False][not deactivation :]))
    if null:
        peak = replace(null, is_fixed=True)
    else:
        peak = _fit_central_peak(bin_means, counts, estimate)
        peak = create_null(peak.mean, peak.sd, null_sd_bounds)
    # A t distribution with the same peak has a larger SD.
    initial = _initialise_mixture(
        replace(peak, sd=peak.sd / math.sqrt(1 - 2 / dof)).to_student_t(dof)
    )
    fits = {present: _fit_class_subset(initial, present, bin_means, counts) for present in subsets}
    default_fit = fits[subsets[0]]
    full_fit = default_fit
    if not null:
        full_fit = _try_centred_null(
            default_fit, sample, subsets[0], bin_means, counts, null_sd_bounds
        )
    if full_fit is not default_fit:
        for present in subsets:
            refitted = _fit_class_subset(full_fit, present, bin_means, counts)
            if refitted.log_likelihood > fits[present].log_likelihood or present == subsets[0]:
                fits[present] = refitted
    penalty = 1.5 * math.log(max(len(values) / correlation_volume, 10))
    scores = {
        key: fit.log_likelihood / correlation_volume - penalty * sum(key)
        for key, fit in fits.items()
    }
    log_evidence = np.array([np.inf, -np.inf, -np.inf])
    for k, sign in [(ACTIVE, 1), (DEACTIVATED, -1)][: 1 + deactivation]:
        score_with, score_without = (
            max(s for key, s in scores.items() if key[k] == b) for b in (True, False)
        )
        single_voxel_evidence = compute_single_voxel_evidence(
            bin_means, counts, full_fit.components[NULL], sign
        )
        log_evidence[k] = max(
            score_with - score_without, single_voxel_evidence - math.log(_SINGLE_VOXEL_BAYES_FACTOR)
        )
    supported = (True, log_evidence[ACTIVE] > 0, log_evidence[DEACTIVATED] > 0)
    return ActivationMixture(fits[subsets[0] if keep_all else supported], log_evidence)
