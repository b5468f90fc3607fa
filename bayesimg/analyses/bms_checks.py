"""Detect log evidences of different data, whose comparison is invalid."""

import itertools
from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.bms import DECISIVE_LOG_FACTOR
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

_MAX_SAMPLE_SIZE = 1000
_MIN_VOXEL_COUNT = 50
_ADVICE = (
    "Compared fits must share their scans, mask, scaling and order of subjects; if they do, pass "
    "`same_data`"
)


def _is_on_different_scale(first: Floats, second: Floats) -> bool:
    """Whether two sets of absolute log evidences differ by over 20% in over 90% of entries."""
    magnitudes = np.abs([first, second])
    difference = (first - second) * np.sign(np.median(first - second))
    is_large = difference > np.maximum(magnitudes.max(axis=0) / 5, DECISIVE_LOG_FACTOR)
    is_large &= magnitudes.min(axis=0) > DECISIVE_LOG_FACTOR
    return bool(is_large.mean() > 0.9)


def check_baseline(values: Floats, models: Sequence[str]) -> None:
    """Reject a model that is 0 throughout [subject, model, ...] beside absolute log evidences.

    It would win everywhere, whereas a baseline of log Bayes factors lies near the best alternative.
    """
    is_zero = np.array([not np.any(np.abs(values[:, k]) > 0) for k in range(len(models))])
    if is_zero.all() or not is_zero.any():
        return
    best = values[:, ~is_zero].max(axis=1)
    best = best[np.abs(best) > 0]
    if best.size and np.mean(best < -DECISIVE_LOG_FACTOR) > 0.9:
        raise InputError(
            f"the evidence of {models[int(is_zero.argmax())]} is 0 throughout, and the best other "
            f"model's is about {np.median(best):.0f}, as when a failed fit is zero-filled. If "
            "these are log Bayes factors against that model, pass `same_data`"
        )


def check_table_scales(values: Floats, models: Sequence[str]) -> None:
    """Warn of a column on a different scale. A table has too few values to justify an error."""
    for model, column in zip(models[1:], values.T[1:], strict=True):
        if _is_on_different_scale(values[:, 0], column):
            log.warning(
                "the evidences of %s and %s differ by more than 20%% of their magnitude. %s",
                models[0],
                model,
                _ADVICE,
            )


def _check_masks(values: Floats, subjects: Sequence[str], models: Sequence[str]) -> None:
    # A model that is 0 throughout is the baseline of log Bayes factors.
    nonzero_models = np.flatnonzero([values[:, model].any() for model in range(len(models))])
    for subject, rows in zip(subjects, values, strict=True):
        is_zero, has_value = rows[nonzero_models] == 0, np.abs(rows[nonzero_models]) > 0
        if (is_masked := is_zero & has_value.any(axis=0)).any():
            model = is_masked.sum(axis=1).argmax()
            raise InputError(
                f"subject {subject}: the evidence of {models[nonzero_models[model]]} is 0, "
                f"as outside a mask, "
                f"in {is_masked[model].sum()} voxel(s) where other models have one. {_ADVICE}"
            )


def _find_swapped_subjects(first: Floats, second: Floats) -> tuple[int, int] | None:
    """Find two subjects whose [subject, voxel] maps are swapped between `first` and `second`.

    A subject's noise has a similar effect on the evidence of every model.
    """
    first, second = (maps - maps.mean(axis=1, keepdims=True) for maps in (first, second))
    distance = np.sum(first**2, axis=1)[:, None] + np.sum(second**2, axis=1) - 2 * first @ second.T
    self_distance = np.maximum(distance.diagonal(), 0)
    pairs = np.argwhere(np.abs(distance) < np.minimum.outer(self_distance, self_distance) / 5)
    return (int(pairs[0, 0]), int(pairs[0, 1])) if len(pairs) else None


def check_evidence_maps(values: Floats, subjects: Sequence[str], models: Sequence[str]) -> None:
    """Reject [subject, model, voxel] if the masks, scaling or order of subjects differ."""
    check_baseline(values, models)
    _check_masks(values, subjects, models)
    sample = values[..., :: values.shape[2] // _MAX_SAMPLE_SIZE + 1].astype(float)
    is_observed = np.isfinite(sample).all(axis=1) & sample.any(axis=1)
    complete_sample = sample[..., is_observed.all(axis=0)]
    for index, next_index in itertools.pairwise(range(len(models))):
        if complete_sample.shape[2] >= _MIN_VOXEL_COUNT and (
            pair := _find_swapped_subjects(
                complete_sample[:, index], complete_sample[:, next_index]
            )
        ):
            raise InputError(
                f"the evidence of {models[index]} for subject {subjects[pair[0]]} looks like "
                f"that of {models[next_index]} for subject {subjects[pair[1]]}. {_ADVICE}"
            )
        for subject, rows, is_valid in zip(subjects, sample, is_observed, strict=True):
            first, second = rows[index, is_valid], rows[next_index, is_valid]
            if is_valid.sum() >= _MIN_VOXEL_COUNT and _is_on_different_scale(first, second):
                raise InputError(
                    f"subject {subject}: the evidence of {models[index]} is about "
                    f"{np.median(first):.0f} and that of {models[next_index]} "
                    f"{np.median(second):.0f}, "
                    f"with a similar difference in nearly every voxel. {_ADVICE}"
                )
