"""Rows for the estimates of an off-resonance field."""

from collections.abc import Iterator

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.analyses.distortion.estimation import estimate_field
from bayesimg.analyses.distortion.phase_difference import measure_field
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.simulation.distortion import add_complex_noise, render_truth, simulate_scan
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.simulation.phantom import draw_smooth_field
from validation.scores import Row, compute_coverage_and_bias

_VOXEL_SIZE, _DELTA_TE = 3.0, 0.00246
_READOUTS = [Readout(PhaseEncoding(1, sign), 0.05) for sign in (-1, 1)]


def validate_fieldmap(rng: Generator) -> Iterator[Row]:
    """Estimate a head's field. Neither method determines its median, so that is removed."""
    head, grid = simulate_head(rng), create_head_grid(_VOXEL_SIZE)
    image, truth, mask = render_truth(head, grid)

    def score(subject: str, name: str, field: np.ndarray, sd: np.ndarray) -> Row:
        estimate = field[mask] - np.median((field - truth)[mask])
        return Row(subject, name, *compute_coverage_and_bias(estimate, sd[mask], truth[mask]))

    def draw_smooth_noise() -> np.ndarray:
        return 20 * draw_smooth_field(rng, grid.shape, 0.7)

    motion = build_affine([0.035, -0.02, 0.035, 2, 0, -1.5], build_generators(6, np.zeros(3)))
    first, second = (simulate_scan(rng, head, grid, readout, noise_sd=0) for readout in _READOUTS)
    moved = simulate_scan(rng, head, grid, _READOUTS[1], motion, noise_sd=0)
    gain = 1 + 0.02 * draw_smooth_field(rng, grid.shape, 30 / _VOXEL_SIZE)
    for name, (scans, noise_sd) in {
        "model, noise of 3%": ((first, second), 20),
        "model, noise of 9%": ((first, second), 60),
        "smooth noise of 3%": ((first + draw_smooth_noise(), second + draw_smooth_noise()), 0),
        "motion of 3° and 2.5 mm": ((first, moved), 20),
        "smooth gain difference of 2%": ((first, second * gain), 20),
    }.items():
        series = np.abs(add_complex_noise(rng, np.stack(scans, axis=-1), noise_sd))
        estimate = estimate_field(series.astype(np.float32), grid, _READOUTS, jobs=1)
        yield score("field from opposite scans", name, estimate.field, estimate.sd)

    for name, blur in {"model, noise of 3%": 0, "filtered by 0.5 voxels": 0.5}.items():
        echo1, echo2 = (
            ndimage.gaussian_filter(
                add_complex_noise(rng, image * np.exp(2j * np.pi * truth * time), 20), blur
            )
            for time in (0, _DELTA_TE)
        )
        difference = np.angle(echo2 * echo1.conj())
        measured = measure_field(difference, np.abs(echo1), mask, grid.spacing, _DELTA_TE)
        yield score(
            "field from phase", name, measured.field / (2 * np.pi), measured.sd / (2 * np.pi)
        )
