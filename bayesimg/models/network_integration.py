"""Integrate a network's neural and haemodynamic states for a batch of parameter sets.

A cell is one region under one parameter set. Cells are stored region by region in the rows of one
work array, whose constant stride lets the compiler vectorise without aliasing checks.
"""

from math import log

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.models import balloon
from bayesimg.models.balloon import AUTOREGULATION_RATE, OUTFLOW_EXPONENT, RESTING_OXYGEN_EXTRACTION
from bayesimg.numerics.compiler import allocate_aligned, compile_inline, kernel
from bayesimg.numerics.elementary import exp
from bayesimg.numerics.scalar_functions import make_vectorisable

MAX_CELL_COUNT = 256
_ROW_STRIDE = MAX_CELL_COUNT + 8  # a power of two would put every row in the same cache set
_STATE_COUNT = 1 + balloon.STATE_COUNT
_START_OFFSET, _STAGE_OFFSET, _END_OFFSET, _NEURAL_OFFSET = (
    k * _STATE_COUNT * _ROW_STRIDE for k in range(4)
)
_DECAY_OFFSET, _TRANSIT_OFFSET = _NEURAL_OFFSET + _ROW_STRIDE, _NEURAL_OFFSET + 2 * _ROW_STRIDE
_DEOXY_PER_FLOW = (
    1
    + (1 - RESTING_OXYGEN_EXTRACTION)
    * log(1 - RESTING_OXYGEN_EXTRACTION)
    / RESTING_OXYGEN_EXTRACTION
)
# The classical Runge-Kutta scheme: each stage's weight, and the node of the next stage.
_RK4_WEIGHTS, _RK4_NODES = (1 / 6, 1 / 3, 1 / 3, 1 / 6), (0.5, 0.5, 1.0, 0.0)


def compute_linearised_derivatives(
    activity: float,
    signal: float,
    log_flow: float,
    log_volume: float,
    log_deoxy: float,
    decay: float,
    feedback: float,
    transit: float,
) -> tuple[float, float, float, float]:
    """Return `balloon.compute_state_derivatives` to first order about rest."""
    log_outflow_rate, inverse_transit = log_volume * OUTFLOW_EXPONENT, 1.0 / transit
    return (
        activity - decay * signal - feedback * log_flow,
        signal,
        (log_flow - log_volume - log_outflow_rate) * inverse_transit,
        (_DEOXY_PER_FLOW * log_flow - log_deoxy - log_outflow_rate) * inverse_transit,
    )


_linearised_derivatives = make_vectorisable(compute_linearised_derivatives, False)
_nonlinear_derivatives = make_vectorisable(balloon.compute_state_derivatives, False)


@kernel
def _integrate_cells(
    terms: Floats,
    inputs: Floats,
    durations: Floats,
    step_counts: Integers,
    output_indices: Integers,
    exact: bool,
    work: Floats,
    coupling: Floats,
    activities: Floats,
    out: Floats,
) -> None:
    """Integrate over segments of constant `inputs`, storing those with an output index ≥ 0.

    `terms` is [1 + input, shift, cell]: the coupling from the region at cyclic offset `shift`, and
    last the driving input. `coupling` [shift, cell] and `activities` [2 * cell] are scratch.
    """
    region_count, cell_count = terms.shape[1] - 1, terms.shape[2]
    set_count = cell_count // region_count

    for segment in range(len(durations)):
        changed = segment == 0
        for k in range(inputs.shape[1]):
            changed |= inputs[segment, k] != inputs[segment - 1, k]
        if changed:
            for shift in range(region_count + 1):
                for j in range(cell_count):
                    coupling[shift, j] = 0.0
                for k in range(inputs.shape[1]):
                    level = inputs[segment, k]
                    for j in range(cell_count):
                        coupling[shift, j] += level * terms[k + 1, shift, j]
            for j in range(cell_count):
                baseline, modulation = terms[0, 0, j], coupling[0, j]
                coupling[0, j] = -0.5 * (
                    exp(baseline + modulation) if exact else exp(baseline) * (1.0 + modulation)
                )
            for shift in range(1, region_count):
                for j in range(cell_count):
                    coupling[shift, j] += terms[0, shift, j]

        step = durations[segment] / step_counts[segment]
        for stage in range(4 * step_counts[segment]):
            for j in range(cell_count):
                activity = work[_STAGE_OFFSET + j]
                activities[j] = activity
                work[_NEURAL_OFFSET + j] = coupling[region_count, j] + coupling[0, j] * activity
            second_copy = activities[cell_count:]
            for j in range(cell_count):
                second_copy[j] = work[_STAGE_OFFSET + j]
            for shift in range(1, region_count):
                source = activities[shift * set_count :]
                for j in range(cell_count):
                    work[_NEURAL_OFFSET + j] += coupling[shift, j] * source[j]

            weight, node = step * _RK4_WEIGHTS[stage & 3], step * _RK4_NODES[stage & 3]
            if exact:
                for j in range(cell_count):
                    _advance_stage(
                        work, j, _nonlinear_derivatives(*_load_state(work, j)), weight, node
                    )
            else:
                for j in range(cell_count):
                    _advance_stage(
                        work, j, _linearised_derivatives(*_load_state(work, j)), weight, node
                    )
            if stage & 3 == 3:
                for j in range(cell_count):
                    _commit_step(work, j)

        if output_indices[segment] >= 0:
            for j in range(cell_count):
                out[0, output_indices[segment], j] = work[_END_OFFSET + 3 * _ROW_STRIDE + j]
                out[1, output_indices[segment], j] = work[_END_OFFSET + 4 * _ROW_STRIDE + j]


