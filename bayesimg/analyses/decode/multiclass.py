"""Decode three or more classes, by one decoder for each class against the others."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.decode.pipeline import SIGNIFICANCE_LEVEL, DecodingResult, decode
from bayesimg.analyses.decode.runs import Experiment
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.parallel.runner import Jobs


@dataclass(frozen=True, eq=False)
class MulticlassResult:
    """Each class's decoder, and each volume's true and held-out class: -1 if it is not scored."""

    decoders: list[DecodingResult]
    true_classes: Integers
    predicted_classes: Integers

    @property
    def confusion(self) -> Integers:
        """The number of scored volumes, as [true class, predicted class]."""
        counts, is_scored = np.zeros((len(self.decoders),) * 2, int), self.predicted_classes >= 0
        np.add.at(counts, (self.true_classes[is_scored], self.predicted_classes[is_scored]), 1)
        return counts

    @property
    def accuracy(self) -> float:
        """The mean recall of the classes that have scored volumes."""
        totals = self.confusion.sum(axis=1)
        return float(np.mean(np.diag(self.confusion)[totals > 0] / totals[totals > 0]))

    @property
    def log_bayes_factor(self) -> float:
        """The sum over the decoders. It only ranks regions and priors."""
        return sum(decoder.log_bayes_factor for decoder in self.decoders)

    @property
    def p(self) -> float:
        """The p-value under the null hypothesis that no class is encoded, by Bonferroni."""
        return min(len(self.decoders) * min(each.validation.p for each in self.decoders), 1.0)

    def is_decodable(self, test_count: int = 1) -> bool:
        """Whether any class is decodable, Bonferroni-corrected for `test_count` models."""
        return self.p * test_count < SIGNIFICANCE_LEVEL


def build_class_experiments(
    responses: ArrayLike, confounds: ArrayLike | None = None, runs: ArrayLike | None = None
) -> list[Experiment]:
    """Return an experiment for each class, whose target is its response less the others' mean.

    Parameters
    ----------
    responses : array of shape (volume, class)
        Indicators, or expected responses. A row of NaN skips a volume.
    confounds, runs
        As for `Experiment.of`.
    """
    values = np.asarray(responses, float)
    others = (values.sum(axis=1, keepdims=True) - values) / (values.shape[1] - 1)
    experiments = [Experiment.of(target, confounds, runs) for target in (values - others).T]
    is_informative = [[s.is_informative for s in each.test_segments] for each in experiments]
    if not np.all(is_informative, axis=0).any():
        raise InputError(
            f"`classes`: expected a run, or a quarter of a single run, with all {len(experiments)} "
            "classes, found none"
        )
    return experiments


def decode_classes(
    series: Floats,
    experiments: Sequence[Experiment],
    positions: Floats,
    prior: str = "sparse",
    jobs: Jobs = None,
) -> MulticlassResult:
    """Assign each held-out volume to the class whose decoder predicts the highest value.

    `experiments` is from `build_class_experiments`, and the other arguments are as for `decode`. A
    volume is scored if a class's target exceeds half of its maximum.
    """
    decoders = [decode(series, each, positions, prior, jobs) for each in experiments]
    targets = np.nan_to_num([each.target / np.nanmax(each.target) for each in experiments])
    true_classes = np.where(targets.max(axis=0) > 0.5, targets.argmax(axis=0), -1)
    predictions = np.array([decoder.validation.predicted for decoder in decoders])
    is_scored = (true_classes >= 0) & np.isfinite(predictions).all(axis=0)
    return MulticlassResult(decoders, true_classes, np.where(is_scored, predictions.argmax(0), -1))
