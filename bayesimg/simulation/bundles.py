"""Simulated orientation samples of an arched bundle crossed by a straight one."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.fibres.orientation import convert_to_angles
from bayesimg.analyses.track.field import FibreField
from bayesimg.arrays import Floats, Mask

_FIELD_OF_VIEW_MM = np.array([130.0, 100.0, 44.0])
_SAMPLE_COUNT = 50


@dataclass(frozen=True, eq=False)
class SimulatedBundles:
    """Samples of theta, phi and volume fraction per fibre, in radiological orientation."""

    voxel_size: float
    samples: list[list[Floats]]
    mask: Mask
    endpoint_masks: dict[str, Mask]
    truth: dict[str, Mask]

    def build_fibre_field(self) -> FibreField:
        """Convert the samples to a `FibreField`."""
        affine = np.diag([-self.voxel_size, self.voxel_size, self.voxel_size, 1.0])
        return FibreField.of(self.samples[0], self.samples[1], self.samples[2], affine, self.mask)


def simulate_bundles(
    rng: np.random.Generator,
    voxel_size: float,
    dispersion_degrees: float,
    lesion_radius: float = 0.0,
    arch_radius: float = 45.0,
) -> SimulatedBundles:
    """Simulate a posterior whose dispersion and error are both `dispersion_degrees`.

    Orientations are uniform outside the bundles, and within `lesion_radius` mm of a point on the
    arch.
    """
    shape = tuple(int(n) for n in np.ceil(_FIELD_OF_VIEW_MM / voxel_size))
    x, y, z = (voxel_size * (axis - axis.mean()) for axis in np.indices(shape))
    y, half_width = y + 28, max(7.0, 0.9 * voxel_size)
    radius = np.maximum(np.hypot(x, y), 1e-6)
    arch = (np.hypot(radius - arch_radius, z) < half_width) & (y > -voxel_size - 4)
    straight = (np.hypot(x, z) < half_width) & (y > -voxel_size - 4) & (y < 70)
    lesion_mask = (
        np.hypot(np.hypot(x - 0.75 * arch_radius, y - 0.66 * arch_radius), z) < lesion_radius
    )
    arch_tangent = np.stack([-y, x, 0 * z], axis=-1) / radius[..., None]
    straight_tangent = np.broadcast_to([0.0, 1.0, 0.0], arch_tangent.shape)
    crossing_mask = arch & straight
    fibres = (
        (np.where(straight[..., None], straight_tangent, arch_tangent), arch | straight, 0.4, 0.02),
        (arch_tangent, crossing_mask, 0.25, 0.0),
    )
    samples: list[list[Floats]] = [[], [], []]
    for axes, fibre_mask, fraction, background_fraction in fibres:
        vectors = rng.standard_normal((*shape, 3, _SAMPLE_COUNT), np.float32)
        oriented_mask = fibre_mask & ~lesion_mask
        centres = rng.normal(axes[oriented_mask], np.radians(dispersion_degrees))
        vectors[oriented_mask] = (
            centres[..., None] + np.radians(dispersion_degrees) * vectors[oriented_mask]
        )
        fractions = np.where(fibre_mask, fraction, background_fraction).astype(np.float32)
        images = (
            *convert_to_angles(vectors),
            np.repeat(fractions[..., None], _SAMPLE_COUNT, axis=-1),
        )
        for quantity_samples, image in zip(samples, images, strict=True):
            quantity_samples.append(image)
    posterior_mask = y < voxel_size - 3
    endpoint_masks = {
        "left": arch & posterior_mask & (x > 0),
        "right": arch & posterior_mask & (x < 0),
        "back": straight & posterior_mask,
        "front": straight & (y > 66 - 2 * voxel_size),
    }
    truth = {"arch": arch, "straight": straight} | ({"patch": lesion_mask} if lesion_radius else {})
    return SimulatedBundles(voxel_size, samples, np.ones(shape, bool), endpoint_masks, truth)
