"""Simulated input for `run_resample`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.resampling import compile_kernels
from bayesimg.geometry.transforms import Warp
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.transforms import add_warp, format_flirt_matrix
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.deformation import simulate_deformed_pair
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add an image, a reference, and the matrix and field that align them."""
    pair = simulate_deformed_pair(np.random.default_rng(options.seed), options.voxel_size or 2.0)
    grid = create_centred_grid(pair.image.shape, pair.voxel_size)
    outputs.add_image("image", pair.image, grid)
    outputs.add_image("reference", pair.reference, grid)
    outputs.add_text("affine.mat", format_flirt_matrix(pair.matrix))
    add_warp(outputs, "warp", Warp(pair.field, grid, is_relative=True))
    names = {"in_": "image", "ref": "reference", "premat": "affine.mat", "warp": "warp"}
    return {key: directory / name for key, name in (names | {"out": "resampled"}).items()}


def warm_up(runner: Runner) -> None:
    """Compile every interpolation method."""
    compile_kernels("nearest", "linear", "cubic", "sinc")
