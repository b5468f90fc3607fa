"""Fields that are tensor products of B-splines, with the knots of FSL's coefficient files."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats

# Determines the outermost coefficients, which few voxels or none depend on.
_CURVATURE_WEIGHT = 1e-4


def _evaluate_bspline(offsets: Floats, degree: int, derivative: int = 0) -> Floats:
    """Evaluate the centred cardinal B-spline, or a derivative, by the Cox-de Boor recursion."""
    if degree == 0:
        return ((offsets >= -0.5) & (offsets < 0.5)).astype(float)
    left, right = (
        _evaluate_bspline(offsets + shift, degree - 1, max(derivative - 1, 0))
        for shift in (0.5, -0.5)
    )
    radius = (degree + 1) / 2
    if derivative:
        return left - right
    return ((radius + offsets) * left + (radius - offsets) * right) / degree


def multiply_axes(values: Floats, matrices: list[Floats]) -> Floats:
    """Apply one matrix, [new size, size], along each of the first three axes of `values`."""
    result = np.asarray(values, np.float32)
    for matrix in matrices:
        # Each product moves the first axis to the end.
        result = np.tensordot(result, matrix.astype(np.float32), (0, 1))
    return np.moveaxis(result, (-3, -2, -1), (0, 1, 2))


@dataclass(frozen=True)
class SplineBasis:
    """B-splines over `shape` voxels, with a knot every `knot_spacing` voxels along each axis.

    Coefficient c is centred on voxel (c - 1) k, or on voxel c if the spacing k is 1.
    """

    shape: tuple[int, ...]
    knot_spacing: tuple[int, ...]
    degree: int = 3

    @property
    def coefficient_shape(self) -> tuple[int, ...]:
        """The coefficient count along each axis."""
        sizes = zip(self.shape, self.knot_spacing, strict=True)
        return tuple(size // spacing + 3 if spacing > 1 else size for size, spacing in sizes)

    def build_matrix(self, axis: int, derivative: int = 0) -> Floats:
        """Return the basis along `axis`, or a derivative per voxel, as [voxel, coefficient]."""
        spacing = self.knot_spacing[axis]
        centres = np.arange(self.coefficient_shape[axis]) - (spacing > 1)
        offsets = np.arange(self.shape[axis])[:, None] / spacing - centres
        return _evaluate_bspline(offsets, self.degree, derivative) / spacing**derivative

    def evaluate(self, coefficients: Floats) -> Floats:
        """Return the field at every voxel, as float32 [x, y, z, ...]."""
        return multiply_axes(coefficients, [self.build_matrix(axis) for axis in range(3)])

    def fit(self, field: Floats) -> Floats:
        """Return the least-squares coefficients of `field`, [x, y, z, ...]."""
        inverses = []
        for basis in map(self.build_matrix, range(3)):
            curvature = _CURVATURE_WEIGHT * np.diff(np.eye(basis.shape[1]), 2, axis=0)
            inverses.append(np.linalg.pinv(np.vstack([basis, curvature]))[:, : len(basis)])
        return multiply_axes(field, inverses)
