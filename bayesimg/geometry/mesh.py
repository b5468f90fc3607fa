"""The domain of the vertices of a triangle mesh."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.domain import KERNEL_RADIUS_SDS, Adjacency, Domain, ElementPairs

# Bounds on an edge's cotangent weight, which is 0.58 between equilateral faces. Obtuse faces can
# make it negative, which a Markov random field does not allow, and thin faces arbitrarily large.
_MIN_EDGE_WEIGHT, _MAX_EDGE_WEIGHT = 1e-3, 4.0
# This many pairs, with the sparse matrices built from them, need about 4 GB.
_MAX_PAIR_COUNT = 100_000_000
_SOURCE_BLOCK_SIZE = 512


@dataclass(frozen=True, eq=False)
class MeshDomain(Domain):
    """The vertices of a triangle mesh that `mask` selects. An image has one value per vertex.

    Distances are measured along the surface, so opposite banks of a sulcus are far apart.
    """

    vertices: Floats
    faces: Integers

    @classmethod
    def from_arrays(
        cls, vertices: ArrayLike, faces: ArrayLike, mask: ArrayLike | None = None
    ) -> MeshDomain:
        """Validate a mesh and return its domain.

        Parameters
        ----------
        vertices : array of shape (vertex, 3)
            The coordinates in millimetres.
        faces : integer array of shape (face, 3)
            The zero-based vertex indices of each triangle.
        mask : array of shape (vertex,), optional
            Positive at the vertices to analyse. By default all are.
        """
        points, corners = np.asarray(vertices, float), np.asarray(faces)
        for name, array in (("vertices", points), ("faces", corners)):
            if array.shape[1:] != (3,) or not len(array):
                raise InputError(f"`{name}`: expected rows of 3 values, found shape {array.shape}")
        if invalid_count := np.count_nonzero(~np.isfinite(points)):
            raise InputError(
                f"`vertices`: expected finite values, found {invalid_count} NaN or inf"
            )
        if corners.dtype.kind not in "iu" or corners.min() < 0 or corners.max() >= len(points):
            raise InputError(
                f"`faces`: expected integers from 0 to {len(points) - 1}, found {corners.dtype} "
                f"values from {corners.min()} to {corners.max()}"
            )
        selected = np.ones(len(points), bool) if mask is None else np.greater(mask, 0)
        if selected.shape != (len(points),):
            raise InputError(f"`mask`: expected shape {(len(points),)}, found {selected.shape}")
        mesh = cls(selected, points, corners.astype(np.intp))
        if not mesh.element_size > 0:
            raise InputError("`faces`: expected a total area above 0, found 0")
        return mesh

    @property
    def dimension_count(self) -> int:
        """The dimension of a surface."""
        return 2

    @cached_property
    def _face_areas(self) -> Floats:
        first, second, third = self.vertices[self.faces.T]
        return np.linalg.norm(np.cross(second - first, third - first), axis=1) / 2

    @cached_property
    def element_size(self) -> float:
        """The square root of the area per vertex."""
        return float(
            np.sqrt(self._face_areas.sum() / np.count_nonzero(np.bincount(self.faces.flat)))
        )

    @cached_property
    def _edge_weights(self) -> scipy.sparse.csr_array:
        """The symmetric cotangent weights of the whole mesh (Pinkall and Polthier 1993)."""
        apex, first, second = (np.roll(self.faces, shift, axis=1).ravel() for shift in range(3))
        dot_products = np.vecdot(
            *(self.vertices[end] - self.vertices[apex] for end in (first, second))
        )
        areas = np.maximum(self._face_areas, 1e-9 * self.element_size**2).repeat(3)
        is_edge = first != second
        weights = scipy.sparse.csr_array(
            (
                np.tile((dot_products / areas / 4)[is_edge], 2),
                np.hstack([(first[is_edge], second[is_edge]), (second[is_edge], first[is_edge])]),
            ),
            shape=(len(self.vertices),) * 2,
        )
        weights.data = np.clip(weights.data, _MIN_EDGE_WEIGHT, _MAX_EDGE_WEIGHT)
        return weights

    def _select_edge_weights(self, vertex_indices: Integers) -> scipy.sparse.csr_array:
        return self._edge_weights[vertex_indices][:, vertex_indices]

    def build_adjacency(self) -> Adjacency:
        """Link the ends of each edge, by its cotangent weight over the area per vertex."""
        edges = self._select_edge_weights(self.indices)
        halves = [half(edges, format="csr") for half in (scipy.sparse.tril, scipy.sparse.triu)]
        column_count = 2 * max(np.diff(half.indptr).max(initial=1) for half in halves)
        neighbours = np.arange(len(self), dtype=np.uint32)[:, None].repeat(column_count, axis=1)
        weights = np.zeros(neighbours.shape, np.float32)
        for parity, half in enumerate(halves):
            rows = np.arange(len(self)).repeat(np.diff(half.indptr))
            columns = 2 * (np.arange(half.nnz) - half.indptr[rows]) + parity
            neighbours[rows, columns] = half.indices
            weights[rows, columns] = half.data / self.element_size**2
        component_count, labels = scipy.sparse.csgraph.connected_components(edges)
        return Adjacency(neighbours, weights, labels, component_count)

    @cached_property
    def _path_lengths(self) -> scipy.sparse.csr_array:
        """The chords across one or two edges.

        On a regular mesh, paths along edges alone are up to 15% too long, and these up to 4%.
        """
        edges = self._edge_weights
        lengths = edges + edges @ edges
        starts = self.vertices.repeat(np.diff(lengths.indptr), axis=0)
        lengths.data = np.linalg.norm(self.vertices[lengths.indices] - starts, axis=1) + 1e-30
        return lengths

    def find_pairs_within(self, radius: float, stride: float = 1) -> ElementPairs:
        """Return the pairs of vertices within a geodesic distance. Paths may leave the mask.

        The first vertices of the pairs are an evenly spread sample, of one in every `stride`.
        """
        dijkstra, lengths = scipy.sparse.csgraph.dijkstra, self._path_lengths
        element_indices = self.scatter(np.arange(len(self), dtype=np.int32))
        # Searching only around a compact block of sources avoids a dense matrix of all distances.
        order = self.indices[scipy.spatial.KDTree(self.vertices[self.indices]).indices]
        order = order[np.arange(0, len(order), stride).astype(int)]
        blocks, pair_count = [], 0
        for sources in np.array_split(order, len(self) // _SOURCE_BLOCK_SIZE + 1):
            nearest = dijkstra(lengths, indices=sources, limit=radius, min_only=True)
            patch = np.flatnonzero(np.isfinite(nearest))
            distances = dijkstra(
                lengths[patch][:, patch], indices=np.searchsorted(patch, sources), limit=radius
            )
            rows, columns = np.nonzero(np.isfinite(distances) & self.mask[patch])
            if (pair_count := pair_count + len(rows)) > _MAX_PAIR_COUNT:
                raise InputError(
                    f"expected at most {_MAX_PAIR_COUNT} pairs of vertices within {radius:.3g} mm, "
                    "found more: use a coarser mesh or a smaller mask"
                )
            ends = element_indices[sources[rows]], element_indices[patch[columns]]
            blocks.append((*ends, distances[rows, columns].astype(np.float32)))
        return ElementPairs(*map(np.concatenate, zip(*blocks, strict=True)))

    @cached_property
    def vertex_areas(self) -> Floats:
        """A third of the area of each element's faces, in mm²."""
        areas = np.bincount(self.faces.flat, self._face_areas.repeat(3) / 3, len(self.vertices))
        return areas[self.indices]

    @cached_property
    def _kernels(self) -> dict[tuple[float, float], scipy.sparse.csr_array]:
        return {}

    def smooth_maps(
        self, maps: Floats, kernel_sd: float, radius_sds: float = KERNEL_RADIUS_SDS
    ) -> Floats:
        """Smooth [map, vertex] with a Gaussian of geodesic distance, normalised in the mask.

        Vertices are weighted by their area, or values would drift towards dense regions.
        """
        if (kernel := self._kernels.get((kernel_sd, radius_sds))) is None:
            sd = kernel_sd * self.element_size
            first, second, distances = self.find_pairs_within(radius_sds * sd)
            weights = np.exp(-0.5 * (distances / sd) ** 2) * (self.vertex_areas + 1e-12)[second]
            weights /= np.bincount(first, weights)[first]
            kernel = scipy.sparse.csr_array((weights.astype(np.float32), (first, second)))
            self._kernels[kernel_sd, radius_sds] = kernel
        return (kernel @ np.ascontiguousarray(maps.T)).T

    def label_clusters(self, subset_mask: Mask) -> Integers:
        """Label the components of the selected vertices that edges connect."""
        edges = self._select_edge_weights(self.indices[subset_mask])
        labels = np.zeros(len(self), np.int32)
        labels[subset_mask] = scipy.sparse.csgraph.connected_components(edges)[1] + 1
        return labels

    def build_cluster_offsets(self) -> tuple[Integers, Integers]:
        """Return the elements' indices, and each one's offsets to its neighbours."""
        positions = np.arange(len(self))
        return positions, self.build_adjacency().neighbours - positions[:, None]
