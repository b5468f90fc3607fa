"""Build the model aslrest from fabber's options."""

import logging
from typing import Any

import numpy as np

from bayesimg.analyses.aslrest_inputs import (
    check_single_delay,
    compute_checked_differences,
    validate_prior_means,
)
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import Image
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import AslComponents, AslPhysiology, build_aslrest_model
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.fit.aslrest_timing import read_acquisition
from bayesimg.workflows.fit.model_options import ModelOptions
from bayesimg.workflows.fit.models import ConfiguredModel

log = get_logger(__name__)

_PHYSIOLOGY_FIELDS = {
    "bat": "arrival",
    "batsd": "arrival_sd",
    "batwm": "arrival_white",
    "batart": "arrival_artery",
    "batartsd": "arrival_artery_sd",
    "t1": "t1",
    "t1wm": "t1_white",
    "t1b": "t1_blood",
    "lambda": "partition",
    "lambdawm": "partition_white",
}
# The options that set each parameter's prior.
_PRIOR_OPTIONS = {
    "delttiss": ("bat", "batsd"),
    "deltwm": ("bat", "batwm", "batsd"),
    "deltblood": ("bat", "batart", "batsd", "batartsd"),
    "tau": ("tau", "tau1"),
    "T_1": ("t1",),
    "T_1wm": ("t1wm",),
    "T_1b": ("t1b",),
    "disp1": ("disp_prior_mean_1",),
    "disp2": ("disp_prior_mean_2",),
}
# The option that infers each amplitude. fabber has none for white matter alone.
_INFER_OPTIONS = {"ftiss": "infertiss", "fwm": "pvcorr", "fblood": "inferart"}
_GROUP_OPTIONS = {
    "arrival": "inferbat",
    "bolus": "infertau",
    "t1": "infert1",
    "dispersion": "inferdisp",
}
_IGNORED_OPTIONS = {
    "arrival starts from its prior, and steps are damped": ["auto_init_bat", "bat_init"],
    "the signal is in closed form": ["forceconv", "conv_delta"],
    "static tissue cancels in the differences": ["incstattiss", "inferstattiss"],
    "the well-mixed model has no exchange parameter": ["inferexch", "2cpt_solution", "mtt"],
}
_UNSUPPORTED_OPTIONS = {
    "incpc|inferpc": "there is no pre-capillary compartment",
    "septau|sepdisp": "all components share one bolus",
    r"hadamard|fullhad|walsh|nonhadamardmatrix|skip\d*": "decode the series before the fit",
    "fa|facorr|dg": "there is no Look-Locker correction",
    r"crush\d*": "vascular crushing is not modelled",
    "pretisat": "give the bolus duration as `tau`",
    "calib": "the outflow from tissue is fixed, so calibrated data are fitted like any other",
    "aif_leadscale": "the edges of an arterial bolus have a fixed width",
    "save_model_extras": "the arterial input function is not written",
}


def _read_components(options: ModelOptions, data: Image) -> tuple[AslComponents, set[str]]:
    """Return the signal's components, and the names of the parameters that get maps."""
    has_fractions = options.is_enabled("pvcorr", "incpve")
    has_tissue, has_white = (
        options.is_enabled("inctiss"),
        options.is_enabled("incwm") or has_fractions,
    )
    has_artery = options.is_enabled("incart", "inferart")
    if not (has_tissue or has_artery):
        raise InputError(
            "aslrest has no component to fit: a typical fit sets `inctiss` `infertiss` `incbat` "
            "`inferbat`"
        )
    for infer, include in (("infertiss", "inctiss"), ("inferbat", "incbat")):
        if options.is_enabled(infer) and not options.is_enabled(include):
            raise InputError(f"`{infer}` needs `{include}`")
    if (
        options.is_enabled("inferstattiss")
        and options.get_choice("iaf", ("diff", "tc", "ct")) == "diff"
    ):
        raise InputError(
            "`inferstattiss` is not supported for differences: it needs `iaf=tc` or ct"
        )
    has_dispersion = options.get_choice("disp", ("none", "gamma")) == "gamma"
    if options.is_enabled("inferdisp") and not has_dispersion:
        log.info("`inferdisp` has no effect: `disp` is none")
    fractions = {"pvgm": np.array(1.0), "pvwm": np.array(0.0)}
    for name in fractions if has_fractions else ():
        if image := options.open_image(name, data):
            fractions[name] = image.read_volume()
    inclusions = {
        "ftiss fwm fblood disp1 disp2": True,
        "delttiss deltwm deltblood": options.is_enabled("incbat"),
        "tau": options.is_enabled("inctau", "infertau"),
        "T_1 T_1wm T_1b": options.is_enabled("inct1", "infert1"),
        "pvgm pvwm": has_fractions,
    }
    components = AslComponents(
        has_tissue,
        has_white,
        has_artery,
        has_dispersion,
        inferred=[group for group, option in _GROUP_OPTIONS.items() if options.is_enabled(option)],
        fractions=(fractions["pvgm"], fractions["pvwm"]),
        fixed_amplitudes=[
            name for name, option in _INFER_OPTIONS.items() if not options.is_enabled(option)
        ],
    )
    return components, {
        name for names, is_included in inclusions.items() if is_included for name in names.split()
    }


