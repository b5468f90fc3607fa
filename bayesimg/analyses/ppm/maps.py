"""Posterior probability maps (Friston and Penny 2003), with rates that allow for a null class."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy

from bayesimg.analyses.ppm.effect import Effect
from bayesimg.analyses.ppm.factors import compute_log_bayes_factor
from bayesimg.arrays import Floats, Mask
from bayesimg.engine.mixtures.deconvolution import estimate_positive_probability
from bayesimg.engine.mixtures.empirical_null import estimate_empirical_null
from bayesimg.engine.mixtures.mixture import STANDARD_NORMAL, GaussianComponent, get_component_dof
from bayesimg.errors import InputError
from bayesimg.stats.thresholds import Discoveries, Threshold, VoxelTests, compute_global_p_value


@dataclass(frozen=True, eq=False)
class ProbabilityMaps:
    """Arrays over `effect.voxels`, whose `scatter` converts each to an image."""

    effect: Effect
    log_odds: Floats
    tests: VoxelTests
    direction: Floats  # 1 where the effect is tested for exceeding the level, or else -1
    log_bayes_factor: Floats | None  # for an effect against none
    interval: Floats | None
    empirical_null: GaussianComponent | None  # in posterior SDs, if it was estimated

    @property
    def probability(self) -> Floats:
        """The probability of exceeding the level; for several rows, of an effect at even odds."""
        return scipy.special.expit(self.log_odds)

    @property
    def true_probability(self) -> Floats:
        """The empirical Bayes probability, with a null class."""
        return self.tests.probabilities

    def find_discoveries(self, threshold: Threshold) -> Discoveries:
        """Threshold `probability` by a probability, or else `tests` by an error rate."""
        if threshold.kind == "probability":
            return Discoveries(threshold.select_voxels(self.probability), self.true_probability)
        return self.tests.find_discoveries(threshold)

    def select_voxels(self, threshold: Threshold) -> Mask:
        """Return the mask of `find_discoveries`."""
        return self.find_discoveries(threshold).mask


def _compute_interval_probability(effect: Effect, low: float, high: float) -> Floats:
    if not low < high:
        raise InputError(
            f"`interval`: expected a lower bound below the upper bound, found {low:g} to {high:g}"
        )
    first, second = effect.compute_exceedance_z(low), effect.compute_exceedance_z(high)
    side = np.where(second > 0, -1, 1)  # the smaller tail avoids cancellation
    return np.abs(scipy.special.ndtr(side * first) - scipy.special.ndtr(side * second))


def _test_voxels(effect: Effect, level: float, sign: int, null: GaussianComponent) -> VoxelTests:
    """Test whether each voxel exceeds `level`, given the distribution `null` of z."""
    offset_sd, effect = effect.offset_sd, effect.divide_out_prior()
    if len(effect.mean) > 1:
        # A wider null scales F, and heavy tails reduce its denominator degrees of freedom.
        inverse_dof = 1 / get_component_dof(null)
        covariance = effect.covariance * null.sd**2 * (1 - 2 * inverse_dof)
        dof = effect.dof if not inverse_dof else 1 / (1 / effect.dof + inverse_dof)
        effect, null = replace(effect, covariance=covariance, dof=dof), STANDARD_NORMAL
    z = class_z = sign * effect.compute_exceedance_z(level)
    if effect.prior == "fitted" and sign * level > 0:
        # A spatial prior already models the effect sizes, and lacks only the null class.
        class_z = sign * effect.compute_exceedance_z(0)
    probabilities = estimate_positive_probability(effect.voxels, class_z, null, offset_sd)
    if class_z is not z:
        probabilities *= np.exp(scipy.special.log_ndtr(z) - scipy.special.log_ndtr(class_z))
    global_p_value = compute_global_p_value(class_z / null.sd)
    return VoxelTests(probabilities, null.compute_p_values(z), global_p_value)


def ppm(
    effect: Effect,
    level: float = 0.0,
    *,
    below: bool = False,
    interval: tuple[float, float] | None = None,
    prior_sd: float | None = None,
    fit_null: bool | None = None,
    two_sided: bool = False,
) -> ProbabilityMaps:
    """Compute the posterior probability that an effect exceeds `level`.

    Parameters
    ----------
    effect
        The posterior. One with several rows is tested only against all rows being 0.
    level
        The effect size threshold, in the effect's units.
    below
        Whether to compute the probability of being less than `level` instead.
    interval
        Also compute the probability of lying between these bounds.
    prior_sd
        The SD of a zero-mean Gaussian prior, for the Bayes factors of a flat-prior effect.
    fit_null
        Whether `true_probability` uses an empirical null distribution. That can absorb small
        effects, so the default is False if the noise was estimated from residuals.
    two_sided
        Whether to test each voxel in the direction of its mean: above `level`, or below `-level`.

    Returns
    -------
    ProbabilityMaps
        Arrays of [voxel], over the voxels with a valid posterior.
    """
    if not math.isfinite(level):
        raise InputError(f"expected a finite effect size, found {level}")
    if two_sided and (below or level < 0 or effect.transform != "identity"):
        raise InputError(
            "`two_sided` requires an untransformed effect, a size of at least 0, and no `below`"
        )
    effect, sign = effect.select_valid_voxels(), -1 if below else 1
    log_factor = compute_log_bayes_factor(effect, prior_sd)
    direction = np.where(two_sided & (effect.mean[0] < 0), -1.0, sign)
    if len(effect.mean) == 1:
        z = sign * effect.compute_exceedance_z(level)
        if two_sided:
            z = np.where(direction > 0, z, -effect.compute_exceedance_z(-level))
        log_odds = scipy.special.log_ndtr(z) - scipy.special.log_ndtr(-z)
    elif level or below or interval or two_sided:
        raise InputError(
            "`effect`, `below`, `two_sided` and `interval` apply only to a contrast with one row"
        )
    elif log_factor is None:
        raise InputError(
            "a contrast with several rows needs a Bayes factor, which is undefined under a flat "
            "prior: refit with a proper prior, or set `prior_sd`"
        )
    else:
        log_odds = log_factor
    interval_probability = _compute_interval_probability(effect, *interval) if interval else None
    null = None
    if fit_null or (fit_null is None and not effect.has_estimated_noise):
        null = estimate_empirical_null(
            effect.voxels, effect.select_first_row().divide_out_prior().compute_exceedance_z(0)
        )
    tests = _test_voxels(effect, level, sign, null or STANDARD_NORMAL)
    if two_sided:
        negative_tests = _test_voxels(effect, -level, -1, null or STANDARD_NORMAL)
        tests = tests.combine_sides(negative_tests, direction > 0)
    return ProbabilityMaps(
        effect, log_odds, tests, direction, log_factor, interval_probability, null
    )
