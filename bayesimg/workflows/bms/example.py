"""Simulated input for `run_bms`."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.evidence import simulate_evidence
from bayesimg.simulation.phantom import simulate_head_phantom
from bayesimg.workflows.simulation_arguments import SimulationArguments

_MODEL_COUNT, _SUBJECT_COUNT, _FAVOURED_COUNT = 8, 30, 3


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add evidence maps and a table, and return the arguments that analyse the maps.

    Three of four coronal slabs each favour one model. In the last, all frequencies are equal.
    """
    rng = np.random.default_rng(options.seed)
    phantom = simulate_head_phantom(rng, options.voxel_size or 6.0)
    voxels, grid = Voxels(phantom.mask), create_centred_grid(phantom.mask.shape, phantom.voxel_size)
    slabs = voxels.gather(
        (_FAVOURED_COUNT + 1) * np.arange(grid.shape[1])[:, None] // grid.shape[1]
    )
    favoured = (slabs == np.arange(_MODEL_COUNT)[:, None]) & (slabs < _FAVOURED_COUNT)
    weights = np.where(favoured, 15.0, 1.0)
    separation = 3.0 * 30.0 / (options.noise or 30.0)
    _, values = simulate_evidence(rng, weights / weights.sum(axis=0), _SUBJECT_COUNT, separation)
    names = [f"model{number + 1}" for number in range(_MODEL_COUNT)]
    for model, name in enumerate(names):
        outputs.add_rows(name, values[:, model], voxels, grid)
    table = values[..., slabs.argmin()].T
    outputs.add_text("evidence.tsv", format_table(dict(zip(names, table, strict=True))))
    outputs.add_image("mask", phantom.mask, grid)
    outputs.add_rows("regions", [slabs + 1], voxels, grid)
    outputs.add_rows("truth/winner", [(slabs + 1) * (slabs < _FAVOURED_COUNT)], voxels, grid)
    images = [directory / name for name in names]
    return {"evidence": images, "mask": directory / "mask", "output_directory": "out"}


def warm_up(runner: Runner) -> None:
    """Do nothing: the comparison has no compiled code."""
