"""Simulated structural images of the head phantom."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.simulation.phantom import HeadPhantom, draw_smooth_field, simulate_head_phantom

# CSF, grey and white matter.
INTENSITIES = {"T1": (280.0, 700.0, 1000.0), "T2": (1500.0, 700.0, 500.0)}


@dataclass(frozen=True, eq=False)
class SimulatedStructuralScan:
    """Brain-extracted images by contrast, and their ground truth."""

    head: HeadPhantom
    fractions: Floats  # [class, x, y, z]
    images: dict[str, Floats]
    bias: dict[str, Floats]


def simulate_structural_scan(
    rng: np.random.Generator, voxel_size: float, noise_sd: float
) -> SimulatedStructuralScan:
    """Make a T1 and a T2 image with Rician noise, and bias fields that span about 30%."""
    phantom = simulate_head_phantom(rng, voxel_size)
    mask, tissues = phantom.mask, np.array([phantom.csf, phantom.grey, phantom.white], np.float32)
    fractions = tissues * mask / np.maximum(tissues.sum(axis=0), 0.5)
    images, bias_fields = {}, {}
    for name, means in INTENSITIES.items():
        log_bias = draw_smooth_field(rng, mask.shape, 35 / voxel_size)
        bias_fields[name] = np.exp(0.07 * (log_bias - log_bias[mask].mean()))
        real, imaginary = noise_sd * rng.standard_normal((2, *mask.shape), np.float32)
        signal = bias_fields[name] * np.tensordot(means, fractions, 1)
        images[name] = (np.hypot(signal + real, imaginary) * mask).astype(np.float32)
    return SimulatedStructuralScan(phantom, fractions, images, bias_fields)
