"""Simulated input for `run_brainmask`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.brainmask import extract_brain
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.template_head import simulate_template_head
from bayesimg.workflows.brainmask.template import read_brain_template
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a T1 image of a head, and return the arguments that extract its brain."""
    rng = np.random.default_rng(options.seed)
    head = simulate_template_head(
        rng, read_brain_template(), options.voxel_size or 2.0, options.noise or 6.0
    )
    outputs.add_image("T1", head.image, head.grid)
    outputs.add_image("truth/brain_mask", head.brain_fraction > 0.5, head.grid)
    return {"image": directory / "T1", "out": directory / "T1_brain", "mask": True}


def warm_up(runner: Runner) -> None:
    """Compile the registration and the interpolation."""
    template = read_brain_template()
    extract_brain(template.head, template.grid, template)
