"""Read the model, data and settings in one of SPM12's DCM.mat files."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from bayesimg.analyses.dcm.fit import SPM_RANGE, Session, Settings
from bayesimg.analyses.dcm.study import DcmTask
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.matlab import MatlabStruct, read_struct
from bayesimg.io.spm_priors import ParameterLayout, read_noise_prior, read_prior, select_value
from bayesimg.logs import get_logger
from bayesimg.models.balloon import ECHO_TIME
from bayesimg.models.network import Network, Stimulus

log = get_logger(__name__)

_DEFAULT_DELAY = 1.0  # seconds
_DEFAULT_MAX_ITERATIONS = 128
_UNSUPPORTED_OPTIONS = ("nonlinear", "two_state", "stochastic", "induced", "endogenous")
_USED_OPTIONS = (
    *("analysis", "centre", "decay", "hidden", "precision", "pE", "pC", "hE", "hC", "P"),
    *("maxnodes", "nmax", "maxit", "nN"),
)
# These concern only SPM's display, or kinds of model that are rejected.
_IRRELEVANT_OPTIONS = ("nograph", "noprint", "backwards", "order")
_MODEL_FUNCTIONS = {"IS": "spm_int", "f": "spm_fx_fmri", "g": "spm_gx_fmri"}
_SUPPORTED_MODELS = "only deterministic, bilinear models with one state per region can be fitted"


def _check_model_kind(dcm: MatlabStruct) -> None:
    options, model = dcm.get_struct("options"), dcm.get_struct("M")
    for name in _UNSUPPORTED_OPTIONS:
        if options.get_array(name).any():
            raise InputError(f"DCM.options.{name} is set, but {_SUPPORTED_MODELS}")
    if dcm.get_array("d").any():
        raise InputError(f"DCM.d makes the model nonlinear, but {_SUPPORTED_MODELS}")
    if "analysis" in options and str(options.fields["analysis"]).lower() != "time":
        raise InputError(
            f"DCM.options.analysis is {options.fields['analysis']}, but only fMRI time series can "
            "be fitted"
        )
    for name, function in _MODEL_FUNCTIONS.items():
        # A function handle loads as a structure that contains the function's name.
        if name in model and not re.search(rf"\b{function}\b", str(model.fields[name])):
            raise InputError(f"DCM.M.{name}: expected {function}, since {_SUPPORTED_MODELS}")
    if "FS" in model:
        raise InputError("DCM.M.FS selects features of the data, which is not supported")
    if model.get_array("x").any():
        raise InputError(
            "DCM.M.x: expected initial states of 0, found magnitudes up to "
            f"{np.abs(model.get_array('x')).max():g}"
        )
    for name in options.fields:
        if name in _IRRELEVANT_OPTIONS:
            log.info("DCM.options.%s has no effect on this kind of model", name)
        elif name not in (*_USED_OPTIONS, *_UNSUPPORTED_OPTIONS):
            log.warning("DCM.options.%s is not an option of SPM12's DCM, and has no effect", name)


def _check_precision_components(response: MatlabStruct, scan_count: int, region_count: int) -> None:
    """Require Y.Q to be SPM's default: white noise with one precision for each region."""
    if "Q" not in response:
        return
    stored = response.fields["Q"]
    is_cell_array = isinstance(stored, np.ndarray) and stored.dtype == object
    components = list(stored.flat) if is_cell_array else [stored]
    expected = [
        scipy.sparse.diags_array(row) for row in np.repeat(np.eye(region_count), scan_count, axis=1)
    ]
    if len(components) != region_count or any(
        np.shape(actual) != default.shape or (scipy.sparse.csr_array(actual) != default).nnz
        for actual, default in zip(components, expected, strict=True)
    ):
        raise InputError(
            "DCM.Y.Q: expected SPM's default of one white precision component for each region; "
            "for autocorrelated noise, remove it and pass `noise=ar`"
        )


def _read_names(parent: MatlabStruct, count: int, kind: str) -> tuple[str, ...]:
    names = tuple(str(name).strip() for name in np.ravel(parent.fields.get("name", [])))
    is_unique = len(set(names)) == len(names) == count
    return names if is_unique else tuple(f"{kind}{index + 1}" for index in range(count))


def _read_acquisition_field(
    dcm: MatlabStruct, name: str, shape: tuple[int, ...], default: float
) -> Any:
    candidates = {
        f"{parent.name}.{name}": parent.get_array(name, shape, broadcast=True)
        for parent in (dcm, dcm.get_struct("M"))
        if name in parent
    }
    if not candidates:
        log.info("DCM.%s is absent, so it takes SPM's default of %g s", name, default)
    return select_value(candidates, np.full(shape, default))


