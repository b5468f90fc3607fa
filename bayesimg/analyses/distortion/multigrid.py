"""Transfer between a grid and one of half the resolution."""

import math
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats

_MIN_COARSENED_SIZE = 3


def apply_axis_matrices(
    volume: Floats, matrices: list[Floats | None], axes: tuple[int, ...] = (0, 1, 2)
) -> Floats:
    """Multiply the `axes` of a Fortran-ordered `volume` by matrices, [new size, size], or None."""
    for axis in axes:
        if (matrix := matrices[axis]) is not None:
            shape = [*volume.shape[:axis], len(matrix), *volume.shape[axis + 1 :]]
            lines = volume.T.reshape(-1, volume.shape[axis], math.prod(shape[:axis]))
            product = lines[..., 0] @ matrix.T if lines.shape[2] == 1 else matrix @ lines
            volume = product.reshape(shape[::-1]).T
    return volume


def _build_prolongation(size: int) -> Floats:
    """Return cell-centred linear interpolation, which refines quadratic B-splines."""
    positions = np.clip((np.arange(size) - 0.5) / 2, 0, (size - 1) // 2)
    distances = np.abs(positions[:, None] - np.arange((size + 1) // 2))
    return np.maximum(1 - distances, 0).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Coarsening:
    """The prolongation matrix of each axis, or None where it is kept, and the coarse `spacing`."""

    matrices: list[Floats | None]
    spacing: Floats

    def prolong(self, coarse: Floats) -> Floats:
        """Interpolate a volume onto the fine grid."""
        return apply_axis_matrices(coarse, self.matrices)

    def restrict(self, fine: Floats) -> Floats:
        """Apply the transpose of `prolong`, which keeps the sum."""
        return apply_axis_matrices(
            fine, [m if m is None else m.T for m in self.matrices], (2, 1, 0)
        )


def build_coarsenings(shape: tuple[int, ...], spacing: tuple[float, ...]) -> list[Coarsening]:
    """Return the steps down to at most two voxels per axis. The finest axes are halved first."""
    sizes, steps, coarsenings = np.array(shape), np.array(spacing), []
    while (is_long := sizes >= _MIN_COARSENED_SIZE).any():
        is_halved = is_long & (steps < 1.5 * steps[is_long].min())
        matrices = [_build_prolongation(sizes[a]) if is_halved[a] else None for a in range(3)]
        sizes, steps = np.where(is_halved, (sizes + 1) // 2, sizes), steps * (1 + is_halved)
        coarsenings.append(Coarsening(matrices, steps))
    return coarsenings
