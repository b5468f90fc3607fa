"""Simulated input for `run_decode`."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.patterns import (
    TR,
    make_two_blob_pattern,
    simulate_block_contrast,
    simulate_pattern_run,
)
from bayesimg.workflows.simulation_arguments import SimulationArguments

_RUN_COUNT, _VOLUME_COUNT = 4, 100
_EXTENT_MM = (30, 18, 15)
_EFFECT_SIZE = 12.0


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add four runs of a region in one image; return the arguments that decode them."""
    rng = np.random.default_rng(options.seed)
    voxel_size, noise_sd = options.voxel_size or 3.0, options.noise or 10.0
    shape = tuple(max(round(extent / voxel_size), 2) for extent in _EXTENT_MM)
    pattern = _EFFECT_SIZE * make_two_blob_pattern(shape)
    targets = [simulate_block_contrast(rng, _VOLUME_COUNT) for _ in range(_RUN_COUNT)]
    series = np.concatenate(
        [simulate_pattern_run(rng, target, pattern / noise_sd) for target in targets]
    )
    grid = create_centred_grid(pattern.shape, voxel_size)
    grid.header["pixdim"][4] = TR
    outputs.add_image("bold", np.moveaxis(1000 + noise_sd * series, 0, -1), grid)
    outputs.add_image("roi", np.ones(pattern.shape, bool), grid)
    outputs.add_image("truth/pattern", pattern, grid)
    runs = np.repeat(1 + np.arange(_RUN_COUNT), _VOLUME_COUNT)
    outputs.add_text("target.tsv", format_table({"target": np.concatenate(targets), "run": runs}))
    return {
        "data": directory / "bold",
        "mask": str(directory / "roi"),  # [NAME=]IMAGE, which also names the region
        "target": directory / "target.tsv",
        "prior": "sparse,smooth",
        "output_directory": directory / "out",
    }


def warm_up(runner: Runner) -> None:
    """Compile nothing: decoding runs in BLAS."""
