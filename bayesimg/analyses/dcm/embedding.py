"""Generative embedding: classify subjects from their connections (Brodersen et al. 2011)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from bayesimg.analyses.dcm.study import DcmStudy
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.stats.accuracy import AccuracyPosterior, infer_balanced_accuracy

_OUTER_FOLDS, _INNER_FOLDS = 5, 4
# Folds share their training subjects, which makes the posterior a little too narrow.
_SEPARATION_PROBABILITY = 0.99
_GAIN_SIGNIFICANCE = 0.05


@dataclass(frozen=True, eq=False)
class Embedding:
    """Held-out labels, their accuracy, and the fraction of folds that used each feature."""

    predicted: list[str]
    accuracy: AccuracyPosterior
    selected: Floats

    @property
    def separated(self) -> bool:
        """Whether the balanced accuracy is credibly above chance."""
        return self.accuracy.probability_above_chance > _SEPARATION_PROBABILITY


def check_groups(labels: Sequence[str]) -> None:
    """Reject groups that are too small for stratified cross-validation."""
    counts = Counter(labels)
    if len(counts) < 2 or min(counts.values()) < _OUTER_FOLDS:
        description = ", ".join(f"{count} of {label}" for label, count in counts.most_common(8))
        raise InputError(
            f"classification needs two or more groups of at least {_OUTER_FOLDS} subjects, found "
            f"{description or 'none'}"
        )


def select_features(study: DcmStudy, labels: Sequence[str]) -> Mask:
    """Return the connections to classify by, given the labels of the study's usable subjects.

    Drives in unknown units are excluded if the groups' noise levels suggest different gains.
    """
    check_groups(labels)
    noise = study.relative_noise[study.is_usable]
    groups = [noise[np.array(labels) == label] for label in set(labels)]
    differs = scipy.stats.kruskal(*groups).pvalue < _GAIN_SIGNIFICANCE
    return ~(study.ambiguous_drives & differs)


def _score_features(features: Floats, labels: Any) -> Floats:
    """Rank standardised features as an F test would, but allow for constant ones."""
    groups = [features[labels == label] for label in np.unique(labels)]
    return np.sum([len(group) * group.mean(axis=0) ** 2 for group in groups], axis=0)


def classify_subjects(features: Floats, labels: Sequence[str], seed: int = 0) -> Embedding:
    """Classify the rows of [subject, connection] with a linear support vector machine.

    Scaling, the choice of connections and the penalty are all estimated within each training fold.
    """
    from sklearn.feature_selection import SelectKBest
    from sklearn.model_selection import GridSearchCV, StratifiedKFold
    from sklearn.pipeline import Pipeline
    from sklearn.preprocessing import StandardScaler
    from sklearn.svm import SVC

    check_groups(labels)
    true_labels, feature_count = np.array(labels), features.shape[1]
    pipeline = Pipeline(
        [
            ("scale", StandardScaler()),
            ("select", SelectKBest(_score_features)),
            ("classify", SVC(kernel="linear", class_weight="balanced")),
        ]
    )
    grid = {
        "select__k": sorted({1, min(4, feature_count), feature_count}),
        "classify__C": [0.1, 1.0],
    }
    inner, outer = (
        StratifiedKFold(fold_count, shuffle=True, random_state=seed % 2**32)
        for fold_count in (_INNER_FOLDS, _OUTER_FOLDS)
    )
    predicted, selected = true_labels.copy(), np.zeros(feature_count)
    for train, test in outer.split(features, true_labels):
        search = GridSearchCV(pipeline, grid, scoring="balanced_accuracy", cv=inner)
        predicted[test] = search.fit(features[train], true_labels[train]).predict(features[test])
        selected += search.best_estimator_["select"].get_support()
    return Embedding(
        predicted.tolist(), infer_balanced_accuracy(true_labels, predicted), selected / _OUTER_FOLDS
    )
