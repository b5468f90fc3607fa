"""Resting arterial spin labelling: the kinetic model of the control minus label signal.

Tissue follows the single-compartment model of Buxton et al. (1998). Arterial blood, grey and white
matter, and gamma dispersion follow Chappell et al. (2010, 2011, 2013). Times are in seconds.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import exp

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers
from bayesimg.engine.forward_model.model import (
    VAGUE_PRIOR_SD,
    Argument,
    Model,
    Parameter,
    PerVolume,
    PerVoxel,
    Term,
    amplitude,
)
from bayesimg.errors import InputError
from bayesimg.numerics.special import compute_decayed_gamma_cdf

# A longer time is assumed to have been given in milliseconds.
MAX_TIME_SECONDS = 20.0
# The bolus duration that represents an unbounded pulsed bolus.
UNBOUNDED_BOLUS = 1000.0
# The scale of the logistic edges of an undispersed bolus in an artery.
_BOLUS_EDGE_SCALE = 0.02
# The prior SD of flow, in multiples of the flow that would explain a bright voxel's whole signal.
_FLOW_PRIOR_SD = 3.0
# The minimum SD of arrival time between neighbours, which low-SNR data cannot estimate.
_ARRIVAL_ROUGHNESS = 0.08
_ARRIVAL_NAMES = {"ftiss": "delttiss", "fwm": "deltwm", "fblood": "deltblood"}


def _compute_clearance_rate(pulsed: float, t1: float, t1_blood: float, outflow: float) -> float:
    """Return the label's decay rate in tissue, relative to that in the arriving blood."""
    rate = 1.0 / max(t1, 0.01) + outflow - pulsed / max(t1_blood, 0.01)
    return rate if abs(rate) > 1e-5 else 1e-5


def _compute_blood_log_decay(
    elapsed: float, arrival: float, pulsed: float, t1_blood: float
) -> float:
    """Return the log decay in blood: up to arrival if continuous, or to readout if pulsed."""
    return -(arrival + pulsed * elapsed) / max(t1_blood, 0.01)


def compute_tissue_signal(
    time: float, offset: float, arrival: float, bolus: float, pulsed: float,
    t1: float, t1_blood: float, outflow: float, fraction: float,
) -> float:  # fmt: skip
    """Return the tissue signal per unit of flow."""
    elapsed, rate = time + offset - arrival, _compute_clearance_rate(pulsed, t1, t1_blood, outflow)
    decay = _compute_blood_log_decay(elapsed, arrival, pulsed, t1_blood)
    leading, trailing = max(elapsed, 0.0), max(elapsed - max(bolus, 0.0), 0.0)
    return 2.0 * fraction / rate * (exp(decay - rate * trailing) - exp(decay - rate * leading))


def compute_arterial_signal(
    time: float, offset: float, arrival: float, bolus: float, pulsed: float, t1_blood: float
) -> float:
    """Return the macrovascular signal per unit of arterial blood volume."""
    elapsed = time + offset - arrival
    edges = (1.0 + exp(-elapsed / _BOLUS_EDGE_SCALE)) * (
        1.0 + exp((elapsed - bolus) / _BOLUS_EDGE_SCALE)
    )
    return 2.0 * exp(_compute_blood_log_decay(elapsed, arrival, pulsed, t1_blood)) / edges


def _disperse_bolus(
    elapsed: float, bolus: float, rate: float, log_s: float, log_sp: float
) -> float:
    """Convolve a boxcar with a gamma kernel (sharpness s, time to peak p) and a decay `rate`."""
    shape, sharpness = 1.0 + min(exp(log_sp), 10.0), exp(log_s)
    leading = compute_decayed_gamma_cdf(elapsed, shape, sharpness, rate)
    return leading - compute_decayed_gamma_cdf(elapsed - max(bolus, 0.0), shape, sharpness, rate)


