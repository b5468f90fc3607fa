"""An image as registration sees it: its intensity range, foreground and weights."""

from dataclasses import dataclass, replace

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.affine_parameters import compute_point_moments
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.pyramid import downsample_image
from bayesimg.logs import get_logger

log = get_logger(__name__)

MIN_AXIS_SIZE = 4
_SUMMARY_VOXEL_COUNT = 100_000
# The foreground begins at this fraction of the robust intensity range.
FOREGROUND_LEVEL = 0.1


@dataclass(frozen=True, eq=False)
class WeightedImage:
    """A finite float32 volume in Fortran order, with optional weights of at most 1.

    `low` and `high` are its robust range. `moments`, [4, 4], and `foreground_mm3` describe the
    weighted foreground in world coordinates.
    """

    label: str
    values: Floats
    grid: Grid
    weights: Floats | None
    low: float
    high: float
    moments: Floats
    foreground_mm3: float

    @property
    def centroid(self) -> Floats:
        """The centre of the foreground, [3]."""
        return self.moments[3, :3]

    @property
    def scatter(self) -> Floats:
        """The covariance of the foreground's positions, [3, 3]."""
        return self.moments[:3, :3] - np.outer(self.centroid, self.centroid)

    @property
    def voxel_size(self) -> float:
        """The geometric mean of the voxel's sides, in mm."""
        return float(self.grid.voxel_volume ** (1 / 3))

    def downsample(self, spacing_mm: float) -> WeightedImage:
        """Return the image with larger voxels, and the same summary."""
        values, grid = downsample_image(self.values, self.grid, spacing_mm)
        weights = self.weights
        if weights is not None:
            weights = downsample_image(weights, self.grid, spacing_mm)[0]
        return replace(self, values=values, grid=grid, weights=weights)


def _validate_weights(weights: ArrayLike, grid: Grid, label: str) -> Floats:
    weights = np.asarray(weights, np.float32)
    if weights.shape != grid.shape:
        raise InputError(f"{label}: expected weights of shape {grid.shape}, found {weights.shape}")
    if not (weights.min() >= 0 and 0 < weights.max() < np.inf):
        raise InputError(
            f"{label}: expected finite non-negative weights, some of them positive, found values "
            f"from {weights.min():g} to {weights.max():g}"
        )
    return weights / weights.max()


def prepare_image(
    values: ArrayLike, grid: Grid, weights: ArrayLike | None, label: str
) -> WeightedImage:
    """Validate and summarise a volume. Its non-finite voxels get no weight."""
    values = np.require(values, np.float32, ["F", "W"])
    if values.shape != grid.shape or min(grid.shape) < MIN_AXIS_SIZE:
        raise InputError(
            f"{label}: expected a volume on its grid with at least {MIN_AXIS_SIZE} voxels along "
            f"each axis, found the shape {values.shape}"
        )
    scaled_weights = None if weights is None else _validate_weights(weights, grid, label)
    if not (is_finite := np.isfinite(values)).all():
        log.warning("%s: %d non-finite voxels are excluded", label, np.count_nonzero(~is_finite))
        values = np.asfortranarray(np.where(is_finite, values, np.float32(0)))
        scaled_weights = is_finite * (np.float32(1) if scaled_weights is None else scaled_weights)
    spacing = (grid.size * grid.voxel_volume / _SUMMARY_VOXEL_COUNT) ** (1 / 3)
    summary, summary_grid = downsample_image(values, grid, spacing)
    low = float(np.percentile(summary, 2))
    high = float(np.percentile(summary[summary >= min(summary.mean(), summary.max())], 98))
    if not high - low > 1e-5 * max(abs(high), abs(low)):
        raise InputError(f"{label}: expected an image with contrast, found the constant {low:g}")
    foreground = ((summary > low + FOREGROUND_LEVEL * (high - low)) & (summary != 0)) * 1.0
    if scaled_weights is not None:
        foreground *= downsample_image(scaled_weights, grid, spacing)[0]
    if not foreground.any():
        raise InputError(f"{label}: expected positive weights in the foreground, found none")
    points = apply_affine(summary_grid.affine, np.argwhere(foreground))
    moments = compute_point_moments(points, foreground[foreground > 0])
    volume = float(foreground.sum() * summary_grid.voxel_volume)
    return WeightedImage(label, values, grid, scaled_weights, low, high, moments, volume)
