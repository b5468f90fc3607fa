"""Scores of a statistic map: its own values, cluster extent, cluster mass and TFCE.

Threshold-free cluster enhancement (TFCE; Smith and Nichols 2009) is the integral of
extent^E · height^H over the height. Extent changes only at the map's values, so the integral is a
finite sum, with no step size.
"""

import functools
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import Voxels
from bayesimg.numerics.tail_probabilities import f_to_z
from bayesimg.stats.clusters import compute_vertex_areas
from bayesimg.stats.permutation.sweep import Components, pack_sort_keys, sweep_components

type Connectivity = Literal[6, 26]


@dataclass(frozen=True)
class SpatialStatistic:
    """A way to score a map, under randomise's name for it.

    On a lattice, `connectivity` 6 joins faces, and 26 also edges and corners. On a mesh, both join
    the ends of each edge. Extent counts elements, and mass sums their values, with
    vertices weighted by their area.
    """

    name: Literal["vox", "clustere", "clusterm", "tfce"]
    threshold: float = 0.0
    connectivity: Connectivity = 26
    height_power: float = 2.0
    extent_power: float = 0.5

    def __post_init__(self) -> None:
        if self.is_clusterwise and not 0 < self.threshold < np.inf:
            raise InputError(f"expected a cluster threshold above 0, found {self.threshold:g}")

    @property
    def is_clusterwise(self) -> bool:
        """Whether all elements of a cluster have one score."""
        return self.name in ("clustere", "clusterm")


VOXELWISE = SpatialStatistic("vox")
VOLUME_TFCE = SpatialStatistic("tfce", connectivity=6)
SHEET_TFCE = SpatialStatistic("tfce", extent_power=1.0)


def select_tfce(domain: Domain) -> SpatialStatistic:
    """Return the usual TFCE for a domain: that of a sheet if it has any surface."""
    return SHEET_TFCE if compute_vertex_areas(domain).any() else VOLUME_TFCE


def _compute_element_extents(domain: Domain) -> Floats:
    """Count a voxel as 1, and a vertex as its area relative to the mean vertex's."""
    if not (areas := compute_vertex_areas(domain)).any():
        return np.ones(1)
    return np.where(areas > 0, areas / areas[areas > 0].mean(), 1)


class ClusterGraph(NamedTuple):
    """The elements' positions, and their neighbours' offsets as in `build_cluster_offsets`."""

    positions: NDArray[np.uint32]
    offsets: NDArray[np.int32]
    extents: Floats  # [position], or one value for all
    position_count: int

    @classmethod
    def from_domain(cls, domain: Domain, connectivity: Connectivity) -> ClusterGraph:
        """Link neighbouring elements. `connectivity` applies only to a lattice."""
        domain.require_neighbours("a cluster test or TFCE")
        positions, offsets = domain.build_cluster_offsets()
        if isinstance(domain, Voxels):
            # The offsets are those of a cube of 3 voxels a side, in C order.
            step_counts = np.abs(np.indices((3,) * domain.mask.ndim) - 1).sum(axis=0).ravel()
            offsets = offsets[:, step_counts == 1 if connectivity == 6 else step_counts > 0]
        return cls(
            positions.astype(np.uint32),
            np.ascontiguousarray(offsets, np.int32),
            _compute_element_extents(domain),
            int((positions + offsets.max(axis=1)).max(initial=positions.max())) + 1,
        )


@functools.lru_cache(8)
def _tabulate_f_to_z(dofs: tuple[float, float]) -> tuple[Floats, Floats]:
    """Return F from its median up, and its z. Linear interpolation is accurate to 1e-5."""
    f = np.geomspace(0.4, 1e10, 8000)
    z = f_to_z(f, *dofs)
    return np.r_[np.interp(0, z, f), f[z > 0]], np.r_[0, z[z > 0]]


class MapScorer:
    """Scores float32 maps [element], reusing its buffers. Each thread needs its own.

    With `two_sided`, negative values form separate clusters, and scores are magnitudes. With
    `f_dofs`, maps hold F, which TFCE converts to z.
    """

    def __init__(
        self,
        statistic: SpatialStatistic,
        graph: ClusterGraph | None,
        *,
        two_sided: bool = False,
        f_dofs: tuple[float, float] | None = None,
    ) -> None:
        self._statistic, self._signs = statistic, (1, -1) if two_sided else (1,)
        self._z_table = _tabulate_f_to_z(f_dofs) if f_dofs and statistic.name == "tfce" else None
        self._threshold = self._z_table[0][0] if self._z_table else statistic.threshold
        if graph is not None:
            self._graph, element_count = graph, len(graph.positions)
            self._components = Components.allocate(element_count)
            self._label_image = np.zeros(graph.position_count, np.uint32)
            self._keys = np.empty(element_count, np.uint64)
            self._entries = np.empty(element_count, np.uint32), np.empty(element_count)

    def _integrate_height_term(self, heights: Floats) -> Floats:
        if self._z_table:
            heights = np.interp(heights, *self._z_table)
        power = self._statistic.height_power
        return heights**power * heights / (power + 1)

    def _score_side(
        self, values: Floats, sign: int, *, only_peaks: bool
    ) -> tuple[Integers, Floats]:
        """Return the suprathreshold positions, and their scores or a set with the same maximum."""
        graph, components, name = self._graph, self._components, self._statistic.name
        count = pack_sort_keys(
            values,
            values.view(np.uint32),
            np.float32(sign),
            np.float32(self._threshold),
            graph.positions,
            self._keys,
        )
        keys = self._keys[:count]
        keys.sort()
        positions = keys.astype(np.uint32)
        heights = (keys >> 32).astype(np.uint32).view(np.float32).astype(float)
        labels, integrals = self._entries[0][:count], self._entries[1][:count]
        maximum_count = sweep_components(
            positions,
            self._integrate_height_term(heights) if name == "tfce" else heights,
            graph.offsets,
            graph.extents,
            float(self._statistic.extent_power),
            self._label_image,
            components,
            labels,
            integrals,
        )
        if name != "tfce":
            roots = components.roots[labels]
            if name == "clustere":
                return positions, components.extents[roots]
            masses = heights * graph.extents.take(positions, mode="clip")
            return positions, np.bincount(roots, masses)[roots]
        if only_peaks:
            return positions, components.corrections[1 : maximum_count + 1]
        return positions, components.corrections[labels] - integrals

    def compute_map(self, values: Floats) -> Floats:
        """Return each element's score."""
        if self._statistic.name == "vox":
            return np.abs(values) if -1 in self._signs else values
        image = np.zeros(self._graph.position_count)
        for sign in self._signs:
            positions, scores = self._score_side(values, sign, only_peaks=False)
            image[positions] = scores
        return image[self._graph.positions]

    def compute_maximum(self, values: Floats) -> float:
        """Return the maximum of `compute_map`."""
        if self._statistic.name == "vox":
            return float(self.compute_map(values).max())
        sides = (self._score_side(values, sign, only_peaks=True)[1] for sign in self._signs)
        return max(float(scores.max(initial=0)) for scores in sides)
