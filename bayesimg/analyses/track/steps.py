"""Step all lanes through the samples, and locate their points (Behrens et al. 2003, 2007).

`lanes` is a `LANE_STATE` record. Its fields, like every array here, are flat pointers.
"""

from typing import Any

import numpy as np

from bayesimg.analyses.track.field import DIRECTION_SCALE, FOLLOWED, REVERSED, SHIFTS
from bayesimg.analyses.track.layout import CHUNK_STEPS, LANE_COUNT, WARP_GRID, TrackingKernelInputs
from bayesimg.numerics.compiler import subroutine

_F, _I, _U = np.float32, np.int32, np.uint64
_ZERO, _HALF, _ONE = _F(0), _F(0.5), _F(1)
CHUNK_POINTS = CHUNK_STEPS * LANE_COUNT


@subroutine
def unpack_direction(word: Any) -> Any:
    """Unpack a fibre into a vector of length `DIRECTION_SCALE`."""
    sign = -_ONE if word & REVERSED else _ONE
    return (
        sign * _F(_I(_I(word << (22 - SHIFTS[0])) >> 22)),
        sign * _F(_I(_I(word << (22 - SHIFTS[1])) >> 22)),
        sign * _F(_I(word >> SHIFTS[2])),
    )


@subroutine
def _draw_random_bits(lanes: Any) -> None:
    """Advance each lane's SplitMix64."""
    for i in range(LANE_COUNT):
        bits = lanes.random_state[i] = lanes.random_state[i] + _U(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> _U(30))) * _U(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> _U(27))) * _U(0x94D049BB133111EB)
        lanes.address[i] = bits ^ (bits >> _U(31))
    for i in range(LANE_COUNT):
        lanes.low_bits[i], lanes.high_bits[i] = lanes.address[i], lanes.address[i] >> _U(32)


@subroutine
def _clamp_position(position: Any, maximum: Any) -> Any:
    position = position if position > _ZERO else _ZERO
    return position if position < maximum else maximum


@subroutine
def _draw_neighbour(position: Any, size: Any, bits: Any) -> Any:
    """Return the nearest voxel, and one of the two adjacent ones drawn with linear weights."""
    position = _clamp_position(position, _F(size - 2))
    return _I(position + _HALF), _I(position + (_F(_I(bits & 4095)) + _HALF) * _F(2**-12))


@subroutine
def _draw_samples(lanes: Any, inputs: TrackingKernelInputs, lookahead: Any) -> None:
    """Draw a voxel and a sample for each lane, `lookahead` steps ahead of its position."""
    nx = inputs.extent[0]
    ny = inputs.extent[1]
    nz = inputs.extent[2]
    draw_count = _I(inputs.draw_count)
    ax, ay, az = lookahead * inputs.step[0], lookahead * inputs.step[1], lookahead * inputs.step[2]
    for i in range(LANE_COUNT):
        low, high = lanes.low_bits[i], lanes.high_bits[i]
        x, other_x = _draw_neighbour(lanes.x[i] + ax * lanes.dx[i], nx, low)
        y, other_y = _draw_neighbour(lanes.y[i] + ay * lanes.dy[i], ny, _I(low >> 16))
        z, other_z = _draw_neighbour(lanes.z[i] + az * lanes.dz[i], nz, high)
        lanes.nearest[i] = x + nx * (y + ny * z)
        lanes.picked[i] = other_x + nx * (other_y + ny * other_z)
        lanes.draw[i] = _I(_I(_I(high >> 16) & 65535) * draw_count) >> 16
    for i in range(LANE_COUNT):
        lanes.inside[i] = inputs.rows[lanes.nearest[i]]
        lanes.picked[i] = inputs.rows[lanes.picked[i]]
    for i in range(LANE_COUNT):
        # A voxel drawn outside the mask is replaced by the one that contains the point.
        row = (
            lanes.picked[i] if (lanes.picked[i] != 0) & (lanes.inside[i] != 0) else lanes.inside[i]
        )
        lanes.address[i] = (row * draw_count + lanes.draw[i]) * inputs.fibre_count
        lanes.cosine[i] = _ZERO


@subroutine
def _select_fibres(lanes: Any, packed_fibres: Any, fibre_count: int) -> None:
    """Select the sample's fibre that is most parallel to the running mean direction.

    The previous step alone is one noisy sample, which would let streamlines change bundle.
    """
    for fibre in range(fibre_count):
        for i in range(LANE_COUNT):
            lanes.word[i] = packed_fibres[np.int64(lanes.address[i]) + fibre]
        for i in range(LANE_COUNT):
            word, best_cosine, chosen = lanes.word[i], lanes.cosine[i], lanes.chosen[i]
            x, y, z = unpack_direction(_I(word & ~REVERSED))
            cosine = x * lanes.mean_dx[i] + y * lanes.mean_dy[i] + z * lanes.mean_dz[i]
            is_better = (abs(cosine) > best_cosine) & (word & FOLLOWED != 0)
            oriented = _I(word | REVERSED * (cosine < _ZERO))
            lanes.chosen[i] = oriented if is_better else chosen
            lanes.cosine[i] = abs(cosine) if is_better else best_cosine


