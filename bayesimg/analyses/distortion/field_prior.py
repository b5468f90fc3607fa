"""Learn the local variance of a field's Laplacian, which is large only near air and bone."""

import numpy as np

from bayesimg.analyses.distortion.field_system import DataPrecision
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.pyramid import downsample_image

# The spectral density of the Laplacian, in Hz² / mm. At 3 T, tissues that differ by 0.02 ppm give
# about 0.1 Hz / mm² in voxels of 2 mm.
TISSUE_DENSITY = 0.1**2 * 2**3
# The hyperprior's degrees of freedom per voxel: about one per smoothing window.
_HYPERPRIOR_WEIGHT = 0.01
_WINDOW_SD_VOXELS = 1.5
_LOG_RATIO_LIMIT, _TABLE_SIZE = 12, 193


def smooth_map(volume: Floats, grid: Grid, sd_voxels: float) -> Floats:
    """Apply a Gaussian filter."""
    return downsample_image(volume, grid, 0, sd_voxels * np.array(grid.spacing))[0]


def _estimate_effective_parameters(
    density: Floats, data: list[DataPrecision], grid: Grid
) -> Floats:
    """Return the fraction of each voxel's freedom that the data determine, by Fourier analysis."""
    frequencies = np.meshgrid(*[(np.arange(8) + 0.5) * np.pi / 8] * 3, indexing="ij")
    laplacian = sum(
        (2 - 2 * np.cos(k)) / step**2 for k, step in zip(frequencies, grid.spacing, strict=True)
    )
    gains = (np.sin(frequencies[data[0].axis]) ** 2 / laplacian**2).ravel()
    ratios = np.exp(np.linspace(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT, _TABLE_SIZE))
    table = np.mean(1 / (1 + gains.mean() / np.outer(ratios, gains)), axis=1, dtype=np.float32)
    scale = np.float32(gains.mean() / grid.voxel_volume)
    log_ratios = np.log(sum(term.stiffness for term in data) * density * scale + np.float32(1e-9))
    indices = (log_ratios + _LOG_RATIO_LIMIT) * ((_TABLE_SIZE - 1) / (2 * _LOG_RATIO_LIMIT)) + 0.5
    return table.take(indices.T.astype(np.intp), mode="clip").T


def update_prior_density(
    density: Floats, laplacian: Floats, data: list[DataPrecision], grid: Grid
) -> Floats:
    """Take MacKay's (1992) fixed-point step for the spectral `density`, in a moving window."""
    energy = smooth_map(laplacian * laplacian, grid, _WINDOW_SD_VOXELS) * grid.voxel_volume
    count = smooth_map(_estimate_effective_parameters(density, data, grid), grid, _WINDOW_SD_VOXELS)
    return (energy + _HYPERPRIOR_WEIGHT * TISSUE_DENSITY) / (count + _HYPERPRIOR_WEIGHT)
