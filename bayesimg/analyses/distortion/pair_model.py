"""The likelihood of a field: scans with opposite encoding agree once they are corrected.

A corrected voxel is the signal between its two shifted faces, which conserves intensity. The true
image is profiled out, so a residual is a scan's difference from the mean along its axis.
"""

from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.distortion import field_kernels
from bayesimg.analyses.distortion.correction import build_spline_prefilter
from bayesimg.analyses.distortion.field_system import DataPrecision, allocate_padded, sum_volumes
from bayesimg.analyses.distortion.multigrid import apply_axis_matrices
from bayesimg.arrays import Floats


def _slice_axis(volume: Floats, axis: int, start: int | None, stop: int | None = None) -> Floats:
    return volume[(slice(None),) * axis + (slice(start, stop),)]


def _view_lines(volume: Floats, axis: int) -> Floats:
    return volume.T.reshape(-1, volume.shape[axis], int(np.prod(volume.shape[:axis])))


def compute_cumulative_spline(volume: Floats, axis: int) -> Floats:
    """Return the cubic B-spline coefficients that interpolate the running sum along `axis`."""
    increments = np.pad(build_spline_prefilter(volume.shape[axis]), [(1, 2), (0, 0)], "symmetric")
    matrix = np.pad(increments.cumsum(axis=0), [(1, 0), (0, 0)]).round(9).astype(np.float32)
    return apply_axis_matrices(volume, [matrix if a == axis else None for a in range(3)])


class CorrectedScans:
    """The scans along one `axis`, corrected by a `field` in Hz, with their derivatives.

    Parameters
    ----------
    splines : sequence of ndarray
        The result of `compute_cumulative_spline` for each scan.
    rates : sequence of float
        Each scan's signed shift, in voxels per Hz.

    Attributes
    ----------
    mean : ndarray
        The mean corrected image, [x, y, z]. The first and last voxels along `axis` are 0.
    residuals : list of ndarray
        Each corrected scan minus `mean`.
    is_covered : ndarray
        Where every scan has recorded the voxel.
    """

    def __init__(
        self, splines: Sequence[Floats], rates: Sequence[float], axis: int, field: Floats
    ) -> None:
        self.axis, size = axis, field.shape[axis]
        faces = np.asfortranarray(_slice_axis(field, axis, 1) + _slice_axis(field, axis, 0, -1))
        images, derivatives = [], []
        for spline, rate in zip(splines, rates, strict=True):
            cumulative, density = np.empty_like(faces), np.empty_like(faces)
            arrays = spline, faces * np.float32(rate / 2), cumulative, density
            field_kernels.sample_cumulative(*(_view_lines(array, axis) for array in arrays))
            images.append(image := np.zeros_like(field))
            _slice_axis(image, axis, 1, -1)[...] = np.diff(cumulative, axis=axis)
            derivatives.append(density * np.float32(rate / 2))
        self.mean, mean_derivative = (sum_volumes(a) / len(a) for a in (images, derivatives))
        self.residuals = [image - self.mean for image in images]
        # Of the cumulative signal at a face, by the field at either adjacent voxel.
        self._derivatives = [derivative - mean_derivative for derivative in derivatives]
        offsets = np.arange(size, dtype=np.float32) - np.float32((size - 1) / 2)
        offsets = offsets.reshape([-1 if a == axis else 1 for a in range(3)])
        self.is_covered = np.ones_like(field, bool)
        for rate in (0, min(rates), max(rates)):
            self.is_covered &= np.abs(offsets + np.float32(rate) * field) < (size - 1) / 2

    def compute_squared_residuals(self) -> Floats:
        """Return the sum over scans of the squared residuals, [x, y, z]."""
        return sum_volumes(residual * residual for residual in self.residuals)

    def apply_jacobian_transpose(self, images: Sequence[Floats]) -> Floats:
        """Multiply one image per scan by the transposed derivative of the residuals."""
        axis, result = self.axis, np.zeros_like(self.mean)
        for image, derivative in zip(images, self._derivatives, strict=True):
            faces = derivative * np.diff(image, axis=axis)
            _slice_axis(result, axis, 1)[...] -= faces
            _slice_axis(result, axis, 0, -1)[...] -= faces
        return result

    def compute_precision(self, weights: Floats) -> DataPrecision:
        """Return Jᵀ diag(`weights`) J, where J is the derivative of the residuals by the field."""
        axis, shape = self.axis, weights.shape
        squares = sum_volumes(derivative * derivative for derivative in self._derivatives)
        products = sum_volumes(
            _slice_axis(d, axis, 1) * _slice_axis(d, axis, 0, -1) for d in self._derivatives
        )
        inner = _slice_axis(weights, axis, 1, -1)
        lower, upper = (
            inner * _slice_axis(squares, axis, 0, -1),
            inner * _slice_axis(squares, axis, 1),
        )
        cross = inner * products
        # A row of J is (-l, u - l, u), where l and u are the derivatives at its two faces.
        padded, (diagonal, first, second) = allocate_padded(shape, 3)
        mass, stiffness = np.zeros_like(weights), np.zeros_like(weights)
        _slice_axis(diagonal, axis, 1, -1)[...] = central = np.maximum(lower + upper - 2 * cross, 0)
        _slice_axis(diagonal, axis, 0, -2)[...] += lower
        _slice_axis(diagonal, axis, 2)[...] += upper
        _slice_axis(first, axis, 0, -2)[...] = lower - cross
        _slice_axis(first, axis, 1, -1)[...] += upper - cross
        _slice_axis(second, axis, 0, -2)[...] = -cross
        _slice_axis(mass, axis, 1, -1)[...] = 4 * central
        _slice_axis(stiffness, axis, 1, -1)[...] = 2 * (lower + upper)
        return DataPrecision(axis, padded, mass, stiffness)