def _check_amplitudes(model: Model, options: ModelOptions) -> None:
    """Reject a signal that is fixed at 0, and warn of each component that is."""
    amplitudes = [model[name] for name in _INFER_OPTIONS if name in model.parameter_names]
    zero_names = [p.name for p in amplitudes if not (p.sd or np.any(p.mean))]
    if len(zero_names) == len(amplitudes):
        raise InputError(
            f"aslrest has no component to fit, since {zero_names[0]} is included but not inferred: "
            f"pass `{_INFER_OPTIONS[zero_names[0]]}`"
        )
    for name in zero_names:
        # Omitting white matter or arteries is common, but omitting tissue is probably an error.
        level = logging.WARNING if name == "ftiss" else logging.INFO
        log.log(level, "%s is fixed at 0, as in fabber: `%s` infers it", name, _INFER_OPTIONS[name])
    for name in ("pvgm", "pvwm") if options.is_enabled("pvcorr") else ():
        if name in model.parameter_names and not np.ndim(model[name].mean):
            raise InputError(
                f"the model needs an image for {name}: pass `{name}`, or an image prior"
            )


def configure_aslrest(
    options: ModelOptions, data: Image, voxels: Voxels, run: RunContext
) -> ConfiguredModel:
    """Return the ASL model with the timing, constants and components that `options` give."""
    options.ignore_defaults({"hadamard": 0, "pretisat": 0, "dg": 0})
    options.reject_unsupported_options(_UNSUPPORTED_OPTIONS)
    acquisition, valid_mask = read_acquisition(options, data, voxels.mask, run)
    timing = acquisition.build_timing()
    user_values: dict[str, Any] = {
        field: options.get_number(option)
        for option, field in _PHYSIOLOGY_FIELDS.items()
        if option in options
    }
    components, included_names = _read_components(options, data)
    options.get_choice("exch", ("mix",))
    for reason, names in _IGNORED_OPTIONS.items():
        options.ignore_options(names, reason)
    model = build_aslrest_model(timing, AslPhysiology(**user_values), components)
    if options.is_enabled("inctau") and "tau" not in model.parameter_names:
        raise InputError("`inctau`: expected a single `tau` for all delays, found multiple values")
    if options.is_enabled("ardoff") and components.artery:
        model = model.with_prior("fblood", prior="gaussian")
    for number in (1, 2) if components.dispersion else ():
        if (mean := options.get_number(f"disp_prior_mean_{number}")) is not None:
            model = model.with_prior(f"disp{number}", mean=mean)

    def compute_differences(series: Floats) -> Floats:
        series[:, ~voxels.gather(valid_mask)] = np.nan
        return compute_checked_differences(series, acquisition, data.label)

    def validate_priors(resolved_model: Model) -> Model:
        _check_amplitudes(resolved_model, options)
        resolved_model = validate_prior_means(resolved_model, voxels.mask)
        check_single_delay(resolved_model, timing, voxels)
        return resolved_model

    prior_options = {
        name: [f"`{option}`" for option in names if option in options]
        for name, names in _PRIOR_OPTIONS.items()
    }
    return ConfiguredModel(
        model,
        [name for name in model.parameter_names if name in included_names],
        plot_axis=("time from the start of labelling (s)", timing.times),
        preprocess_series=compute_differences,
        prior_sources={name: ", ".join(names) for name, names in prior_options.items() if names},
        validate_priors=validate_priors,
    )
