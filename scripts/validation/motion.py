"""Rows for motion correction and nonlinear registration."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.analyses.realign.eddy import estimate_eddy_currents
from bayesimg.analyses.realign.eddy_model import SeriesEncoding
from bayesimg.analyses.realign.parameters import convert_to_fsl
from bayesimg.analyses.realign.pipeline import estimate_motion
from bayesimg.simulation.eddy import simulate_eddy_series
from bayesimg.simulation.head import create_head_grid
from bayesimg.simulation.motion import simulate_moving_series
from validation.scores import Row, compute_coverage_and_bias

_RUN_COUNT, _VOLUME_COUNT, _EDDY_VOLUME_COUNT = 3, 16, 24


def validate_realign(rng: Generator) -> Iterator[Row]:
    """Score the six parameters of every volume but the reference, over several runs."""
    grid, reference = create_head_grid(3.5), _VOLUME_COUNT // 2
    for name, (kind, step_mm) in {
        "BOLD, steps of 0.1 mm": ("bold", 0.1),
        "BOLD, steps of 1 mm": ("bold", 1.0),
        "ASL with M0": ("asl", 0.3),
        "diffusion, b = 0 and 1000": ("diffusion", 0.3),
    }.items():
        results = []
        for _ in range(_RUN_COUNT):
            scan = simulate_moving_series(rng, grid, kind, _VOLUME_COUNT, step_mm=step_mm)
            estimate = estimate_motion(scan.series, grid, jobs=1)
            actual, expected = (
                convert_to_fsl(each, grid, scan.series[..., reference], grid)
                for each in (estimate, replace(estimate, matrices=scan.matrices))
            )
            columns = actual.parameters, actual.parameter_sds, expected.parameters
            results.append(np.delete(columns, reference, axis=1) * np.repeat([50, 1], 3))
        yield Row("motion parameters", name, *compute_coverage_and_bias(*np.hstack(results)))
    yield _validate_eddy_correction(rng)


def _validate_eddy_correction(rng: Generator) -> Row:
    grid, readout, results = create_head_grid(4.0), Readout(PhaseEncoding(1, -1), 0.04), []
    encodings = [SeriesEncoding(readout.axis, readout.rate)] * _EDDY_VOLUME_COUNT
    for _ in range(_RUN_COUNT):
        scan = simulate_eddy_series(rng, grid, [readout] * _EDDY_VOLUME_COUNT, field_scale=0)
        gradients = Gradients.of(1000 * scan.vectors.any(axis=1), scan.vectors.T)
        estimate = estimate_eddy_currents(scan.series, grid, gradients, encodings, jobs=1).motion
        actual, expected = (
            convert_to_fsl(each, grid, scan.series[..., 0], grid)
            for each in (estimate, replace(estimate, matrices=scan.matrices))
        )
        columns = actual.parameters, actual.parameter_sds, expected.parameters
        results.append(np.delete(columns, 0, axis=1) * np.repeat([50, 1], 3))
    name = "diffusion with eddy currents"
    return Row("motion parameters", name, *compute_coverage_and_bias(*np.hstack(results)))
