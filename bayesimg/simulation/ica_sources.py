"""A simulated fMRI run with networks, a task and a task-correlated artefact."""

from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.models.hrf_basis import compute_double_gamma
from bayesimg.simulation.noise import apply_ar1_filter
from bayesimg.simulation.phantom import HeadPhantom, simulate_head_phantom

TR = 2.0
_BLOCK_VOLUMES = 10
_RADIUS_MM = 16.0


@dataclass(frozen=True, eq=False)
class SimulatedIcaRun:
    """The series, and its ground truth in units of the noise SD."""

    head: HeadPhantom
    series: Floats  # [x, y, z, volume]
    maps: Floats  # [x, y, z, source]: the networks, the artefact, and the response to the task
    time_courses: Floats  # [volume, source], of unit SD


def _draw_spherical_regions(
    rng: np.random.Generator, phantom: HeadPhantom, region_count: int
) -> Floats:
    """Return a map of `region_count` smooth-edged spheres."""
    coordinates = np.argwhere(phantom.mask)
    centres = coordinates[rng.integers(len(coordinates), size=region_count)]
    distance = (
        np.linalg.norm(coordinates[:, None] - centres, axis=2).min(axis=1) * phantom.voxel_size
    )
    image = np.zeros(phantom.mask.shape, np.float32)
    image[phantom.mask] = np.clip(0.5 + (_RADIUS_MM - distance) / max(phantom.voxel_size, 6), 0, 1)
    return image


def simulate_ica_run(
    rng: np.random.Generator,
    voxel_size: float,
    noise_sd: float = 10.0,
    *,
    volume_count: int = 200,
    network_count: int = 10,
    correlation: float = 0.4,
    task_amplitude: float = 0.35,
    smoothing_sd: float = 0.6,
    autocorrelation: float = 0.3,
) -> SimulatedIcaRun:
    """Simulate a run whose artefact, at the anterior edge, has `correlation` with the task.

    `smoothing_sd` (in voxels) and `autocorrelation` set the spatial and temporal noise correlation.
    """
    phantom = simulate_head_phantom(rng, voxel_size)
    mask = phantom.mask
    anterior_mask = np.indices(mask.shape)[1] > 0.7 * mask.shape[1]
    depth = scipy.ndimage.distance_transform_edt(mask)
    edge_mask = anterior_mask & mask & (depth <= max(8 / voxel_size, 1))
    maps = [
        rng.uniform(0.8, 1.5) * _draw_spherical_regions(rng, phantom, 3)
        for _ in range(network_count)
    ]
    maps += [
        edge_mask * rng.uniform(0.5, 2, mask.shape),
        task_amplitude * _draw_spherical_regions(rng, phantom, 4),
    ]

    blocks = np.arange(volume_count) // _BLOCK_VOLUMES % 2
    task = np.convolve(blocks, compute_double_gamma(np.arange(0, 32, TR)))[:volume_count]
    time_courses = np.column_stack(
        [apply_ar1_filter(rng.normal(size=(volume_count, network_count + 1)), 0.6), task]
    )
    time_courses = (time_courses - time_courses.mean(axis=0)) / time_courses.std(axis=0)
    covariance = np.mean(time_courses[:, -2] * time_courses[:, -1])
    orthogonal = time_courses[:, -2] - time_courses[:, -1] * covariance
    time_courses[:, -2] = (
        correlation * time_courses[:, -1]
        + (1 - correlation**2) ** 0.5 * orthogonal / orthogonal.std()
    )

    field = rng.standard_normal((volume_count, *mask.shape), np.float32)
    field = scipy.ndimage.gaussian_filter(field, smoothing_sd, mode="wrap", axes=(1, 2, 3))[:, mask]
    sources = np.stack(maps, axis=-1, dtype=np.float32)
    changes = (
        sources[mask] @ time_courses.T + apply_ar1_filter(field / field.std(), autocorrelation).T
    )
    series = np.zeros((*mask.shape, volume_count), np.float32)
    series[mask] = 1000 + noise_sd * changes
    return SimulatedIcaRun(phantom, series, sources, time_courses)
