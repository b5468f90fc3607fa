"""Simulated input for `run_ica`."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.io.designs import format_vest
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.ica_sources import TR, simulate_ica_run
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a run with its mask and design, and return the arguments that analyse it."""
    rng = np.random.default_rng(options.seed)
    run = simulate_ica_run(rng, options.voxel_size or 4.0, options.noise or 10.0)
    grid = create_centred_grid(run.head.mask.shape, run.head.voxel_size)
    grid.header["pixdim"][4] = TR
    outputs.add_image("bold", run.series, grid)
    outputs.add_image("mask", run.head.mask, grid)
    outputs.add_text("design.mat", format_vest(run.time_courses[:, -1:]))
    outputs.add_image("truth/maps", run.maps, grid)
    outputs.add_text("truth/courses.mat", format_vest(run.time_courses))
    return {"data": directory / "bold", "output_directory": "out", "ostats": True}


def warm_up(runner: Runner) -> None:
    """Compile nothing, since ICA has no numba kernels."""
