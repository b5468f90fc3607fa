"""Simulated input for `run_warp`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.warp.pipeline import compute_inverse_error, register_nonlinear
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.images import create_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.transforms import add_warp
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.head import create_head_grid
from bayesimg.simulation.warped_head import simulate_warped_pair
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add two T1 images of a head that differ by an affine, a smooth warp and a bias field."""
    head_grid = create_head_grid(options.voxel_size or 3.0)
    grid = create_grid(head_grid.shape, head_grid.affine, "scanner")
    rng = np.random.default_rng(options.seed)
    pair = simulate_warped_pair(rng, grid, noise_sd=options.noise or 20.0)
    outputs.add_image("T1", pair.moving, grid)
    outputs.add_image("reference", pair.reference, grid)
    add_warp(outputs, "truth/field", pair.field.to_fsl(grid, relative=True))
    names = {"in_": "T1", "ref": "reference", "cout": "coefficients", "iout": "warped"}
    return {key: directory / name for key, name in (names | {"sdout": "sd"}).items()}


def warm_up(runner: Runner) -> None:
    """Compile the linear and nonlinear registration, and the inversion."""
    grid = create_head_grid(6.0)
    pair = simulate_warped_pair(np.random.default_rng(0), grid)
    field = register_nonlinear(pair.moving, grid, pair.reference, grid, jobs=runner).field
    compute_inverse_error(field, field.invert(grid, jobs=runner), runner)
    compile_kernels("linear")
