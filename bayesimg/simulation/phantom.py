"""A head phantom."""

from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask

_FIELD_OF_VIEW_MM = np.array([180.0, 216.0, 150.0])
_BRAIN_RADII_MM = np.array([70.0, 88.0, 62.0])


@dataclass(frozen=True, eq=False)
class HeadPhantom:
    """Tissue fractions on a grid of cubic voxels."""

    voxel_size: float
    grey: Floats
    white: Floats
    csf: Floats

    @property
    def mask(self) -> Mask:
        """The voxels that are mostly inside the skull."""
        return self.grey + self.white + self.csf > 0.5


def draw_smooth_field(rng: np.random.Generator, shape: tuple[int, ...], kernel_sd: float) -> Floats:
    """Return noise of unit SD, smoothed by a Gaussian of SD `kernel_sd` voxels."""
    field: Floats = scipy.ndimage.gaussian_filter(
        rng.standard_normal(shape), kernel_sd, mode="wrap"
    )
    return field / field.std()


def simulate_head_phantom(rng: np.random.Generator, voxel_size: float) -> HeadPhantom:
    """Make an ellipsoid with a folded cortex and two ventricles."""
    shape = tuple(int(n) for n in _FIELD_OF_VIEW_MM // voxel_size)
    x, y, z = np.meshgrid(
        *(voxel_size * (np.arange(n) - (n - 1) / 2) for n in shape), indexing="ij", sparse=True
    )
    radius = np.sqrt(
        sum((axis / r) ** 2 for axis, r in zip((x, y, z), _BRAIN_RADII_MM, strict=True))
    )
    depth = (1 - radius) * _BRAIN_RADII_MM.mean()

    def compute_fraction(depth_mm: Floats) -> Floats:
        return np.clip(0.5 + depth_mm / voxel_size, 0, 1)

    folds = 22 * np.exp(-((draw_smooth_field(rng, shape, 6 / voxel_size) / 0.4) ** 2))
    ventricles = compute_fraction(
        9 * (1 - np.sqrt(((np.abs(x) - 13) / 8) ** 2 + (y / 30) ** 2 + (z / 12) ** 2))
    )
    tissue = compute_fraction(depth - 1.5) * (1 - ventricles)
    white = tissue * compute_fraction(depth - 7 - folds)
    return HeadPhantom(voxel_size, tissue - white, white, compute_fraction(depth) - tissue)
