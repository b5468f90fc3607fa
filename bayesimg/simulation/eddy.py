"""Diffusion series with motion, susceptibility distortion and eddy currents."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.distortion.correction import Distorter
from bayesimg.analyses.distortion.encoding import Readout
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator
from bayesimg.simulation.distortion import add_complex_noise, compute_field
from bayesimg.simulation.motion import simulate_moving_series

_RADIUS_MM = 80.0
# Relative to the linear terms: the uniform term, and the quadratic ones.
_UNIFORM_SCALE, _QUADRATIC_SCALE = 0.5, 0.25


@dataclass(frozen=True, eq=False)
class EddySeries:
    """A series and its ground truth.

    Attributes
    ----------
    series, eddy_shifts : ndarray
        The magnitudes, and the signed eddy-current shifts in voxels, [x, y, z, volume].
    matrices : ndarray
        The first volume's world coordinates to each volume's, [volume, 4, 4].
    vectors : ndarray
        The gradients in FSL's frame, or zeros, [volume, 3].
    field : ndarray
        The susceptibility field in Hz at the first volume's position, [x, y, z].
    """

    series: Floats
    eddy_shifts: Floats
    matrices: Floats
    vectors: Floats
    field: Floats


def simulate_eddy_series(
    rng: np.random.Generator,
    grid: Grid,
    readouts: list[Readout],
    *,
    eddy_hz: float = 15.0,
    field_scale: float = 1.0,
    noise_sd: float = 15.0,
) -> EddySeries:
    """Simulate a volume for each of `readouts`, with gradients on a hemisphere.

    `eddy_hz` is the SD of each linear term at 80 mm from the isocentre, and `field_scale`
    multiplies the susceptibility field.
    """
    scan = simulate_moving_series(rng, grid, "diffusion", len(readouts), noise_sd=0)
    vectors = scan.vectors * np.sign(scan.vectors[:, [2]])
    points = grid.get_voxel_centres()
    x, y, z = np.moveaxis(points / _RADIUS_MM, 3, 0)
    harmonics = [x * y, x * z, y * z, x * x - y * y, z * z - (x * x + y * y) / 2]
    terms = [np.full_like(x, _UNIFORM_SCALE), x, y, z, *np.multiply(_QUADRATIC_SCALE, harmonics)]
    responses = np.tensordot(rng.normal(0, eddy_hz, (3, len(terms))), terms, 1)
    series, eddy_shifts, fields = np.empty_like(scan.series), np.empty_like(scan.series), []
    for index, readout in enumerate(readouts):
        inverse = np.linalg.inv(scan.matrices[index])
        fields.append(field_scale * compute_field(points @ inverse[:3, :3].T + inverse[:3, 3])[0])
        eddy_shifts[..., index] = readout.rate * np.tensordot(vectors[index], responses, 1)
        distorter = Distorter(eddy_shifts[..., index] + readout.rate * fields[-1], readout.axis)
        volume = distorter.distort_volume(scan.series[..., index])
        series[..., index] = np.abs(add_complex_noise(rng, volume, noise_sd))
    matrices = scan.matrices @ np.linalg.inv(scan.matrices[0])
    vectors = vectors @ grid.world_to_fsl[:3, :3].T
    return EddySeries(series, eddy_shifts, matrices, vectors, fields[0])


def compute_position_errors(
    scan: EddySeries, grid: Grid, axis: int, matrices: Floats, forms: Floats | None = None
) -> Floats:
    """Return each volume's RMS error over the head in mm, of estimated motion and eddy currents.

    `matrices` and `forms` are as in `EddyEstimate`, and `axis` is the phase-encoding axis.
    """
    voxels = np.argwhere(scan.series[..., 0] > scan.series[..., 0].mean())
    voxels = np.column_stack([voxels, np.ones(len(voxels))])
    expected, estimated = (
        voxels @ np.linalg.solve(grid.affine, each @ grid.affine).mT
        for each in (scan.matrices, matrices)
    )
    for positions, shifts in zip(expected, np.moveaxis(scan.eddy_shifts, 3, 0), strict=True):
        positions[:, axis] += Interpolator(shifts, fill_value=None).sample_indices(positions[:, :3])
    if forms is not None:
        estimated[..., axis] += np.sum(estimated @ forms * estimated, axis=2)
    return np.sqrt(np.sum(((estimated - expected) @ grid.affine.T) ** 2, axis=2).mean(axis=1))
