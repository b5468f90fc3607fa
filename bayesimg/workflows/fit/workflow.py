"""`run_fit`: build the model and its priors, fit every voxel, and collect the outputs."""

from pathlib import Path

import numpy as np

from bayesimg.analyses.fit import exclude_zero_filled_voxels
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.forward_model.noise import VoxelNoiseModel
from bayesimg.engine.methods.inference import Method, Options, estimate_data_scale, fit_model
from bayesimg.engine.methods.mcmc import McmcSchedule
from bayesimg.engine.methods.noise_selection import select_noise_model
from bayesimg.engine.methods.prior_mismatch import flag_prior_mismatch
from bayesimg.engine.sampler.devices import require_device
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import Image, open_image
from bayesimg.io.mvn import CONVENTION_ENTRY, read_means
from bayesimg.io.output_directory import OutputLayout
from bayesimg.logs import get_logger
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fit import models
from bayesimg.workflows.fit.arguments import MODEL_NAMES, FitArguments
from bayesimg.workflows.fit.aslrest import configure_aslrest
from bayesimg.workflows.fit.draws import DrawSummaries
from bayesimg.workflows.fit.dualecho import configure_dualecho
from bayesimg.workflows.fit.model_options import ModelOptions
from bayesimg.workflows.fit.outputs import add_outputs, build_report, list_image_names
from bayesimg.workflows.fit.priors import apply_priors
from bayesimg.workflows.fit_summary import count_voxels_by_status, describe_priors
from bayesimg.workflows.result import WorkflowResult

log = get_logger(__name__)

_ALWAYS_SAVED = ("mean", "std", "zstat", "mvn", "noise_mean", "noise_std", "free_energy")
_IGNORED_OPTIONS = {
    "that file is always written": [
        *(f"save_{name}" for name in _ALWAYS_SAVED),
        "print_free_energy",
        "dump_param_names",
        "no_compat_output",
    ],
    "the log is short, and is written uncompressed": ["gzip_log"],
    "every fit is damped and runs to convergence": [
        "convergence",
        "max_trials",
        "min_fchange",
        "max_fchange",
    ],
    "a failed voxel is always marked in the status map, and the run continues": [
        "allow_bad_voxels"
    ],
    "smoothness is learnt by a method that needs no tuning": [
        "spatial_speed",
        "spatial_q1",
        "spatial_q2",
        "update_spatial_prior_on_first_iteration",
        "distance_measure",
    ],
    "the second echo is a separate file, and the noise correlation is always estimated": [
        "data_order",
        "ar1_cross_terms",
    ],
    "progress shows on a terminal, and the log is always complete": ["debug", "simple_output"],
}
_NEUTRAL_DEFAULTS = {"mcsteps": 0, "noise_pattern": 1, "num_echoes": 1, "locked_noise_stdev": -1}
_UNSUPPORTED_OPTIONS = {
    r"mt\d*": "remove those volumes from `data` and from the model's inputs",
    "mcsteps": "correct motion before the fit",
    "noise_pattern": "all volumes share one noise variance",
    "num_echoes": "use `model=dualecho` for two echoes",
    "locked_noise_stdev|noise_initial_(prior|posterior)": "`prior_noise_stddev` sets the prior",
    "output_only|locked_linear_from_mvn": "`continue_from_mvn` only sets the initial values",
    "save_free_energy_history": "freeEnergy holds the final value",
    "link_to_latest": "the output directory is always `output_directory` itself",
}


def _select_voxels(arguments: FitArguments, data: Image) -> Voxels:
    mask = np.ones(data.grid.shape, bool)
    if arguments.mask is not None:
        mask = open_image(arguments.mask, "`mask`", data).read_mask()
    # An infinite spacing removes the spatial coupling along an axis.
    spacing = data.grid.spacing[: arguments.spatial_dims] + (np.inf,) * (3 - arguments.spatial_dims)
    return Voxels(mask, spacing)


def _configure_model(
    arguments: FitArguments, options: ModelOptions, data: Image, voxels: Voxels, run: RunContext
) -> tuple[str, models.ConfiguredModel]:
    """Return the name of the requested model, and that model."""
    path = arguments.loadmodels
    custom_name = Path(path).stem if path else ""
    name = (arguments.model or custom_name).lower()
    if path and name == custom_name.lower():
        return custom_name, models.configure_custom(path, options, data, run)
    if name not in MODEL_NAMES:
        expected = ", ".join(filter(None, (*MODEL_NAMES, custom_name)))
        raise InputError(f"`model`: expected one of {expected}; found {arguments.model or 'none'}")
    if path:
        raise InputError(
            f"`loadmodels` ({path}) would not be used, since `model={name}` is built in: omit one "
            "of the two"
        )
    if name == "aslrest":
        return name, configure_aslrest(options, data, voxels, run)
    if name == "dualecho":
        return name, configure_dualecho(options, data, voxels, run)
    configure = {
        "exp": models.configure_exponential,
        "linear": models.configure_linear,
        "poly": models.configure_polynomial,
    }[name]
    return name, configure(options, data)


def _resolve_method(
    model: Model, arguments: FitArguments, options: ModelOptions
) -> tuple[Model, Method]:
    """Make the method and the spatial priors agree."""
    method = arguments.method or "vb"
    if any(parameter.prior == "spatial" for parameter in model.free_parameters):
        if method == "vb":
            log.info("the method is spatialvb, since a parameter has a spatial prior")
        return model, "spatialvb" if method == "vb" else method
    if method == "spatialvb" and not arguments.param_spatial_priors:
        names_with_prior_type = {
            options.get_text(prefix)
            for prefix in options.list_numbered_names("PSP_byname")
            if f"{prefix}_type" in options
        }
        for parameter in model.free_parameters:
            if (
                parameter.prior == "gaussian"
                and not np.ndim(parameter.mean)
                and parameter.name not in names_with_prior_type
            ):
                log.info("%s gets a spatial prior, since spatialvb was given none", parameter.name)
                model = model.with_prior(parameter.name, prior="spatial")
    return model, method


