"""Simulated input for `run_fieldmap` and its subcommand, and their warm-up."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.analyses.distortion.estimation import estimate_field
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.distortion import add_complex_noise, render_truth, simulate_scan
from bayesimg.simulation.head import create_head_grid, simulate_head
from bayesimg.workflows.phase import example as phase_example
from bayesimg.workflows.simulation_arguments import SimulationArguments

_READOUTS = [Readout(PhaseEncoding(1, sign), 0.05) for sign in (-1, 1)]
# Rotations in radians and translations in mm, of the second scan.
_MOTION = (0.01, -0.005, 0.015, 0.8, 0, -0.5)
_ECHO_TIMES = {"EchoTime1": 0.005, "EchoTime2": 0.00746}


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add two opposite scans with motion between them, and a phase difference of the same head."""
    rng, grid = np.random.default_rng(options.seed), create_head_grid(options.voxel_size or 2.0)
    head, noise_sd = simulate_head(rng), options.noise or 20.0
    motions = None, build_affine(_MOTION, build_generators(6, np.zeros(3)))
    for name, readout, motion in zip(("AP", "PA"), _READOUTS, motions, strict=True):
        outputs.add_image(name, simulate_scan(rng, head, grid, readout, motion, noise_sd), grid)
        direction = "j-" if readout.rate < 0 else "j"
        sidecar = {"PhaseEncodingDirection": direction, "TotalReadoutTime": readout.time}
        outputs.add_text(f"{name}.json", json.dumps(sidecar) + "\n")
    image, field, mask = render_truth(head, grid)
    first, second = (
        add_complex_noise(rng, image * np.exp(2j * np.pi * field * time), noise_sd)
        for time in _ECHO_TIMES.values()
    )
    outputs.add_image("phasediff", np.angle(second * first.conj()), grid)
    outputs.add_text("phasediff.json", json.dumps(_ECHO_TIMES) + "\n")
    outputs.add_image("magnitude_brain", np.abs(first) * mask, grid)
    outputs.add_image("truth/field", field, grid)
    outputs.add_image("truth/mask", mask, grid)
    paths = {key: directory / name for key, name in {"out": "topup", "fout": "field"}.items()}
    return {"imain": [directory / "AP", directory / "PA"], **paths}


def warm_up(runner: Runner) -> None:
    """Compile field estimation, resampling and phase unwrapping."""
    series = 1 + np.random.default_rng(0).random((4, 8, 4, 2), np.float32)
    estimate_field(series, Grid((4, 8, 4), np.eye(4)), _READOUTS, check=False, jobs=1)
    compile_kernels("linear", "cubic")
    phase_example.warm_up(runner)
