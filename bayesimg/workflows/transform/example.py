"""Simulated input for `run_transform`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import DisplacementField
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.workflows.resample import example
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add the files of the resampling example, and return the arguments that invert its matrix."""
    matrix = example.add_example(outputs, options, directory)["premat"]
    return {"omat": directory / "inverse.mat", "inverse": True, "matrix": matrix}


def warm_up(runner: Runner) -> None:
    """Compile the mapping of points by a field, and its inversion."""
    grid = Grid((2, 2, 2), np.eye(4))
    DisplacementField(np.zeros((2, 2, 2, 3)), grid).invert(jobs=runner).map_points(np.zeros(3))
