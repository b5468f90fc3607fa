"""Rows for nonlinear registration."""

from collections.abc import Iterator

import numpy as np
import scipy
from numpy.random import Generator

from bayesimg.analyses.warp.pipeline import register_nonlinear
from bayesimg.geometry.transforms import map_voxel_centres
from bayesimg.simulation.head import create_head_grid
from bayesimg.simulation.warped_head import simulate_warped_pair
from validation.scores import Row


def validate_warp(rng: Generator) -> Iterator[Row]:
    """Recover known warps of 2 mm heads. The bias is that of the SD, against the RMS error."""
    grid = create_head_grid(2)
    # The 95% quantile of the length of an isotropic error, in units of its RMS.
    radius = np.sqrt(scipy.stats.chi2.ppf(0.95, 3) / 3)
    cases: dict[str, dict] = {
        "smooth warp of 3.5 mm": {},
        "rough warp of 1.7 mm": {"amplitude_mm": 1.0, "smoothness_mm": 5.0},
        "T2 to T1": {"contrast": "T2"},
    }
    for name, settings in cases.items():
        pair = simulate_warped_pair(rng, grid, **settings)
        result = register_nonlinear(pair.moving, grid, pair.reference, grid)
        brain = pair.fractions[:3].sum(axis=0) > 0.5
        errors = map_voxel_centres(result.field, grid) - map_voxel_centres(pair.field, grid)
        errors, sd = np.linalg.norm(errors[brain], axis=-1), result.compute_displacement_sd()[brain]
        bias = np.linalg.norm(sd) / np.linalg.norm(errors) - 1
        yield Row("displacement; the bias is its SD's", name, np.mean(errors < radius * sd), bias)