def _read_series(dcm: MatlabStruct) -> Floats:
    """Return [scan, region] in its original units, which SPM's estimation overwrites."""
    response = dcm.get_struct("Y")
    series, scale = response.get_matrix("y"), response.get_number("scale", 1.0)
    for name, count in zip("vn", series.shape, strict=True):
        if (declared_count := dcm.get_count(name, count)) != count:
            raise InputError(
                f"DCM.{name} is {declared_count}, but DCM.Y.y has shape {series.shape}"
            )
    is_scaled = 0 < scale < 1 and np.isclose(np.ptp(series), SPM_RANGE)
    return series / scale if is_scaled else series


def _read_hidden_regions(options: MatlabStruct, region_count: int) -> tuple[int, ...]:
    numbers = np.unique(options.get_array("hidden"))
    if len(numbers) == region_count or not np.isin(numbers, 1 + np.arange(region_count)).all():
        raise InputError(
            f"DCM.options.hidden: expected some of the region numbers 1 to {region_count}, found "
            f"{numbers.tolist()}"
        )
    return tuple(int(number) - 1 for number in numbers)


def _read_session(dcm: MatlabStruct, echo_time: float | None) -> Session:
    options, response, inputs = map(dcm.get_struct, ("options", "Y", "U"))
    series, drive = _read_series(dcm), inputs.get_matrix("u")
    scan_count, region_count = series.shape
    _check_precision_components(response, scan_count, region_count)
    if options.get_number("centre", 0):
        drive = drive - drive.mean(axis=0)
    if not drive.any():
        raise InputError(f"DCM.U.u is 0 throughout, as in a stochastic model; {_SUPPORTED_MODELS}")
    step, tr = inputs.get_number("dt"), response.get_number("dt")
    if not (step > 0 and abs(len(drive) * step - scan_count * tr) < tr / 2):
        raise InputError(
            f"the inputs last {len(drive) * step:g} s at DCM.U.dt, but the {scan_count} scans "
            f"last {scan_count * tr:g} s at DCM.Y.dt"
        )
    delays = _read_acquisition_field(dcm, "delays", (region_count,), _DEFAULT_DELAY)
    if not np.all((delays >= 0) & (delays <= (max_delay := max(2 * tr, _DEFAULT_DELAY)))):
        raise InputError(f"DCM.delays: expected 0 to {max_delay:g} s, found {delays.tolist()}")
    offsets = step * (np.maximum(np.floor(delays / step + 0.5), 1) - 1)
    confounds = response.get_matrix("X0") if "X0" in response else np.ones((scan_count, 1))
    if len(confounds) != scan_count:
        raise InputError(f"DCM.Y.X0: expected {scan_count} rows, found {len(confounds)}")
    if echo_time is None:
        echo_time = float(_read_acquisition_field(dcm, "TE", (), ECHO_TIME))
    return Session(
        series,
        Stimulus.from_bins(drive, step),
        tr * np.arange(scan_count)[:, None] + offsets,
        confounds,
        echo_time,
        _read_hidden_regions(options, region_count),
    )


def _read_task(dcm: MatlabStruct, echo_time: float | None) -> DcmTask:
    _check_model_kind(dcm)
    session, options = _read_session(dcm, echo_time), dcm.get_struct("options")
    region_count, input_count = session.series.shape[1], session.stimulus.levels.shape[1]
    network = Network.from_masks(
        _read_names(dcm.get_struct("Y"), region_count, "region"),
        _read_names(dcm.get_struct("U"), input_count, "input"),
        *(
            np.ones(shape, bool)
            for shape in (
                (region_count, region_count),
                (input_count, region_count, region_count),
                (region_count, input_count),
            )
        ),
    )
    layout = ParameterLayout(dcm, network)
    network = read_prior(dcm, network, layout, session.remove_confounds())
    if (
        "C" not in network.parameter_fields
        and not network.unpack_parameters(network.prior_mean).C.any()
    ):
        raise InputError(f"DCM.c drives no region, as in a stochastic model; {_SUPPORTED_MODELS}")
    settings = Settings(
        read_noise_prior(dcm, region_count, session.hidden), start=layout.read_vector("P")
    )
    limit = options.get_count("maxit", options.get_count("nN", _DEFAULT_MAX_ITERATIONS))
    # SPM writes its default into every estimated model, so that value is not the user's choice.
    for value in (limit, dcm.get_struct("M").get_count("Nmax", _DEFAULT_MAX_ITERATIONS)):
        if value != _DEFAULT_MAX_ITERATIONS:
            settings = replace(settings, max_iterations=value)
    return network, session, settings


def read_spm_dcm(path: Path, echo_time: float | None = None) -> DcmTask:
    """Read a specified or estimated model. `echo_time` replaces DCM.TE."""
    try:
        return _read_task(read_struct(path, "DCM"), echo_time)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
