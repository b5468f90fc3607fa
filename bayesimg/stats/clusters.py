"""The connected clusters of a thresholded map, and their table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.brain_models import format_structure
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.grayordinates import Grayordinates
from bayesimg.geometry.mesh import MeshDomain
from bayesimg.geometry.voxels import Voxels, require_lattice, reshape_to_3d

type Columns = dict[str, NDArray[Any]]


def compute_vertex_areas(domain: Domain) -> Floats:
    """Return each element's surface area in mm², which is 0 for a voxel."""
    if isinstance(domain, MeshDomain):
        return domain.vertex_areas
    areas = np.zeros(len(domain))
    for part, elements in domain.parts if isinstance(domain, Grayordinates) else ():
        areas[elements] = compute_vertex_areas(part)
    return areas


def compute_world_positions(domain: Domain, affine: Floats) -> Floats:
    """Return [axis, element] in mm. Grayordinates have their own geometry, and ignore `affine`."""
    if isinstance(domain, Grayordinates):
        return domain.brain_models.compute_positions()[domain.indices].T
    voxels = require_lattice(domain, "the cluster table")
    return affine[:3, :3] @ Voxels(reshape_to_3d(voxels.mask)).get_coordinates() + affine[:3, 3:]


def describe_grayordinates(domain: Domain, elements: Integers, prefix: str = "") -> Columns:
    """Return the structure and vertex of `elements`, or no columns for a volume."""
    if not isinstance(domain, Grayordinates):
        return {}
    axis, columns = domain.brain_models.axis, domain.indices[elements]
    vertices = [str(vertex) if vertex >= 0 else "n/a" for vertex in axis.vertex[columns]]
    return {
        "structure": np.array([*map(format_structure, axis.name[columns])], str),
        f"{prefix}vertex": np.array(vertices, str),
    }


@dataclass(frozen=True, eq=False)
class Clusters:
    """Connected components of a domain, labelled from 1 in descending order of size."""

    voxels: Domain
    labels: Integers  # [voxel]: 0 below the threshold
    sizes: Integers  # [cluster]

    @classmethod
    def from_mask(
        cls, voxels: Domain, suprathreshold_mask: Mask, signs: int | Floats = 1
    ) -> Clusters:
        """Label the connected components of `suprathreshold_mask`, each of one of `signs`.

        In a domain without neighbours, the whole mask has one label.
        """
        if not voxels.has_neighbours:
            return cls(voxels, suprathreshold_mask * 1, np.bincount(suprathreshold_mask)[1:])
        is_negative = suprathreshold_mask & (signs < 0)
        labels = voxels.label_clusters(suprathreshold_mask & ~is_negative)
        if is_negative.any():
            labels = labels + is_negative * (voxels.label_clusters(is_negative) + labels.max())
        sizes = np.bincount(labels, minlength=1)[1:]
        order = np.argsort(-sizes, kind="stable")
        return cls(voxels, np.append(0, np.argsort(order) + 1)[labels], sizes[order])

    def __len__(self) -> int:
        return len(self.sizes)

    def compute_means(self, values: Floats) -> Floats:
        """Average a map over each cluster."""
        return np.bincount(self.labels, values, len(self) + 1)[1:] / self.sizes

    def find_peak_voxels(self, values: Floats) -> Integers:
        """Return the index of each cluster's maximum voxel."""
        indices = np.flatnonzero(self.labels)
        ranked = indices[np.lexsort((-values[indices], self.labels[indices]))]
        return ranked[np.cumsum(self.sizes) - self.sizes]

    def list_members(self) -> list[Integers]:
        """Return the element indices of each cluster."""
        indices = np.flatnonzero(self.labels)
        ranked: Integers = indices[np.argsort(self.labels[indices], kind="stable")]
        return np.split(ranked, np.cumsum(self.sizes))[:-1]

    def _find_local_maxima(self, values: Floats) -> Integers:
        """Return the elements that no neighbour in their cluster exceeds."""
        positions, offsets = self.voxels.build_cluster_offsets()
        elements = np.full(positions.max() + offsets.max() + 1, -1)
        elements[positions] = np.arange(len(positions))
        maxima = np.flatnonzero(self.labels)
        for column in offsets.T:
            others = elements[positions[maxima] + column.take(positions[maxima], mode="clip")]
            is_member = (others >= 0) & (self.labels[others] == self.labels[maxima])
            maxima = maxima[~(is_member & (values[others] > values[maxima]))]
        return maxima

    def find_separated_peaks(
        self, values: Floats, positions: Floats, distance: float, max_count: int
    ) -> Integers:
        """Return up to `max_count` local maxima of each cluster in turn, the highest first.

        Each is over `distance` from its cluster's earlier ones, by `positions` [axis, element].
        """
        maxima = self._find_local_maxima(values) if len(self) else np.zeros(0, int)
        maxima = maxima[np.lexsort((-values[maxima], self.labels[maxima]))]
        peaks = []
        for _ in range(max_count):
            _, first, inverse = np.unique(
                self.labels[maxima], return_index=True, return_inverse=True
            )
            peaks.append(maxima[first])
            separations = positions[:, maxima] - positions[:, peaks[-1][inverse]]
            maxima = maxima[np.linalg.norm(separations, axis=0) > distance]
        selected = np.concatenate(peaks)
        return selected[np.argsort(self.labels[selected], kind="stable")]

    def _build_size_columns(self) -> Columns:
        if not isinstance(self.voxels, Grayordinates):
            voxel_volume = np.prod(require_lattice(self.voxels, "the cluster table").spacing)
            return {"voxels": self.sizes, "volume_mm3": self.sizes * voxel_volume}
        volumes = np.zeros(len(self.voxels))
        for part, elements in self.voxels.parts:
            volumes[elements] = np.prod(part.spacing) if isinstance(part, Voxels) else 0
        return {
            "grayordinates": self.sizes,
            "area_mm2": self.sizes * self.compute_means(compute_vertex_areas(self.voxels)),
            "volume_mm3": self.sizes * self.compute_means(volumes),
        }

    def build_table(self, values: Floats, affine: Floats, sign: int | Floats = 1) -> Columns:
        """Return the cluster table, in world coordinates. Where `sign` is -1, peaks are minima."""
        peaks = self.find_peak_voxels(sign * values)
        positions = dict(zip("xyz", compute_world_positions(self.voxels, affine), strict=True))
        return {
            "cluster": np.arange(1, len(self) + 1),
            **self._build_size_columns(),
            "peak": values[peaks],
            **{f"peak_{axis}": row[peaks] for axis, row in positions.items()},
            **{f"centre_{axis}": self.compute_means(row) for axis, row in positions.items()},
            **describe_grayordinates(self.voxels, peaks, "peak_"),
        }
