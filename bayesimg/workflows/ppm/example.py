"""Simulated input for `run_ppm`."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.engine.forward_model.transforms import to_constrained
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.statistic_map import simulate_statistic_map
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add the mean and SD of an effect of about 40, and return the arguments that analyse it."""
    rng, noise = np.random.default_rng(options.seed), options.noise or 10.0
    simulation = simulate_statistic_map(rng, options.voxel_size or 3.0, effect_size=40 / noise)
    grid = create_centred_grid(simulation.z.shape, simulation.head.voxel_size)
    outputs.add_image("mean", noise * simulation.z, grid)
    outputs.add_image("sd", noise * simulation.head.mask, grid)
    outputs.add_image("truth/effect", noise * simulation.effect, grid)
    images = {name: directory / name for name in ("mean", "sd")}
    return {**images, "effect": 10, "output_directory": "out"}


def warm_up(runner: Runner) -> None:
    """Compile the transforms, which a parameter of `bayesimg-fit` may have."""
    to_constrained("log", [0.0])
