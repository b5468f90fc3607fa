"""Two images of one head, related by a known affine and a smooth random warp."""

from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import DisplacementField
from bayesimg.simulation.head import simulate_head

# Of the rotations, translations, scales and shears.
_AFFINE_SDS = np.repeat([0.05, 3.0, 0.03, 0.01], 3)


@dataclass(frozen=True, eq=False)
class WarpedPair:
    """Two images on one grid. `field` maps the world coordinates of `reference` to `moving`'s.

    `fractions` are those of `head.TISSUES` in the reference, [tissue, x, y, z].
    """

    moving: Floats
    reference: Floats
    field: DisplacementField
    fractions: Floats


def simulate_warped_pair(
    rng: np.random.Generator,
    grid: Grid,
    contrast: str = "T1",
    *,
    amplitude_mm: float = 2.0,
    smoothness_mm: float = 12.0,
    noise_sd: float = 20.0,
) -> WarpedPair:
    """Simulate a T1 reference, and a moving image of `contrast` with a bias field.

    Each component of the warp has the SD `amplitude_mm`, and is white noise smoothed by a Gaussian
    whose SD is `smoothness_mm`.
    """
    head, noise = simulate_head(rng), rng.standard_normal((*grid.shape, 3), np.float32)
    sds = smoothness_mm / np.array(grid.spacing)
    displacements = scipy.ndimage.gaussian_filter(noise, sds, mode="wrap", axes=(0, 1, 2))
    affine = build_affine(rng.normal(0, _AFFINE_SDS), build_generators(12, grid.centre))
    field = DisplacementField(displacements * amplitude_mm / displacements.std(), grid, affine)
    points = field.map_points(grid.get_voxel_centres())
    return WarpedPair(
        head.render_image(rng, grid, contrast, noise_sd=noise_sd, bias_sd=0.15),
        head.render_image(rng, grid, "T1", field, noise_sd=noise_sd),
        field,
        head.compute_fractions(points, grid.voxel_volume ** (1 / 3)),
    )
