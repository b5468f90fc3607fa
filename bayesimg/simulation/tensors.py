"""A simulated single-shell scan of the head phantom, in which each voxel is one tensor."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.analyses.tensor.measures import compute_fractional_anisotropy
from bayesimg.arrays import Floats
from bayesimg.simulation.phantom import HeadPhantom, simulate_head_phantom


@dataclass(frozen=True, eq=False)
class SimulatedTensorScan:
    """A series, [x, y, z, volume], and the true maps "FA", "MD" and "V1"."""

    head: HeadPhantom
    gradients: Gradients
    series: Floats
    maps: dict[str, Floats]


def generate_spiral_directions(direction_count: int) -> Floats:
    """Return unit vectors [direction, xyz] that a golden-angle spiral spreads over a hemisphere."""
    heights = (np.arange(direction_count) + 0.5) / direction_count
    angles, radii = np.arange(direction_count) * np.pi * (3 - 5**0.5), np.sqrt(1 - heights**2)
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles), heights])


def simulate_tensor_scan(
    rng: np.random.Generator, voxel_size: float, noise_sd: float, direction_count: int = 32
) -> SimulatedTensorScan:
    """Simulate helical fibres at b = 1000. The Rician `noise_sd` is for an S0 of 1000."""
    phantom = simulate_head_phantom(rng, voxel_size)
    mask = phantom.mask
    x, y, _ = (axis - axis.mean() for axis in np.indices(mask.shape))
    # The pitch varies with the radius, so that only the true directions are coherent.
    azimuth, pitch = np.arctan2(y, x), np.hypot(x, y) * voxel_size / 15
    horizontal = np.array([-np.sin(azimuth), np.cos(azimuth)]) * np.cos(pitch)
    axes = np.stack([*horizontal, np.sin(pitch)], axis=-1)
    mean_diffusivity, excess = 0.75e-3 + 1.2e-3 * phantom.csf, 0.1 + 0.8 * phantom.white
    axial, radial = mean_diffusivity * (1 + excess), mean_diffusivity * (1 - excess / 2)
    gradients = Gradients.of(
        np.r_[np.zeros(4), np.full(direction_count, 1000)],
        np.r_[np.zeros((4, 3)), generate_spiral_directions(direction_count)],
    )
    series = np.zeros((*mask.shape, len(gradients.values)), np.float32)
    for index, gradient in enumerate(gradients.scaled_vectors):
        exponent = radial * (gradient @ gradient) + (axial - radial) * (axes @ gradient) ** 2
        signal = 1000 * np.exp(-exponent[mask])
        series[mask, index] = np.hypot(
            rng.normal(signal, noise_sd), rng.normal(0, noise_sd, len(signal))
        )
    maps = {
        "FA": compute_fractional_anisotropy(np.array([axial, radial, radial])) * mask,
        "MD": mean_diffusivity * mask,
        "V1": axes * mask[..., None],
    }
    return SimulatedTensorScan(phantom, gradients, series, maps)