@compile_inline
def _load_state(work: Floats, j: int) -> tuple[float, ...]:
    index = _STAGE_OFFSET + j
    return (
        work[index],
        work[index + _ROW_STRIDE],
        work[index + 2 * _ROW_STRIDE],
        work[index + 3 * _ROW_STRIDE],
        work[index + 4 * _ROW_STRIDE],
        work[_DECAY_OFFSET + j],
        AUTOREGULATION_RATE,
        work[_TRANSIT_OFFSET + j],
    )


@compile_inline
def _advance_stage(
    work: Floats, j: int, rates: tuple[float, ...], weight: float, node: float
) -> None:
    derivatives = (work[_NEURAL_OFFSET + j], rates[0], rates[1], rates[2], rates[3])
    for k in range(_STATE_COUNT):
        index = k * _ROW_STRIDE + j
        work[_END_OFFSET + index] += weight * derivatives[k]
        work[_STAGE_OFFSET + index] = work[_START_OFFSET + index] + node * derivatives[k]


@compile_inline
def _commit_step(work: Floats, j: int) -> None:
    for k in range(_STATE_COUNT):
        index = k * _ROW_STRIDE + j
        work[_START_OFFSET + index] = work[_STAGE_OFFSET + index] = work[_END_OFFSET + index]


def integrate_network(
    coupling_terms: Floats,
    decay: Floats,
    transit: Floats,
    inputs: Floats,
    segment_durations: Floats,
    step_counts: Integers,
    output_indices: Integers,
    *,
    exact: bool,
) -> Floats:
    """Return log volume and log deoxyhaemoglobin, as [2, output, region, parameter set].

    `coupling_terms` is [1 + input, shift, region, set], `decay` [set] and `transit` [region, set].
    Regions times sets must not exceed `MAX_CELL_COUNT`.
    """
    region_count, cell_count = len(transit), transit.size
    work = allocate_aligned((_TRANSIT_OFFSET + _ROW_STRIDE,), float)
    work[_DECAY_OFFSET:][:cell_count] = np.tile(decay, region_count)
    work[_TRANSIT_OFFSET:][:cell_count] = transit.ravel()
    out = np.empty((2, output_indices.max() + 1, cell_count))
    flat = np.ascontiguousarray(coupling_terms).reshape(
        len(coupling_terms), region_count + 1, cell_count
    )
    coupling = allocate_aligned((region_count + 1, cell_count), float)
    activities = allocate_aligned((2 * cell_count,), float)
    _integrate_cells(
        flat,
        inputs,
        segment_durations,
        step_counts,
        output_indices,
        exact,
        work,
        coupling,
        activities,
        out,
    )
    return out.reshape(2, -1, *transit.shape)
