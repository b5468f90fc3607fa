"""Simulated input for `run_group`, and its warm-up."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.group import Study, correct, fit_group
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.designs import format_vest
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.cohort import SUBJECT_COUNT, simulate_cohort
from bayesimg.workflows.simulation_arguments import SimulationArguments


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add a study, as flameo's files and as a table, and return the arguments that analyse it."""
    study = simulate_cohort(
        np.random.default_rng(options.seed), options.voxel_size or 4.0, options.noise or 20.0
    )
    grid = create_centred_grid(study.head.mask.shape, study.head.voxel_size)
    names = [f"sub-{k + 1:02}" for k in range(SUBJECT_COUNT)]
    table = {"subject": names}
    for kind, series in (("cope", study.copes), ("varcope", study.variances)):
        outputs.add_image(kind, series, grid)
        table[kind] = [f"{name}/{kind}" for name in names]
        for k, path in enumerate(table[kind]):
            outputs.add_image(path, series[..., k], grid)
    covariates = {"group": np.where(study.is_patient, "patients", "controls"), "age": study.age}
    outputs.add_text("subjects.tsv", format_table({**table, **covariates}))
    design = np.c_[~study.is_patient, study.is_patient, study.age - study.age.mean()]
    contrasts = {"patients - controls": [-1, 1, 0], "controls": [1, 0, 0]}
    outputs.add_text("design.mat", format_vest(design))
    outputs.add_text("design.con", format_vest([*contrasts.values()], "NumContrasts", [*contrasts]))
    outputs.add_text("design.grp", format_vest(np.ones((SUBJECT_COUNT, 1))))
    outputs.add_image("mask", study.head.mask, grid)
    outputs.add_image("truth/cope1", study.difference, grid)
    outputs.add_image("truth/cope2", study.control_mean, grid)
    return {
        "table": directory / "subjects.tsv",
        "mask": directory / "mask",
        "output_directory": directory / "out",
        "contrast": [*contrasts],
        "inferoutliers": True,
        "permutations": 1000,
    }


def warm_up(runner: Runner) -> None:
    """Compile the fit, the sum over variance groups, and the permutation test."""
    groups = np.arange(8) % 2
    copes = np.random.default_rng(0).standard_normal((8, 4))
    study = Study.of(copes, np.ones(8), np.eye(2)[groups], groups=groups)
    correct(fit_group(study, [1, -1], jobs=runner), Voxels(np.ones(4, bool)), 20, jobs=runner)