def compute_dispersed_tissue(
    time: float, offset: float, arrival: float, bolus: float, pulsed: float,
    t1: float, t1_blood: float, outflow: float, fraction: float, log_s: float, log_sp: float,
) -> float:  # fmt: skip
    """Return `compute_tissue_signal` for a bolus with gamma dispersion."""
    elapsed, rate = time + offset - arrival, _compute_clearance_rate(pulsed, t1, t1_blood, outflow)
    delivered = _disperse_bolus(elapsed, bolus, 0.0, log_s, log_sp)
    retained = delivered - _disperse_bolus(elapsed, bolus, rate, log_s, log_sp)
    decay = _compute_blood_log_decay(elapsed, arrival, pulsed, t1_blood)
    return 2.0 * fraction / rate * exp(decay) * retained


def compute_dispersed_arterial(
    time: float, offset: float, arrival: float, bolus: float, pulsed: float,
    t1_blood: float, log_s: float, log_sp: float,
) -> float:  # fmt: skip
    """Return `compute_arterial_signal` for a bolus with gamma dispersion."""
    elapsed = time + offset - arrival
    delivered = _disperse_bolus(elapsed, bolus, 0.0, log_s, log_sp)
    return 2.0 * exp(_compute_blood_log_decay(elapsed, arrival, pulsed, t1_blood)) * delivered


def check_seconds(
    label: str, values: ArrayLike, *, positive: bool = False, max_seconds: float = MAX_TIME_SECONDS
) -> None:
    """Reject times that are negative, NaN or above `max_seconds` (probably milliseconds)."""
    times = np.asarray(values, dtype=float)
    if not np.all(times > 0 if positive else times >= 0):
        bound = "above 0" if positive else "of 0 or more"
        raise InputError(f"{label}: expected seconds, {bound}; found {times.min():g}")
    if times.max() > max_seconds:
        raise InputError(
            f"{label}: expected seconds, found {times.max():g}, which looks like milliseconds"
        )


@dataclass(frozen=True, eq=False)
class AslTiming:
    """The labelling and readout times of each volume, in seconds."""

    times: Floats  # from the start of labelling: the TI, or the PLD plus the bolus duration
    bolus: Floats
    continuous: bool
    slice_times: ArrayLike = 0.0  # added to `times`; broadcasts to the image shape

    def __post_init__(self) -> None:
        if self.continuous or np.any(self.bolus != UNBOUNDED_BOLUS):
            check_seconds("the bolus duration", self.bolus, positive=True)
        check_seconds("the delays", self.times, positive=True)
        check_seconds("the slice times", self.slice_times)
        if np.shape(self.times) != np.shape(self.bolus):
            raise InputError(
                "expected one delay and one bolus duration per volume, found shapes "
                f"{np.shape(self.times)} and {np.shape(self.bolus)}"
            )

    @property
    def delay_indices(self) -> Integers:
        """The index of each volume's timing, which repeats share."""
        return np.unique([self.times, self.bolus], axis=1, return_inverse=True)[1].ravel()

    @property
    def min_identifiable_arrival(self) -> Floats:
        """The arrival time below which the whole bolus precedes the first readout, per slice."""
        return np.min(self.times - self.bolus) + np.asarray(self.slice_times)

    @property
    def delay_count(self) -> int:
        """The number of distinct timings."""
        return int(self.delay_indices.max()) + 1


def compute_slice_times(
    slice_count: int, slice_interval: float, slices_per_band: int | None = None
) -> Floats:
    """Return the readout delays of ascending (multiband) slices along the third axis."""
    times = slice_interval * (np.arange(slice_count) % (slices_per_band or slice_count))
    check_seconds("the slice times, from `slicedt`", times)
    if slice_interval > 0.5:
        raise InputError(
            f"`slicedt`: expected seconds, found {slice_interval:g}, which looks like milliseconds"
        )
    return times.reshape(1, 1, -1)


