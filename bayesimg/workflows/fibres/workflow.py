"""`run_fibres`: read the series and gradient table, sample the fibres, and collect the outputs."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bayesimg.analyses.fibres.pipeline import Settings, sample_fibres
from bayesimg.engine.methods.mcmc import McmcSchedule
from bayesimg.engine.sampler.devices import require_device
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.gradient_deviations import read_coil_tensors
from bayesimg.io.images import find_images, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.text import read_text
from bayesimg.models.ball_and_sticks import BallAndSticksVariant, create_default_prior
from bayesimg.models.fibre_prior_summary import describe_priors
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.diffusion_inputs import check_bvec_axes, read_gradients
from bayesimg.workflows.fibres.arguments import INPUT_NAMES, FibresArguments
from bayesimg.workflows.fibres.outputs import (
    COMPLETION_MARKER,
    add_outputs,
    build_report,
    list_image_names,
)
from bayesimg.workflows.fit_summary import count_voxels_by_status
from bayesimg.workflows.result import WorkflowResult


def _resolve_subject_inputs(arguments: FibresArguments) -> FibresArguments:
    """Fill in the inputs that are not given from the subject's directory, if there is one."""
    data = arguments.data
    has_only_path = isinstance(data, str) and not (arguments.subject_directory or arguments.bvals)
    if has_only_path and Path(str(data)).is_dir() and not find_images(str(data)):
        arguments = replace(arguments, data=None, subject_directory=str(data))
    if not arguments.subject_directory:
        return arguments
    directory = Path(arguments.subject_directory)
    paths = {"data": directory / "data", "mask": directory / "nodif_brain_mask"}
    for name in ("bvals", "bvecs"):
        path, text_path = directory / name, directory / f"{name}.txt"
        paths[name] = (
            text_path if os.path.lexists(text_path) and not os.path.lexists(path) else path
        )
    defaults: dict[str, Any] = {
        name: str(path) for name, path in paths.items() if getattr(arguments, name) is None
    }
    return replace(arguments, **defaults)


def _build_settings(arguments: FibresArguments) -> Settings:
    fibre_count = arguments.get_value_or_default("nfibres")
    ard_fibres = () if arguments.noard else range(1 if arguments.allard else 2, fibre_count + 1)
    variant = BallAndSticksVariant(
        fibres=fibre_count,
        model=arguments.get_value_or_default("model"),
        ard=(*[0] * arguments.ardf0, *ard_fibres),
        ard_weight=arguments.fudge,
        f0=arguments.f0 or arguments.ardf0,
        ratio=(arguments.Rmean, arguments.Rstd),
    )
    schedule = McmcSchedule(
        arguments.burnin,
        arguments.get_value_or_default("njumps"),
        arguments.get_value_or_default("sampleevery"),
    )
    return Settings(variant, arguments.rician, schedule, arguments.seed, arguments.device)


@define_workflow(FibresArguments, OutputLayout("fibres"))
def run_fibres(arguments: FibresArguments, run: RunContext) -> WorkflowResult:
    """Sample up to three fibres in every voxel, and how many there are.

    With `data`, `mask`, `bvals` and `bvecs`, the defaults and outputs are those of xfibres. With a
    subject's directory, which may also be the first argument, they are those of bedpostx.

    Returns
    -------
    WorkflowResult
        For each fibre N, the maps "dyadsN", "mean_fNsamples", "prob_nfibresN" and the samples
        "thNsamples", "phNsamples" and "fNsamples" ("merged_thNsamples" and so on for a subject's
        directory). Its `values` are the "voxels" counted by status, and "suggested_bvec_axes",
        such as "x, -y, z", or None unless the gradient table appears flipped or permuted.
    """
    if run.is_local:
        require_device(arguments.device)
    arguments = _resolve_subject_inputs(arguments)
    bedpostx = bool(arguments.subject_directory)
    bvals, bvecs = arguments.bvals, arguments.bvecs
    if arguments.data is None or arguments.mask is None or bvals is None or bvecs is None:
        missing = [f"`{name}`" for name in INPUT_NAMES if getattr(arguments, name) is None]
        raise InputError(f"expected a subject's directory, or else {', '.join(missing)}")
    settings = _build_settings(arguments)
    data = open_image(arguments.data, "`data`")
    gradients = read_gradients(bvals, bvecs, data)
    mask = open_image(arguments.mask, "`mask`", data, replaceable=bedpostx)
    # bedpostx runs xfibres on each slice, and the mask of an outer slice may be empty.
    voxels = Voxels(
        mask.read_volume() > 0 if data.grid.shape[2] == 1 else mask.read_mask(), data.grid.spacing
    )
    coil = None
    if arguments.gradnonlin is not None:
        coil = read_coil_tensors(open_image(arguments.gradnonlin, "`gradnonlin`", data))
    image_names = list_image_names(settings, bedpostx=bedpostx)
    run.outputs.check_names(image_names, [COMPLETION_MARKER] * bedpostx)
    if bedpostx:
        for name, path in (("bvals", bvals), ("bvecs", bvecs)):
            run.outputs.add_text(name, read_text(path, f"`{name}`"))
    series = data.read_series(voxels)

    # A merge samples nothing, and reads the estimated prior from the shards.
    prior = (
        create_default_prior(gradients.scaled_vectors, settings.variant) if run.is_merging else None
    )
    result = sample_fibres(series, voxels, gradients, settings, coil, run.runner, prior)

    suggested_axes = check_bvec_axes(
        result.voxels, result.maps["dyads1"], result.maps["mean_f1samples"], data.grid.affine
    )
    add_outputs(run.outputs, result, data.grid, bedpostx=bedpostx)
    voxel_counts = count_voxels_by_status(
        result.requested_voxels, result.status_codes, max_unconverged_fraction=0.1
    )
    run.add_summary([f"Unconverged voxels: {voxel_counts['unconverged']} of {len(result.voxels)}"])
    return run.finish(
        build_report(result, series, gradients, settings, coil, suggested_axes),
        values={"voxels": voxel_counts, "suggested_bvec_axes": suggested_axes},
        settings=asdict(settings),
        priors=describe_priors(settings.variant, gradients.scaled_vectors, result.prior),
        voxels=voxel_counts,
    )
