"""Simulated input for `run_glm`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.glm.pipeline import glm
from bayesimg.analyses.glm.priors import PRIORS
from bayesimg.io.designs import format_vest
from bayesimg.io.events import format_events
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.fmri import TR, simulate_functional_scan
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a run with its events and its design; return the arguments that analyse it."""
    rng = np.random.default_rng(options.seed)
    scan = simulate_functional_scan(rng, options.voxel_size or 4.0, options.noise or 10.0)
    grid = create_centred_grid(scan.head.mask.shape, scan.head.voxel_size)
    grid.header["pixdim"][4] = TR
    outputs.add_image("bold", scan.series, grid)
    outputs.add_image("mask", scan.head.mask, grid)
    outputs.add_text("events.tsv", format_events(scan.conditions))
    outputs.add_text("design.mat", format_vest(scan.regressors - scan.regressors.mean(axis=0)))
    outputs.add_text("design.con", format_vest([1, -1], "NumContrasts", ["face - house"]))
    for index, condition in enumerate(scan.conditions):
        outputs.add_image(f"truth/{condition.name}", scan.effects[..., index], grid)
    names = {"data": "bold", "mask": "mask", "events": "events.tsv", "output_directory": "glm"}
    return {key: directory / name for key, name in names.items()} | {"contrast": "face - house"}


def warm_up(runner: Runner) -> None:
    """Compile the solvers of the spatial priors."""
    scan = simulate_functional_scan(np.random.default_rng(0), 30.0, 10.0, volume_count=60)
    for prior in PRIORS:
        glm(scan.series, scan.regressors, scan.head.mask, prior=prior, jobs=runner.jobs)
