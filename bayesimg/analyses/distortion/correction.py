"""Distort and undistort images along the phase-encoding axis.

A shift map here is signed and in voxels: the signal of voxel j is acquired at j + shift.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy

from bayesimg.analyses.distortion.multigrid import apply_axis_matrices
from bayesimg.arrays import Floats, Integers
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import InterpolationMethod, Interpolator
from bayesimg.parallel.runner import split_into_blocks

_BLOCK_VOXEL_COUNT = 2**17
# Modulation multiplies noise, and a larger stretch is an error of the field map.
_MAX_MODULATION = 5.0


def _to_lines(volume: Floats, axis: int) -> Floats:
    return np.ascontiguousarray(volume.swapaxes(0, axis).T).reshape(-1, volume.shape[axis])


def _from_lines(lines: Floats, shape: tuple[int, ...], axis: int) -> Floats:
    swapped = list(shape)
    swapped[0], swapped[axis] = shape[axis], shape[0]
    return lines.reshape(swapped[::-1]).T.swapaxes(0, axis)


def _iterate_overlaps(shifts: Floats) -> Iterator[tuple[Integers, Integers, Floats]]:
    """Yield flat indices of half voxels and of the voxels they reach, and the fractions received.

    `shifts` is [line, size], and is linear between voxel centres. Folds are allowed.
    """
    line_count, size = shifts.shape
    edges = np.empty((line_count, 2 * size + 1), np.float32)
    edges[:, 1::2], edges[:, 2:-1:2] = shifts, (shifts[:, 1:] + shifts[:, :-1]) / 2
    edges[:, 0], edges[:, -1] = shifts[:, 0], shifts[:, -1]
    edges += np.arange(2 * size + 1, dtype=np.float32) / 2
    low = np.minimum(edges[:, 1:], edges[:, :-1]).ravel()
    high = np.maximum(np.maximum(edges[:, 1:], edges[:, :-1]).ravel(), low + 1e-3)
    cell = np.maximum(np.floor(low), 0)
    sources = np.flatnonzero(cell < np.minimum(high, size))
    while len(sources):
        start, stop, index = low[sources], high[sources], cell[sources]
        fractions = (np.minimum(stop, index + 1) - np.maximum(start, index)) / (stop - start)
        yield sources, sources // (2 * size) * size + index.astype(int), fractions
        cell[sources] = index + 1
        sources = sources[index + 1 < np.minimum(stop, size)]


def build_distortion_matrix(shifts: Floats) -> Any:
    """Return the sparse map from flattened lines, [line, size], to their distorted values."""
    size, voxel_count = shifts.shape[1], shifts.size
    empty = np.empty(0, int), np.empty(0, int), np.empty(0, np.float32)
    sources, targets, fractions = map(
        np.concatenate, zip(empty, *_iterate_overlaps(shifts), strict=True)
    )
    overlaps = scipy.sparse.csr_array(
        (fractions, (targets, sources)), (voxel_count, 2 * voxel_count)
    )
    # A voxel's signal is divided between its halves by the central difference.
    identity = np.eye(size, dtype=np.float32)
    image_gradients = np.asarray(np.gradient(identity, axis=0)) / 4 if size > 1 else 0
    halves = (
        np.stack([identity - image_gradients, identity + image_gradients], axis=1).reshape(-1, size)
        / 2
    )
    lines = scipy.sparse.eye_array(len(shifts), dtype=np.float32)
    return overlaps @ scipy.sparse.kron(lines, scipy.sparse.csr_array(halves), format="csr")


def compute_modulation(shifts: Floats, axis: int) -> Floats:
    """Return the factor that undoes the change of intensity at each undistorted voxel.

    It is the reciprocal of the distorted image of a uniform object. That is the Jacobian where the
    mapping is one-to-one, and divides the signal among the voxels that a fold superimposes.
    """
    lines = _to_lines(shifts, axis)
    size, result = lines.shape[1], np.empty(lines.shape, np.float32)
    for block in split_into_blocks(len(lines), _BLOCK_VOXEL_COUNT // size):
        # The object continues beyond the field of view.
        margin = min(int(np.abs(lines[block][:, [0, -1]]).max()) + 2, size)
        padded = np.pad(lines[block], [(0, 0), (margin, margin)], "edge")
        density = np.zeros(padded.size + 1)
        for _, targets, fractions in _iterate_overlaps(padded):
            density += np.bincount(targets, fractions / 2, len(density))
        positions = np.clip(lines[block] + np.arange(size, dtype=np.float32), 0, size - 1) + margin
        indices = positions.astype(int)
        fractions = positions - indices
        indices += np.arange(len(padded))[:, None] * padded.shape[1]
        sampled = density[indices] * (1 - fractions) + density[indices + 1] * fractions
        result[block] = 1 / np.maximum(sampled, 1 / _MAX_MODULATION)
    return _from_lines(result, shifts.shape, axis)


def _build_sampling_matrix(shifts: Floats, axis: int, is_cubic: bool, factors: Any) -> Any:
    """Return the sparse map from a volume's spline coefficients to its corrected voxels."""
    size, stride = shifts.shape[axis], int(np.prod(shifts.shape[:axis]))
    index = np.arange(size, dtype=np.int32).reshape([-1 if a == axis else 1 for a in range(3)])
    positions = shifts + index.astype(np.float32)
    factors = factors * (np.abs(positions - (size - 1) / 2) <= size / 2)
    positions = np.clip(positions, -0.5, size - 0.5)
    t = positions - (lower := np.floor(positions))
    s = 1 - t
    taps = (
        (s * s * s / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - s * s * (1 - s / 2), t * t * t / 6)
        if is_cubic
        else (s, t)
    )
    weights = np.empty((len(taps), *shifts.shape), np.float32, order="F")
    dtype: Any = np.int32 if weights.size < 2**31 else np.int64
    columns = np.empty_like(weights, dtype)
    line_starts = np.arange(shifts.size, dtype=dtype).reshape(shifts.shape, order="F")
    line_starts -= index * stride
    reflected, first = np.pad(np.arange(size, dtype=dtype), 2, "symmetric"), lower.astype(dtype)
    for tap, weight in enumerate(taps):
        weights[tap] = weight * factors
        columns[tap] = line_starts + stride * reflected[first + tap + 2 - is_cubic]
    row_starts = np.arange(0, weights.size + 1, len(taps), dtype=dtype)
    return scipy.sparse.csr_array(
        (weights.ravel("F"), columns.ravel("F"), row_starts), (shifts.size, shifts.size)
    )


