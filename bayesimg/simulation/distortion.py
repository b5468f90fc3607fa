"""The off-resonance field of a simulated head, its phase images and its distorted scans."""

import numpy as np

from bayesimg.analyses.distortion.correction import Distorter
from bayesimg.analyses.distortion.encoding import Readout
from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.simulation.head import INTENSITIES, SimulatedHead

# Centres and radii in mm of the frontal sinus, the sphenoid sinus and both ear canals.
_CAVITIES = ((0, 64, -42, 14), (0, 26, -58, 12), (48, 0, -60, 11), (-48, 0, -60, 11))
# Air against tissue is 9.4 ppm, and 1 ppm is 127.7 Hz at 3 T.
_AIR_HZ = 9.4 * 127.7
# In radii: nearer to a cavity's centre there is no signal.
_SIGNAL_VOID = 1.5
_OVERSAMPLING, _SLAB_WIDTH = 3, 16


def compute_field(points: Floats) -> tuple[Floats, Floats]:
    """Return the field in Hz of spheres of air and a shim at `points`, and the signal fraction."""
    x, y, z = np.moveaxis(np.asarray(points, np.float32), -1, 0)
    field, signal = 0.15 * y - 0.1 * z + 0.002 * x * y, np.ones_like(x)
    for a, b, c, radius in _CAVITIES:
        squared = ((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2) / radius**2
        dipole = 3 * ((z - c) / radius) ** 2 - squared
        field += _AIR_HZ / 3 * dipole / np.maximum(squared, _SIGNAL_VOID**2) ** 2.5
        signal *= np.clip(2 * (np.sqrt(squared) - _SIGNAL_VOID), 0, 1)
    return field, signal


def render_truth(
    head: SimulatedHead, grid: Grid, motion: Floats | None = None, edge_width_mm: float = 0
) -> tuple[Floats, Floats, Mask]:
    """Return the noiseless undistorted image, the field in Hz and the brain mask, on `grid`.

    `motion` maps world points of the head to those of the scan, [4, 4].
    """
    to_head = grid.affine if motion is None else np.linalg.solve(motion, grid.affine)
    plane = Grid((*grid.shape[:2], 1), to_head).get_voxel_centres()[:, :, 0]
    image, field, brain = np.empty((3, *grid.shape), np.float32)
    for z in range(grid.shape[2]):
        points = plane + z * to_head[:3, 2]
        fractions = head.compute_fractions(points, edge_width_mm or max(grid.spacing))
        field[..., z], signal = compute_field(points)
        image[..., z] = np.tensordot(INTENSITIES["EPI"], fractions, 1) * signal
        brain[..., z] = fractions[:3].sum(axis=0) * signal
    return image, field, brain > 0.5


def add_complex_noise(rng: np.random.Generator, signal: Floats, noise_sd: float) -> Floats:
    """Return `signal` plus noise with `noise_sd` in its real and its imaginary part."""
    real, imaginary = noise_sd * rng.standard_normal((2, *signal.shape), np.float32)
    return signal + real + 1j * imaginary


def simulate_scan(
    rng: np.random.Generator,
    head: SimulatedHead,
    grid: Grid,
    readout: Readout,
    motion: Floats | None = None,
    noise_sd: float = 20.0,
) -> Floats:
    """Return a distorted magnitude image, which is formed on a grid finer along the encoding."""
    axis, to_coarse, shape = readout.axis, np.eye(4), list(grid.shape)
    to_coarse[axis, [axis, 3]] = 1 / _OVERSAMPLING, (1 / _OVERSAMPLING - 1) / 2
    shape[axis] *= _OVERSAMPLING
    fine = Grid(tuple(shape), grid.affine @ to_coarse)
    image, field, _ = render_truth(head, fine, motion, max(grid.spacing))
    shifts, distorted = field * readout.rate * _OVERSAMPLING, np.empty_like(image)
    # Slabs bound the size of the sparse matrix.
    across = 0 if axis else 1
    for start in range(0, shape[across], _SLAB_WIDTH):
        slab = (slice(None),) * across + (slice(start, start + _SLAB_WIDTH),)
        distorted[slab] = Distorter(shifts[slab], axis).distort_volume(image[slab])
    shape[axis : axis + 1] = grid.shape[axis], _OVERSAMPLING
    return np.abs(add_complex_noise(rng, distorted.reshape(shape).mean(axis=axis + 1), noise_sd))
