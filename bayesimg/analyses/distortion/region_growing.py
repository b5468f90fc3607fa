"""The compiled loops of `unwrapping`.

Arrays are flat, with x fastest, and are padded by two voxels of `BORDER`. Phase is in cycles.
"""

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.numerics.compiler import compile_inline, kernel
from bayesimg.numerics.elementary import log_float32

# The states of a voxel. Those from GAP to STEEP have yet to be queued.
BORDER, GAP, SMOOTH, STEEP, QUEUED, DONE = 0, 1, 2, 3, 4, 8
LEVEL_COUNT = 256
_LEVELS_PER_E_FOLD = 12
# In cycles²: a voxel whose squared steps to its neighbours sum to less needs no extrapolation.
_STEEP_THRESHOLD = 0.1
# Below 1, so that a slope decays in noise.
_SLOPE_DAMPING = 0.9

_F = np.float32
_U = np.uintp


@compile_inline
def _compute_wrapped_step(phase: Floats, states: Integers, index: int, neighbour: int) -> _F:
    step: _F = phase[_U(neighbour)] - phase[_U(index)]
    return step - np.rint(step) if states[_U(neighbour)] >= SMOOTH else _F(0)


@kernel
def grade_voxels(
    phase: Floats,
    magnitude: Floats,
    states: Integers,
    strides: tuple[int, int, int],
    levels: Integers,
    graded_states: Integers,
) -> None:
    """Quantise each voxel's log cost: its squared first and second differences, over magnitude²."""
    for offset in range(len(phase) - 2 * strides[2]):
        index, first, second, count = offset + strides[2], _F(0), _F(0), _F(0.2)
        for stride in strides:
            above = _compute_wrapped_step(phase, states, index, index + stride)
            below = _compute_wrapped_step(phase, states, index, index - stride)
            curvature = above + below - np.rint(above + below)
            first += above * above + below * below
            second += curvature * curvature
            count += _F(states[_U(index + stride)] >= SMOOTH)
            count += _F(states[_U(index - stride)] >= SMOOTH)
        power = magnitude[_U(index)] * magnitude[_U(index)] + _F(1e-3)
        cost = (first + _F(2) * second + _F(0.02)) / (count * power)
        level = _F(128) + _F(_LEVELS_PER_E_FOLD) * log_float32(cost)
        state = states[_U(index)]
        level = min(max(level, _F(0)), _F(LEVEL_COUNT - 2))
        levels[_U(index)] = np.int32(level) if state == SMOOTH else LEVEL_COUNT - 1
        graded_states[_U(index)] = state + ((state == SMOOTH) & (first > _F(_STEEP_THRESHOLD)))


@kernel
def grow_region(
    phase: Floats,
    levels: Integers,
    states: Integers,
    strides: tuple[int, int, int],
    seed: int,
    voxel_count: int,
    links: Integers,
    queue_ends: Integers,
    weights: Floats,
) -> None:
    """Unwrap `voxel_count` voxels in place, always taking the frontier's lowest level.

    A voxel takes the cycle nearest to a weighted prediction from its unwrapped neighbours. A `GAP`
    voxel takes the prediction itself, and so carries it to the next connected component.
    The frontier is a linked list per level: `links`, and `queue_ends`, [2, level], filled with -1.
    """
    heads, tails = queue_ends[0], queue_ends[1]
    level = 0
    heads[0], tails[0], links[seed] = seed, seed, -1
    states[seed] |= QUEUED
    while voxel_count:
        index = heads[_U(level)]
        if index < 0:
            level += 1
            continue
        heads[_U(level)] = links[_U(index)]
        kind, total, total_weight = states[_U(index)] & ~QUEUED, _F(0), _F(1e-30)
        for step in (strides[0], -strides[0], strides[1], -strides[1], strides[2], -strides[2]):
            neighbour, beyond = _U(index + step), _U(index + 2 * step)
            state, neighbour_level = states[neighbour], levels[neighbour]
            if state == DONE:
                prediction = phase[neighbour]
                # A slope from less reliable voxels could start a ramp of one cycle per voxel.
                if kind == STEEP and states[beyond] == DONE and levels[beyond] <= levels[_U(index)]:
                    prediction += _F(_SLOPE_DAMPING) * (prediction - phase[beyond])
                total += weights[neighbour_level] * prediction
                total_weight += weights[neighbour_level]
            elif BORDER < state < QUEUED:
                states[neighbour], links[neighbour] = state | QUEUED, -1
                if heads[neighbour_level] < 0:
                    heads[neighbour_level] = neighbour
                else:
                    links[_U(tails[neighbour_level])] = neighbour
                tails[neighbour_level] = neighbour
                level = min(level, neighbour_level + 0)
        difference = total / total_weight - phase[_U(index)]
        phase[_U(index)] += difference if kind == GAP else np.rint(difference)
        states[_U(index)] = DONE
        voxel_count -= kind != GAP


def build_level_weights() -> Floats:
    """Return the reciprocal of the cost at each level."""
    return np.exp((128 - np.arange(LEVEL_COUNT, dtype=np.float32)) / _LEVELS_PER_E_FOLD)
