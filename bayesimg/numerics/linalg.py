"""Small symmetric matrices, one per voxel, stored as [row, column, voxel]."""

import math

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import LANES, kernel, subroutine


@subroutine
def invert_cholesky(matrix: Floats, inverse_factor: Floats) -> None:
    """Set `inverse_factor` to L⁻¹, where LL' is `matrix`.

    The lower triangle of `matrix` is read, and overwritten with L. A matrix that is not positive
    definite gives NaN.
    """
    size, _, lane_count = inverse_factor.shape
    for i in range(size):
        for j in range(i + 1):
            for k in range(j):
                for lane in range(lane_count):
                    matrix[i, j, lane] -= matrix[i, k, lane] * matrix[j, k, lane]
            if j < i:
                for lane in range(lane_count):
                    matrix[i, j, lane] *= inverse_factor[j, j, lane]
        for lane in range(lane_count):
            matrix[i, i, lane] = np.sqrt(matrix[i, i, lane])
            inverse_factor[i, i, lane] = 1.0 / matrix[i, i, lane]
        for j in range(i):
            for lane in range(lane_count):
                inverse_factor[i, j, lane] = 0.0
            for k in range(j, i):
                for lane in range(lane_count):
                    inverse_factor[i, j, lane] -= (
                        matrix[i, k, lane] * inverse_factor[k, j, lane] * inverse_factor[i, i, lane]
                    )


@subroutine
def solve_cholesky(inverse_factor: Floats, vector: Floats, quadratic_form: Floats) -> None:
    """Replace b by A⁻¹b and set `quadratic_form` to b'A⁻¹b, given A's inverse Cholesky factor."""
    size, _, lane_count = inverse_factor.shape
    for lane in range(lane_count):
        quadratic_form[lane] = 0.0
    for i in range(size - 1, -1, -1):
        for lane in range(lane_count):
            vector[i, lane] *= inverse_factor[i, i, lane]
        for j in range(i):
            for lane in range(lane_count):
                vector[i, lane] += inverse_factor[i, j, lane] * vector[j, lane]
    for i in range(size):
        for lane in range(lane_count):
            quadratic_form[lane] += vector[i, lane] * vector[i, lane]
            vector[i, lane] *= inverse_factor[i, i, lane]
        for j in range(i + 1, size):
            for lane in range(lane_count):
                vector[i, lane] += inverse_factor[j, i, lane] * vector[j, lane]


@subroutine
def compute_inverse_entry(inverse_factor: Floats, i: int, j: int, out: Floats) -> None:
    """Set `out` to entry (i, j) of A⁻¹, given A's inverse Cholesky factor."""
    size, _, lane_count = inverse_factor.shape
    for lane in range(lane_count):
        out[lane] = 0.0
    for k in range(max(i, j), size):
        for lane in range(lane_count):
            out[lane] += inverse_factor[k, i, lane] * inverse_factor[k, j, lane]


@kernel
def _factorise_tiles(
    factors: Floats, inverse_factors: Floats, matrix: Floats, inverse_factor: Floats
) -> None:
    size, _, voxel_count = factors.shape
    for tile in range(math.ceil(voxel_count / LANES)):
        start = tile * LANES
        width = min(LANES, voxel_count - start)
        for i in range(size):
            for j in range(i + 1):
                source = factors[i, j, start:]
                for lane in range(width):
                    matrix[i, j, lane] = source[lane]
        invert_cholesky(matrix, inverse_factor)
        for i in range(size):
            for j in range(i + 1):
                factor_out, inverse_out = factors[i, j, start:], inverse_factors[i, j, start:]
                for lane in range(width):
                    factor_out[lane] = matrix[i, j, lane]
                    inverse_out[lane] = inverse_factor[i, j, lane]


def compute_cholesky(matrices: Floats) -> tuple[Floats, Floats]:
    """Return each matrix's lower Cholesky factor, and that factor's inverse."""
    size = len(matrices)
    factors = np.array(matrices, dtype=float, order="C")
    factors[np.triu_indices(size, 1)] = 0
    inverse_factors = np.zeros_like(factors)
    _factorise_tiles(
        factors, inverse_factors, np.ones((size, size, LANES)), np.zeros((size, size, LANES))
    )
    return factors, inverse_factors


def invert_matrices(matrices: Floats) -> tuple[Floats, Floats]:
    """Return each matrix's inverse, and the logarithm of its determinant."""
    factors, inverse_factors = compute_cholesky(matrices)
    return matmul(transpose(inverse_factors), inverse_factors), 2 * np.log(diagonal(factors)).sum(
        axis=0
    )


def matmul(left: Floats, right: Floats) -> Floats:
    """Multiply each voxel's matrix by its matrix or its vector."""
    return np.einsum("ijv,j...v->i...v", left, right)


def multiply_sandwich(outer: Floats, inner: Floats) -> Floats:
    """Return `outer` @ `inner` @ `outer`.T for each voxel."""
    return matmul(matmul(outer, inner), transpose(outer))


def transpose(matrices: Floats) -> Floats:
    """Transpose each voxel's matrix."""
    return matrices.swapaxes(0, 1)


def diagonal(matrices: Floats) -> Floats:
    """Return a view of the diagonals, as [row, voxel]."""
    return np.einsum("iiv->iv", matrices)


def add_diagonal(matrices: Floats, values: Floats) -> Floats:
    """Return the matrices with `values` [row, voxel] added along their diagonals."""
    result = np.array(matrices, dtype=float, order="C")
    diagonal(result)[...] += values
    return result
