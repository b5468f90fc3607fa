"""Simulated input for `run_hrf`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.hrf import Settings, hrf
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.events import format_events
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.bold import (
    add_baseline_and_noise,
    simulate_hrf_signals,
    simulate_impulse_events,
)
from bayesimg.simulation.phantom import draw_smooth_field, simulate_head_phantom
from bayesimg.workflows.functional_runs import add_simulated_run
from bayesimg.workflows.simulation_arguments import SimulationArguments

_TR, _VOLUME_COUNT = 2.0, 200


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a run in which patches respond to two conditions; return the arguments that fit it."""
    rng = np.random.default_rng(options.seed)
    brain = simulate_head_phantom(rng, options.voxel_size or 6.0)
    voxels = Voxels(brain.mask)
    conditions = simulate_impulse_events(rng, ["face", "house"], _TR * _VOLUME_COUNT)
    patches = [draw_smooth_field(rng, brain.mask.shape, 12 / brain.voxel_size) for _ in conditions]
    heights = np.array([voxels.gather(np.clip(20 * patch, 0, 30)) for patch in patches])
    simulated = simulate_hrf_signals(rng, conditions, _TR * np.arange(_VOLUME_COUNT), heights)
    series = add_baseline_and_noise(rng, simulated.signal, options.noise or 10.0)
    outputs.add_text("events.tsv", format_events(conditions))
    add_simulated_run(outputs, series, simulated.truth, voxels, brain.voxel_size, _TR)
    images = {"data": directory / "bold", "mask": directory / "mask"}
    return {**images, "output_directory": "out", "events": directory / "events.tsv"}


def warm_up(runner: Runner) -> None:
    """Compile the Balloon model and the peak search."""
    rng = np.random.default_rng(0)
    data, conditions = rng.normal(100, 1, (2, 40)), simulate_impulse_events(rng, ["a"], 80)
    hrf(data, conditions, Settings(_TR, "balloon"), jobs=runner.jobs)
