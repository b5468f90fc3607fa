"""Remove head motion and distortion from volumes, in one interpolation."""

import numpy as np

from bayesimg.analyses.distortion.correction import compute_modulation
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Resampler
from bayesimg.geometry.transforms import AffineTransform, DisplacementField, Transform
from bayesimg.parallel.runner import Jobs, Runner


def _compute_intensity_factors(distortion: DisplacementField) -> Floats:
    """Return the modulation along the axis of the grid that is nearest to the displacements."""
    shifts = distortion.displacements @ np.linalg.inv(distortion.grid.affine[:3, :3]).T
    axis = int(np.abs(shifts).sum(axis=(0, 1, 2)).argmax())
    return compute_modulation(shifts[..., axis].astype(np.float32), axis)


def correct_volumes(
    volumes: Floats,
    source: Grid,
    grid: Grid,
    matrices: Floats | None = None,
    distortion: DisplacementField | None = None,
    jobs: Jobs = None,
) -> Floats:
    """Resample volumes by cubic splines to the undistorted head in its reference position.

    Parameters
    ----------
    volumes : ndarray
        [x, y, z, volume], on `source`.
    source, grid : Grid
        The grids of `volumes` and of the result.
    matrices : ndarray, optional
        The world coordinates of the reference position to each volume's, [volume, 4, 4].
    distortion : DisplacementField, optional
        The displacements on `grid`. They follow the head, but their direction does not.
    jobs : int, optional
        The thread count, which does not affect the result.

    Returns
    -------
    ndarray
        [x, y, z, volume]. It is NaN outside a volume's field of view, since a 0 in one volume of a
        pair would be a difference of a hundred times the perfusion signal.
    """
    result = np.empty((*grid.shape, volumes.shape[3]), np.float32, order="F")
    factors = 1 if distortion is None else _compute_intensity_factors(distortion)

    def correct_volume(index: int) -> None:
        matrix = np.eye(4) if matrices is None else matrices[index]
        transform: Transform = AffineTransform(matrix)
        if distortion is not None:
            transform = DisplacementField(distortion.displacements, grid, matrix)
        antialias = not source.matches(grid)
        resampler = Resampler(source, grid, transform, "cubic", np.nan, antialias, skips_nan=True)
        result[..., index] = resampler.resample_volume(volumes[..., index], 1) * factors

    Runner.from_jobs(jobs).map(correct_volume, range(volumes.shape[3]))
    return result
