"""A z map with known active and deactivated regions."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.simulation.phantom import HeadPhantom, draw_smooth_field, simulate_head_phantom


@dataclass(frozen=True, eq=False)
class SimulatedStatisticMap:
    """`z` is `effect` plus standard normal noise, and 0 outside the head."""

    head: HeadPhantom
    effect: Floats
    z: Floats


def simulate_statistic_map(
    rng: np.random.Generator,
    voxel_size: float,
    effect_size: float = 3.0,
    smoothing_mm: float = 2.5,
    active_fraction: float = 0.06,
) -> SimulatedStatisticMap:
    """Simulate activation in `active_fraction` of the head, and a third as much deactivation.

    Effects vary by 20% around `effect_size`. `smoothing_mm` is the SD of the noise's kernel.
    """
    phantom = simulate_head_phantom(rng, voxel_size)
    mask = phantom.mask
    regions = draw_smooth_field(rng, mask.shape, 10 / voxel_size)
    low, high = np.quantile(regions[mask], [active_fraction / 3, 1 - active_fraction])
    signs = 1.0 * (regions > high) - (regions < low)
    variation = np.exp(0.2 * draw_smooth_field(rng, mask.shape, 4 / voxel_size))
    effect = effect_size * signs * variation * mask
    noise = draw_smooth_field(rng, mask.shape, smoothing_mm / voxel_size)
    return SimulatedStatisticMap(phantom, effect, (effect + noise) * mask)
