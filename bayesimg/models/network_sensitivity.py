"""Forward sensitivities of a linearised network's states to its connections.

Under constant inputs the states follow dx/dt = M x, and a Runge-Kutta step of length h multiplies
them by R = Σ (hM)ᵏ / k!, for k ≤ 4. Its derivative is Σ hᵃ⁺ᵇ⁺¹ Mᵃ dM Mᵇ / (a + b + 1)!, for
a + b < 4. All parameters share M, so their sensitivities advance by matrix products, in float32.

The states are each region's activity, a constant 1, and each region's four haemodynamic states.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import factorial
from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.models.balloon import STATE_COUNT
from bayesimg.models.network_adjoint import LinearSystem

_ORDER = 4
_TAYLOR_COEFFICIENTS = np.array([1 / factorial(k) for k in range(_ORDER + 1)])
_MAX_CACHED_PROPAGATORS = 64


class _Propagator(NamedTuple):
    """The linear maps of one segment. A node is a pair of a step and a power a of M."""

    transition: Floats  # [state, state]
    haemodynamic_blocks: Floats  # [region, 4, 4]: the diagonal blocks of `transition`
    sources: Floats  # [node, source, source]: from the initial activities to those at the nodes
    responses: Floats  # [target, state, node]: from a node's forcing to the final states


def _build_system_matrices(system: LinearSystem) -> Floats:
    """Return M as [level, state, state]."""
    level_count, n = system.drive.shape
    matrices = np.zeros((level_count, *2 * [(1 + STATE_COUNT) * n + 1]), np.float32)
    matrices[:, :n, :n], matrices[:, :n, n] = system.coupling, system.drive
    rows = n + 1 + np.arange(STATE_COUNT * n).reshape(n, STATE_COUNT)
    columns = np.c_[np.arange(n), rows]
    matrices[:, rows[:, :, None], columns[:, None]] = system.haemodynamics.transpose(2, 0, 1)
    return matrices


def _build_propagator(powers: Floats, duration: float, step_count: int) -> _Propagator:
    """Compose `step_count` steps over `duration` seconds, given `powers` [k, state, state] of M."""
    state_count = powers.shape[1]
    n = state_count // (1 + STATE_COUNT)
    weights = _TAYLOR_COEFFICIENTS * (duration / step_count) ** np.arange(_ORDER + 1)
    weights = weights.astype(np.float32)
    step_matrix = np.tensordot(weights, powers, 1)
    hankel = np.r_[weights, np.zeros_like(weights)][1 + np.add.outer(*2 * [np.arange(_ORDER)])]
    sources = [np.tensordot(hankel, powers[:_ORDER, : n + 1, : n + 1], 1)]
    responses = [powers[:_ORDER, :, :n]]
    for _ in range(step_count - 1):
        sources.append(sources[-1] @ step_matrix[: n + 1, : n + 1])
        responses.append(step_matrix @ responses[-1])
    transition = np.linalg.matrix_power(step_matrix, step_count)
    blocks = transition[n + 1 :, n + 1 :].reshape(n, STATE_COUNT, n, STATE_COUNT)
    return _Propagator(
        transition,
        np.einsum("rirj->rij", blocks).copy(),
        np.concatenate(sources),
        np.concatenate(responses[::-1]).T.copy(),
    )


def integrate_sensitivities(
    system: LinearSystem,
    source_indices: Integers,
    entry_derivatives: Floats,
    segments: Iterable[tuple[int, float, int]],
) -> Iterator[tuple[Floats, Floats]]:
    """Yield the haemodynamic states and their sensitivities at the end of each segment.

    Parameters
    ----------
    system : LinearSystem
    source_indices : ndarray, shape (target, slot)
        Each parameter changes one entry of M, in its target's row. This is the entry's column.
    entry_derivatives : ndarray, shape (level, target, slot)
        The derivative of that entry with respect to the parameter.
    segments : iterable of tuple
        Each segment's level index, duration in seconds and step count.

    Yields
    ------
    states : ndarray, shape (region, 4)
    sensitivities : ndarray, shape (region, 4, target * slot)
        The next segment overwrites it.
    """
    matrices = _build_system_matrices(system)
    (n, slot_count), state_count = source_indices.shape, matrices.shape[1]
    entry_derivatives = entry_derivatives.astype(np.float32)

    @lru_cache(_MAX_CACHED_PROPAGATORS)
    def get_powers(level: int) -> Floats:
        return np.array([np.linalg.matrix_power(matrices[level], k) for k in range(_ORDER + 1)])

    @lru_cache(_MAX_CACHED_PROPAGATORS)
    def get_propagator(level: int, duration: float, step_count: int) -> _Propagator:
        return _build_propagator(get_powers(level), duration, step_count)

    state: Floats = np.eye(state_count, dtype=np.float32)[n]
    current, following, term = np.zeros((3, state_count, n * slot_count), np.float32)
    haemodynamic_shape = n, STATE_COUNT, -1
    for level, duration, step_count in segments:
        transition, blocks, sources, responses = get_propagator(level, duration, step_count)
        forcing = (sources @ state[: n + 1]).take(source_indices, axis=1) * entry_derivatives[level]
        by_target = following.reshape(state_count, n, slot_count).swapaxes(0, 1)
        np.matmul(responses, forcing.swapaxes(0, 1), out=by_target)
        following += np.matmul(transition[:, :n], current[:n], out=term)
        sensitivities = following[n + 1 :].reshape(haemodynamic_shape)
        sensitivities += np.matmul(
            blocks,
            current[n + 1 :].reshape(haemodynamic_shape),
            out=term[n + 1 :].reshape(haemodynamic_shape),
        )
        state, current, following = transition @ state, following, current
        yield state[n + 1 :].reshape(n, STATE_COUNT), sensitivities
