"""Reverse-mode differentiation of a linearised network's integration, for one parameter set.

The states are [5, region]: activity, then the four haemodynamic states. For dx/dt = M x + d, a
Runge-Kutta step of length h is Horner's scheme: y ← x + h (M y + d) / k for k = 4, 3, 2, 1.
"""

from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.models import balloon
from bayesimg.numerics.compiler import kernel

_STAGE_COUNT, _STATE_COUNT = 4, 1 + balloon.STATE_COUNT


class LinearSystem(NamedTuple):
    """The entries of M and d under each level of the inputs, or a gradient with respect to them."""

    coupling: Floats  # [level, target, source]
    drive: Floats  # [level, target]
    haemodynamics: Floats  # [4, 5, region]: the four rates' derivatives with respect to the states


@kernel
def _integrate_forward(
    coupling_by_source: Floats,
    drive: Floats,
    haemodynamics: Floats,
    levels: Integers,
    steps: Floats,
    stages: Floats,
) -> None:
    """Fill `stages` [1 + 4 * step, 5, region], given the initial state in its first row."""
    region_count = stages.shape[2]
    for index in range(len(stages) - 1):
        step, stage = divmod(index, _STAGE_COUNT)
        level, weight = levels[step], steps[step] / (_STAGE_COUNT - stage)
        start, current, out = stages[index - stage], stages[index], stages[index + 1]
        for i in range(region_count):
            out[0, i] = start[0, i] + weight * drive[level, i]
        for j in range(region_count):
            activity = weight * current[0, j]
            for i in range(region_count):
                out[0, i] += coupling_by_source[level, j, i] * activity
        for row in range(1, _STATE_COUNT):
            for i in range(region_count):
                rate = 0.0
                for column in range(_STATE_COUNT):
                    rate += haemodynamics[row - 1, column, i] * current[column, i]
                out[row, i] = start[row, i] + weight * rate


@kernel
def _integrate_backward(
    system: LinearSystem,
    levels: Integers,
    steps: Floats,
    stages: Floats,
    adjoints: Floats,
    work: Floats,
    gradient: LinearSystem,
) -> None:
    """Accumulate `gradient`, and each step's adjoint in `adjoints` [1 + step, 5, region]."""
    region_count = stages.shape[2]
    coupling, _, haemodynamics = system
    coupling_gradient, drive_gradient, haemodynamic_gradient = gradient
    for index in range(len(stages) - 2, -1, -1):
        step, stage = divmod(index, _STAGE_COUNT)
        level, weight = levels[step], steps[step] / (_STAGE_COUNT - stage)
        incoming = adjoints[step + 1] if stage == _STAGE_COUNT - 1 else work[(stage + 1) % 2]
        current, out = stages[index], work[stage % 2]
        for row in range(_STATE_COUNT):
            for i in range(region_count):
                adjoints[step, row, i] += incoming[row, i]
                out[row, i] = 0.0
        for i in range(region_count):
            adjoint = weight * incoming[0, i]
            drive_gradient[level, i] += adjoint
            for j in range(region_count):
                out[0, j] += adjoint * coupling[level, i, j]
                coupling_gradient[level, i, j] += adjoint * current[0, j]
        for row in range(_STATE_COUNT - 1):
            for column in range(_STATE_COUNT):
                for i in range(region_count):
                    adjoint = weight * incoming[row + 1, i]
                    out[column, i] += adjoint * haemodynamics[row, column, i]
                    haemodynamic_gradient[row, column, i] += adjoint * current[column, i]
        if stage == 0:
            for row in range(_STATE_COUNT):
                for i in range(region_count):
                    adjoints[step, row, i] += out[row, i]


class Trajectory:
    """Integrates `system` from rest, by `steps` in seconds under the input `levels`."""

    def __init__(self, system: LinearSystem, levels: Integers, steps: Floats) -> None:
        self._system = LinearSystem(*map(np.ascontiguousarray, system))
        self._levels, self._steps = levels, steps
        self._stages = np.empty((1 + _STAGE_COUNT * len(steps), *system.haemodynamics.shape[1:]))
        self._stages[0] = 0
        _integrate_forward(
            system.coupling.mT.copy(), *self._system[1:], levels, steps, self._stages
        )

    @property
    def states(self) -> Floats:
        """The states at rest and after each step, as [1 + step, 5, region]."""
        return self._stages[::_STAGE_COUNT]

    def backpropagate_gradient(self, state_gradient: Floats) -> LinearSystem:
        """Map a gradient with respect to `states`, which is overwritten, to one for the system."""
        gradient = LinearSystem(*map(np.zeros_like, self._system))
        work = np.empty((2, *state_gradient.shape[1:]))
        _integrate_backward(
            self._system, self._levels, self._steps, self._stages, state_gradient, work, gradient
        )
        return gradient
