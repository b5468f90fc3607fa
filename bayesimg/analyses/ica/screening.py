"""Detect acquisition defects that would become components: missing voxels and gain steps."""

import itertools
from collections.abc import Sequence

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

MIN_VOXELS = 20
_MIN_COVERAGE = 0.5
# BOLD changes the mean of a whole image by a few percent at most, and not between two volumes.
_MIN_GAIN_STEP = 0.1
_MIN_SEGMENT_VOLUMES = 10
# Raw signal is at least this multiple of its typical change between volumes; centred data are not.
_MIN_BASELINE_RATIO = 5.0


def select_runs(valid_masks: Mask, labels: Sequence[str]) -> Mask:
    """Return which runs of a group to analyse, given their valid voxels as [run, voxel].

    The group is analysed in the voxels that all its runs have, so a run with few is excluded.
    """
    is_common = 2 * valid_masks.sum(axis=0) > len(valid_masks)
    is_selected = (valid_masks.sum(axis=1) >= MIN_VOXELS) & (
        np.sum(valid_masks & is_common, axis=1) >= _MIN_COVERAGE * is_common.sum()
    )
    shared_count = valid_masks[is_selected].all(axis=0).sum() * is_selected.any()
    if shared_count < MIN_VOXELS:
        raise InputError(
            f"expected at least {MIN_VOXELS} voxels that are finite and vary in time in every "
            f"run, found {shared_count}"
        )
    is_covered = valid_masks[is_selected].any(axis=0)
    for label, is_valid, selected in zip(labels, valid_masks, is_selected, strict=True):
        if not selected:
            log.warning(
                "%s is excluded, and its rows of the time courses are 0: only %d voxel(s) are "
                "finite and vary in time",
                label,
                is_valid.sum(),
            )
        elif missing_count := np.sum(is_covered & ~is_valid):
            log.warning(
                "%s is constant, zero-filled or not finite in %d voxel(s) that other runs have: "
                "they are excluded for the whole group",
                label,
                missing_count,
            )
    return is_selected


def remove_gain_steps(series: Floats) -> None:
    """Rescale [volume, voxel] in place where its mean steps, as between concatenated runs."""
    level = series.mean(axis=1, dtype=float)
    if level.min() <= _MIN_BASELINE_RATIO * np.median(np.abs(series[-1] - series[-2])):
        return
    log_level, threshold, width = np.log(level), np.log1p(_MIN_GAIN_STEP), _MIN_SEGMENT_VOLUMES
    boundaries = [0]
    for index in np.flatnonzero(np.abs(np.diff(log_level)) > threshold) + 1:
        if boundaries[-1] + width <= index <= len(series) - width:
            before, after = log_level[index - width : index], log_level[index : index + width]
            # Unlike a spike or a fluctuation, a step separates all volumes on its two sides.
            if max(after.min() - before.max(), before.min() - after.max()) > threshold:
                boundaries.append(int(index))
    if len(boundaries) == 1:
        return
    log.warning(
        "the mean intensity steps at zero-based volume(s) %s, as in concatenated runs: each "
        "segment is rescaled to the same mean",
        ", ".join(map(str, boundaries[1:])),
    )
    for start, stop in itertools.pairwise([*boundaries, len(series)]):
        series[start:stop] *= level.mean() / level[start:stop].mean()
