"""A simulated subcortical structure: curved, tapering grey matter with CSF on one side."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bayesimg.arrays import Floats, Mask
from bayesimg.simulation.phantom import draw_smooth_field

_FIELD_OF_VIEW_MM = np.array([44.0, 60.0, 42.0])
_RADII_MM = np.array([9.0, 18.0, 6.5])


def compute_grid_shape(voxel_size: float) -> tuple[int, ...]:
    """Return the image shape at `voxel_size` mm."""
    return tuple(int(n) for n in _FIELD_OF_VIEW_MM // voxel_size)


def simulate_structure(
    rng: np.random.Generator,
    voxel_size: float,
    noise_sd: float,
    scale: float = 1.0,
    indentation_mm: float = 0.0,
) -> tuple[Floats, Mask]:
    """Return an image and its label, with an anterior-superior indentation of `indentation_mm`.

    The posterior end adjoins isointense tissue, so that only the shape prior can locate it.
    """
    shape = compute_grid_shape(voxel_size)
    points = voxel_size * (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2)
    rotation = Rotation.from_rotvec(rng.normal(0, 0.08, 3)).as_matrix()
    x, y, z = np.moveaxis((points - rng.normal(0, 1.5, 3)) @ rotation / scale, -1, 0)
    radii = _RADII_MM * np.exp(rng.normal(0, 0.05, 3))
    axial = np.clip(y / radii[1], -1.5, 1.5)
    x, z = x - rng.normal(3, 0.7) * axial**2, z - rng.normal(2, 0.7) * axial**2
    taper = 1 + rng.normal(0.25, 0.05) * axial
    radius = np.sqrt(((x / radii[0]) ** 2 + (z / radii[2]) ** 2) / taper**2 + axial**2)
    depth = (1 - radius) * radii[2] + 0.25 * draw_smooth_field(rng, shape, 3 / voxel_size)
    depth -= indentation_mm * np.exp(-(x**2 + (y - 6) ** 2) / 40) * (z > 0)
    image = 1000 + 60 * draw_smooth_field(rng, shape, 3 / voxel_size)
    image[(depth > -2) & (x < -3) & (z > 0)] = 250
    image[(depth > 0) | ((depth > -3) & (axial < -0.8))] = 650
    image = ndimage.gaussian_filter(image, 0.5) + rng.normal(0, noise_sd, shape)
    return image * rng.lognormal(0, 0.3), depth > 0
