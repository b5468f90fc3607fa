"""Simulated first-level results of patients and controls."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.simulation.phantom import HeadPhantom, draw_smooth_field, simulate_head_phantom

SUBJECT_COUNT = 20
_SMOOTHING_MM = 3.0


@dataclass(frozen=True, eq=False)
class SimulatedCohort:
    """COPEs and their variances, [x, y, z, subject], and their ground truth."""

    head: HeadPhantom
    copes: Floats
    variances: Floats
    is_patient: Mask
    age: Floats
    control_mean: Floats
    difference: Floats  # patients minus controls


def simulate_cohort(
    rng: np.random.Generator, voxel_size: float, noise_sd: float
) -> SimulatedCohort:
    """Simulate a study with a frontal outlier (subject 3) and partial coverage (last subject).

    `noise_sd` is the typical first-level standard error. The between-subject SD is 20.
    """
    phantom = simulate_head_phantom(rng, voxel_size)
    shape, mask = phantom.mask.shape, phantom.mask[..., None]
    positions = (
        np.moveaxis(np.indices(shape), 0, -1) * voxel_size - voxel_size * (np.array(shape) - 1) / 2
    )

    def make_blob(*centre: float) -> Floats:
        return np.exp(-((np.linalg.norm(positions - centre, axis=-1) / 22) ** 4)) * phantom.mask

    def draw_fields() -> Floats:
        maps = [
            draw_smooth_field(rng, shape, _SMOOTHING_MM / voxel_size) for _ in range(SUBJECT_COUNT)
        ]
        return np.stack(maps, axis=-1, dtype=np.float32)

    is_patient, age = np.arange(SUBJECT_COUNT) % 2 == 1, rng.uniform(20, 70, SUBJECT_COUNT).round()
    mean = 50 * (make_blob(-40, -20, 20) + make_blob(40, -20, 20))
    difference = 80 * make_blob(30, 30, -10)
    sds = noise_sd * rng.lognormal(0, 0.4, SUBJECT_COUNT) * np.exp(0.1 * draw_fields())
    copes = mean[..., None] + difference[..., None] * is_patient + 0.3 * (age - age.mean())
    copes += 20 * draw_fields() + sds * draw_fields()
    copes[..., 2] += 300 * make_blob(0, 60, 10)
    coverage_mask = np.repeat(mask, SUBJECT_COUNT, axis=-1)
    coverage_mask[..., -1] &= positions[..., 2] < 45
    return SimulatedCohort(
        phantom, copes * coverage_mask, sds**2 * coverage_mask, is_patient, age, mean, difference
    )
