"""Simulated input for `run_dim`, which is that of `run_ica`."""

from pathlib import Path
from typing import Any

from bayesimg.io.output_collection import OutputCollection
from bayesimg.workflows.ica import example
from bayesimg.workflows.simulation_arguments import SimulationArguments

warm_up = example.warm_up


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a run with its mask, and return the arguments that analyse it."""
    example.add_example(outputs, options, directory)
    return {"data": directory / "bold", "mask": directory / "mask"}
