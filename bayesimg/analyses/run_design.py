"""The events, sampling times and nuisance regressors of one run, or of several in sequence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.models.hrf_basis import HRF_DURATION
from bayesimg.models.stimulus import Condition


@dataclass(frozen=True, eq=False)
class RunDesign:
    """Events and `times` [volume] in seconds, and each run's [volume, regressor] nuisance."""

    conditions: Sequence[Condition]
    times: Floats
    run_nuisances: Sequence[Floats]

    @property
    def run_rows(self) -> list[slice]:
        """The volumes of each run."""
        ends = np.cumsum([len(block) for block in self.run_nuisances]).tolist()
        return list(map(slice, [0, *ends[:-1]], ends, strict=True))

    @property
    def nuisance(self) -> Floats:
        """The regressors of all runs, with an intercept for each run but the first."""
        first, *others = self.run_nuisances
        return stack_diagonally([first, *(np.c_[np.ones(len(each)), each] for each in others)])


def stack_diagonally(blocks: Sequence[Floats]) -> Floats:
    """Return the block-diagonal matrix of `blocks`, which may have no columns."""
    rows, columns = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0).T
    matrix = np.zeros((rows[-1], columns[-1]))
    for index, block in enumerate(blocks):
        matrix[rows[index] : rows[index + 1], columns[index] : columns[index + 1]] = block
    return matrix


def concatenate_designs(designs: Sequence[RunDesign], tr: float) -> RunDesign:
    """Put runs on one time axis, whole multiples of `tr` apart, and merge conditions by name.

    The gaps are long enough that no response reaches the next run.
    """
    if len(designs) == 1:
        return designs[0]
    gap = tr * math.ceil(2 * HRF_DURATION / tr)
    events: dict[str, list[Floats]] = {}
    times: list[Floats] = []
    for design in designs:
        first, last = design.times[0] - HRF_DURATION, design.times[-1]
        offset = (times[-1][-1] + gap if times else 0.0) - design.times[0]
        times.append(design.times + offset)
        for condition in design.conditions:
            ends = condition.onsets + condition.durations
            onsets = np.maximum(condition.onsets, first)
            columns = np.array(
                [onsets + offset, np.minimum(ends, last) - onsets, condition.amplitudes]
            )
            is_in_run = (condition.onsets < last) & (ends > first)
            events.setdefault(condition.name, []).append(columns[:, is_in_run])
    return RunDesign(
        [Condition(name, *np.hstack(columns)) for name, columns in events.items()],
        np.concatenate(times),
        [block for design in designs for block in design.run_nuisances],
    )
