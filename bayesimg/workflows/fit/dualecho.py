"""Build the model dualecho from its options and the echoes' sidecars."""

import numpy as np

from bayesimg.analyses.dualecho import build_whitened_model
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.bids import Sidecar
from bayesimg.io.designs import read_design
from bayesimg.io.events import read_events
from bayesimg.io.images import Image
from bayesimg.io.timing import read_timing
from bayesimg.models.drift import build_dct_basis
from bayesimg.models.dualecho import Experiment
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.fit.model_options import ModelOptions
from bayesimg.workflows.fit.models import ConfiguredModel

DEFAULT_COSINE_COUNT, MAX_COSINE_COUNT = 3, 20
# In seconds. It allows for an echo time that is rounded to a millisecond.
ECHO_TIME_TOLERANCE = 0.00051


def _read_echo_time(options: ModelOptions, name: str, image: Image, run: RunContext) -> float:
    """Return an echo time in seconds, from its option or else from the image's sidecar."""
    sidecar = Sidecar.from_image_path(image.path)
    sidecar_time = sidecar.get_number("EchoTime") if "EchoTime" in sidecar else None
    if name not in options and sidecar_time is not None:
        return run.record_constant(name, sidecar_time, sidecar.describe_source("EchoTime"))
    options.require_option(name, "dualecho")
    value = options.get_number(name) or 0.0
    # Echo times lie between a millisecond and a second, so the unit is unambiguous.
    seconds = value / 1000 if value >= 1 else value
    if sidecar_time is not None and abs(seconds - sidecar_time) > ECHO_TIME_TOLERANCE:
        raise InputError(
            f"`{name}` is {seconds:g} s, but {sidecar.describe_source('EchoTime')} is "
            f"{sidecar_time:g} s: omit `{name}`, or check which echo {image.label} is"
        )
    return run.record_constant(name, seconds, f"`{name}`")


def _read_task_regressors(options: ModelOptions, data: Image, run: RunContext) -> Floats:
    basis_path, events_path = options.get_text("basis"), options.get_text("events")
    if basis_path and not events_path:
        return read_design(basis_path, "`basis`", data.volume_count, data.label)
    if basis_path or not events_path:
        raise InputError("the model dualecho needs the task, as either `events` or `basis`")
    timing = read_timing(data, options.get_number("tr"), options.get_number("slice_time_ref"))
    run.record_constant("tr", timing.tr, timing.tr_source)
    run.record_constant("first_volume_time", timing.start, timing.start_source)
    conditions = read_events(events_path, "`events`", timing.duration, tr=timing.tr)
    run.record_constant("task", [condition.name for condition in conditions], "`events`")
    basis = build_canonical_basis()
    return np.hstack([basis.build_regressors(condition, timing.times) for condition in conditions])


def configure_dualecho(
    options: ModelOptions, data: Image, voxels: Voxels, run: RunContext
) -> ConfiguredModel:
    """Return the dual-echo model, with `data` as the first echo and `data2` as the second."""
    if (second_echo := options.open_image("data2", data)) is None:
        raise InputError("the model dualecho needs `data2`")
    expected = f"expected the second echo of the {data.volume_count} volumes of {data.label}"
    if second_echo.volume_count != data.volume_count:
        raise InputError(f"{second_echo.label}: {expected}, found {second_echo.volume_count}")
    series = np.vstack([data.read_series(voxels), second_echo.read_series(voxels)])
    if np.array_equal(series[: data.volume_count], series[data.volume_count :], equal_nan=True):
        raise InputError(f"{second_echo.label}: {expected}, found the same series")
    is_label = np.arange(data.volume_count) % 2 == (options.get_choice("iaf", ("tc", "ct")) == "ct")
    cosine_count = options.get_integer("drift", 0)
    cosine_count = DEFAULT_COSINE_COUNT if cosine_count is None else cosine_count
    if cosine_count > MAX_COSINE_COUNT:
        raise InputError(
            f"`drift`: expected up to {MAX_COSINE_COUNT} cosines, found {cosine_count}"
        )
    echo_times = (
        _read_echo_time(options, "te1", data, run),
        _read_echo_time(options, "te2", second_echo, run),
    )
    task = _read_task_regressors(options, data, run)
    drift = build_dct_basis(data.volume_count, cosine_count)
    experiment = Experiment(echo_times, is_label, task, drift)
    model, whitening = build_whitened_model(series, voxels, experiment)
    return ConfiguredModel(
        model,
        [name for name in model.parameter_names if not name.startswith("drift")],
        default_noise="ar",
        series=whitening.whiten(series),
        whitening=whitening,
    )
