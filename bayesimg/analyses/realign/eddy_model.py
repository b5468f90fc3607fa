"""Where a diffusion volume holds each point of the head, under motion and two off-resonance fields.

A voxel x of the reference is at y = M x in the scanner, and is acquired at y + e (s(x) + yᵀ E y),
in homogeneous voxel indices. e is the phase-encoding axis, s the susceptibility shift, which moves
with the head, and E the quadratic form of the eddy-current shift, which does not.
"""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesimg.analyses.distortion.correction import compute_modulation
from bayesimg.arrays import Floats, Integers
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator

_ROWS, _COLUMNS = np.triu_indices(4)
_HEAD_RADIUS_MM = 80.0
# The degree of each term of `build_polynomial_forms`.
TERM_DEGREES = np.repeat([1, 2], [3, 6])


@dataclass(frozen=True, eq=False)
class SeriesEncoding:
    """The phase encoding of one series.

    Attributes
    ----------
    axis : int
        The phase-encoding axis.
    rate : float
        The signed shift per unit of field. Only its ratio to that of other series matters.
    shifts : ndarray, optional
        The signed susceptibility shifts in voxels, [x, y, z], at the reference position.
    """

    axis: int
    rate: float
    shifts: Floats | None = None

    @cached_property
    def modulation(self) -> Floats | None:
        """The Jacobian of the susceptibility distortion, [x, y, z]."""
        return None if self.shifts is None else compute_modulation(self.shifts, self.axis)


def build_polynomial_forms(grid: Grid, centre: Floats) -> Floats:
    """Return three linear and six quadratic terms about the world point `centre`, [9, 4, 4]."""
    to_unit = np.diag([*np.divide(grid.spacing, _HEAD_RADIUS_MM), 1])
    to_unit[:3, 3] = -to_unit.diagonal()[:3] * grid.compute_indices(centre)
    pairs = [(0, 3), (1, 3), (2, 3), *itertools.combinations_with_replacement(range(3), 2)]
    forms = np.array([np.outer(to_unit[first], to_unit[second]) for first, second in pairs])
    return (forms + forms.mT) / 2


class VoxelSampler:
    """Samples corrected volumes at the flat indices `voxels` of `grid`, by default all."""

    def __init__(
        self, grid: Grid, encodings: list[SeriesEncoding], voxels: Integers | None = None
    ) -> None:
        self._grid = grid
        voxels = np.arange(grid.size) if voxels is None else voxels
        self.indices = np.column_stack([grid.unravel_indices(voxels), np.ones(len(voxels))])
        self._monomials = self.indices[:, _ROWS] * self.indices[:, _COLUMNS]
        self._distortions = {
            each: (each.shifts.ravel("F")[voxels], each.modulation.ravel("F")[voxels])
            for each in set(encodings)
            if each.shifts is not None and each.modulation is not None
        }

    def evaluate_forms(self, forms: Floats) -> Floats:
        """Return the values of symmetric `forms`, [term, 4, 4], as [voxel, term]."""
        return self._monomials @ (forms[:, _ROWS, _COLUMNS] * (1 + (_ROWS != _COLUMNS))).T

    def compute_reliability(self) -> Floats:
        """Return weights that fall from 1 as any series is compressed or stretched, [voxel]."""
        weights = np.ones(len(self.indices))
        for _, factors in self._distortions.values():
            weights = np.minimum(weights, np.minimum(factors, 1 / factors) ** 2)
        return weights

    def sample_volume(
        self, volume: Interpolator, encoding: SeriesEncoding, motion: Floats, form: Floats
    ) -> Floats:
        """Return the modulated values, [voxel], for the world matrix `motion` and E = `form`."""
        axis, affine = encoding.axis, self._grid.affine
        matrix = np.linalg.solve(affine, motion @ affine)
        # The three indices and the derivative of the shift are all quadratic forms of x.
        forms = np.zeros((4, 4, 4))
        forms[:3, 3], forms[3, 3] = matrix[:3], 2 * form[axis] @ matrix
        forms[axis] += matrix.T @ form @ matrix
        values = self.evaluate_forms((forms + forms.mT) / 2)
        shifts, factors = self._distortions.get(encoding, (0, 1))
        values[:, axis] += shifts
        factors = np.maximum(values[:, 3] + factors, 0).astype(np.float32)
        return volume.sample_indices(values[:, :3]) * factors
