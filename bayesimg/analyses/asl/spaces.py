"""Move tissue fractions into the voxels of an ASL series, and its estimates out of them."""

import functools
from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator, Resampler
from bayesimg.geometry.transforms import AffineTransform, Transform

# Ventricles lie deeper than this below the brain's surface, and sulci that fill a voxel do not.
_MIN_VENTRICLE_DEPTH_MM = 20.0


def average_over_voxels(
    image: Floats, source: Grid, grid: Grid, transform: AffineTransform
) -> Floats:
    """Return the mean of `image` over each voxel of `grid`, by the midpoint rule.

    `image` is [x, y, z] on `source`, and 0 beyond it. `transform` maps the world coordinates of
    `grid` to those of `source`.
    """
    counts = np.ceil(np.divide(grid.spacing, min(source.spacing)) - 0.01).astype(int)
    counts = np.maximum(counts, 2)
    to_coarse = np.diag([*1 / counts, 1])
    to_coarse[:3, 3] = (1 / counts - 1) / 2
    fine = Grid(tuple((counts * grid.shape).tolist()), grid.affine @ to_coarse)
    samples = Resampler(source, fine, transform).resample_volume(image, 1)
    blocks = samples.reshape(np.column_stack([counts, grid.shape]).ravel(), order="F")
    return blocks.mean(axis=4).mean(axis=2).mean(axis=0)


def select_deep_tissue(fractions: Floats, brain: Mask, spacing: tuple[float, ...]) -> Floats:
    """Return `fractions` where the ventricles can lie within `brain`, and 0 elsewhere."""
    depths = scipy.ndimage.distance_transform_edt(scipy.ndimage.binary_fill_holes(brain), spacing)
    return np.where(depths > _MIN_VENTRICLE_DEPTH_MM, fractions, np.float32(0))


@dataclass(frozen=True, eq=False)
class EstimateResampler:
    """Interpolates maps on `source` linearly onto `reference`, from the voxels of `source_mask`.

    The weights are normalised within the mask, so that its edge is not diluted by zeros.
    `transform` maps the world coordinates of `reference` to those of `source`.
    """

    source_mask: Mask
    source: Grid
    reference: Grid
    transform: Transform

    @functools.cached_property
    def _samples(self) -> tuple[Mask, Floats, Floats]:
        """The mask on `reference`, and its voxels' indices in `source` and total weights."""
        resampler = Resampler(self.source, self.reference, self.transform)
        totals = resampler.resample_volume(self.source_mask.astype(np.float32), 1)
        mask = totals >= 0.5
        to_world = AffineTransform(self.reference.affine)
        points = self.transform.map_points(to_world.map_points(np.argwhere(mask)))
        return mask, self.source.compute_indices(points), totals[mask]

    @property
    def mask(self) -> Mask:
        """The voxels of `reference` that have a value."""
        return self._samples[0]

    def resample_mean(self, mean: Floats) -> Floats:
        """Interpolate a map, [x, y, z]. The result is 0 outside `mask`."""
        mask, indices, totals = self._samples
        interpolator = Interpolator(np.where(self.source_mask, mean, 0), fill_value=None)
        result = np.zeros(mask.shape, np.float32, order="F")
        result[mask] = interpolator.sample_indices(indices) / totals
        return result

    def resample_variance(self, variance: Floats) -> Floats:
        """Return the least upper bound on the variance of `resample_mean`'s result.

        Var(Σ wx) ≤ (Σ w SD(x))² by the Cauchy-Schwarz inequality, whatever the correlations.
        """
        return np.square(self.resample_mean(np.sqrt(np.maximum(variance, 0))))
