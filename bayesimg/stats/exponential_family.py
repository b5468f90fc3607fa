"""Priors in an exponential family, and their empirical Bayes estimation from posterior draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.stats.evidence import compute_softmax

_MAX_ITERATIONS, _TOLERANCE = 30, 0.02
# Newton's method uses the complete information minus this fraction of the missing information,
# whose Monte Carlo estimate could otherwise make the Hessian singular.
_MISSING_INFORMATION_WEIGHT = 0.9


@dataclass(frozen=True, eq=False)
class ExponentialFamily:
    """The density exp(compute_statistics(x) @ coefficients), up to a constant.

    `nodes` [node, ...] and `log_weights` [node] are a quadrature rule for its base measure.
    `bounds` [lower and upper, coefficient] constrain estimates of the coefficients.
    """

    coefficients: Floats
    nodes: Floats
    log_weights: Floats
    compute_statistics: Callable[[Floats], Floats]
    bounds: Floats

    def compute_probabilities(self) -> Floats:
        """Return the probability that each node represents."""
        log_density = self.compute_statistics(self.nodes) @ self.coefficients
        return compute_softmax(self.log_weights + log_density)[0]

    def compute_mean_and_sd(self, values: Floats) -> tuple[float, float]:
        """Return the mean and SD of a quantity, given its `values` at the nodes."""
        probabilities = self.compute_probabilities()
        mean = float(probabilities @ values)
        return mean, float(np.sqrt(probabilities @ (values - mean) ** 2))


def maximise_marginal_likelihood(
    priors: Sequence[ExponentialFamily],
    draws: Sequence[Floats],
    defaults: Sequence[ExponentialFamily],
    pseudo_counts: Sequence[float],
) -> tuple[list[Floats], float]:
    """Estimate independent priors that many units share, from each unit's posterior draws.

    The likelihood of other coefficients is estimated by reweighting the draws (Geyer and Thompson
    1992). If the estimate is far from `priors`, draw again under it and repeat.

    Parameters
    ----------
    priors
        The priors under which the draws were made.
    draws : sequence of ndarray, shape (unit, draw, ...)
        The joint draws of each prior's variable.
    defaults, pseudo_counts
        The conjugate hyperpriors, equivalent to `pseudo_counts` units drawn from `defaults`.

    Returns
    -------
    coefficients : list of ndarray
        Each prior's coefficients at the maximum of the hyperposterior.
    log_hyperposterior : float
        Its value there, up to a constant that does not depend on the priors' `bounds`.
    """
    statistics = np.concatenate(
        [prior.compute_statistics(values) for prior, values in zip(priors, draws, strict=True)], -1
    )
    nodes = [prior.compute_statistics(prior.nodes) for prior in priors]
    pseudo_sum = np.concatenate(
        [
            count * default.compute_probabilities() @ table
            for default, table, count in zip(defaults, nodes, pseudo_counts, strict=True)
        ]
    )
    initial = np.concatenate([prior.coefficients for prior in priors])
    lower, upper = np.hstack([prior.bounds for prior in priors])
    ends = np.cumsum([len(prior.coefficients) for prior in priors])
    spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    unit_counts = len(statistics) + np.array(pseudo_counts)

    def evaluate_objective(coefficients: Floats) -> tuple[float, Floats, Floats]:
        """Return the log hyperposterior, its gradient, and the damped information."""
        weights, log_evidence = compute_softmax(statistics @ (coefficients - initial), axis=1)
        means = (weights[:, None] @ statistics)[:, 0]
        weighted = (np.sqrt(weights)[..., None] * statistics).reshape(-1, len(initial))
        value = log_evidence.sum() + pseudo_sum @ coefficients
        gradient = means.sum(axis=0) + pseudo_sum
        information = _MISSING_INFORMATION_WEIGHT * (means.T @ means - weighted.T @ weighted)
        for prior, table, span, unit_count in zip(priors, nodes, spans, unit_counts, strict=True):
            weights, log_total = compute_softmax(prior.log_weights + table @ coefficients[span])
            deviations = table - (mean := weights @ table)
            value -= unit_count * log_total
            gradient[span] -= unit_count * mean
            information[span, span] += unit_count * (deviations.T * weights) @ deviations
        return float(value), gradient, information

    coefficients = initial
    value, gradient, information = evaluate_objective(coefficients)
    for _ in range(_MAX_ITERATIONS):
        is_free = np.where(gradient > 0, coefficients < upper, coefficients > lower)
        # Statistics may be redundant, and the objective need not be concave.
        curvatures, directions = np.linalg.eigh(information * np.outer(is_free, is_free))
        is_identified = np.abs(curvatures) > 1e-9 * unit_counts.max()
        directions = directions[:, is_identified] * is_free[:, None]
        step = directions @ (gradient @ directions / np.abs(curvatures[is_identified]))
        if step @ gradient < _TOLERANCE:
            break
        while True:
            proposal = np.clip(coefficients + step, lower, upper)
            if not (candidate := evaluate_objective(proposal))[0] < value - 1e-6:
                break
            step /= 2
        coefficients, (value, gradient, information) = proposal, candidate
    return [coefficients[span] for span in spans], value
