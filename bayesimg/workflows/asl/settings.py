"""Derive the settings of an ASL fit from the arguments and the sidecar."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from bayesimg.analyses.asl.calibration import resample_volumes
from bayesimg.analyses.asl.constants import T1_BY_FIELD_STRENGTH, find_nominal_field
from bayesimg.analyses.asl.kinetic_model import get_default_arrival_prior
from bayesimg.analyses.asl.settings import Settings
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.asl_sidecar import has_bolus_cutoff, has_vascular_crushing
from bayesimg.io.images import open_image
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import AslPhysiology, check_seconds
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.asl.scan import AslScan
from bayesimg.workflows.context import RunContext

log = get_logger(__name__)

# Failed fits leave huge values in maps of T1 and arrival time.
_MAX_MAP_SECONDS = 10.0


def resolve_seconds(
    run: RunContext, name: str, argument: str, user_value: float | None, default: float, source: str
) -> float:
    """Return a time from its `argument` or else its `default`, and record its source."""
    if user_value is not None:
        check_seconds(argument, user_value)
    return run.record_constant(
        f"{name} (s)", *((default, source) if user_value is None else (user_value, argument))
    )


def log_unused_arguments(arguments: AslArguments, names: Sequence[str], reason: str) -> None:
    """Log the `reason` that each passed argument in `names` has no effect."""
    for name in names:
        if getattr(arguments, name) is not None:
            log.info("`%s` has no effect: %s", name, reason)


def resolve_t1(
    scan: AslScan,
    run: RunContext,
    name: str,
    argument: str,
    user_value: float | None,
    tissue: Literal["blood", "grey", "white"],
) -> float:
    """Return a T1 from `argument`, else the default of `tissue` at the scan's field strength."""
    key = "MagneticFieldStrength"
    if user_value is not None:
        check_seconds(argument, user_value, positive=True)
        return run.record_constant(f"{name} (s)", user_value, argument)
    if (field := find_nominal_field(scan.field_strength)) is None:
        raise InputError(
            f"{scan.sidecar.describe_source(key)}: expected 1.5, 3 or 7 T, for which there are "
            f"default T1s; found {scan.field_strength:g}. Correct it, or pass {argument}"
        )
    source = f"the default at {field:g} T"
    if key in scan.sidecar:
        source += f", from {scan.sidecar.describe_source(key)}"
    elif scan.is_bids:
        log.warning("the sidecar lacks %s, so 3 T is assumed", key)
    return run.record_constant(f"{name} (s)", getattr(T1_BY_FIELD_STRENGTH[field], tissue), source)


def _read_time_map(source: ImageSource, argument: str, default: float, scan: AslScan) -> Floats:
    """Read a map in seconds, with `default` where it is not positive."""
    times = open_image(source, argument, scan.image).read_volume()
    valid_mask = np.isfinite(times) & (times > 0)
    check_seconds(argument, np.median(times[valid_mask]) if valid_mask.any() else 0, positive=True)
    return np.where(valid_mask, np.minimum(times, _MAX_MAP_SECONDS), default)


def _read_arrival_prior(arguments: AslArguments, scan: AslScan, run: RunContext) -> AslPhysiology:
    timing = scan.acquisition.build_timing()
    prior = get_default_arrival_prior(timing)
    if arguments.wp and timing.delay_count == 1:
        names = ("bat", "batsd", "batwm", "batim")
        log_unused_arguments(arguments, names, "the consensus formula has no arrival time")
        return prior
    if arguments.fixbat or timing.delay_count == 1:
        log_unused_arguments(arguments, ("batsd",), "the arrival time is fixed")
    elif arguments.batsd == 0:
        raise InputError("`batsd`: expected seconds above 0, found 0; use `fixbat` to fix arrival")
    prior = AslPhysiology(
        resolve_seconds(run, "prior arrival", "`bat`", arguments.bat, prior.arrival, "the default"),
        resolve_seconds(run, "its SD", "`batsd`", arguments.batsd, prior.arrival_sd, "the default"),
    )
    if arguments.batwm is None or not arguments.pvcorr:
        return prior
    check_seconds("`batwm`", arguments.batwm)
    arrival = run.record_constant("white matter prior arrival (s)", arguments.batwm, "`batwm`")
    return replace(prior, arrival_white=arrival)


