"""BOLD, ASL and diffusion series of a head that moves between volumes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.simulation.head import INTENSITIES, simulate_head

type SeriesKind = Literal["bold", "asl", "diffusion"]

_HEAD_RADIUS_MM = 50.0
_BLOCK_LENGTH = 5
# For each of `head.TISSUES`: the signal under background suppression relative to M0, the labelled
# signal relative to M0, and the attenuation at b = 1000 s/mm² without anisotropy.
_SUPPRESSION = np.array([0.35, 0.15, 0.08, 0.1, 0.3, 0.15])
_PERFUSION = np.array([0, 0.01, 0.003, 0, 0, 0])
_ATTENUATION = np.array([0.05, 0.42, 0.7, 0.3, 0.3, 0.2])
_UNWEIGHTED_INTERVAL = 8


@dataclass(frozen=True, eq=False)
class MovingSeries:
    """A series and its ground truth.

    Attributes
    ----------
    series : ndarray
        [x, y, z, volume].
    matrices : ndarray
        The middle volume's world coordinates to each volume's, [volume, 4, 4].
    vectors : ndarray
        The diffusion gradients in world coordinates, or zeros, [volume, 3].
    """

    series: Floats
    matrices: Floats
    vectors: Floats


def simulate_moving_series(
    rng: np.random.Generator,
    grid: Grid,
    kind: SeriesKind = "bold",
    volume_count: int = 12,
    *,
    step_mm: float = 0.3,
    noise_sd: float = 15.0,
) -> MovingSeries:
    """Simulate a random walk of the head, with steps of `step_mm` in each parameter.

    A BOLD series has a 4% occipital activation and a 3% drift. An ASL series has an M0 volume and
    then pairs with background suppression. Every eighth diffusion volume is unweighted.
    """
    head, points = simulate_head(rng), grid.get_voxel_centres()
    scales = step_mm * np.repeat([1 / _HEAD_RADIUS_MM, 1], 3)
    parameters = np.cumsum(rng.normal(0, scales, (volume_count, 6)), axis=0)
    parameters -= parameters[volume_count // 2]
    matrices = build_affine(parameters, build_generators(6, np.zeros(3)))
    vectors = rng.standard_normal((volume_count, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    vectors *= (kind == "diffusion") * (np.arange(volume_count)[:, None] % _UNWEIGHTED_INTERVAL > 0)
    series = np.empty((*grid.shape, volume_count), np.float32, order="F")
    for index, inverse in enumerate(np.linalg.inv(matrices)):
        positions = points @ inverse[:3, :3].T + inverse[:3, 3]
        fractions = head.compute_fractions(positions, grid.voxel_volume ** (1 / 3))
        intensities = np.array(INTENSITIES["EPI"])
        if kind == "bold":
            intensities *= 1 - 0.03 * index / volume_count
            fractions[1] *= 1 + 0.04 * (index // _BLOCK_LENGTH % 2) * (positions[..., 1] < -50)
        elif kind == "asl" and index:
            intensities *= _SUPPRESSION - index % 2 * _PERFUSION
        elif vectors[index].any():
            intensities *= _ATTENUATION
            fibres = np.sin(positions[..., [1, 2, 0]] / 12 + 1)
            cosines = fibres @ inverse[:3, :3] @ vectors[index] / np.linalg.norm(fibres, axis=-1)
            fractions[2] *= np.exp(-1.3 * cosines**2)
        real, imaginary = noise_sd * rng.standard_normal((2, *grid.shape), np.float32)
        series[..., index] = np.hypot(np.tensordot(intensities, fractions, 1) + real, imaginary)
    return MovingSeries(series, matrices, vectors)