@dataclass(frozen=True, eq=False)
class AslPhysiology:
    """The prior means and SDs. A value of None is derived from the others (see the manual)."""

    arrival: float = 0.7
    arrival_sd: float = 0.316
    arrival_white: float | None = None
    arrival_artery: float | None = None
    arrival_artery_sd: float | None = None
    t1: ArrayLike = 1.3
    t1_white: float = 1.1
    t1_blood: float = 1.65
    partition: float | None = None
    partition_white: float = 0.82
    # The assumed flow, per second, that clears label from grey matter.
    outflow: float = 0.01

    def __post_init__(self) -> None:
        for name in (
            "arrival",
            "arrival_sd",
            "arrival_white",
            "arrival_artery",
            "arrival_artery_sd",
        ):
            check_seconds(f"the prior on {name.replace('_', ' ')}", getattr(self, name) or 0.0)
        for value in (np.asarray(self.t1).max(), self.t1_white, self.t1_blood):
            check_seconds("T1", value, positive=True)
        for value in (self.partition, self.partition_white):
            if value is not None and not 0.1 < value < 2:
                raise InputError(
                    f"expected a partition coefficient between 0.1 and 2, found {value:g}"
                )


@dataclass(frozen=True, eq=False)
class AslComponents:
    """The components of the signal. `inferred` names what is estimated besides the amplitudes.

    It may hold "arrival", "bolus", "t1" and "dispersion". `fractions` are the images of grey and
    white matter. `fixed_amplitudes` names the components, by amplitude, that are included but not
    inferred: their amplitude is fixed at 0, and their arrival time at its prior mean.
    """

    tissue: bool = True
    white: bool = False
    artery: bool = False
    dispersion: bool = False
    inferred: Collection[str] = ("arrival",)
    fractions: tuple[ArrayLike, ArrayLike] = (1.0, 1.0)
    fixed_amplitudes: Collection[str] = ()


def _compute_unit_flow_rms(timing: AslTiming, physiology: AslPhysiology) -> float:
    """Return the root mean square signal of unit flow in typical tissue."""
    tissue_constants = float(not timing.continuous), 1.3, physiology.t1_blood, 0.0, 1.0
    times = timing.times + np.asarray(timing.slice_times).mean()
    signal = [
        compute_tissue_signal(t, 0.0, physiology.arrival, b, *tissue_constants)
        for t, b in zip(times, timing.bolus, strict=True)
    ]
    return float(np.sqrt(np.mean(np.square(signal))))


