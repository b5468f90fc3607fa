"""The compiled loops of field estimation.

Arrays are float32 with x fastest. A padded one is flat, with two planes of zeros at each end.
"""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import kernel

_F, _U = np.float32, np.uintp


@kernel
def sample_cumulative(
    coefficients: Floats, shifts: Floats, cumulative: Floats, density: Floats
) -> None:
    """Sample a cubic B-spline and its derivative at the shifted faces between voxels.

    Arrays are [outer, along the axis, inner]. Face j lies between voxels j and j + 1, and is knot
    j + 2 of `coefficients`. The derivative is 0 outside the field of view.
    """
    last = _F(shifts.shape[1] + 1)
    for outer in range(shifts.shape[0]):
        knots = coefficients[outer]
        for face in range(shifts.shape[1]):
            for inner in range(shifts.shape[2]):
                k = _U(inner)
                unclamped = _F(face + 1) + shifts[outer, face, k]
                position = min(max(unclamped, _F(0)), last)
                index = np.int32(position)
                t = position - _F(index)
                s, base = _F(1) - t, knots[_U(index + 1), k]
                a = base - knots[_U(index), k]
                b = knots[_U(index + 2), k] - base
                c = knots[_U(index + 3), k] - knots[_U(index + 2), k]
                middle = _F(1 / 6) + t * (_F(0.5) + t * (_F(0.5) - t * _F(1 / 3)))
                cumulative[outer, face, k] = (
                    base + (c * t * t * t - a * s * s * s) * _F(1 / 6) + b * middle
                )
                slope = (a * s * s + c * t * t) * _F(0.5) + b * (_F(0.5) + t * s)
                density[outer, face, k] = slope if position == unclamped else _F(0)


@kernel
def apply_laplacian(
    padded: Floats, width: int, along_x: Floats, along_y: Floats, along_z: Floats, out: Floats
) -> None:
    """Sum the second differences of `padded`, times each axis's coefficients, into flat `out`.

    `along_x` and `along_y` cover a plane, with a row of zeros at each end. `along_z` has one zero
    at each end.
    """
    area = len(along_x) - 2 * width
    for z in range(len(along_z) - 2):
        start, factor = (z + 2) * area, along_z[z + 1]
        for k in range(area):
            i, twice = start + k, _F(2) * padded[_U(start + k)]
            out[_U(z * area + k)] = (
                along_x[_U(k + width)] * (padded[_U(i - 1)] + padded[_U(i + 1)] - twice)
                + along_y[_U(k + width)] * (padded[_U(i - width)] + padded[_U(i + width)] - twice)
                + factor * (padded[_U(i - area)] + padded[_U(i + area)] - twice)
            )


@kernel
def apply_laplacian_transpose(
    padded: Floats, width: int, along_x: Floats, along_y: Floats, along_z: Floats, out: Floats
) -> None:
    """Apply the transpose of `apply_laplacian`."""
    area = len(along_x) - 2 * width
    for z in range(len(along_z) - 2):
        start, below, factor, above = (z + 2) * area, along_z[z], along_z[z + 1], along_z[z + 2]
        for k in range(area):
            i, j = start + k, k + width
            out[_U(z * area + k)] = (
                along_x[_U(j - 1)] * padded[_U(i - 1)]
                + along_x[_U(j + 1)] * padded[_U(i + 1)]
                + along_y[_U(j - width)] * padded[_U(i - width)]
                + along_y[_U(j + width)] * padded[_U(i + width)]
                + below * padded[_U(i - area)]
                + above * padded[_U(i + area)]
                - _F(2) * (along_x[_U(j)] + along_y[_U(j)] + factor) * padded[_U(i)]
            )


@kernel
def add_banded_product(bands: Floats, stride: int, padded: Floats, out: Floats) -> None:
    """Add the product with a symmetric matrix, whose padded `bands` couple i to i + k `stride`."""
    margin = (len(padded) - len(out)) // 2
    diagonal, first, second = bands[0], bands[1], bands[2]
    for k in range(len(out)):
        i = k + margin
        out[_U(k)] += (
            diagonal[_U(i)] * padded[_U(i)]
            + first[_U(i)] * padded[_U(i + stride)]
            + first[_U(i - stride)] * padded[_U(i - stride)]
            + second[_U(i)] * padded[_U(i + 2 * stride)]
            + second[_U(i - 2 * stride)] * padded[_U(i - 2 * stride)]
        )
