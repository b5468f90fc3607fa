"""The settings and masks of a tracking run, validated and indexed for blocks of seeds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.track.connectome import index_parcellation
from bayesimg.analyses.track.counting import RegionIndex
from bayesimg.analyses.track.field import DIRECTION_SCALE, MARGIN, FibreField
from bayesimg.analyses.track.layout import (
    AVOID,
    COLUMN_GRID,
    LOOP_GRID,
    SEED_GRID,
    STOP,
    WARP_GRID,
    TrackingKernelInputs,
)
from bayesimg.analyses.track.masks import LabelPolicy, MaskSource, find_voxel_sets
from bayesimg.analyses.track.spaces import Registration, WarpTable
from bayesimg.analyses.track.surfaces import SurfaceMask
from bayesimg.analyses.track.validation import validate_masks, validate_seeds, validate_target2
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform, Transform

_LOOP_CELL_VOXELS = 5
_BLOCK_STREAMLINES = 2**16
# Merging labels changes the result only where each mask is a region of its own.
_LABEL_POLICIES: dict[str, LabelPolicy] = {
    "waypoints": "error",
    "avoid": "merge",
    "stop": "merge",
    "wtstop": "error",
    "targets": "error",
    "target3": "merge",
    "lrtarget3": "merge",
}
_LIMITS = {
    "nsamples": (1, 10**8),
    "nsteps": (2, 10**5),
    "steplength": (1e-3, 100),
    "cthr": (-1, 0.9999),
    "distthresh": (0, 1e4),
    "distthresh1": (0, 1e4),
    "distthresh3": (0, 1e4),
    "sampvox": (0, 100),
    "randfib": (0, 3),
    "max_streamlines": (0, 10**7),
}
# The decay length of the running mean direction that selects fibres: about a voxel.
_SMOOTHING_LENGTH_MM = 2.0


@dataclass(frozen=True)
class Settings:
    """The tracking rules, named as in probtrackx2 and `bayesimg.run_track`. Lengths are in mm.

    Attributes
    ----------
    lengths : bool
        Whether the matrices also sum distances from the seed.
    max_streamlines : int
        The size of the random sample of retained streamlines whose points are returned.
    rseed : int
        The random seed.
    """

    nsamples: int = 5000
    nsteps: int = 2000
    steplength: float = 0.5
    cthr: float = 0.2
    distthresh: float = 0.0
    sampvox: float = 0.0
    randfib: int = 0
    fibst: int = 1
    loopcheck: bool = False
    usef: bool = False
    modeuler: bool = False
    forcefirststep: bool = False
    waycond: str = "AND"
    wayorder: bool = False
    onewaycondition: bool = False
    network: bool = False
    omatrix1: bool = False
    distthresh1: float = 0.0
    distthresh3: float = 0.0
    lengths: bool = False
    max_streamlines: int = 0
    rseed: int = 0

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"`{name}`: expected {low:g} to {high:g}, found {value}")
        if self.waycond not in ("AND", "OR"):
            raise InputError(f"`waycond`: expected AND or OR, found {self.waycond}")
        if self.wayorder and self.waycond == "OR":
            raise InputError(f"`wayorder` needs `waycond=AND`, found {self.waycond}")

    def count_steps(self, length_mm: float) -> int:
        """Return the minimum number of steps that covers `length_mm`."""
        return math.ceil(length_mm / self.steplength - 1e-9)


@dataclass(frozen=True, eq=False)
class Masks:
    """Masks in seed space, each [x, y, z] and positive inside, named as in probtrackx2.

    A waypoint or target may also be a `SurfaceMask`.

    Attributes
    ----------
    waypoints, avoid, stop, wtstop : sequence of array_like
        Inclusion, exclusion, termination and termination-on-exit masks.
    targets : sequence of array_like
        Classification targets.
    target2 : array_like, optional
        The columns of matrix 2, on the grid `space2` if that is given.
    target3, lrtarget3 : sequence of array_like
        The rows of matrix 3, and its columns if they differ.
    parcellation : array_like, optional
        The integer labels of a connectome's regions. Each region is also a `wtstop` mask.
    labels : sequence of int, optional
        The labels that are regions, in the matrices' order. By default, all positive ones.
    """

    waypoints: Sequence[MaskSource] = ()
    avoid: Sequence[ArrayLike] = ()
    stop: Sequence[ArrayLike] = ()
    wtstop: Sequence[ArrayLike] = ()
    targets: Sequence[MaskSource] = ()
    target2: ArrayLike | None = None
    space2: Grid | None = None
    target3: Sequence[ArrayLike] = ()
    lrtarget3: Sequence[ArrayLike] = ()
    parcellation: ArrayLike | None = None
    labels: Sequence[int] | None = None


@dataclass(frozen=True, eq=False)
class TrackingJob:
    """The input of every block of seeds. Voxel indices are flat, in FSL's order.

    `voxel_sets` lists the voxels of each mask by kind, and `regions` maps voxels to masks.
    """

    field: FibreField
    settings: Settings
    space: Grid
    space2: Grid
    to_diffusion: Transform
    to_seeds: Transform
    warp_table: WarpTable | None
    seeds: Integers
    seed_points: Floats  # [seed, xyz], in voxels: a voxel's centre, or a vertex
    seed_mask_indices: Integers
    voxel_sets: dict[str, list[Integers]]
    regions: dict[str, RegionIndex]
    zones: Integers
    labels: Integers  # of the parcellation's regions

    @classmethod
    def from_masks(
        cls,
        field: FibreField,
        seeds: Sequence[MaskSource],
        settings: Settings,
        masks: Masks,
        registration: Registration | None = None,
    ) -> TrackingJob:
        """Validate and index the seeds and masks."""
        space = registration.space if registration else field.space
        space2 = masks.space2 or space
        has_surface_seeds = any(isinstance(mask, SurfaceMask) for mask in seeds)
        if has_surface_seeds and (settings.network or settings.omatrix1):
            name = "network" if settings.network else "omatrix1"
            raise InputError(f"`{name}` needs seed masks that are volumes, found a surface")
        voxel_sets = {
            kind: find_voxel_sets(kind, getattr(masks, kind), space, policy)
            for kind, policy in _LABEL_POLICIES.items()
        }
        voxel_sets["seed"] = find_voxel_sets(
            "seed", seeds, space, "error" if settings.network else "warn"
        )
        target2 = [] if masks.target2 is None else [masks.target2]
        voxel_sets["target2"] = find_voxel_sets("target2", target2, space2, "merge")
        if (
            seed_mask_count := sum(len(voxels) > 0 for voxels in voxel_sets["seed"])
        ) < 1 + settings.network:
            raise InputError(
                f"expected {'two' if settings.network else 'one'} or more non-empty seed masks, "
                f"found {seed_mask_count}"
            )
        if not 1 <= settings.fibst <= field.packed_fibres.shape[2]:
            raise InputError(
                f"`fibst`: expected 1 to {field.packed_fibres.shape[2]}, found {settings.fibst}"
            )
        labels: Integers = np.zeros(0, int)
        voxel_sets["parcellation"] = []
        if masks.parcellation is not None:
            labels, voxel_sets["parcellation"] = index_parcellation(
                masks.parcellation, space, masks.labels
            )
        zones = np.zeros(space.size + 1, np.int16)
        for zone, voxels in (
            *enumerate(voxel_sets["parcellation"] + voxel_sets["wtstop"], 1),
            *((STOP, voxels) for voxels in voxel_sets["stop"]),
            *((AVOID, voxels) for voxels in voxel_sets["avoid"]),
        ):
            zones[voxels] = zone
        seed_points = [
            mask.locate_seeds(space)[0]
            if isinstance(mask, SurfaceMask)
            else space.unravel_indices(voxels).astype(float)
            for mask, voxels in zip(seeds, voxel_sets["seed"], strict=True)
        ]
        identity = AffineTransform(np.eye(4))
        to_diffusion, to_seeds = (
            registration.build_mappings(field.space) if registration else (identity, identity)
        )
        job = cls(
            field,
            settings,
            space,
            space2,
            to_diffusion,
            to_seeds,
            registration.tabulate_warp(to_seeds, field.space) if registration else None,
            np.concatenate(voxel_sets["seed"]),
            np.vstack(seed_points),
            np.repeat(np.arange(len(seeds)), [len(voxels) for voxels in voxel_sets["seed"]]),
            voxel_sets,
            _index_regions(voxel_sets, settings, space.size, space2.size),
            zones,
            labels,
        )
        validate_seeds(job, has_transform=registration is not None)
        validate_masks(job, seeds, masks)
        validate_target2(job)
        return job

    def split_seeds(self) -> list[range]:
        """Split the seeds into blocks. The result does not depend on the partition."""
        block_size = max(_BLOCK_STREAMLINES // self.settings.nsamples, 1)
        seed_count = len(self.seeds)
        return [
            range(start, min(start + block_size, seed_count))
            for start in range(0, seed_count, block_size)
        ]

    def get_matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """Return the shape of each requested matrix."""
        counts = {name: regions.count for name, regions in self.regions.items()}
        rows = dict.fromkeys(("targets", "matrix1", "matrix2"), len(self.seeds))
        shapes = {name: (rows.get(name, counts[name]), counts[name]) for name in counts}
        if "matrix3" in counts:
            shapes["matrix3"] = counts["matrix3"], counts.get("columns3", counts["matrix3"])
        other_names = "waypoints", "columns3", "parcellation"
        return {name: shapes[name] for name in shapes if name not in other_names}

    def build_kernel_inputs(self) -> TrackingKernelInputs:
        """Return the samples, masks and settings as the tracing kernel's arrays."""
        field, settings, table = self.field, self.settings, self.warp_table
        remove_margin = np.eye(4)
        remove_margin[:3, 3] = -MARGIN[0]
        matrices, shapes = np.zeros((4, 4, 4)), np.zeros((4, 3), np.int32)
        shapes[SEED_GRID] = self.space.shape
        if table is None:
            matrices[SEED_GRID] = self.to_seeds.affine_part @ remove_margin
        else:
            matrices[SEED_GRID] = np.eye(4)
            matrices[WARP_GRID] = table.matrix @ remove_margin
            shapes[WARP_GRID] = table.positions.shape[:3]
        if "matrix2" in self.regions:
            to_target2_grid = np.linalg.solve(
                self.space2.radiological_affine, self.space.radiological_affine
            )
            matrices[COLUMN_GRID] = to_target2_grid @ matrices[SEED_GRID]
            shapes[COLUMN_GRID] = self.space2.shape
        if settings.loopcheck:
            matrices[LOOP_GRID] = remove_margin / _LOOP_CELL_VOXELS
            shapes[LOOP_GRID] = np.array(field.space.shape) // _LOOP_CELL_VOXELS + 2
        return TrackingKernelInputs(
            field.rows,
            field.packed_fibres,
            field.fractions,
            np.array(field.rows.shape[::-1], np.int32),
            field.packed_fibres.shape[1],
            field.packed_fibres.shape[2],
            _to_float32(settings.steplength / DIRECTION_SCALE / field.space.fsl_spacing),
            max(float(settings.cthr), 0.0),
            -math.expm1(-settings.steplength / _SMOOTHING_LENGTH_MM),
            int(settings.nsteps // 2),
            settings.count_steps(settings.distthresh) + 1,
            bool(settings.usef),
            bool(settings.modeuler),
            bool(settings.forcefirststep),
            self.zones,
            _to_float32(matrices[:, :3]),
            shapes,
            _to_float32(np.zeros((0, 0, 0, 3)) if table is None else table.positions),
        )


def _to_float32(values: Floats) -> Floats:
    return np.ascontiguousarray(values, np.float32)


def _index_regions(
    voxel_sets: dict[str, list[Integers]],
    settings: Settings,
    voxel_count: int,
    target2_voxel_count: int,
) -> dict[str, RegionIndex]:
    by_mask = {
        "waypoints": voxel_sets["waypoints"],
        "targets": voxel_sets["targets"],
        "parcellation": voxel_sets["parcellation"],
        "network": voxel_sets["seed"] * settings.network,
    }
    by_voxel = {
        "matrix1": voxel_sets["seed"] * settings.omatrix1,
        "matrix3": voxel_sets["target3"],
        "columns3": voxel_sets["lrtarget3"],
    }
    regions = {
        name: RegionIndex.from_sets(masks, voxel_count) for name, masks in by_mask.items() if masks
    }
    for name, masks in by_voxel.items():
        if masks:
            regions[name] = RegionIndex.from_voxels(np.concatenate(masks), voxel_count)
    if voxel_sets["target2"]:
        regions["matrix2"] = RegionIndex.from_voxels(
            voxel_sets["target2"][0], target2_voxel_count, visit_column=2
        )
    return regions
