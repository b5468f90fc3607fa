"""The overlap of a Gaussian receptive field with every stimulus frame, in constant time.

A Gaussian is the convolution of two narrower ones. So the movie is stored as a Gaussian pyramid,
each level on the coarsest lattice that its blur allows, and a field is 8 by 8 weights on one level.
The error is about 0.1%.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.numerics.compiler import allocate_aligned, compile_inline
from bayesimg.numerics.elementary import exp_float32
from bayesimg.numerics.weighted_sums import VECTOR_WIDTH

TAP_COUNT = 8
# Wider movies are downsampled to this many pixels.
MAX_MOVIE_WIDTH = 128
# Level 0 is unblurred, and is used for field sizes up to this many pixels.
_MAX_UNBLURRED_SIZE, _LEVELS_PER_OCTAVE = 1.1, 4
# The minimum field size of a level, in multiples of its blur, which is also its lattice step.
_MIN_SIZE_TO_BLUR_RATIO = 1.28
_LATTICE_PADDING = 4
# Smaller weights (the corners of a field) are skipped, because memory reads dominate the cost.
_MIN_TAP_WEIGHT = np.float32(1e-4)


class GaussianPyramid(NamedTuple):
    """A movie's distinct frames at several blurs. Coordinates are pixels from its centre."""

    cells: Integers  # flattened [level, row, column, frame]; uint16, to save memory bandwidth
    level_layout: Integers  # [level]: first cell, columns, rows
    level_scales: Floats  # [level]: step, blur and quantisation unit
    frame_indices: Integers  # [volume]
    padded_frame_count: int  # padded with blank frames to a multiple of the vector width


def _make_centred_lattice(point_count: int, step: float = 1.0) -> Floats:
    return (np.arange(point_count) - (point_count - 1) / 2) * step


def _build_blur_matrix(pixel_count: int, step: float) -> Floats:
    """Return the matrix that blurs an axis with SD `step` and resamples it to a padded lattice."""
    if pixel_count == 1:
        return np.ones((1, 1), np.float32)
    lattice = _make_centred_lattice(math.ceil(pixel_count / step) + 2 * _LATTICE_PADDING, step)
    offsets = lattice[:, None] - _make_centred_lattice(pixel_count)
    density = np.exp(-((offsets / step) ** 2) / 2) / (step * math.sqrt(2 * math.pi))
    # Truncate the kernel, because subnormal products are slow.
    return np.where(np.abs(offsets) < 6 * step, density, 0).astype(np.float32)