def _read_physiology(arguments: AslArguments, scan: AslScan, run: RunContext) -> AslPhysiology:
    t1_blood = resolve_t1(scan, run, "blood T1", "`t1b`", arguments.t1b, "blood")
    if arguments.lambda_ is not None:
        run.record_constant("partition coefficient", arguments.lambda_, "`lambda_`")
    physiology = replace(
        _read_arrival_prior(arguments, scan, run), t1_blood=t1_blood, partition=arguments.lambda_
    )
    if not arguments.pvcorr:
        log_unused_arguments(
            arguments, ("t1wm", "batwm"), "white matter is modelled only with `pvcorr`"
        )
    if arguments.wp or arguments.exch == "simple":
        log_unused_arguments(arguments, ("t1", "t1im"), "the label decays with blood's T1")
        return replace(physiology, t1=t1_blood, t1_white=t1_blood, outflow=0.0)
    t1 = resolve_t1(scan, run, "tissue T1", "`t1`", arguments.t1, "grey")
    physiology = replace(physiology, t1=t1)
    if arguments.t1im is not None:
        physiology = replace(physiology, t1=_read_time_map(arguments.t1im, "`t1im`", t1, scan))
    if not arguments.pvcorr:
        return physiology
    t1_white = resolve_t1(scan, run, "white matter T1", "`t1wm`", arguments.t1wm, "white")
    return replace(physiology, t1_white=t1_white)


def _read_fractions(
    source: ImageSource, argument: str, arguments: AslArguments, scan: AslScan
) -> Floats:
    if not arguments.pvaligned:
        return open_image(source, argument, scan.image).read_volume()
    image, grid = open_image(source, argument), scan.image.grid
    log.info("%s is averaged into the series' voxels by its header", image.label)
    resampled = resample_volumes(image.read_volume(), image.grid, grid)
    if not np.nansum(resampled) > 0:
        raise InputError(f"{image.label} does not overlap the series: register it first")
    return np.nan_to_num(resampled)


def read_settings(arguments: AslArguments, scan: AslScan, run: RunContext) -> Settings:
    """Return the model components, priors and noise settings."""
    timing, sidecar = scan.acquisition.build_timing(), scan.sidecar
    fractions = None
    if arguments.pvgm is not None and arguments.pvwm is not None:
        grey = _read_fractions(arguments.pvgm, "`pvgm`", arguments, scan)
        fractions = grey, _read_fractions(arguments.pvwm, "`pvwm`", arguments, scan)
    if arguments.wp and timing.delay_count > 1:
        log.warning(
            "`wp`: the consensus formula expects 1 delay, found %d; tissue T1 is set to blood "
            "T1, and the arrival time is still fitted",
            timing.delay_count,
        )
    if timing.delay_count == 1:
        log.info(
            "with one delay, arrival, bolus and T1s are fixed, and there is no arterial component"
        )
    is_bolus_known = timing.continuous or has_bolus_cutoff(sidecar) or np.ptp(timing.bolus) > 0
    physiology, arrival_map = _read_physiology(arguments, scan, run), None
    if arguments.batim is not None:
        arrival_map = _read_time_map(arguments.batim, "`batim`", physiology.arrival, scan)
    return Settings(
        physiology=physiology,
        fix_arrival=arguments.fixbat,
        arrival_map=arrival_map,
        spatial=not arguments.wp if arguments.spatial is None else arguments.spatial,
        arterial=not (
            has_vascular_crushing(sidecar) if arguments.artoff is None else arguments.artoff
        ),
        infer_bolus=not (is_bolus_known if arguments.fixbolus is None else arguments.fixbolus),
        infer_t1=arguments.infert1,
        dispersion=arguments.disp == "gamma",
        consensus=arguments.wp,
        downweight=arguments.downweight is not False,
        fractions=fractions,
        correct_partial_volume=arguments.pvcorr,
        noise_sd=arguments.noisesd,
        snr=arguments.snr,
        seed=arguments.seed,
    )
