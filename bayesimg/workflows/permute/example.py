"""Simulated input for `run_permute`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.permute import PermutationPlan, PermutationSettings, permute
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.designs import format_vest
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.cohort import simulate_cohort
from bayesimg.stats.design import Contrasts
from bayesimg.stats.permutation.spatial import VOLUME_TFCE
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add two groups' maps and a design with age, and return the arguments that compare them."""
    study = simulate_cohort(
        np.random.default_rng(options.seed), options.voxel_size or 4.0, options.noise or 20.0
    )
    grid = create_centred_grid(study.head.mask.shape, study.head.voxel_size)
    outputs.add_image("maps", study.copes, grid)
    outputs.add_image("mask", study.head.mask, grid)
    outputs.add_image("truth/difference", study.difference, grid)
    design = np.c_[~study.is_patient, study.is_patient, study.age - study.age.mean()]
    contrast = format_vest([[-1, 1, 0]], "NumContrasts", ["patients - controls"])
    outputs.add_text("design.mat", format_vest(design))
    outputs.add_text("design.con", contrast)
    names = {"in_": "maps", "mask": "mask", "design": "design.mat", "t_contrasts": "design.con"}
    values = {key: directory / name for key, name in (names | {"output_directory": "out"}).items()}
    return values | {"prefix": "groups", "tfce": True, "permutations": 1000}


def warm_up(runner: Runner) -> None:
    """Compile the cluster kernels."""
    settings = PermutationSettings(count=2, t_statistics=[VOLUME_TFCE])
    plan = PermutationPlan(np.ones((3, 1)), Contrasts.from_weights([1]), settings)
    permute(np.eye(3), Voxels(np.ones(3, bool)), plan, runner)