def _build_parameters(
    timing: AslTiming, physiology: AslPhysiology, components: AslComponents
) -> list[Parameter]:
    def make_parameter(
        group: str, name: str, mean: ArrayLike, sd: float, units: str = "s"
    ) -> Parameter:
        roughness = _ARRIVAL_ROUGHNESS if group == "arrival" else 0.0
        return Parameter(
            name, mean, sd if group in components.inferred else 0.0, units, roughness=roughness
        )

    white_arrival = (
        physiology.arrival + 0.3 if physiology.arrival_white is None else physiology.arrival_white
    )
    arterial_arrival = (
        max(physiology.arrival - 0.3, 0.0)
        if physiology.arrival_artery is None
        else physiology.arrival_artery
    )
    arterial_sd = (
        physiology.arrival_sd
        if physiology.arrival_artery_sd is None
        else physiology.arrival_artery_sd
    )
    has_single_bolus = np.ptp(timing.bolus) == 0
    if "bolus" in components.inferred and not (
        has_single_bolus and timing.bolus[0] != UNBOUNDED_BOLUS
    ):
        raise InputError(
            "inferring the bolus duration requires one bounded prior value for all delays, found "
            f"{np.min(timing.bolus):g} to {np.max(timing.bolus):g} s"
        )
    # Under a flat prior, an arrival after the last delay could explain any data by an unbounded
    # flow.
    unit_rms = _compute_unit_flow_rms(timing, physiology)
    flow_sd = (
        _FLOW_PRIOR_SD / max(unit_rms, 0.02) if "arrival" in components.inferred else VAGUE_PRIOR_SD
    )
    if components.tissue and unit_rms == 0:
        raise InputError(
            f"the prior arrival time ({physiology.arrival:g} s) is after the last inversion time "
            f"({timing.times.max():g} s): check the delays and `bat`"
        )
    # An undispersed bolus is either present at a delay or not, so its likelihood is piecewise flat.
    is_undispersed = not components.dispersion
    table = [
        (components.tissue, amplitude("ftiss", flow_sd)),
        (components.white, amplitude("fwm", flow_sd)),
        # The prior SD prevents huge blood volumes where the delays barely sample the arterial
        # bolus.
        (components.artery, replace(amplitude("fblood", sd=10.0, prior="ard"), rare=True)),
        (
            components.tissue,
            make_parameter("arrival", "delttiss", physiology.arrival, physiology.arrival_sd),
        ),
        (
            components.white,
            make_parameter("arrival", "deltwm", white_arrival, physiology.arrival_sd),
        ),
        (
            components.artery,
            replace(
                make_parameter("arrival", "deltblood", arterial_arrival, arterial_sd),
                rugged=is_undispersed,
            ),
        ),
        (has_single_bolus, make_parameter("bolus", "tau", float(timing.bolus[0]), 0.316)),
        (components.tissue, make_parameter("t1", "T_1", physiology.t1, 0.1)),
        (components.white, make_parameter("t1", "T_1wm", physiology.t1_white, 0.1)),
        (True, make_parameter("t1", "T_1b", physiology.t1_blood, 0.1)),
        (components.tissue, Parameter("pvgm", components.fractions[0], 0.0)),
        (components.white, Parameter("pvwm", components.fractions[1], 0.0)),
        (components.dispersion, make_parameter("dispersion", "disp1", 2.0, 0.316, "log(1/s)")),
        (components.dispersion, make_parameter("dispersion", "disp2", -0.3, 0.316, "")),
    ]
    fixed_names = {
        *components.fixed_amplitudes,
        *(_ARRIVAL_NAMES[n] for n in components.fixed_amplitudes),
    }
    return [
        replace(parameter, sd=0.0, prior="gaussian") if parameter.name in fixed_names else parameter
        for included, parameter in table
        if included
    ]


def build_aslrest_model(
    timing: AslTiming, physiology: AslPhysiology, components: AslComponents
) -> Model:
    """Build the model. `ftiss` is flow per second, times arterial M0 and the efficiency."""
    parameters = _build_parameters(timing, physiology, components)
    shared: dict[str, Argument] = {
        "time": PerVolume(timing.times),
        "offset": PerVoxel(timing.slice_times),
        "bolus": "tau" if np.ptp(timing.bolus) == 0 else PerVolume(timing.bolus),
        "pulsed": float(not timing.continuous),
        "t1_blood": "T_1b",
    }
    if components.dispersion:
        shared |= {"log_s": "disp1", "log_sp": "disp2"}
    tissue_function, arterial_function = (
        (compute_dispersed_tissue, compute_dispersed_arterial)
        if components.dispersion
        else (compute_tissue_signal, compute_arterial_signal)
    )

    def make_tissue_term(flow: str, arrival: str, t1: str, fraction: str, outflow: float) -> Term:
        arguments: dict[str, Argument] = {
            "arrival": arrival,
            "t1": t1,
            "fraction": fraction,
            "outflow": outflow,
        }
        return Term(tissue_function, shared | arguments, flow)

    terms = []
    if components.tissue:
        partition = physiology.partition or (0.98 if components.white else 0.9)
        terms.append(
            make_tissue_term("ftiss", "delttiss", "T_1", "pvgm", physiology.outflow / partition)
        )
    if components.white:
        outflow = 0.3 * physiology.outflow / physiology.partition_white
        terms.append(make_tissue_term("fwm", "deltwm", "T_1wm", "pvwm", outflow))
    if components.artery:
        terms.append(Term(arterial_function, shared | {"arrival": "deltblood"}, "fblood"))
    return Model(parameters, terms)
