"""Simulated input for `run_realign`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.realign.pipeline import estimate_motion
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import create_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.transforms import format_flirt_matrix
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.head import create_head_grid
from bayesimg.simulation.motion import simulate_moving_series
from bayesimg.workflows.simulation_arguments import SimulationArguments

_VOLUME_COUNT = 10


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a BOLD series with motion, and the true matrices, stacked."""
    head_grid = create_head_grid(options.voxel_size or 3.0)
    grid = create_grid(head_grid.shape, head_grid.affine, "scanner")
    rng, noise_sd = np.random.default_rng(options.seed), options.noise or 15.0
    scan = simulate_moving_series(rng, grid, "bold", _VOLUME_COUNT, noise_sd=noise_sd)
    outputs.add_image("bold", scan.series, grid)
    matrices = AffineTransform(scan.matrices).to_fsl(grid, grid)
    outputs.add_text("truth/motion.mat", "".join(map(format_flirt_matrix, matrices)))
    return {"in_": directory / "bold", "out": directory / "bold_mc", "plots": True}


def warm_up(runner: Runner) -> None:
    """Compile the interpolation, and the registration across contrasts."""
    compile_kernels("nearest", "linear", "cubic", "sinc")
    grid = create_head_grid(6.0)
    scan = simulate_moving_series(np.random.default_rng(0), grid, "diffusion", 2)
    estimate_motion(scan.series, grid, jobs=runner)