def _read_initial_values(
    arguments: FitArguments, model: Model, names: list[str], data: Image
) -> dict[str, Floats]:
    if arguments.continue_from_mvn is None:
        return {}
    means = read_means(
        open_image(arguments.continue_from_mvn, "`continue_from_mvn`", data, replaceable=True),
        {name: model[name].transform for name in names},
        arguments.continue_from_params,
    )
    log.info("initialising from the MVN's means of %s", ", ".join(means))
    return means


@define_workflow(FitArguments, OutputLayout("fit"))
def run_fit(arguments: FitArguments, run: RunContext) -> WorkflowResult:
    """Fit a model in every voxel, and return its posterior.

    `model_options` maps fabber's option names to numbers, strings, booleans, paths or nibabel
    images, as in `{"casl": True, "tau": 1.4, "pld": [0.5, 1.5], "PSP_byname1": "ftiss"}`. A list
    stands for numbered options (here, pld1 and pld2), or for a user-defined model gives one value
    per volume, and a NumPy array of 3 by N a vector per volume.
    Hyphens and underscores are interchangeable.

    Returns
    -------
    WorkflowResult
        The maps "mean_NAME", "std_NAME" and "zstat_NAME" for each parameter, "noise_means",
        "finalMVN", "status" and, except under MCMC, "freeEnergy". Its `values` are
        "parameter_names", the "method" that ran, and the "voxels" counted by status.
    """
    if run.is_local:
        require_device(arguments.device)
    options = ModelOptions(
        {} if arguments.model_options is None else arguments.model_options,
        # A user-defined model may have inputs such as b and b1, which expansion would confuse.
        expand_lists=arguments.loadmodels is None,
    )
    for reason, names in _IGNORED_OPTIONS.items():
        options.ignore_options(names, reason)
    data = open_image(arguments.data, "`data`")
    voxels = _select_voxels(arguments, data)
    model_name, configured = _configure_model(arguments, options, data, voxels, run)
    summaries = DrawSummaries.from_arguments(arguments, configured.derived)
    image_names = list_image_names([*configured.output_names, *summaries.derived])
    run.outputs.check_names(image_names, ["paramnames.txt"])

    if (series := configured.series) is None:
        series = configured.preprocess_series(data.read_series(voxels))
    scale = estimate_data_scale(series)
    model, sources = apply_priors(
        configured.model.resolve_relative_priors(scale),
        configured.output_names,
        arguments.param_spatial_priors,
        options,
        data,
        scale,
        is_built_in=arguments.loadmodels is None,
    )
    if model_name != "aslrest":
        options.ignore_options(["save_model_extras"], "the model has no extra outputs")
    options.ignore_defaults(_NEUTRAL_DEFAULTS)
    options.reject_unsupported_options(_UNSUPPORTED_OPTIONS)
    options.reject_unread_options(model_name)
    model = configured.validate_priors(model)
    output_names = [
        parameter.name
        for parameter in model.parameters
        if parameter.sd > 0 or parameter.name in configured.output_names
    ]
    for name, source in configured.prior_sources.items():
        sources[name] = f"{source}, {sources[name]}" if name in sources else source
    model, method = _resolve_method(model, arguments, options)
    noise_name = arguments.noise or configured.default_noise
    noise = VoxelNoiseModel(
        autoregressive=noise_name.startswith("ar"),
        rician=noise_name == "rician",
        sd=arguments.prior_noise_stddev,
    )
    initial_values = _read_initial_values(arguments, model, output_names, data)
    exclude_zero_filled_voxels(model, series, voxels, noise, data.label)
    settings = Options(
        method,
        noise,
        arguments.max_iterations,
        arguments.points,
        arguments.seed,
        McmcSchedule(arguments.burnin, arguments.njumps, arguments.sampleevery),
        initial_values,
        device=arguments.device,
        keeps_draws=summaries.needs_draws,
    )
    # MCMC gives no evidence, so a request for it rules out a change of method.
    needs_evidence = "save_free_energy" in options or "print_free_energy" in options
    settings = select_noise_model(
        model,
        series,
        voxels,
        settings,
        user_set_noise=arguments.noise is not None,
        user_set_method=arguments.method is not None or needs_evidence,
    )
    method, noise = settings.method, settings.noise

    fit = fit_model(model, series, voxels, settings, run.runner)
    flag_prior_mismatch(fit, series)
    if configured.whitening:
        fit = configured.whitening.correct_log_evidence(fit)

    add_outputs(run.outputs, fit, series, output_names, data.grid, arguments, configured.whitening)
    for name, rows in summaries.compute_maps(fit, arguments.jobs).items():
        run.outputs.add_rows(name, rows, fit.voxels, data.grid)
    prior_shape, prior_rate = noise.compute_gamma_prior(scale)
    priors = describe_priors(fit, sources)
    voxel_counts = count_voxels_by_status(
        fit.requested_voxels, fit.posterior.status, has_mask=arguments.mask is not None
    )
    return run.finish(
        build_report(fit, series, configured, f"{model_name} by {method}", summaries.derived),
        values={"parameter_names": output_names, "method": method, "voxels": voxel_counts},
        model=model_name,
        method=method,
        device=arguments.device,
        noise={
            "model": "ar1" if noise.autoregressive else "rician" if noise.rician else "white",
            "prior_shape": prior_shape,
            "prior_rate": prior_rate,
        },
        priors=priors,
        **CONVENTION_ENTRY,
        voxels=voxel_counts,
    )
