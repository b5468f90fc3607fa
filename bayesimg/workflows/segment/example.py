"""Simulated input for `run_segment`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.segment import segment
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.structural import simulate_structural_scan
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a T1 and a T2 image, and return the arguments that analyse the first."""
    rng = np.random.default_rng(options.seed)
    scan = simulate_structural_scan(rng, options.voxel_size or 1.5, options.noise or 40.0)
    grid = create_centred_grid(scan.head.mask.shape, scan.head.voxel_size)
    for name, image in scan.images.items():
        outputs.add_image(name, image, grid)
        outputs.add_image(f"truth/bias_{name}", scan.bias[name], grid)
    for k, fraction in enumerate(scan.fractions):
        outputs.add_image(f"truth/pve_{k}", fraction, grid)
    values = {"images": [directory / "T1"], "bias": True, "restore": True}
    return values | {"output_directory": directory, "prefix": "T1"}


def warm_up(runner: Runner) -> None:
    """Compile the label field."""
    scan = simulate_structural_scan(np.random.default_rng(0), 6.0, 40.0)
    segment([scan.images["T1"]], np.diag([6.0, 6.0, 6.0, 1.0]), jobs=runner)
