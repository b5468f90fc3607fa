"""Read the volume order and timing of the model aslrest from its options and the sidecar."""

import numpy as np

from bayesimg.analyses.asl.acquisition import (
    VOLUME_TYPE_PATTERNS,
    Acquisition,
    BlockFormat,
    build_delay_indices,
    expand_volume_pattern,
)
from bayesimg.analyses.aslrest_inputs import TIME_TOLERANCE, decompose_ti_image
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.io.bids import Sidecar, find_inherited_files
from bayesimg.io.images import Image
from bayesimg.io.tables import read_column
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import UNBOUNDED_BOLUS, check_seconds, compute_slice_times
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.fit.model_options import ModelOptions

log = get_logger(__name__)


def _read_slice_offsets(
    options: ModelOptions, data: Image, sidecar: Sidecar, run: RunContext
) -> Floats:
    slice_interval = options.get_number("slicedt")
    slices_per_band = options.get_integer("sliceband", 0)
    is_3d = sidecar.get_strings("MRAcquisitionType") == ["3D"]
    if slice_interval is not None or is_3d or "SliceTiming" not in sidecar:
        return compute_slice_times(data.grid.shape[2], slice_interval or 0.0, slices_per_band)
    offsets = sidecar.get_slice_times(data.grid.shape, data.grid.header.get_dim_info()[2])
    run.record_constant("slice_times", offsets.ravel(), sidecar.describe_source("SliceTiming"))
    return offsets


def _read_volume_types(options: ModelOptions, data: Image) -> list[str]:
    """Return the volume types that `iaf` gives, which a BIDS aslcontext file must confirm."""
    pattern = options.get_choice("iaf", list(VOLUME_TYPE_PATTERNS))
    volume_types = expand_volume_pattern(data.volume_count, pattern)
    if data.path and data.path.name.partition(".")[0].endswith("_asl"):
        for path in find_inherited_files(data.path, "aslcontext", ".tsv")[-1:]:
            listed_types = [name.lower() for name in read_column(path, "`data`", "volume_type")]
            if listed_types != volume_types:
                raise InputError(
                    f"`iaf={pattern}` expects {data.volume_count} volumes of "
                    f"{', '.join(VOLUME_TYPE_PATTERNS[pattern])}, but {path} lists "
                    f"{len(listed_types)} of {', '.join(dict.fromkeys(listed_types))}: correct "
                    "`iaf`, or use the asl analysis"
                )
    return volume_types


def _check_sidecar(sidecar: Sidecar, acquisition: Acquisition) -> None:
    """Reject fields that the options omit from the model, and warn of those they override."""
    if sidecar.is_true("LookLocker"):
        raise InputError(
            f"{sidecar.describe_source('LookLocker')} is true: Look-Locker readout is not supported"
        )
    if (key := "ArterialSpinLabelingType") in sidecar:
        labelling = sidecar.get_choice(key, ("PASL", "CASL", "PCASL"))
        if acquisition.continuous == (labelling == "PASL"):
            advice = "omit" if acquisition.continuous else "pass"
            raise InputError(f"{sidecar.describe_source(key)} is {labelling}: {advice} `casl`")
    bolus = np.asarray(acquisition.bolus)
    if (key := "BolusCutOffDelayTime") in sidecar and np.all(bolus == UNBOUNDED_BOLUS):
        raise InputError(
            f"{sidecar.describe_source(key)} specifies a bolus cut-off: pass the bolus duration "
            "as `tau`"
        )
    delays = acquisition.times - bolus * acquisition.continuous
    for key, values in (("LabelingDuration", bolus), ("PostLabelingDelay", delays)):
        if key not in sidecar or (key == "LabelingDuration" and not acquisition.continuous):
            continue
        expected = sidecar.get_numbers(key)
        if np.abs(np.subtract.outer(values, expected)).min(axis=1).max() > TIME_TOLERANCE:
            log.warning(
                "%s is %s s, but the options give %s s, which is used",
                sidecar.describe_source(key),
                *(", ".join(f"{x:g}" for x in np.unique(v)) for v in (expected, values)),
            )


def read_acquisition(
    options: ModelOptions, data: Image, mask: Mask, run: RunContext
) -> tuple[Acquisition, Mask]:
    """Return the acquisition, and the voxels of `mask` whose timing is known."""
    is_continuous = options.is_enabled("casl")
    tis, plds = options.get_numbers("ti"), options.get_numbers("pld")
    ti_image, sidecar = options.open_image("tiimg", data), Sidecar.from_image_path(data.path)
    if sum(map(bool, (tis, plds, ti_image))) != 1:
        raise InputError(
            "aslrest needs its delays as one of `ti1`, `ti2`, ...; `pld1`, `pld2`, ...; or `tiimg`"
        )
    if ti_image:
        if options.get_number("slicedt"):
            raise InputError("`tiimg` includes the slice times: omit `slicedt`")
        options.ignore_options(["sliceband"], "`tiimg` includes the slice times")
        times, offsets, mask = decompose_ti_image(ti_image.read_array(), mask, ti_image.label)
    else:
        check_seconds("`ti`" if tis else "`pld`", times := np.array(tis or plds))
        offsets = _read_slice_offsets(options, data, sidecar, run)
    delay_count = len(times)
    if not (taus := options.get_numbers("tau")) and is_continuous:
        raise InputError("`casl` needs the labelling duration, `tau`")
    if len(taus) not in (0, 1, delay_count):
        raise InputError(
            f"expected one `tau`, or one for each of the {delay_count} delays; found {len(taus)}"
        )
    durations = np.resize(taus or UNBOUNDED_BOLUS, delay_count)
    if is_continuous or np.any(durations != UNBOUNDED_BOLUS):
        check_seconds("`tau`", durations, positive=True)
    if is_continuous and plds:
        times = times + durations

    volume_types = _read_volume_types(options, data)
    repeats = [options.get_integer(name) or 1 for name in options.list_numbered_names("rpt")]
    if len(options.get_numbers("rpt")) != len(repeats) or len(repeats) not in (0, delay_count):
        raise InputError(
            f"expected `rpt1` to `rpt{delay_count}`, one for each delay; found {len(repeats)}"
        )
    if repeats:
        options.ignore_options(["repeats"], "`rpt1`, `rpt2` and so on give the repeats")
    block_format: BlockFormat = (
        "rpt" if options.get_choice("ibf", ("tis", "rpt")) == "rpt" else "tis"
    )
    group_size = len(set(volume_types))
    delay_indices = build_delay_indices(
        data.volume_count // group_size,
        delay_count,
        block_format,
        repeats or [options.get_integer("repeats") or 1],
    ).repeat(group_size)
    acquisition = Acquisition(
        volume_types, times[delay_indices], durations[delay_indices], is_continuous, offsets
    )
    _check_sidecar(sidecar, acquisition)
    return acquisition, mask
