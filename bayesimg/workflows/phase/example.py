"""Simulated input for `run_phase`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.distortion.unwrapping import unwrap_volume
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.distortion import add_complex_noise, render_truth
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.workflows.simulation_arguments import SimulationArguments

_ECHO_TIMES = (0.006, 0.012, 0.018)


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add the phase and magnitude of three echoes, and a brain mask."""
    rng, grid = np.random.default_rng(options.seed), create_head_grid(options.voxel_size or 2.0)
    image, field, mask = render_truth(simulate_head(rng), grid)
    phase = 2 * np.pi * field[..., None] * np.array(_ECHO_TIMES, np.float32)
    signal = add_complex_noise(rng, image[..., None] * np.exp(1j * phase), options.noise or 20.0)
    outputs.add_image("phase", np.angle(signal), grid)
    outputs.add_image("magnitude", np.abs(signal), grid)
    outputs.add_image("mask", mask, grid)
    outputs.add_image("truth/unwrapped", phase * mask[..., None], grid)
    names = {"phase": "phase", "abs": "magnitude", "mask": "mask", "out": "unwrapped"}
    paths = {key: directory / name for key, name in names.items()}
    return paths | {"echo_time": [1000 * time for time in _ECHO_TIMES]}


def warm_up(runner: Runner) -> None:
    """Compile region growing."""
    unwrap_volume(np.zeros((2, 2, 2), np.float32), None, np.ones((2, 2, 2), bool))
