"""A brain image, and its copy under a known rigid motion and smooth deformation."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec
from nibabel.eulerangles import euler2mat

from bayesimg.arrays import Floats
from bayesimg.geometry.fsl_chain import build_chain
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import resample_image
from bayesimg.geometry.transforms import Warp
from bayesimg.simulation.structural import simulate_structural_scan

_AMPLITUDE_MM, _WAVELENGTH_MM = 3.0, 90.0


@dataclass(frozen=True, eq=False)
class DeformedPair:
    """`reference` is `image` resampled through FLIRT's `matrix`, and then a relative `field`.

    The arrays are in radiological order, with cubic voxels of `voxel_size` mm.
    """

    image: Floats
    reference: Floats
    matrix: Floats
    field: Floats
    voxel_size: float


def simulate_deformed_pair(rng: np.random.Generator, voxel_size: float) -> DeformedPair:
    """Simulate a T1 image, and deform it."""
    image = simulate_structural_scan(rng, voxel_size, 20.0).images["T1"]
    grid = Grid(image.shape, np.diag([-voxel_size, voxel_size, voxel_size, 1]))
    points = np.moveaxis(np.indices(grid.shape), 0, -1) * voxel_size
    phases = 2 * np.pi * (points[..., [1, 2, 0]] / _WAVELENGTH_MM + rng.random(3))
    field = _AMPLITUDE_MM * np.sin(phases)
    rotation, centre = euler2mat(*rng.normal(0, 0.05, 3)), points.mean(axis=(0, 1, 2))
    matrix = from_matvec(rotation, centre - rotation @ centre + rng.normal(0, 2, 3))
    transform = build_chain([matrix, Warp(field, grid, is_relative=True)], grid, grid)
    reference = resample_image(image, grid, grid, transform, jobs=1)
    return DeformedPair(image, reference, matrix, field, voxel_size)