@subroutine
def _terminate_by_fraction(lanes: Any, inputs: TrackingKernelInputs) -> None:
    """Continue each lane with a probability equal to its fibre's volume fraction."""
    for i in range(LANE_COUNT):
        # These bits are independent of those that selected the sample.
        low, high = lanes.low_bits[i], lanes.high_bits[i]
        uniform = ((low >> 12 & 15 | low >> 24 & 240 | high >> 4 & 3840) * 255) >> 12
        for offset in range(
            np.int64(lanes.address[i]), np.int64(lanes.address[i]) + inputs.fibre_count
        ):
            if (
                inputs.packed_fibres[offset] == lanes.chosen[i] & ~REVERSED
                and uniform >= inputs.fractions[offset]
            ):
                lanes.cosine[i] = _ZERO


@subroutine
def _take_step(lanes: Any, inputs: TrackingKernelInputs, step_fraction: Any, counted: bool) -> None:
    """Move by `step_fraction` of a step along the selected fibre, unless the streamline ends."""
    ax = step_fraction * inputs.step[0]
    ay = step_fraction * inputs.step[1]
    az = step_fraction * inputs.step[2]
    min_cosine = _F(inputs.min_cosine * DIRECTION_SCALE**2)
    weight = _F(step_fraction * inputs.smoothing_weight)
    for i in range(LANE_COUNT):
        # The curvature limit applies to successive steps, and not to the first.
        x, y, z = unpack_direction(lanes.chosen[i])
        is_too_curved = x * lanes.dx[i] + y * lanes.dy[i] + z * lanes.dz[i] <= min_cosine
        cosine = lanes.cosine[i]
        lanes.cosine[i] = _ZERO if is_too_curved & (cosine < np.inf) else cosine
    for i in range(LANE_COUNT):
        is_inside, chosen = (lanes.active[i] != 0) & (lanes.inside[i] != 0), lanes.chosen[i]
        lanes.points[i] += is_inside & counted
        lanes.active[i] = active = is_inside & (lanes.cosine[i] > _ZERO)
        lanes.heading[i] = word = _I(chosen * active)
        lanes.dx[i], lanes.dy[i], lanes.dz[i] = dx, dy, dz = unpack_direction(word)
        lanes.x[i] = lanes.x[i] + ax * dx
        lanes.y[i] = lanes.y[i] + ay * dy
        lanes.z[i] = lanes.z[i] + az * dz
    for i in range(LANE_COUNT):
        # An inactive lane's mean would otherwise decay through the slow subnormal numbers.
        decay = _ONE - weight if lanes.active[i] else _ZERO
        lanes.mean_dx[i] = decay * lanes.mean_dx[i] + weight * lanes.dx[i]
        lanes.mean_dy[i] = decay * lanes.mean_dy[i] + weight * lanes.dy[i]
        lanes.mean_dz[i] = decay * lanes.mean_dz[i] + weight * lanes.dz[i]


@subroutine
def advance_lanes(lanes: Any, inputs: TrackingKernelInputs) -> None:
    """Take a chunk of steps, and count each lane's valid points in `lanes.points`."""
    stage_count = 2 if inputs.use_heun_method else 1
    step_fraction = _F(1 / stage_count)
    for row in range(0, CHUNK_POINTS, LANE_COUNT):
        for i in range(LANE_COUNT):
            offset = row + i
            (
                lanes.path[offset],
                lanes.path[CHUNK_POINTS + offset],
                lanes.path[2 * CHUNK_POINTS + offset],
            ) = lanes.x[i], lanes.y[i], lanes.z[i]
            lanes.headings[offset] = lanes.heading[i]
        for stage in range(stage_count):
            _draw_random_bits(lanes)
            _draw_samples(lanes, inputs, _F(stage) * step_fraction)
            _select_fibres(lanes, inputs.packed_fibres, inputs.fibre_count)
            if inputs.use_fractions and stage == 0:
                _terminate_by_fraction(lanes, inputs)
            if row + stage == 0:
                for i in range(LANE_COUNT):
                    if lanes.steps[i] == 0:  # the first step follows the starting fibre
                        lanes.chosen[i], lanes.cosine[i] = lanes.heading[i], np.inf
                        x, y, z = unpack_direction(lanes.heading[i])
                        lanes.mean_dx[i], lanes.mean_dy[i], lanes.mean_dz[i] = x, y, z
            _take_step(lanes, inputs, step_fraction, stage == 0)


