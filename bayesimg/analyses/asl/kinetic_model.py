"""Select the kinetic model and its priors, and check that the delays determine it."""

from dataclasses import replace

import numpy as np

from bayesimg.analyses.asl.settings import Settings
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import AslComponents, AslPhysiology, AslTiming, build_aslrest_model

log = get_logger(__name__)

# In seconds; times that differ by less are equal but for rounding.
_TIME_TOLERANCE = 1e-3


def get_default_arrival_prior(timing: AslTiming) -> AslPhysiology:
    """Return the default prior on the arrival time, which is wider for several delays."""
    return AslPhysiology(
        1.3 if timing.continuous else 0.7, 1.0 if timing.delay_count > 1 else 0.316
    )


def build_model(timing: AslTiming, settings: Settings, *, corrected: bool) -> Model:
    """Return the kinetic model, with the components and spatial priors of `settings`."""
    physiology = settings.physiology or get_default_arrival_prior(timing)
    is_multi_delay = timing.delay_count > 1
    if settings.consensus:
        physiology = replace(
            physiology, t1=physiology.t1_blood, t1_white=physiology.t1_blood, outflow=0.0
        )
        physiology = (
            physiology if is_multi_delay else replace(physiology, arrival=0.0, arrival_white=0.0)
        )
    inferred = {
        "arrival": not settings.fix_arrival,
        "bolus": settings.infer_bolus,
        "t1": settings.infer_t1,
        "dispersion": settings.dispersion,
    }
    components = AslComponents(
        white=corrected,
        artery=settings.arterial and is_multi_delay,
        dispersion=settings.dispersion,
        inferred=[name for name, is_inferred in inferred.items() if is_inferred and is_multi_delay],
        fractions=settings.fractions if corrected and settings.fractions else (1.0, 1.0),
    )
    # Only the bolus's edges constrain the arterial arrival time, so its prior must be narrow.
    model = build_aslrest_model(
        timing, replace(physiology, arrival_artery_sd=min(physiology.arrival_sd, 0.316)), components
    )
    spatial_names = ["ftiss", "fwm"] if corrected else ["ftiss"] * settings.spatial
    spatial_names += ["delttiss", "deltwm", "tau"] * settings.spatial
    for parameter in model.free_parameters:
        if parameter.name in spatial_names:
            model = model.with_prior(
                parameter.name, prior="spatial", patchy=parameter.name == "delttiss"
            )
    if settings.arrival_map is not None and (is_multi_delay or not settings.consensus):
        model = model.with_prior(
            "delttiss", mean=settings.arrival_map, prior="gaussian", patchy=False
        )
    return model


def check_single_delay(model: Model, timing: AslTiming, settings: Settings, voxels: Voxels) -> None:
    """Reject a single delay at which the bolus has not fully arrived.

    Perfusion would be inversely proportional to the fraction that is only assumed to have arrived.
    """
    if timing.delay_count > 1:
        return
    delays = voxels.gather(timing.min_identifiable_arrival)
    timing_text = f"the single delay (TI minus the bolus duration) is {delays.min():.3g} s"
    arrivals = voxels.gather(model["delttiss"].mean)
    if np.any(is_late := arrivals > delays + _TIME_TOLERANCE):
        problem = (
            f"{timing_text}, shorter than the assumed arrival time of "
            f"{np.median(arrivals[is_late]):.3g} s, which inflates perfusion if arrival is earlier"
        )
        if delays.min() < -_TIME_TOLERANCE:
            raise InputError(f"{timing_text}, expected 0 or more: check the delay and `bolus`")
        if not (settings.fix_arrival or settings.arrival_map is not None):
            raise InputError(
                f"{problem}: check the delay and whether it is `tis` or `plds`; then pass "
                f"`bat={delays.min():.3g}` or less, or `wp`, or `fixbat` if `bat` is known"
            )
        log.warning("%s", problem)
    if "deltwm" in model.parameter_names and np.any(
        model["deltwm"].mean > delays + _TIME_TOLERANCE
    ):
        log.warning(
            "%s, shorter than white matter's assumed arrival time (`batwm`), which inflates its "
            "perfusion if arrival is earlier",
            timing_text,
        )


def is_arrival_unidentifiable(fit: VoxelwiseFit, timing: AslTiming) -> bool:
    """Return whether the data give only an upper bound for much of the arrival map.

    A spatial prior would hold it at that bound, and underestimate its variance.
    """
    if "delttiss" not in fit.smoothness:
        return False
    margin = fit.get_moments("delttiss")[0] - fit.voxels.gather(timing.min_identifiable_arrival)
    return bool(np.mean(margin < 0.1) > 0.4)


def remove_spatial_arrival_prior(model: Model) -> Model:
    """Return `model` with a narrow voxelwise prior on its arrival times."""
    for parameter in model.free_parameters:
        if parameter.name in ("delttiss", "deltwm"):
            model = model.with_prior(parameter.name, prior="gaussian", sd=min(parameter.sd, 0.316))
    return model
