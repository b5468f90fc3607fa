"""Simulated input for `run_unwarp`, and its warm-up."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.distortion import add_complex_noise, render_truth, simulate_scan
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.workflows.simulation_arguments import SimulationArguments

_READOUT_TIME, _VOLUME_COUNT = 0.05, 10


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a distorted series, its field map in rad/s, and one scan with the opposite direction."""
    rng, grid = np.random.default_rng(options.seed), create_head_grid(options.voxel_size or 2.0)
    head, noise_sd = simulate_head(rng), options.noise or 20.0
    forward, reverse = (Readout(PhaseEncoding(1, sign), _READOUT_TIME) for sign in (-1, 1))
    clean = simulate_scan(rng, head, grid, forward, noise_sd=0)
    series = [np.abs(add_complex_noise(rng, clean, noise_sd)) for _ in range(_VOLUME_COUNT)]
    outputs.add_volumes("bold", lambda: series, len(series), grid)
    sidecar = {
        "PhaseEncodingDirection": "j-",
        "EffectiveEchoSpacing": _READOUT_TIME / grid.shape[1],
    }
    outputs.add_text("bold.json", json.dumps(sidecar) + "\n")
    outputs.add_image("opposite", simulate_scan(rng, head, grid, reverse, noise_sd=noise_sd), grid)
    image, field, mask = render_truth(head, grid)
    outputs.add_image("fieldmap", 2 * np.pi * field * mask, grid)
    outputs.add_image("mask", mask, grid)
    outputs.add_image("truth/unwarped", image, grid)
    names = {"in_": "bold", "loadfmap": "fieldmap", "mask": "mask", "unwarp": "unwarped"}
    return {key: directory / name for key, name in names.items()} | {"icorr": True}


def warm_up(runner: Runner) -> None:
    """Compile the interpolation of scans that have moved."""
    compile_kernels("linear", "cubic")
