"""A simulated fMRI run with two conditions."""

from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.voxels import Voxels
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.models.stimulus import Condition
from bayesimg.simulation.noise import apply_ar1_filter
from bayesimg.simulation.phantom import HeadPhantom, draw_smooth_field, simulate_head_phantom

TR = 2.0


@dataclass(frozen=True, eq=False)
class SimulatedFunctionalScan:
    """An fMRI series and its ground truth."""

    head: HeadPhantom
    series: Floats  # [x, y, z, volume]
    conditions: list[Condition]
    regressors: Floats  # [volume, condition]
    effects: Floats  # [x, y, z, condition]


def _draw_active_regions(rng: np.random.Generator, mask: Mask, voxel_size: float) -> Floats:
    """Return smooth-edged regions of height 1 that cover 5% of the mask."""
    field = draw_smooth_field(rng, mask.shape, 12 / voxel_size)
    active = (field > np.quantile(field[mask], 0.95)).astype(float)
    return scipy.ndimage.gaussian_filter(active, 2.5 / voxel_size) * mask


def simulate_functional_scan(
    rng: np.random.Generator, voxel_size: float, noise_sd: float, volume_count: int = 200
) -> SimulatedFunctionalScan:
    """Simulate alternating face and house blocks, with 1% effects and AR(1) noise."""
    phantom, times = simulate_head_phantom(rng, voxel_size), TR * np.arange(volume_count)
    voxels, onsets = Voxels(phantom.mask), np.arange(10.0, times[-1] - 20, 30.0)
    conditions = [
        Condition(name, block_onsets, np.full(len(block_onsets), 16.0), np.ones(len(block_onsets)))
        for name, block_onsets in (("face", onsets[::2]), ("house", onsets[1::2]))
    ]
    regressors = np.hstack(
        [build_canonical_basis().build_regressors(condition, times) for condition in conditions]
    )
    effects = 10 * np.array(
        [voxels.gather(_draw_active_regions(rng, phantom.mask, voxel_size)) for _ in conditions]
    )
    ar_coefficients = voxels.gather(0.15 + 0.25 * phantom.grey)
    series = apply_ar1_filter(
        rng.standard_normal((volume_count, len(voxels)), np.float32), ar_coefficients
    )
    for row, regressor_values in zip(series, regressors, strict=True):
        row[:] = np.round(1000 + regressor_values @ effects + noise_sd * row, 1)
    return SimulatedFunctionalScan(
        phantom, voxels.scatter(series), conditions, regressors, voxels.scatter(effects)
    )