def build_spline_prefilter(size: int) -> Floats:
    """Return the matrix from a line's values to its cubic B-spline coefficients, by reflection."""
    reflected = np.pad(np.eye(size), [(1, 1), (0, 0)], "symmetric")
    # Rounding removes the entries whose products would be subnormal, and so slow.
    return np.linalg.inv((reflected[:-2] + 4 * reflected[1:-1] + reflected[2:]) / 6).round(9)


class Unwarper:
    """Corrects distortion and motion in one interpolation, for any number of volumes and threads.

    Parameters
    ----------
    shifts : ndarray
        The signed shifts in voxels, [x, y, z], at the position of the head in the reference.
    axis : int
        The phase-encoding axis.
    grid : Grid
        The grid of `shifts` and of the volumes.
    motion : ndarray, optional
        Maps world points of the reference to those of the scan, [4, 4]. Without it, interpolation
        is along `axis` only, which is faster.
    modulate : bool
        Whether to undo the change of intensity, by `compute_modulation`.
    method : {"cubic", "linear"}
        The interpolation. Points outside the field of view give 0.
    """

    def __init__(
        self,
        shifts: Floats,
        axis: int,
        grid: Grid,
        motion: Floats | None = None,
        *,
        modulate: bool = True,
        method: InterpolationMethod = "cubic",
    ) -> None:
        shifts = np.asfortranarray(shifts, np.float32)
        self._method, self._indices = method, None
        self._factors = np.asfortranarray(compute_modulation(shifts, axis)) if modulate else 1
        if motion is None:
            prefilter = build_spline_prefilter(shifts.shape[axis]).astype(np.float32)
            self._prefilters = [prefilter if other == axis else None for other in range(3)]
            self._matrix = _build_sampling_matrix(shifts, axis, method == "cubic", self._factors)
        else:
            self._indices = compute_moved_indices(grid, motion, shifts, np.eye(3)[axis])

    def correct_volume(self, volume: Floats) -> Floats:
        """Return the undistorted float32 `volume`, which must be finite."""
        if self._indices is not None:
            values = Interpolator(volume, self._method).sample_indices(self._indices).T
            return values * self._factors
        if self._method == "cubic":
            volume = apply_axis_matrices(volume.astype(np.float32, copy=False), self._prefilters)
        values = self._matrix @ volume.ravel("F").astype(np.float32, copy=False)
        return values.reshape(volume.shape, order="F")


def compute_moved_indices(grid: Grid, motion: Floats, shifts: Floats, direction: Floats) -> Floats:
    """Map voxels by the world matrix `motion`, add `shifts` times `direction`: [z, y, x, 3]."""
    matrix = np.linalg.solve(grid.affine, motion @ grid.affine)
    z, y, x = np.indices(grid.shape[::-1], sparse=True)
    indices = np.empty((*grid.shape[::-1], 3))
    for axis, (a, b, c, offset) in enumerate(matrix[:3]):
        np.add(a * x + b * y, c * z + offset + direction[axis] * shifts.T, out=indices[..., axis])
    return indices


def invert_shifts(shifts: Floats, axis: int) -> Floats:
    """Return at each distorted voxel the mean shift of the signal that it has received."""
    lines = _to_lines(shifts, axis)
    total, density = np.zeros((2, lines.size))
    for sources, targets, fractions in _iterate_overlaps(lines):
        total += np.bincount(targets, fractions * lines.ravel()[sources // 2], lines.size)
        density += np.bincount(targets, fractions, lines.size)
    inverse = np.divide(total, density, out=lines.ravel().astype(float), where=density > 0)
    return _from_lines(inverse.astype(np.float32), shifts.shape, axis)


def compute_realignment_indices(grid: Grid, motion: Floats, axis: int, inverse: Floats) -> Floats:
    """Return where to sample a scan to remove its `motion` but keep its distortion, [z, y, x, 3].

    `inverse` is from `invert_shifts`. The encoding axis does not rotate with the head, so the
    rotated part of each shift is removed too.
    """
    rotated = np.linalg.solve(grid.affine, motion @ grid.affine)[:3, axis]
    return compute_moved_indices(grid, motion, inverse, np.eye(3)[axis] - rotated)


class Distorter:
    """Moves signal by signed `shifts` along `axis`, so that it piles up or spreads out."""

    def __init__(self, shifts: Floats, axis: int) -> None:
        self._axis, self._matrix = axis, build_distortion_matrix(_to_lines(shifts, axis))

    def distort_volume(self, volume: Floats) -> Floats:
        """Return the distorted `volume`. Signal that leaves the field of view is lost."""
        values = self._matrix @ _to_lines(volume, self._axis).ravel()
        return _from_lines(values, volume.shape, self._axis)
