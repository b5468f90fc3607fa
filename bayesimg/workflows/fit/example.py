"""Simulated input for `run_fit`, and its warm-up."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.engine.forward_model.noise import VoxelNoiseModel
from bayesimg.engine.forward_model.problem import InferenceProblem
from bayesimg.engine.methods.inference import Options, fit_model
from bayesimg.engine.methods.mcmc import McmcSchedule
from bayesimg.engine.sampler.sweep_plan import build_sweep_layout
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import create_centred_grid
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.models import aslrest, dualecho, exponentials, linear
from bayesimg.numerics.scalar_functions import ScalarFunction
from bayesimg.numerics.simd_loops import compile_row_loop
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.asl import SimulatedAslScan, simulate_asl_scan
from bayesimg.simulation.dualecho import TASK_BLOCKS, TR, simulate_dual_echo
from bayesimg.simulation.phantom import draw_smooth_field, simulate_head_phantom
from bayesimg.workflows.simulation_arguments import SimulationArguments

_SIGNAL_FUNCTIONS: tuple[ScalarFunction, ...] = (
    aslrest.compute_tissue_signal,
    aslrest.compute_arterial_signal,
    aslrest.compute_dispersed_tissue,
    aslrest.compute_dispersed_arterial,
    dualecho.compute_echo_signal,
    exponentials.compute_decay_signal,
    linear.compute_regressor_signal,
)


def add_asl_truth(
    outputs: OutputCollection, options: SimulationArguments
) -> tuple[SimulatedAslScan, Grid]:
    """Simulate an ASL scan, and add its mask and arrival times."""
    scan = simulate_asl_scan(
        np.random.default_rng(options.seed), options.voxel_size or 3.0, options.noise or 2.0
    )
    grid = create_centred_grid(scan.head.mask.shape, scan.head.voxel_size)
    outputs.add_image("mask", scan.head.mask, grid)
    outputs.add_image("truth/arrival", scan.arrival, grid)
    return scan, grid


def _add_dual_echo_example(outputs: OutputCollection, options: SimulationArguments) -> None:
    """Add a block-design run at twice the voxel size, in the subdirectory dualecho."""
    rng = np.random.default_rng(options.seed)
    head = simulate_head_phantom(rng, 2 * (options.voxel_size or 3.0))
    voxels, grid = Voxels(head.mask), create_centred_grid(head.mask.shape, head.voxel_size)
    grid.header["pixdim"][4] = TR
    activation = np.clip(draw_smooth_field(rng, head.mask.shape, 12 / head.voxel_size), 0, 1)
    series, truth = simulate_dual_echo(rng, voxels.gather(activation), options.noise or 2.0)
    for number, echo in enumerate(series, 1):
        outputs.add_rows(f"dualecho/echo{number}", echo, voxels, grid)
    for name, values in truth.items():
        outputs.add_rows(f"dualecho/truth/{name}", [values], voxels, grid)
    outputs.add_image("dualecho/mask", head.mask, grid)
    events = {"onset": TASK_BLOCKS.onsets, "duration": TASK_BLOCKS.durations}
    outputs.add_text("dualecho/events.tsv", format_table(events))


def add_example(
    outputs: OutputCollection, options: SimulationArguments, directory: Path
) -> dict[str, Any]:
    """Add an ASL difference series and an option file; return the equivalent arguments."""
    scan, grid = add_asl_truth(outputs, options)
    timing = scan.acquisition.build_timing()
    volume_order = np.argsort(timing.delay_indices, kind="stable")
    differences = scan.acquisition.subtract_pairs(scan.series.T)[volume_order]
    option_lines = [
        "--casl --inctiss --infertiss --incbat --inferbat --bat=1.3",
        " ".join(f"--ti{n}={time:g}" for n, time in enumerate(np.unique(timing.times), 1)),
        f"--tau={timing.bolus[0]:g} --repeats={len(differences) // timing.delay_count}",
        f"--slicedt={np.ravel(timing.slice_times)[1]:g}",
    ]
    option_text = "\n".join(option_lines)
    outputs.add_text("options.txt", f"--model=aslrest {option_text}\n")
    outputs.add_image("data", differences.T * scan.head.mask[..., None], grid)
    outputs.add_image("truth/ftiss", scan.flow, grid)
    _add_dual_echo_example(outputs, options)
    entries = (option.removeprefix("--").partition("=") for option in option_text.split())
    return {
        "data": directory / "data",
        "mask": directory / "mask",
        "model": "aslrest",
        "model_options": {name: value or True for name, _, value in entries},
        "output_directory": "out",
    }


def _compile_samplers() -> None:
    """Compile the sampler's loops, which depend on which arguments vary by volume."""
    models = [linear.build_polynomial_model(2, 0)]
    for bolus, has_dispersion in itertools.product(([1.0, 1.0], [1.0, 1.5]), (False, True)):
        timing = aslrest.AslTiming(np.array([2.0, 3.0]), np.array(bolus), continuous=True)
        components = aslrest.AslComponents(artery=True, dispersion=has_dispersion)
        models.append(aslrest.build_aslrest_model(timing, aslrest.AslPhysiology(), components))
    for model in models:
        build_sweep_layout(InferenceProblem.from_model(model, VoxelNoiseModel(), 2, 1.0))


def warm_up(runner: Runner) -> None:
    """Compile each built-in signal function and each method."""
    for signal_function in _SIGNAL_FUNCTIONS:
        compile_row_loop(signal_function)
    times, voxels = np.arange(8.0), Voxels(np.ones((4, 4, 4), bool))
    series = np.random.default_rng(0).normal(np.exp(-times / 4)[:, None], 0.05, (8, len(voxels)))
    model = exponentials.build_exponential_model(times)
    fit_model(model, series, voxels, Options("grid"), runner)
    fit_model(model, series, voxels, Options("mcmc", schedule=McmcSchedule(sweeps=10)), runner)
    _compile_samplers()
    spatial_model = model.with_prior("amp1", prior="spatial")
    fit_model(spatial_model, series, voxels, Options("spatialvb"), runner)
