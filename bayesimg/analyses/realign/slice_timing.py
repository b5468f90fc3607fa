"""Interpolate every slice of a series in time, to one reference time.

The interpolant is the Lagrange polynomial through equally many samples on each side, so its gain
is at most 1 at every frequency. The window narrows towards the ends of the series. Nothing is
padded, wrapped or extrapolated, so a drift or a bright first volume causes no ringing.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from bayesimg.arrays import Floats

_MAX_RADIUS = 4
_WINDOW_SIZE = 2 * _MAX_RADIUS + 1


@functools.lru_cache(maxsize=4096)
def _compute_lagrange_weights(fraction: float, radius: int) -> Floats:
    """Return the weights of the samples 1 - `radius` to `radius`, at the position `fraction`."""
    nodes = np.arange(1 - radius, radius + 1)
    others = np.array([nodes[nodes != node] for node in nodes])
    return np.prod((fraction - others) / (nodes[:, None] - others), axis=1)


def _compute_window_weights(index: int, offsets: Floats, volume_count: int) -> Floats:
    """Return the weights for volume `index`, [slice, tap]. Volume k has the tap k modulo 9."""
    weights = np.zeros((len(offsets), _WINDOW_SIZE), np.float32)
    positions = np.clip(index + offsets, 0, volume_count - 1)
    for row, position in zip(weights, positions.tolist(), strict=True):
        lower = int(position)
        if fraction := round(position - lower, 9):
            radius = min(_MAX_RADIUS, lower + 1, volume_count - 1 - lower)
            taps = np.arange(lower + 1 - radius, lower + 1 + radius) % _WINDOW_SIZE
            row[taps] = _compute_lagrange_weights(fraction, radius)
        else:
            row[lower % _WINDOW_SIZE] = 1
    return weights


def correct_slice_timing(
    volumes: Iterable[Floats], volume_count: int, offsets: Floats
) -> Iterator[Floats]:
    """Yield the volumes as if all slices were acquired at one time, holding nine at once.

    Parameters
    ----------
    volumes : iterable of ndarray
        [x, y, z], at regular intervals.
    volume_count : int
        The number of `volumes`.
    offsets : ndarray
        The reference time minus each slice's acquisition time, in intervals from -1 to 1. It has
        three axes, of which only the slice axis is longer than 1.

    Yields
    ------
    ndarray
        float32 [x, y, z]. A time before a slice's first sample or after its last takes the value
        of that sample. A result that depends on a non-finite value is NaN.
    """
    axis, source = 2 - int(np.argmax(offsets.shape)), iter(volumes)
    window, read_count, is_finite = np.empty(0, np.float32), 0, np.ones(_WINDOW_SIZE, bool)
    for index in range(volume_count):
        while read_count <= min(index + _MAX_RADIUS, volume_count - 1):
            slices = next(source).T.swapaxes(0, axis)
            if not read_count:
                window = np.zeros((len(slices), _WINDOW_SIZE, slices[0].size), np.float32)
            tap, read_count = read_count % _WINDOW_SIZE, read_count + 1
            with np.errstate(over="ignore"):
                window[:, tap] = slices.reshape(len(slices), -1)
            is_finite[tap] = np.isfinite(window[:, tap]).all()
        weights = _compute_window_weights(index, offsets.ravel(), volume_count)[:, None]
        if is_finite.all():
            values = weights @ window
        else:
            is_gap = ~np.isfinite(window)
            values = np.where(
                (weights != 0) @ is_gap, np.nan, weights @ np.where(is_gap, 0, window)
            )
        yield values.reshape(slices.shape).swapaxes(0, axis).T
    # Exhausting a file's iterator verifies its checksum.
    next(source, None)