def _build_downsampling_matrix(pixel_count: int, factor: int) -> Floats:
    """Return the matrix that downsamples an axis by `factor`, preserving its centre."""
    if pixel_count == 1:
        return np.ones((1, 1), np.float32)
    offsets = np.abs(
        _make_centred_lattice(-(-pixel_count // factor), factor)[:, None]
        - _make_centred_lattice(pixel_count)
    )
    return (np.clip((factor + 1) / 2 - offsets, 0, 1) / factor).astype(np.float32)


def build_pyramid(movie: Floats) -> tuple[GaussianPyramid, int]:
    """Build the pyramid of `movie` [volume, x, y]. Also return the downsampling factor."""
    factor = -(-max(movie.shape[1:]) // MAX_MOVIE_WIDTH)
    x_matrix, y_matrix = (
        _build_downsampling_matrix(pixel_count, factor) for pixel_count in movie.shape[1:]
    )
    frame_table: dict[bytes, int] = {}
    max_value = movie.max()
    downsampled = (
        (x_matrix @ frame @ y_matrix.T / max_value).astype(np.float32) for frame in movie
    )
    frame_indices = np.array(
        [frame_table.setdefault(frame.tobytes(), len(frame_table)) for frame in downsampled]
    )
    frames = np.frombuffer(b"".join(frame_table), np.float32).reshape(
        -1, len(x_matrix), len(y_matrix)
    )
    unblurred = np.pad(
        frames.T / frames.max(), [(0, 0), (0, 0), (0, -len(frames) % VECTOR_WIDTH)]
    ).copy()
    row_count, column_count, frame_count = unblurred.shape

    octaves = math.log2(max(row_count, column_count) / _MAX_UNBLURRED_SIZE)
    steps = (
        _MAX_UNBLURRED_SIZE
        / _MIN_SIZE_TO_BLUR_RATIO
        * 2 ** np.arange(0, octaves, 1 / _LEVELS_PER_OCTAVE)
    )
    blurs = [
        (_build_blur_matrix(row_count, step), _build_blur_matrix(column_count, step))
        for step in steps
    ]
    # Rows are padded with zeros, so that all taps can be read without bounds checks.
    shapes = np.array([(row_count, column_count), *((len(y), len(x)) for y, x in blurs)])
    shapes[:, 1] += 2 * TAP_COUNT
    bounds = np.cumsum([0, *shapes.prod(axis=1)])
    cells, units = allocate_aligned((bounds[-1], frame_count), np.uint16), []
    blurred = (
        x @ (y @ unblurred.reshape(row_count, -1)).reshape(-1, column_count, frame_count)
        for y, x in blurs
    )
    for level, stored in zip(
        itertools.chain([unblurred], blurred), np.split(cells, bounds[1:-1]), strict=True
    ):
        units.append(level.max() / np.iinfo(cells.dtype).max)
        stored.reshape(len(level), -1, frame_count)[:, TAP_COUNT:-TAP_COUNT] = np.rint(
            level / units[-1]
        )
    return GaussianPyramid(
        cells.ravel(),
        np.column_stack([bounds[:-1], shapes[:, ::-1]]),
        np.column_stack([[1, *steps], [0, *steps], units]),
        frame_indices,
        frame_count,
    ), factor


@compile_inline
def _locate_first_tap(position: float, point_count: int) -> tuple[int, np.float32]:
    """Return the index of the first tap around `position`, and its offset from `position`."""
    index = min(max(position + (point_count - 1) / 2, -1e6), 1e6)
    first_index = math.floor(index) - (TAP_COUNT // 2 - 1)
    return first_index, np.float32(first_index - index)


@compile_inline
def compute_cell_weights(
    pyramid: GaussianPyramid, field: Floats, taps: Floats, starts: Integers, weights: Floats
) -> int:
    """List the cells whose weighted sum is a Gaussian's overlap with each distinct frame.

    `field` is x, y, size and volume. `taps` [16] is scratch. Returns the number of cells listed.
    """
    size = field[2]
    fractional_level = _LEVELS_PER_OCTAVE * math.log2(size / _MAX_UNBLURRED_SIZE)
    level = (
        min(int(fractional_level) + 1, len(pyramid.level_layout) - 1) if fractional_level > 0 else 0
    )
    step, blur = pyramid.level_scales[level, 0], pyramid.level_scales[level, 1]
    column_count, row_count = pyramid.level_layout[level, 1], pyramid.level_layout[level, 2]
    left, x_offset = _locate_first_tap(field[0] / step, column_count)
    top, y_offset = _locate_first_tap(field[1] / step, row_count)
    if not 0 <= left <= column_count - TAP_COUNT:
        return 0
    # One vector holds the weights along both axes.
    exponent_scale = np.float32(-0.5 * step * step / (size * size - blur * blur))
    for k in range(len(taps)):
        offset = np.float32(k) + (x_offset if k < TAP_COUNT else y_offset - np.float32(TAP_COUNT))
        taps[k] = exp_float32(max(exponent_scale * offset * offset, np.float32(-30)))
    x_sum, y_sum = np.float32(0), np.float32(0)
    for k in range(TAP_COUNT):
        x_sum, y_sum = x_sum + taps[k], y_sum + taps[TAP_COUNT + k]
    scale = np.float32(field[3] * pyramid.level_scales[level, 2]) / x_sum
    cell_count = 0
    for row in range(max(-top, 0), min(row_count - top, TAP_COUNT)):
        row_weight = taps[np.uint64(TAP_COUNT + row)] / y_sum if row_count > 1 else np.float32(1)
        start = pyramid.level_layout[level, 0] + (top + row) * column_count + left
        for k in range(TAP_COUNT):
            index, weight = np.uint64(cell_count), row_weight * taps[k]
            starts[index], weights[index] = (start + k) * pyramid.padded_frame_count, scale * weight
            cell_count += weight > _MIN_TAP_WEIGHT
    return cell_count
