"""The posterior of a classifier's balanced accuracy (Brodersen et al. 2010)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.stats.evidence import compute_softmax

_BIN_COUNT = 2000


@dataclass(frozen=True)
class AccuracyPosterior:
    """The mean of the per-class accuracies: observed, and its posterior under flat priors."""

    balanced_accuracy: float
    posterior_mean: float
    interval: tuple[float, float]  # 95%
    chance: float
    probability_above_chance: float


def _discretise_beta(correct_count: int, error_count: int) -> Floats:
    rates = (np.arange(_BIN_COUNT) + 0.5) / _BIN_COUNT
    log_density = correct_count * np.log(rates) + error_count * np.log1p(-rates)
    return compute_softmax(log_density)[0]


def infer_balanced_accuracy(
    true_labels: ArrayLike, predicted_labels: ArrayLike
) -> AccuracyPosterior:
    """Infer the balanced accuracy of `predicted_labels`, treating trials as independent."""
    labels, is_correct = np.asarray(true_labels), np.equal(true_labels, predicted_labels)
    classes = [is_correct[labels == label] for label in np.unique(labels)]
    masses = np.ones(1)
    for outcomes in classes:
        masses = np.convolve(masses, _discretise_beta(int(outcomes.sum()), int((~outcomes).sum())))
    values = (np.arange(len(masses)) / len(classes) + 0.5) / _BIN_COUNT
    cdf, chance_level = np.cumsum(masses) - masses / 2, 1 / len(classes)
    low, high = np.interp([0.025, 0.975], cdf, values)
    return AccuracyPosterior(
        balanced_accuracy=float(np.mean([outcomes.mean() for outcomes in classes])),
        posterior_mean=float(masses @ values),
        interval=(float(low), float(high)),
        chance=chance_level,
        probability_above_chance=float(max(1 - np.interp(chance_level, values, cdf), 0)),
    )
