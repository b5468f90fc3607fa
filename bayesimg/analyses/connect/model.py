"""The posterior of the pathway given a connection: a smooth spline between the regions.

A particle is the concatenated xyz of the control points, in FSL's millimetres.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.analyses.connect.curves import (
    LANE_STATE,
    SplineBatch,
    SplineKernelInputs,
    build_spline_basis,
    compute_log_densities,
)
from bayesimg.analyses.connect.likelihood import DirectionLikelihood
from bayesimg.analyses.track.field import MARGIN, FibreField
from bayesimg.arrays import Floats, Integers
from bayesimg.engine.smc import SmcResult, run_tempered_smc
from bayesimg.numerics.compiler import allocate_aligned

# The prior SD of the spline's middle about its chord is at least this, in millimetres.
_MIN_PRIOR_SD = 35.0
_NO_POINTS = np.empty((0, 0, 0), np.float32)


def _build_integration_matrix(control_count: int) -> Floats:
    """Return the matrix from (first end, second differences, last end) to control points."""
    identity = np.eye(control_count)
    return np.linalg.inv(np.vstack([identity[0], np.diff(identity, 2, axis=0), identity[-1]]))


def _label_regions(
    field: FibreField, regions: Sequence[Integers]
) -> tuple[NDArray[np.uint8], list[Floats]]:
    """Return the label image of the regions, and their voxel centres in FSL's millimetres."""
    labels = np.zeros(field.rows.shape, np.uint8)
    for label, points in enumerate(regions, 1):
        labels.T[tuple(points.T + MARGIN[0])] = label
    return labels, [points * field.space.fsl_spacing for points in regions]


@dataclass(frozen=True, eq=False)
class SplineModel:
    """A prior on pathways, and the samples' evidence for each.

    `ends` holds the centres, [voxel, xyz], of each region.
    """

    inputs: SplineKernelInputs
    ends: Sequence[Floats]

    @classmethod
    def from_regions(
        cls,
        field: FibreField,
        likelihood: DirectionLikelihood,
        regions: Sequence[Integers],
        control_count: int,
    ) -> SplineModel:
        """Build the model between two sets of voxels, each [voxel, xyz]."""
        space, (labels, ends) = field.space, _label_regions(field, regions)
        voxel_size = float(np.prod(space.fsl_spacing) ** (1 / 3))
        distance = float(np.linalg.norm(ends[0].mean(axis=0) - ends[1].mean(axis=0)))
        prior_sd = max(_MIN_PRIOR_SD, 0.4 * distance)
        point_count = int((distance + 3 * prior_sd) / voxel_size) + 2 * control_count
        gains = np.linalg.norm(_build_integration_matrix(control_count)[:, 1:-1], axis=1)
        inputs = SplineKernelInputs(
            likelihood.rows[field.rows],
            likelihood.table,
            labels,
            np.array(labels.shape[::-1], np.int32),
            (1 / space.fsl_spacing).astype(np.float32),
            voxel_size,
            likelihood.length_penalty / voxel_size,
            build_spline_basis(point_count, control_count),
            prior_sd / float(gains.max()),
        )
        return cls(inputs, ends)

    def condition_on_length(
        self, field: FibreField, regions: Sequence[Integers], mean: float, sd: float
    ) -> SplineModel:
        """Return the model between `regions`, with a Gaussian window on the length in mm."""
        labels, ends = _label_regions(field, regions)
        return SplineModel(
            self.inputs._replace(regions=labels, window_mean=mean, window_sd=sd), ends
        )

    def draw_particles(self, particle_count: int, rng: np.random.Generator) -> Floats:
        """Draw particles from the Gaussian part of the prior."""
        inputs, control_count = self.inputs, self.inputs.basis.shape[1]
        differences = rng.normal(0, inputs.second_difference_sd, (control_count, 3, particle_count))
        for row, centres in zip((0, -1), self.ends, strict=True):
            offsets = rng.uniform(-0.499, 0.499, (particle_count, 3)) / inputs.voxels_per_mm
            differences[row] = (rng.choice(centres, particle_count) + offsets).T
        particles = _build_integration_matrix(control_count) @ differences.reshape(
            control_count, -1
        )
        return particles.reshape(-1, particle_count).astype(np.float32)

    def compute_log_densities(
        self, particles: Floats, lanes: Any = None, points: Floats = _NO_POINTS
    ) -> Floats:
        """Return the log densities of `draw_particles` and of the unnormalised posterior."""
        log_densities = np.empty((2, particles.shape[1]))
        lanes = allocate_aligned((1,), LANE_STATE) if lanes is None else lanes
        compute_log_densities(self.inputs, SplineBatch(lanes, particles, log_densities, points))
        return log_densities

    def evaluate_paths(self, particles: Floats) -> Floats:
        """Return the curves, as [particle, point, xyz]."""
        points = np.empty((len(self.inputs.basis), 3, particles.shape[1]), np.float32)
        self.compute_log_densities(np.ascontiguousarray(particles), points=points)
        return points.transpose(2, 0, 1)

    def sample_posterior(
        self, particle_count: int, move_count: int, rng: np.random.Generator
    ) -> SmcResult:
        """Run tempered SMC, alternating moves of all control points and of two adjacent ones."""
        parameter_count, lanes = 3 * self.inputs.basis.shape[1], allocate_aligned((1,), LANE_STATE)
        windows = [
            slice(max(first, 0), min(first + 6, parameter_count))
            for first in range(-3, parameter_count, 3)
        ]
        groups = [group for window in windows for group in (slice(None), window)]
        return run_tempered_smc(
            self.draw_particles(particle_count, rng),
            lambda particles: self.compute_log_densities(particles, lanes),
            groups,
            move_count,
            rng,
        )
