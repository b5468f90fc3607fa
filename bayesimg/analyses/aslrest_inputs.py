"""Validate the series, the timing and the priors that a user gives the model aslrest."""

import numpy as np

from bayesimg.analyses.asl import screening, volume_order
from bayesimg.analyses.asl.acquisition import Acquisition
from bayesimg.analyses.missing import exclude_missing_data
from bayesimg.arrays import Floats, Mask
from bayesimg.engine.forward_model.model import Model
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels, find_valid_voxels
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import UNBOUNDED_BOLUS, AslTiming, check_seconds

log = get_logger(__name__)

# Times that agree to this many seconds are equal.
TIME_TOLERANCE = 0.005
MIN_VOXELS, MAX_SAMPLE_VOXELS = 10, 20_000
# Spline resampling overshoots, so tissue fractions may exceed 1 somewhat.
MAX_FRACTION = 1.5


def compute_checked_differences(series: Floats, acquisition: Acquisition, label: str) -> Floats:
    """Return control minus label, [pair, voxel], unless `series` contradicts `acquisition`."""
    is_subtracted = "deltam" in acquisition.kinds
    if not is_subtracted:
        exclude_missing_data(series, label)
    differences = series if is_subtracted else acquisition.subtract_pairs(series)
    columns = np.flatnonzero(find_valid_voxels(differences))
    if len(columns) <= MIN_VOXELS:
        return differences
    columns = columns[:: len(columns) // MAX_SAMPLE_VOXELS + 1]
    sample, delay_indices = differences[:, columns], acquisition.build_timing().delay_indices
    if is_subtracted:
        volume_order.check_not_alternating(sample, delay_indices)
        volume_order.check_delay_order(sample, delay_indices, None)
    else:
        controls = series[np.ix_(acquisition.find_pairs()[0], columns)]
        screening.check_unsubtracted(controls)
        volume_order.check_delay_order(sample, delay_indices, controls)
        screening.check_signal_present(
            sample, screening.compute_pair_weights(sample, delay_indices)
        )
    screening.check_sign(sample, margin=5.0)
    return differences


def check_single_delay(model: Model, timing: AslTiming, voxels: Voxels) -> None:
    """Reject a single delay that precedes an unknown arrival time, and warn if that is fixed."""
    if (
        timing.delay_count > 1
        or timing.bolus[0] == UNBOUNDED_BOLUS
        or "delttiss" not in model.parameter_names
    ):
        return
    delays, arrivals = (
        voxels.gather(timing.min_identifiable_arrival),
        voxels.gather(model["delttiss"].mean),
    )
    if not np.any(is_late := arrivals > delays + TIME_TOLERANCE):
        return
    message = (
        f"the single delay (TI minus `tau`) is {delays.min():.3g} s, shorter than the arrival time "
        f"(`bat`) of {np.median(arrivals[is_late]):.3g} s, which inflates ftiss if arrival is "
        "earlier: check the delay and whether it is `ti` or `pld`"
    )
    if model["delttiss"].sd:
        raise InputError(f"{message}; omit `inferbat` if `bat` is known")
    log.warning("%s", message)


def decompose_ti_image(image: Floats, mask: Mask, label: str) -> tuple[Floats, Floats, Mask]:
    """Split inversion times [x, y, z, delay] into one time per delay and one offset per voxel.

    Also return where they are valid: inside `mask`, finite and above 0.
    """
    valid_mask = mask & (np.isfinite(image) & (image > 0)).all(axis=3)
    if not valid_mask.any():
        raise InputError(f"{label}: expected inversion times above 0, found none inside the mask")
    values = image[valid_mask].astype(float)
    check_seconds(label, values)
    offsets = values.mean(axis=1) - values.mean(axis=1).min()
    times = np.mean(values - offsets[:, None], axis=0)
    if (error := np.abs(values - offsets[:, None] - times).max()) > TIME_TOLERANCE:
        raise InputError(
            f"{label}: expected a time for each volume plus an offset for each voxel, as slice "
            f"timing gives; found residuals of up to {error:.3g} s, which are not supported"
        )
    offset_image = np.full(mask.shape, offsets.mean())
    offset_image[valid_mask] = offsets
    return times, offset_image, valid_mask


def validate_prior_means(model: Model, mask: Mask) -> Model:
    """Reject prior means in the wrong units, and exclude voxels where a T1 or bolus image is 0."""
    for parameter in model.parameters:
        name, mean = parameter.name, np.asarray(parameter.mean, float)
        values = np.broadcast_to(mean, mask.shape)[mask]
        values = values[np.isfinite(values) & (values > 0)]
        if not len(values):
            continue
        if name in ("pvgm", "pvwm") and values.max() > MAX_FRACTION:
            raise InputError(
                f"{name}: expected tissue fractions from 0 to 1, found up to {values.max():g}; "
                "divide percentages by 100"
            )
        if parameter.units != "s" or (name == "tau" and not (mean.ndim or parameter.sd)):
            continue
        # Fitted T1 maps hold huge values in a few voxels, so the median is tested.
        check_seconds(f"the prior mean of {name}", np.median(values))
        if mean.ndim and not name.startswith("delt"):
            log.info("voxels where the image of %s is not above 0 are excluded", name)
            model = model.with_prior(name, mean=np.where(mean > 0, mean, np.nan))
    return model
