"""Simulated input for `run_regions`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.resampling import compile_kernels
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.parallel.runner import Runner
from bayesimg.workflows.simulation_arguments import SimulationArguments

_REPEAT_COUNT, _RADIUS_MM = 12, 70.0
_NAMES = ("Right posterior", "Left posterior", "Right anterior", "Left anterior")


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a series whose noise is shared within quadrants, its mean, and an atlas."""
    rng, size = np.random.default_rng(options.seed), options.voxel_size or 4.0
    grid = create_centred_grid((int(2 * _RADIUS_MM / size) + 2,) * 3, size)
    x, y, z = np.moveaxis(grid.get_voxel_centres(), -1, 0)
    voxels = grid.create_domain(x**2 + y**2 + z**2 < _RADIUS_MM**2)
    quadrants = voxels.gather((x < 0) + 2 * (y > 0))
    means = 40.0 + 10 * np.arange(len(_NAMES)) + rng.normal(0, 3, (_REPEAT_COUNT, len(_NAMES)))
    series = means[:, quadrants] + rng.normal(0, 10, (_REPEAT_COUNT, len(voxels)))
    outputs.add_rows("mean", [series.mean(axis=0)], voxels, grid)
    outputs.add_rows("series", series, voxels, grid)
    outputs.add_rows("atlas", [quadrants + 1], voxels, grid)
    outputs.add_text("atlas.tsv", format_table({"index": range(1, 5), "name": _NAMES}))
    return {
        "inputs": [directory / "mean"],
        "atlas": directory / "atlas",
        "output_directory": "out",
    }


def warm_up(runner: Runner) -> None:
    """Compile the mapping of points by a warp field."""
    compile_kernels("linear")
