"""A head with realistic anatomy, made by deforming a template."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import from_matvec

from bayesimg.analyses.brainmask import BrainTemplate
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import resample_image
from bayesimg.geometry.transforms import AffineTransform, DisplacementField, compose_transforms
from bayesimg.simulation.head import create_head_grid
from bayesimg.simulation.phantom import draw_smooth_field

_DEFORMATION_SD_MM, _DEFORMATION_LENGTH_MM = 2.0, 20.0
_BIAS_SD, _BIAS_LENGTH_MM = 0.15, 40.0


@dataclass(frozen=True, eq=False)
class TemplateHead:
    """A simulated `image`, and the fraction of each voxel that is brain, both on `grid`."""

    image: Floats
    brain_fraction: Floats
    grid: Grid


def simulate_template_head(
    rng: np.random.Generator, template: BrainTemplate, voxel_size: float, noise_sd: float
) -> TemplateHead:
    """Shrink and deform `template`, and add a bias field and Rician noise in its units."""
    grid, coarse = create_head_grid(voxel_size), create_head_grid(6.0)

    def draw_field(length_mm: float) -> Floats:
        return draw_smooth_field(rng, coarse.shape, length_mm / coarse.spacing[0])

    field = np.stack([draw_field(_DEFORMATION_LENGTH_MM) for _ in range(3)], axis=-1)
    linear = 1.12 * np.eye(3) + rng.normal(0, 0.03, (3, 3))
    transform = compose_transforms(
        DisplacementField(_DEFORMATION_SD_MM * field, coarse),
        AffineTransform(from_matvec(linear, [0, -16, 12])),
    )
    head, brain_fraction = (
        resample_image(volume, template.grid, grid, transform, antialias=True, jobs=1)
        for volume in (template.head, template.mask)
    )
    log_bias = resample_image(draw_field(_BIAS_LENGTH_MM), coarse, grid, fill_value=None, jobs=1)
    real, imaginary = noise_sd * rng.standard_normal((2, *grid.shape), np.float32)
    image = np.hypot(head * np.exp(_BIAS_SD * log_bias) + real, imaginary)
    return TemplateHead(image, brain_fraction, grid)
