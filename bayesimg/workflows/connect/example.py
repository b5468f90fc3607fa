"""Simulated input for `run_connect`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.connect import ConnectSettings, connect
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.bundles import simulate_bundles
from bayesimg.workflows.simulation_arguments import SimulationArguments
from bayesimg.workflows.track.example import add_bundles


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add two bundles, one with a corrupted patch; return the arguments that connect its ends."""
    add_bundles(outputs, options, corrupted=True)
    regions = {"from_": directory / "left", "to": directory / "right"}
    return {"fibres": directory, **regions, "output_directory": "out"}


def warm_up(runner: Runner) -> None:
    """Compile the scoring of splines."""
    phantom = simulate_bundles(np.random.default_rng(0), 8.0, 8.0)
    ends, settings = phantom.endpoint_masks, ConnectSettings(particles=128, runs=2, moves=5)
    connect(phantom.build_fibre_field(), ends["left"], ends["right"], settings, jobs=runner)
