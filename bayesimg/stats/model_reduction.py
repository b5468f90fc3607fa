"""Bayesian model reduction: the evidence and posterior under other priors, without a refit.

A Gaussian posterior divided by its prior is a Gaussian likelihood, to which any other prior can be
applied (Friston et al. 2016). That is exact for a linear model with known noise.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers

_ITERATIONS_PER_PARAMETER, _BURN_IN_FRACTION = 200, 0.05
# Log odds are clipped to this, so that their exponentials are finite.
_MAX_LOG_ODDS = 300.0
# The sampler cannot resolve more extreme Bayes factors of sets.
MAX_LOG_BAYES_FACTOR = 10.0


class ReducedPosterior(NamedTuple):
    """A Gaussian posterior. Only differences of `log_evidence` for one likelihood have meaning."""

    mean: Floats
    covariance: Floats
    log_evidence: Floats


@dataclass(frozen=True, eq=False)
class GaussianLikelihood:
    """The log likelihood `information` · θ − θ · `precision` θ / 2, up to a constant.

    The shapes are [..., parameter] and [..., parameter, parameter]; leading axes are data sets.
    """

    information: Floats
    precision: Floats

    @classmethod
    def from_posterior(
        cls, mean: Floats, covariance: Floats, prior_mean: Floats, prior_covariance: Floats
    ) -> GaussianLikelihood:
        """Divide a posterior by its prior. Directions of zero prior variance get no information."""
        precision, prior_precision = np.linalg.pinv([covariance, prior_covariance], hermitian=True)
        return cls(precision @ mean - prior_precision @ prior_mean, precision - prior_precision)

    def apply_prior(self, prior_mean: Floats, prior_covariance: Floats) -> ReducedPosterior:
        """Return the posterior under a Gaussian prior, in which a variance of 0 fixes a value."""
        system = np.eye(len(prior_mean)) + prior_covariance @ self.precision
        covariance = np.linalg.solve(system, prior_covariance)
        gradient = self.information - self.precision @ prior_mean
        shift = np.matvec(covariance, gradient)
        twice_log_evidence = (
            (self.information + gradient) @ prior_mean
            + np.vecdot(gradient, shift)
            - np.linalg.slogdet(system)[1]
        )
        return ReducedPosterior(prior_mean + shift, covariance, twice_log_evidence / 2)


class ModelAverage(NamedTuple):
    """Each parameter's probability of not being 0, and its mean and SD over the reduced models.

    `set_log_bayes_factor` compares the models with any parameter of a set to those with none.
    """

    probability: Floats
    mean: Floats
    sd: Floats
    set_log_bayes_factor: Floats


def _toggle_pivot(matrix: Floats, index: int) -> None:
    """Apply the symmetric sweep operator in place, or reverse it if `index` is already swept."""
    column, pivot = matrix[index].copy(), matrix[index, index]
    matrix -= column[:, None] * (column / pivot)
    matrix[index] = matrix[:, index] = column / abs(pivot)
    matrix[index, index] = -1 / pivot


def average_reduced_models(
    likelihood: GaussianLikelihood,
    prior_variance: Floats,
    set_indices: Integers,
    rng: np.random.Generator,
) -> ModelAverage:
    """Average over all models in which each parameter is either 0 or has a zero-mean prior.

    The models are sampled by tempered Gibbs sampling (Zanella and Roberts 2019), which exchanges
    correlated parameters readily. Within a family every number of non-zero parameters is equally
    probable, which corrects for multiplicity (Scott and Berger 2010).

    Parameters
    ----------
    likelihood : GaussianLikelihood
        Of the parameters in row-major order.
    prior_variance : ndarray, shape (family, parameter)
        The variance of each parameter when it is not 0.
    set_indices : ndarray, shape (parameter,)
        Divides each family into sets, numbered from 0.
    rng : numpy.random.Generator

    Returns
    -------
    ModelAverage
        Arrays of the shape of `prior_variance`, and Bayes factors as [family, set].
    """
    shape, size, sd = prior_variance.shape, prior_variance.size, np.sqrt(prior_variance).ravel()
    # In prior SDs. Sweeping a model's parameters leaves their mean and negative covariance, and
    # the conditional information and precision of the others.
    matrix = np.zeros((size + 1, size + 1))
    matrix[:-1, :-1] = likelihood.precision * np.outer(sd, sd) + np.eye(size)
    matrix[-1, :-1] = matrix[:-1, -1] = likelihood.information * sd
    pivots, last_row = matrix.diagonal()[:-1], matrix[-1, :-1]
    counts = np.arange(shape[1])
    log_prior_odds = np.log((counts + 1) / (shape[1] - counts))
    membership = np.eye(set_indices.max() + 1)[set_indices]
    same_set = membership @ membership.T
    sums, total_weight = np.zeros((4, size)), 0.0
    uniforms = rng.random(_ITERATIONS_PER_PARAMETER * size)
    for iteration, uniform in enumerate(uniforms):
        is_included = pivots < 0
        variance = np.where(is_included, -pivots, 1 / pivots)
        mean = np.where(is_included, last_row, last_row * variance)
        by_family = is_included.reshape(shape)
        log_odds = log_prior_odds[by_family.sum(axis=1, keepdims=True) - by_family].ravel()
        log_odds += (mean**2 / variance + np.log(variance)) / 2
        odds = np.exp(np.minimum(log_odds, _MAX_LOG_ODDS))
        # A parameter is toggled at a rate of 1 over the conditional probability of its state.
        cumulative_rates = np.cumsum(1 + np.where(is_included, 1 / odds, odds))
        if iteration >= _BURN_IN_FRACTION * len(uniforms):
            weight = 1 / cumulative_rates[-1]
            weighted_probability = weight * (odds / (1 + odds))
            sums[0] += weighted_probability
            sums[1] += weighted_probability * mean
            sums[2] += weighted_probability * (mean**2 + variance)
            sums[3] += weight / (1 + odds) * (by_family @ same_set == by_family).ravel()
            total_weight += weight
        _toggle_pivot(matrix, int(cumulative_rates.searchsorted(uniform * cumulative_rates[-1])))
    probability, first_moment, second_moment, empty = sums.reshape(4, *shape) / total_weight
    # A set of n parameters has prior odds of n to 1 against being empty.
    set_sizes = membership.sum(axis=0)
    empty = np.clip(empty @ membership / set_sizes, 1e-300, 1 - 1e-16)
    set_log_bayes_factor = np.log((1 - empty) / empty / set_sizes)
    return ModelAverage(
        probability,
        sd.reshape(shape) * first_moment,
        sd.reshape(shape) * np.sqrt(np.maximum(second_moment - first_moment**2, 0)),
        np.clip(set_log_bayes_factor, -MAX_LOG_BAYES_FACTOR, MAX_LOG_BAYES_FACTOR),
    )
