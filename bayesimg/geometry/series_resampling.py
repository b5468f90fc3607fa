"""Resample the volumes of a moving head through transforms that all of them share.

The shared transforms are evaluated once, at the output voxels in a mask. Each volume then costs
one matrix product and one interpolation.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator, Resampler
from bayesimg.geometry.transforms import AffineTransform, Transform, compose_transforms
from bayesimg.parallel.runner import Runner


@dataclass(frozen=True, eq=False)
class SamplePoints:
    """The output voxels, mapped to the undistorted source with the head in its reference position.

    Attributes
    ----------
    voxels : ndarray
        Flat indices of the output, with the first axis fastest, [point].
    coordinates : ndarray
        The source's three voxel indices, 1, and the signed shift in voxels, [point, 5].
    axis : int
        The source's axis of the shifts, which does not rotate with the head.
    factors : ndarray, optional
        Multiply the interpolated values, [point].
    """

    voxels: Integers
    coordinates: Floats
    axis: int = 0
    factors: Floats | None = None

    @classmethod
    def from_transform(
        cls, transform: Transform, source: Grid, reference: Grid, mask: Mask | None = None
    ) -> SamplePoints:
        """Map the voxels of `reference` that are in `mask` by `transform`."""
        voxels = np.arange(reference.size) if mask is None else np.flatnonzero(mask.T)
        to_indices = compose_transforms(
            AffineTransform(reference.affine), transform, AffineTransform(source.affine).invert()
        )
        coordinates = np.zeros((len(voxels), 5))
        coordinates[:, :3] = to_indices.map_points(reference.unravel_indices(voxels))
        coordinates[:, 3] = 1
        return cls(voxels, coordinates)

    def add_distortion(self, shifts: Floats, axis: int, factors: Floats | None) -> SamplePoints:
        """Return the points with `shifts` and `factors`, [x, y, z] on the source's grid."""
        coordinates = self.coordinates.copy()
        indices = np.ascontiguousarray(coordinates[:, :3])
        coordinates[:, 4] = Interpolator(shifts, fill_value=None).sample_indices(indices)
        if factors is not None:
            factors = Interpolator(factors, fill_value=None).sample_indices(indices)
        return replace(self, coordinates=coordinates, axis=axis, factors=factors)

    def compute_indices(self, motion: Floats, block: slice = slice(None)) -> Floats:
        """Return where a volume holds the points. `motion` maps voxel indices, [4, 4]."""
        return self.coordinates[block] @ np.vstack([motion[:3].T, np.eye(3)[self.axis]])


class _ListResampler(Resampler):
    """Its `reference` is a list of points, which have no lattice for the affine fast path."""

    @property
    def _has_fast_path(self) -> bool:
        return False


@dataclass(frozen=True, eq=False, kw_only=True)
class PointResampler(Resampler):
    """A `Resampler` that interpolates only at `points`, and sets other voxels to 0.

    `motion` maps world coordinates from the reference position to the volume's, [4, 4].
    `transform` is the one that `points` were mapped by, and only sets the anti-aliasing.
    """

    points: SamplePoints
    motion: Floats

    def _map_block(self, block: slice) -> Floats:
        affine = self.source.affine
        return self.points.compute_indices(np.linalg.solve(affine, self.motion @ affine), block)

    def _resample(
        self, volume: NDArray[Any], runner: Runner, get_indices: Callable[[slice], Floats]
    ) -> NDArray[Any]:
        options = {field.name: getattr(self, field.name) for field in fields(Resampler)}
        options["reference"] = Grid((len(self.points.voxels), 1, 1), self.reference.affine)
        values = _ListResampler(**options)._resample(volume, runner, get_indices).ravel()
        if self.points.factors is not None:
            values = values * self.points.factors
        result = np.zeros(self.reference.size, values.dtype)
        result[self.points.voxels] = values
        return result.reshape(self.reference.shape, order="F")

    def has_overlap(self) -> bool:
        """Return whether any of `points` maps into the field of view of `source`."""
        box = Grid(self.source.shape, np.eye(4))
        return bool(box.contains_points(self._map_block(slice(None))).any())
