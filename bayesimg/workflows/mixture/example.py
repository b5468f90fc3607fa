"""Simulated input for `run_mixture`."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.statistic_map import simulate_statistic_map
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a z map of an effect of 30, and return the arguments that analyse it."""
    rng = np.random.default_rng(options.seed)
    simulation = simulate_statistic_map(
        rng, options.voxel_size or 3.0, effect_size=30 / (options.noise or 10.0)
    )
    grid = create_centred_grid(simulation.z.shape, simulation.head.voxel_size)
    outputs.add_image("zstat", simulation.z, grid)
    outputs.add_image("mask", simulation.head.mask, grid)
    outputs.add_image("truth/activation", simulation.effect > 0, grid)
    outputs.add_image("truth/deactivation", simulation.effect < 0, grid)
    images = {"spatialdatafile": directory / "zstat", "mask": directory / "mask"}
    return {**images, "output_directory": "out"}


def warm_up(runner: Runner) -> None:
    """Do nothing: the command has no compiled code."""
