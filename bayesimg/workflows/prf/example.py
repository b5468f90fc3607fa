"""Simulated input for `run_prf`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.prf import Settings, prf
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.bold import (
    add_baseline_and_noise,
    make_sweeping_bar_apertures,
    simulate_prf_signals,
)
from bayesimg.simulation.phantom import simulate_head_phantom
from bayesimg.workflows.functional_runs import add_simulated_run
from bayesimg.workflows.simulation_arguments import SimulationArguments

_TR, _WIDTH = 1.5, 20


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add posterior grey matter's response to sweeping bars; return the arguments that fit it."""
    rng = np.random.default_rng(options.seed)
    brain = simulate_head_phantom(rng, options.voxel_size or 5.0)
    movie = make_sweeping_bar_apertures()
    is_posterior = np.arange(brain.mask.shape[1]) < 0.3 * brain.mask.shape[1]
    voxels = Voxels(brain.mask & is_posterior[:, None])
    simulated = simulate_prf_signals(rng, movie, _WIDTH, _TR, 50 * voxels.gather(brain.grey))
    series = add_baseline_and_noise(rng, simulated.signal, options.noise or 10.0)
    frames = np.moveaxis(movie, 0, -1)[:, :, None] > 0
    outputs.add_image("apertures", frames, create_centred_grid(frames.shape[:3], 1.0))
    add_simulated_run(outputs, series, simulated.truth, voxels, brain.voxel_size, _TR)
    images = {"data": directory / "bold", "mask": directory / "mask"}
    stimulus = {"apertures": directory / "apertures", "width": _WIDTH}
    return {**images, "output_directory": "out", **stimulus}


def warm_up(runner: Runner) -> None:
    """Compile the receptive field model and the search for starting points."""
    movie = make_sweeping_bar_apertures(8, 4, 1)
    data = np.random.default_rng(0).normal(size=(2, len(movie)))
    prf(data, movie, Settings(_TR, _WIDTH), jobs=runner.jobs)
