"""Masks that are vertices of a surface."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.grid import Grid

# Triangles are sampled at this many points per voxel along their edges.
_POINTS_PER_VOXEL = 4


def _flatten_indices(points: Floats, space: Grid) -> Integers:
    return np.ravel_multi_index(np.rint(points).astype(int).T, space.shape, "clip", "F")


@dataclass(frozen=True, eq=False)
class SurfaceMask:
    """The selected vertices of a mesh, which can be a seed, a target or a waypoint.

    Attributes
    ----------
    vertices : ndarray
        World coordinates in seed space, [vertex, xyz].
    faces : ndarray
        The vertex indices of each triangle, [face, 3].
    is_selected : ndarray
        Which vertices are in the mask.
    label : str
        Its name in messages.
    """

    vertices: Floats
    faces: Integers
    is_selected: Mask
    label: str = "a surface"

    def _locate_vertices(self, space: Grid) -> Floats:
        return apply_affine(np.linalg.inv(space.radiological_affine), self.vertices.astype(float))

    def locate_seeds(self, space: Grid) -> tuple[Floats, Integers]:
        """Return the selected vertices' radiological indices, and their nearest flat voxels."""
        points = self._locate_vertices(space)[self.is_selected]
        return points, _flatten_indices(points, space)

    def find_voxels(self, space: Grid) -> Integers:
        """Return the flat voxels that hold a selected vertex, or part of a triangle of three."""
        vertices, is_inside = self._locate_vertices(space), np.zeros(space.size, bool)

        def mark_points(points: Floats) -> None:
            is_in_grid = np.all((points > -0.5) & (points < np.array(space.shape) - 0.5), axis=1)
            is_inside[_flatten_indices(points[is_in_grid], space)] = True

        mark_points(vertices[self.is_selected])
        corners = vertices[self.faces[self.is_selected[self.faces].all(axis=1)]]
        # The limit bounds the work for a mesh in the wrong units.
        extents = np.minimum(np.ptp(corners, axis=1).max(axis=1), max(space.shape))
        division_counts = np.ceil(_POINTS_PER_VOXEL * extents).astype(int) + 1
        for count in np.unique(division_counts):
            triangles = corners[division_counts == count]
            for first in range(count + 1):
                second = np.arange(count - first + 1)
                weights = (
                    np.column_stack([np.full_like(second, first), second, second[::-1]]) / count
                )
                mark_points((weights @ triangles).reshape(-1, 3))
        return np.flatnonzero(is_inside)
