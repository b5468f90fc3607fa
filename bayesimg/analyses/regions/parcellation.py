"""The volume that each region of an atlas has in each voxel of a map."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy
from nibabel.affines import apply_affine

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import Transform

_MAX_SUBDIVISION = 8


@dataclass(frozen=True, eq=False)
class Parcellation:
    """Regions on a map's grid. Volumes are in voxels of that grid.

    Attributes
    ----------
    labels
        The positive label of each region, in ascending order.
    weights
        The volumes as a sparse array [region, voxel], with the first axis of the grid fastest.
    volumes
        Each region's whole volume, including any part outside the field of view.
    """

    labels: Integers
    weights: Any
    volumes: Floats

    @classmethod
    def from_labels(
        cls, labels: Integers, atlas_grid: Grid, grid: Grid, transform: Transform | None
    ) -> Parcellation:
        """Assign each labelled voxel of the atlas to the voxel of `grid` that contains it.

        `transform` maps the atlas's world coordinates to those of `grid`. That is the direction
        which resamples the map onto the atlas, so no warp is inverted. None means one grid.
        """
        flat = labels.ravel(order="F")
        sources = np.flatnonzero(flat > 0)
        values = np.unique(flat[sources])
        rows, shape = np.searchsorted(values, flat[sources]), (len(values), grid.size)
        counts = np.bincount(rows).astype(float)
        if transform is None:
            weights = scipy.sparse.csr_array((np.ones(len(rows)), (rows, sources)), shape)
            return cls(values, weights, counts)
        to_indices = np.linalg.inv(grid.affine)
        steps = (to_indices @ transform.affine_part @ atlas_grid.affine)[:3, :3]
        # An atlas voxel that spans several voxels of the map is subdivided.
        divisions = np.clip(np.ceil(np.linalg.norm(steps, axis=0) - 0.2), 1, _MAX_SUBDIVISION)
        volume = abs(np.linalg.det(steps))
        centres, weights = atlas_grid.unravel_indices(sources), scipy.sparse.csr_array(shape)
        for position in np.ndindex(*divisions.astype(int)):
            offset = np.add(position, 0.5) / divisions - 0.5
            points = transform.map_points(apply_affine(atlas_grid.affine, centres + offset))
            indices = apply_affine(to_indices, points)
            # The offset decides ties alike wherever rounding errors fall.
            indices = np.floor(indices + 0.5001)
            is_inside = np.all((indices >= 0) & (indices < grid.shape), axis=1)
            columns = indices[is_inside].astype(int) @ np.cumprod([1, *grid.shape[:2]])
            volumes = np.full(len(columns), volume / divisions.prod())
            weights += scipy.sparse.csr_array((volumes, (rows[is_inside], columns)), shape)
        return cls(values, weights, counts * volume)

    def select_weights(self, mask: Mask) -> Any:
        """Return the columns of `weights` within the image `mask`."""
        return self.weights[:, np.flatnonzero(mask.ravel(order="F"))]

    def compute_containment(self, mask: Mask) -> float:
        """Return how fully the regions contain `mask`, or it contains those in view, from 0 to 1.

        One or the other holds for aligned images, whether the map is masked or not.
        """
        overlap, mask_volume = self.select_weights(mask).sum(), np.count_nonzero(mask)
        # A field of view that only grazes the regions may hold data in all that it sees of them.
        visible = max(self.weights.sum(), 0.1 * min(self.volumes.sum(), mask_volume))
        return float(min(overlap / min(mask_volume, visible), 1))

    def build_label_image(self, shape: tuple[int, ...]) -> Integers:
        """Return each voxel's largest region, or 0 where regions fill under half of it."""
        entries = self.weights.tocoo()
        order = np.argsort(entries.data, kind="stable")
        image = np.zeros(self.weights.shape[1], self.labels.dtype)
        image[entries.col[order]] = self.labels[entries.row[order]]
        image[self.weights.sum(axis=0) < 0.5] = 0
        return image.reshape(shape, order="F")
