"""The Gaussian posterior of a displacement field, given a linearised likelihood.

Its precision is H + λL. H has one 3x3 block for each control point, and L is the membrane energy
∫ s |∇u|² dV with the local stiffness s. `engine.fields.gmrf` solves such systems on a graph; a
regular lattice needs no index arrays, and is several times faster.
"""

import itertools

import numpy as np

from bayesimg.analyses.warp import kernels
from bayesimg.analyses.warp.lattice import Lattice
from bayesimg.arrays import Floats
from bayesimg.parallel.runner import Runner, split_into_blocks

# The rows of a symmetric matrix that is stored as xx, yy, zz, xy, xz, yz.
_SYMMETRIC_INDICES = ((0, 3, 4), (3, 1, 5), (4, 5, 2))
_BLOCK_NODE_COUNT, _MIN_PARALLEL_NODE_COUNT = 2**17, 2**22
# The Chebyshev iteration reduces the error by cosh of this, at all but the longest wavelengths.
_CHEBYSHEV_EXPONENT = 2.5


def multiply_blocks(blocks: Floats, field: Floats) -> Floats:
    """Multiply each node's vector, [3, ...], by its symmetric matrix, [6, ...]."""
    product = blocks[:3] * field
    for row, column in itertools.permutations(range(3), 2):
        product[row] += blocks[_SYMMETRIC_INDICES[row][column]] * field[column]
    return product


def subtract_from_eigenvalues(blocks: Floats, amounts: Floats) -> Floats:
    """Reduce the eigenvalues of symmetric `blocks`, [6, ...], by `amounts`, but not below 0."""
    result, is_active = np.zeros_like(blocks), blocks[:3].sum(axis=0) > amounts
    values, vectors = np.linalg.eigh(blocks[:, is_active].T[:, _SYMMETRIC_INDICES])
    values = np.maximum(values - amounts[is_active][:, None], 0)
    matrices = (vectors * values[:, None]) @ vectors.mT
    result[:, is_active] = matrices[:, (0, 1, 2, 0, 0, 1), (0, 1, 2, 1, 2, 2)].T
    return result


def _invert_blocks(blocks: Floats) -> Floats:
    xx, yy, zz, xy, xz, yz = blocks
    adjugate = np.array(
        [
            *(yy * zz - yz * yz, xx * zz - xz * xz, xx * yy - xy * xy),
            *(xz * yz - xy * zz, xy * yz - xz * yy, xy * xz - xx * yz),
        ]
    )
    adjugate /= xx * adjugate[0] + xy * adjugate[3] + xz * adjugate[4]
    return adjugate


def _slice_edges(axis: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Return the indices of the lower and upper ends of the edges along `axis` of [z, y, x]."""
    leading = (slice(None),) * (2 - axis)
    return (*leading, slice(-1)), (*leading, slice(1, None))


class FieldPosterior:
    """The precision of a field on `lattice`.

    Parameters
    ----------
    lattice : Lattice
        The control points.
    hessians : ndarray
        H in mm⁻², [6, z, y, x].
    stiffness : ndarray
        λs in mm⁻³, [z, y, x].
    runner : Runner
        Runs the blocks of each sweep.
    """

    def __init__(
        self, lattice: Lattice, hessians: Floats, stiffness: Floats, runner: Runner
    ) -> None:
        # Starting threads takes longer than a sweep of a small lattice.
        self._hessians = hessians
        self._runner = runner if stiffness.size > _MIN_PARALLEL_NODE_COUNT else Runner(1)
        self._strides = 1, lattice.shape[0], lattice.shape[0] * lattice.shape[1]
        self._edge_weights = np.zeros((3, *stiffness.shape), np.float32)
        blocks = hessians.copy()
        for axis, weights in enumerate(self._edge_weights):
            lower, upper = _slice_edges(axis)
            scale = float(lattice.spacing.prod() / lattice.spacing[axis] ** 2 / 2)
            weights[lower] = scale * (stiffness[lower] + stiffness[upper])
        degrees = self._edge_weights.sum(axis=0)
        for axis, weights in enumerate(self._edge_weights):
            lower, upper = _slice_edges(axis)
            degrees[upper] += weights[lower]
        blocks[:3] += degrees
        self._padded = self._pad(_invert_blocks(blocks)), self._pad(self._edge_weights)

    def _pad(self, fields: Floats) -> Floats:
        """Flatten [component, z, y, x], with a plane of zeros at each end of z."""
        plane = self._strides[2]
        padded = np.zeros((len(fields), fields[0].size + 2 * plane), np.float32)
        padded[:, plane:-plane] = fields.reshape(len(fields), -1)
        return padded

    def solve(self, right_side: Floats, initial: Floats, sweep_count: int) -> Floats:
        """Approximate (H + λL)⁻¹ `right_side` by Chebyshev iteration (Golub and Varga 1961)."""
        plane, padded_side = self._strides[2], self._pad(right_side)
        current = self._pad(initial)
        previous = current.copy()
        radius_squared, relaxation = np.cosh(_CHEBYSHEV_EXPONENT / sweep_count) ** -2, 1.0

        def sweep_block(block: slice) -> None:
            kernels.run_jacobi_sweep(
                *self._padded,
                padded_side,
                self._strides,
                current,
                previous,
                relaxation,
                plane + block.start,
                plane + block.stop,
                np.empty((3, kernels.CHUNK_SIZE), np.float32),
            )

        blocks = split_into_blocks(initial[0].size, _BLOCK_NODE_COUNT)
        for index in range(sweep_count):
            self._runner.map(sweep_block, blocks)
            current, previous = previous, current
            relaxation = 1 / (1 - radius_squared * (relaxation if index else 2) / 4)
        return current[:, plane:-plane].reshape(initial.shape).copy()

    def compute_prior_energy(self, field: Floats) -> float:
        """Return uᵀ λL u."""
        energy = 0.0
        for axis, weights in enumerate(self._edge_weights):
            differences = np.diff(field, axis=3 - axis)
            energy += np.sum(weights[_slice_edges(axis)[0]] * np.sum(differences**2, axis=0))
        return float(energy)

    def draw_deviation(self, rng: np.random.Generator, sweep_count: int) -> Floats:
        """Draw a deviation from the mode by perturbation (Papandreou and Yuille 2010)."""
        shape = self._edge_weights.shape
        # The Cholesky factor of each block of H.
        xx, yy, zz, xy, xz, yz = self._hessians
        jitter = 1e-4 * (xx + yy + zz) + 1e-20
        first = np.sqrt(np.maximum(xx, 0) + jitter)
        yx, zx = xy / first, xz / first
        second = np.sqrt(np.maximum(yy - yx**2, 0) + jitter)
        zy = (yz - yx * zx) / second
        third = np.sqrt(np.maximum(zz - zx**2 - zy**2, 0))

        def draw_noise() -> Floats:
            # Uniform noise is faster to draw, and gives the same covariance.
            return (rng.random(shape, np.float32) - 0.5) * 12**0.5

        u, v, w = draw_noise()
        right_side = np.array([first * u, yx * u + second * v, zx * u + zy * v + third * w])
        for axis, weights in enumerate(self._edge_weights):
            lower, upper = _slice_edges(axis)
            noise = draw_noise() * np.sqrt(weights)
            right_side -= noise
            right_side[:, *upper] += noise[:, *lower]
        return self.solve(right_side, np.zeros_like(right_side), sweep_count)