@subroutine
def _get_matrix_row(matrices: Any, offset: int) -> Any:
    return matrices[offset], matrices[offset + 1], matrices[offset + 2], matrices[offset + 3]


@subroutine
def _apply_matrix_row(row: Any, path: Any, offset: int) -> Any:
    return (
        row[0] * path[offset]
        + row[1] * path[CHUNK_POINTS + offset]
        + row[2] * path[2 * CHUNK_POINTS + offset]
        + row[3]
    )


@subroutine
def _locate_warp_cell(lanes: Any, inputs: TrackingKernelInputs, axis: Any, offset: int) -> Any:
    """Return the warp voxel below a point, whether one lies above, and that one's weight."""
    last = inputs.shapes[3 * WARP_GRID + axis] - 1
    position = _apply_matrix_row(
        _get_matrix_row(inputs.matrices, 12 * WARP_GRID + 4 * axis), lanes.path, offset
    )
    position = _clamp_position(position, _F(last))
    return _I(position), _I(position) < last, position - _F(_I(position))


@subroutine
def _interpolate_linear(table: Any, offset: int, step: int, weight: Any) -> Any:
    return table[offset] + weight * (table[offset + step] - table[offset])


@subroutine
def warp_points(lanes: Any, inputs: TrackingKernelInputs) -> None:
    """Interpolate the path's positions in seed space."""
    table = inputs.warp
    ny = inputs.shapes[3 * WARP_GRID + 1]
    nz = inputs.shapes[3 * WARP_GRID + 2]
    for i in range(LANE_COUNT):
        for offset in range(i, lanes.points[i] * LANE_COUNT, LANE_COUNT):
            x, has_next_x, u = _locate_warp_cell(lanes, inputs, _I(0), offset)
            y, has_next_y, v = _locate_warp_cell(lanes, inputs, _I(1), offset)
            z, has_next_z, w = _locate_warp_cell(lanes, inputs, _I(2), offset)
            dx, dy, dz = 3 * ny * nz * has_next_x, 3 * nz * has_next_y, 3 * has_next_z
            for axis in range(3):
                corner = 3 * (z + nz * (y + ny * x)) + axis
                a = _interpolate_linear(table, corner, dz, w)
                b = _interpolate_linear(table, corner + dy, dz, w)
                c = _interpolate_linear(table, corner + dx, dz, w)
                d = _interpolate_linear(table, corner + dx + dy, dz, w)
                a, c = a + v * (b - a), c + v * (d - c)
                lanes.mapped[axis * CHUNK_POINTS + offset] = a + u * (c - a)


@subroutine
def locate_points(lanes: Any, inputs: TrackingKernelInputs, path: Any, grid: int) -> None:
    """Find each point's voxel in `grid`, and set a bit where it differs from the previous one."""
    shapes, matrices = inputs.shapes, inputs.matrices
    nx, ny, nz = shapes[3 * grid], shapes[3 * grid + 1], shapes[3 * grid + 2]
    a, b = _get_matrix_row(matrices, 12 * grid), _get_matrix_row(matrices, 12 * grid + 4)
    c = _get_matrix_row(matrices, 12 * grid + 8)
    first = grid * CHUNK_POINTS
    base = grid * LANE_COUNT
    for offset in range(CHUNK_POINTS):
        x = _apply_matrix_row(a, path, offset) + _HALF
        y = _apply_matrix_row(b, path, offset) + _HALF
        z = _apply_matrix_row(c, path, offset) + _HALF
        inside = (x >= _ZERO) & (y >= _ZERO) & (z >= _ZERO)
        inside &= (x < _F(nx)) & (y < _F(ny)) & (z < _F(nz))
        lanes.voxels[first + offset] = (
            _I(_I(x) + nx * (_I(y) + ny * _I(z))) if inside else _I(nx * ny * nz)
        )
    for i in range(LANE_COUNT):
        lanes.word[i] = lanes.voxels[first + i] != lanes.last[base + i]
        lanes.last[base + i] = lanes.voxels[first + CHUNK_POINTS - LANE_COUNT + i]
    for step in range(1, CHUNK_STEPS):
        row, bit = first + step * LANE_COUNT, _I(1 << step)
        for i in range(LANE_COUNT):
            lanes.word[i] |= bit * (lanes.voxels[row + i] != lanes.voxels[row - LANE_COUNT + i])
    for i in range(LANE_COUNT):
        lanes.changes[base + i] = lanes.word[i]
