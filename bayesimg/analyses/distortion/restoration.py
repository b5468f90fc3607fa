"""Least-squares restoration of an image from scans with opposite distortion."""

from collections.abc import Sequence

import numpy as np
import scipy

from bayesimg.analyses.distortion.correction import (
    build_distortion_matrix,
    compute_realignment_indices,
    invert_shifts,
)
from bayesimg.analyses.distortion.encoding import Readout
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator
from bayesimg.parallel.runner import Jobs, Runner

# Relative to one scan. It removes the Nyquist frequency, which a half-voxel shift does not record.
_CURVATURE_PENALTY = 0.02
_RIDGE_PENALTY = 1e-6


def _realign_series(
    series: Floats, grid: Grid, motion: Floats | None, shifts: Floats, axis: int, runner: Runner
) -> Floats:
    if motion is None:
        return series
    indices = compute_realignment_indices(grid, motion, axis, invert_shifts(shifts, axis))
    result = np.empty_like(series)

    def realign_volume(index: int) -> None:
        result[..., index] = (
            Interpolator(series[..., index], "cubic", None).sample_indices(indices).T
        )

    runner.map(realign_volume, range(series.shape[3]))
    return result


def _solve_lines(scans: Sequence[Floats], shift_maps: Sequence[Floats], runner: Runner) -> Floats:
    """Restore scans, [encoding axis, line, slice, volume], by a banded solve for each slice."""
    size, line_count, slice_count, volume_count = scans[0].shape
    differences = np.diff(np.eye(size), 2, axis=0)
    line_penalty = _CURVATURE_PENALTY * differences.T @ differences + _RIDGE_PENALTY * np.eye(size)
    penalty = scipy.sparse.kron(
        scipy.sparse.eye_array(line_count), scipy.sparse.csr_array(line_penalty), format="csr"
    )
    result, solve = np.empty_like(scans[0]), scipy.linalg.solveh_banded

    def solve_slice(index: int) -> None:
        normal, projection = penalty, np.zeros((size * line_count, volume_count))
        for scan, shifts in zip(scans, shift_maps, strict=True):
            matrix = build_distortion_matrix(shifts[:, :, index].T).astype(float)
            normal = normal + matrix.T @ matrix
            projection += matrix.T @ scan[:, :, index].reshape(-1, volume_count, order="F")
        lower = scipy.sparse.tril(normal, format="coo")
        bands = np.zeros((np.max(lower.row - lower.col) + 1, len(projection)))
        bands[lower.row - lower.col, lower.col] = lower.data
        solution = solve(bands, projection, lower=True, check_finite=False)
        result[:, :, index] = solution.reshape(size, line_count, -1, order="F")

    runner.map(solve_slice, range(slice_count))
    return result


def restore_series(
    scans: Sequence[Floats],
    readouts: Sequence[Readout],
    motions: Sequence[Floats | None],
    field: Floats,
    grid: Grid,
    jobs: Jobs = None,
) -> Floats:
    """Return the series whose distorted images best fit `scans` (Andersson et al. 2003).

    Parameters
    ----------
    scans : sequence of ndarray
        Finite float32 series of one shape, [x, y, z, volume]. Those of each encoding axis are
        restored together, and the results are averaged.
    readouts, motions : sequence
        Each scan's readout, and the map from world points of the reference to its own, [4, 4],
        or None if it has not moved.
    field : ndarray
        In Hz, [x, y, z], on `grid`.
    jobs : int, optional
        The thread count, which does not affect the result.
    """
    runner, result = Runner.from_jobs(jobs), np.zeros_like(scans[0])
    for axis in sorted({readout.axis for readout in readouts}):
        aligned, shift_maps = [], []
        for scan, readout, motion in zip(scans, readouts, motions, strict=True):
            if readout.axis == axis:
                shifts = field * readout.rate
                aligned.append(
                    _realign_series(scan, grid, motion, shifts, axis, runner).swapaxes(0, axis)
                )
                shift_maps.append(shifts.swapaxes(0, axis))
        restored = _solve_lines(aligned, shift_maps, runner).swapaxes(0, axis)
        result += restored * (len(aligned) / len(scans))
    return result
