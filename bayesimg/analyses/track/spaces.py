"""Voxel indices in seed and diffusion space, and the transforms between them.

FSL's fibre directions, matrices and warps refer to arrays in radiological order, so tracking
indexes those too.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator
from bayesimg.geometry.transforms import (
    AffineTransform,
    DisplacementField,
    Transform,
    Warp,
    compose_transforms,
    map_voxel_centres,
    validate_matrix,
)


def get_stored_points(grid: Grid, indices: Integers) -> Integers:
    """Convert flat radiological indices to voxel indices of the stored array, [voxel, xyz]."""
    points = grid.unravel_indices(indices).astype(float)
    return apply_affine(grid.radiological_flip, points).astype(np.int64)


def build_image(grid: Grid, flat: NDArray[Any]) -> NDArray[Any]:
    """Reshape one value per flat radiological index into an image in stored order."""
    return grid.flip_array(flat.reshape(grid.shape, order="F"))


def _sample_warp(warp: Warp, fsl_points: Floats) -> Floats:
    indices = apply_affine(np.linalg.inv(warp.grid.world_to_fsl @ warp.grid.affine), fsl_points)
    components = np.moveaxis(warp.field, 3, 0)
    return np.column_stack(
        [Interpolator(values, fill_value=None).sample_indices(indices) for values in components]
    )


def _convert_warp(warp: Warp, start: Grid, end: Grid, *, relative: bool) -> Transform:
    """Return the mapping of radiological indices from `start`, which `warp` covers, to `end`."""
    return compose_transforms(
        # FSL aligns the corners of `start` and of the warp's grid, whatever their affines.
        AffineTransform(np.linalg.solve(warp.grid.world_to_fsl, start.fsl_scaling)),
        DisplacementField.from_fsl(warp, end, relative=relative),
        AffineTransform(end.radiological_affine).invert(),
    )


def _have_equal_extent(first: Grid, second: Grid) -> bool:
    """Return whether the fields of view have one size, up to the rounding of a resampling."""
    difference = first.pixdim * first.shape - second.pixdim * second.shape
    return bool(np.all(np.abs(difference) <= first.pixdim + second.pixdim))


def _detect_relative_fields(forward: Warp, inverse: Warp) -> tuple[bool, ...]:
    """Return whether each warp is relative: the interpretation with the least inverse error."""
    lattice = np.indices((5, 5, 5)).reshape(3, -1).T / 10 + 0.3
    points = lattice * np.array(forward.grid.shape) * forward.grid.pixdim

    def measure_inverse_error(relative: tuple[bool, ...]) -> float:
        moved = _sample_warp(forward, points) + points * relative[0]
        returned = _sample_warp(inverse, moved) + moved * relative[1]
        return float(np.median(np.linalg.norm(returned - points, axis=1)))

    return min(itertools.product((True, False), repeat=2), key=measure_inverse_error)


def _validate_warp_grids(forward: Grid, inverse: Grid, seed: Grid, diffusion: Grid) -> None:
    """Check that each warp has the field of view of the image that it resamples to."""
    for is_compatible in (Grid.matches, _have_equal_extent):
        if is_compatible(forward, diffusion) and is_compatible(inverse, seed):
            return
        if is_compatible(forward, seed) and is_compatible(inverse, diffusion):
            raise InputError(
                "`xfm` is on the seeds' grid and `invxfm` on the samples' grid: swap them"
            )
    label, name, actual, expected = (
        ("`invxfm`", "seeds", inverse, seed)
        if _have_equal_extent(forward, diffusion)
        else ("`xfm`", "samples", forward, diffusion)
    )
    expected_size, actual_size = (
        "x".join(f"{size:.4g}" for size in grid.fsl_spacing * grid.shape)
        for grid in (expected, actual)
    )
    raise InputError(
        f"{label}: expected a warp with the field of view of the {name}, {expected_size} mm; found "
        f"{actual_size} mm. It was probably made for another reference image"
    )


@dataclass(frozen=True, eq=False)
class WarpTable:
    """Seed indices, [x, y, z, 3], on a grid to which `matrix` maps diffusion indices."""

    matrix: Floats
    positions: Floats


@dataclass(frozen=True, eq=False)
class Registration:
    """The space of the seeds and masks, with probtrackx2's transforms.

    `xfm` is FLIRT's matrix from seed to diffusion space, or the warp that would resample a seed
    image there, which lies on the diffusion side. `invxfm` is the opposite; only a warp needs it.
    """

    space: Grid
    xfm: Floats | Warp
    invxfm: Floats | Warp | None = None

    def build_mappings(self, diffusion: Grid) -> tuple[Transform, Transform]:
        """Return the mappings of radiological indices from seed to diffusion space, and back."""
        forward, inverse = self.xfm, self.invxfm
        if isinstance(forward, Warp) != isinstance(inverse, Warp):
            raise InputError(
                "a warp needs its inverse: pass warp fields as both `xfm` and `invxfm`"
            )
        if isinstance(forward, Warp) and isinstance(inverse, Warp):
            _validate_warp_grids(forward.grid, inverse.grid, self.space, diffusion)
            # A warp that resamples images one way maps points the other way.
            relative = _detect_relative_fields(forward, inverse)
            return (
                _convert_warp(inverse, self.space, diffusion, relative=relative[1]),
                _convert_warp(forward, diffusion, self.space, relative=relative[0]),
            )
        forward = validate_matrix(forward, "`xfm`")
        inverse = (
            np.linalg.inv(forward) if inverse is None else validate_matrix(inverse, "`invxfm`")
        )
        seed_scaling, diffusion_scaling = self.space.fsl_scaling, diffusion.fsl_scaling
        return (
            AffineTransform(np.linalg.solve(diffusion_scaling, forward @ seed_scaling)),
            AffineTransform(np.linalg.solve(seed_scaling, inverse @ diffusion_scaling)),
        )

    def tabulate_warp(self, to_seeds: Transform, diffusion: Grid) -> WarpTable | None:
        """Sample `to_seeds` at the voxels of `xfm` for the tracing kernel, if `xfm` is a warp."""
        if not isinstance(self.xfm, Warp):
            return None
        # Edge voxels extend half a voxel past their centres, so the table has a margin of one.
        matrix = np.linalg.solve(self.xfm.grid.fsl_scaling, diffusion.fsl_scaling)
        matrix[:3, 3] = 1
        padded = Grid(tuple(size + 2 for size in self.xfm.grid.shape), np.linalg.inv(matrix))
        return WarpTable(matrix, np.ascontiguousarray(map_voxel_centres(to_seeds, padded, jobs=1)))
