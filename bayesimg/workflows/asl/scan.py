"""Read how an ASL series was acquired: from the arguments, else from its BIDS files."""

from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.asl.acquisition import (
    PERFUSION_WEIGHTED_TYPES,
    Acquisition,
    assign_pair_indices,
    build_delay_indices,
    expand_volume_pattern,
    separate_inversion_times,
)
from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.io import asl_sidecar
from bayesimg.io.bids import Sidecar
from bayesimg.io.images import Image, open_image
from bayesimg.io.m0scan import VolumeSet
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import check_seconds, compute_slice_times
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.context import RunContext

log = get_logger(__name__)

_LABELLING_KEY = "ArterialSpinLabelingType"
_DEFAULT_SOURCE = "the default"
_DEFAULT_BOLUS = {"PCASL": 1.8, "CASL": 1.8, "PASL": 0.8}
# Pulsed labelling rarely gives a longer bolus than this.
_MAX_PULSED_BOLUS = 1.3


@dataclass(frozen=True, eq=False)
class AslScan:
    """An ASL series and its description. The sidecar may be empty."""

    image: Image
    sidecar: Sidecar
    labelling: str  # PCASL, CASL or PASL
    acquisition: Acquisition
    mask: Mask | None
    missing_ti_mask: Mask | None  # the voxels for which `tiimg` has no TIs
    has_default_types: bool  # whether neither `iaf` nor a volume list describes the volumes

    @property
    def is_bids(self) -> bool:
        """Whether the sidecar describes the labelling."""
        return _LABELLING_KEY in self.sidecar

    @property
    def weighted_volumes(self) -> VolumeSet:
        """The label, control and difference volumes."""
        return VolumeSet(
            self.image, self.sidecar, np.isin(self.acquisition.kinds, PERFUSION_WEIGHTED_TYPES)
        )

    @property
    def field_strength(self) -> float:
        """The field strength in tesla; 3 unless the sidecar states it."""
        key = "MagneticFieldStrength"
        return self.sidecar.get_number(key) if key in self.sidecar else 3.0


def _read_volume_types(arguments: AslArguments, image: Image) -> tuple[list[str], str]:
    """Return each volume's type, and the source of the types."""
    path = asl_sidecar.find_aslcontext(image.path, arguments.aslcontext)
    if path is None:
        if not arguments.delay_argument_names:
            raise InputError(
                "the delays are unknown: pass `tis` or `plds`, or give a BIDS scan, which is "
                "NAME_asl.nii.gz with NAME_asl.json and NAME_aslcontext.tsv beside it"
            )
        source = "`iaf`" if arguments.iaf else _DEFAULT_SOURCE
        return expand_volume_pattern(image.volume_count, arguments.iaf or "diff"), source
    volume_types = asl_sidecar.read_aslcontext(path, image)
    if arguments.iaf:
        pattern = iter(
            expand_volume_pattern(
                sum(volume_type in PERFUSION_WEIGHTED_TYPES for volume_type in volume_types),
                arguments.iaf,
            )
        )
        volume_types = [
            next(pattern) if volume_type in PERFUSION_WEIGHTED_TYPES else volume_type
            for volume_type in volume_types
        ]
        return volume_types, f"`iaf` and {path.name}"
    if {"label", "control", "deltam"} <= set(volume_types):
        log.info("deltam volumes are not used, as the scanner derives them from the pairs")
        volume_types = [
            "n/a" if volume_type == "deltam" else volume_type for volume_type in volume_types
        ]
    return volume_types, path.name


def _read_labelling(arguments: AslArguments, sidecar: Sidecar) -> tuple[str, str]:
    user_value = "PCASL" if arguments.casl else "PASL"
    if _LABELLING_KEY not in sidecar and arguments.casl is not None:
        return user_value, "`casl`"
    has_delays = bool(arguments.delay_argument_names)
    if _LABELLING_KEY not in sidecar and has_delays and "LabelingDuration" not in sidecar:
        return "PASL", "the default, without `casl`"
    sidecar_value = sidecar.get_choice(_LABELLING_KEY, ("PCASL", "CASL", "PASL"))
    if arguments.casl is None or arguments.casl == (sidecar_value != "PASL"):
        return sidecar_value, sidecar.describe_source(_LABELLING_KEY)
    log.warning(
        "`casl` overrides %s, which says %s", sidecar.describe_source(_LABELLING_KEY), sidecar_value
    )
    return user_value, "`casl`"


def _read_ti_image(
    source: ImageSource, image: Image, mask: Mask | None
) -> tuple[list[float], Floats, Mask]:
    """Return the TIs, each voxel's offset from them, and the voxels that have no TIs."""
    inversion_times = open_image(source, "`tiimg`", image).read_array()
    valid_mask = (np.isfinite(inversion_times) & (inversion_times > 0)).all(axis=3)
    valid_mask &= True if mask is None else mask
    if not valid_mask.any():
        raise InputError("`tiimg`: expected TIs above 0, found no such voxel in the mask")
    check_seconds("`tiimg`", inversion_times[valid_mask])
    times, valid_offsets = separate_inversion_times(inversion_times[valid_mask])
    offsets = np.full(valid_mask.shape, valid_offsets.mean())
    offsets[valid_mask] = valid_offsets
    return times.tolist(), offsets, ~valid_mask if mask is None else ~valid_mask & mask


def _read_bolus(
    arguments: AslArguments,
    sidecar: Sidecar,
    labelling: str,
    delay_indices: Integers,
    *,
    has_single_delay: bool,
) -> tuple[Floats, str]:
    """Return each volume's bolus duration. `delay_indices` index the listed delays."""
    volume_count, listed_count = len(delay_indices), int(delay_indices.max()) + 1
    if arguments.bolus:
        if len(arguments.bolus) not in (1, listed_count):
            raise InputError(
                f"`bolus`: expected one duration, or one for each of {listed_count} listed "
                f"delay(s); found {len(arguments.bolus)}"
            )
        return np.resize(arguments.bolus, listed_count)[delay_indices], "`bolus`"
    if labelling != "PASL":
        if _LABELLING_KEY in sidecar or asl_sidecar.has_labelling_duration(sidecar):
            key = "LabelingDuration"
            durations = asl_sidecar.read_timing_field(sidecar, key, "`bolus`", volume_count)
            return durations, sidecar.describe_source(key)
    elif asl_sidecar.has_bolus_cutoff(sidecar):
        return asl_sidecar.read_cutoff_bolus(sidecar, volume_count)
    elif has_single_delay and "BolusCutOffFlag" in sidecar:
        raise InputError(
            f"{sidecar.describe_source('BolusCutOffFlag')} is false, and a single TI cannot "
            "measure the bolus duration, which scales perfusion: pass an estimate as `bolus`"
        )
    log.warning(
        "the bolus duration is unknown (`bolus`), so %g s is assumed", _DEFAULT_BOLUS[labelling]
    )
    return np.full(volume_count, _DEFAULT_BOLUS[labelling]), "the default"


def _read_slice_times(
    arguments: AslArguments, sidecar: Sidecar, image: Image
) -> tuple[Floats, str]:
    if arguments.slicedt is not None:
        return compute_slice_times(
            image.grid.shape[2], arguments.slicedt, arguments.sliceband
        ), "`slicedt`"
    if arguments.sliceband:
        log.info("`sliceband` has no effect without `slicedt`")
    key = "MRAcquisitionType"
    readout = sidecar.get_choice(key, ("2D", "3D")) if key in sidecar else None
    if readout == "2D" or (readout is None and "SliceTiming" in sidecar):
        if "SliceTiming" not in sidecar:
            raise InputError(
                f"{sidecar.describe_source(key)} is 2D, but SliceTiming is missing: add it, or "
                "pass `slicedt`"
            )
        times = sidecar.get_slice_times(image.grid.shape, image.grid.header.get_dim_info()[2])
        check_seconds(sidecar.describe_source("SliceTiming"), times)
        return times, sidecar.describe_source("SliceTiming")
    if "SliceTiming" in sidecar:
        log.info("%s has no effect: the readout is 3D", sidecar.describe_source("SliceTiming"))
    header = image.grid.header
    if readout is None and header["slice_code"] and header["slice_duration"] > 0:
        raise InputError(
            f"{image.label}: its header has a slice_duration of {header['slice_duration']:g}, so "
            "the delay differs between slices: pass `slicedt` in seconds, or 0 for a 3D readout"
        )
    return np.zeros((1, 1, 1)), "all slices are read at once"


def _check_inversion_times(
    arguments: AslArguments,
    sidecar: Sidecar,
    labelling: str,
    times: Floats,
    bolus: Floats,
    source: str,
) -> None:
    """Check the TIs, which come from `source`, against the labelling and the bolus durations."""
    if labelling != "PASL" and np.any(times < bolus - 1e-4):
        raise InputError(
            f"{source}: {times.min():g} s is before the end of labelling. With `casl` a TI is "
            "the delay plus the bolus; pass delays as `plds`"
        )
    is_default = arguments.casl is None and _LABELLING_KEY not in sidecar
    if is_default and (arguments.plds or bolus.max() > _MAX_PULSED_BOLUS):
        log.warning(
            "labelling is assumed to be pulsed, but the timing suggests continuous: pass `casl`, "
            "or `casl=False`"
        )


def read_scan(arguments: AslArguments, run: RunContext) -> AslScan:
    """Open the series and describe each of its volumes."""
    image, mask = open_image(arguments.series, "`series`"), None
    if arguments.mask is not None:
        mask = open_image(arguments.mask, "`mask`", image, replaceable=True).read_mask()
    sidecar = Sidecar.from_image_path(image.path)
    volume_types, source = _read_volume_types(arguments, image)
    run.record_constant(
        "volumes",
        ", ".join(
            f"{volume_types.count(volume_type)} {volume_type}"
            for volume_type in dict.fromkeys(volume_types)
        ),
        source,
    )
    weighted = np.isin(volume_types, PERFUSION_WEIGHTED_TYPES)
    if not weighted.any():
        raise InputError(f"{source} lists no label, control or deltam volume")
    asl_sidecar.check_readout(sidecar, weighted)
    labelling = run.record_constant("labelling", *_read_labelling(arguments, sidecar))

    listed_delays, missing_ti_mask = list(arguments.tis or arguments.plds), None
    if arguments.tiimg is not None:
        listed_delays, offsets, missing_ti_mask = _read_ti_image(arguments.tiimg, image, mask)
        run.record_constant("range of TI offsets (s)", [0, offsets.max().round(6)], "`tiimg`")
    else:
        offsets, offset_source = _read_slice_times(arguments, sidecar, image)
        run.record_constant("slice times (s)", offsets.ravel().round(6), offset_source)
    if listed_delays:
        pair_indices, pair_count = assign_pair_indices(volume_types)
        order = build_delay_indices(
            pair_count, len(listed_delays), arguments.ibf or "rpt", arguments.rpts
        )
        delay_indices = order[pair_indices]
        delays = np.array(listed_delays)[delay_indices]
        delay_source = f"`{arguments.delay_argument_names[0]}`"
    elif arguments.ibf or arguments.rpts:
        raise InputError("`ibf` and `rpts` require `tis` or `plds`, found neither")
    else:
        key, argument = "PostLabelingDelay", "`tis`" if labelling == "PASL" else "`plds`"
        delays = asl_sidecar.read_timing_field(sidecar, key, argument, len(volume_types))
        delay_indices, delay_source = np.zeros(len(volume_types), int), sidecar.describe_source(key)
    check_seconds(delay_source, delays[weighted])
    run.record_constant("delays (s)", np.unique(delays[weighted]), delay_source)

    bolus, bolus_source = _read_bolus(
        arguments, sidecar, labelling, delay_indices, has_single_delay=not np.ptp(delays[weighted])
    )
    check_seconds(bolus_source, bolus[weighted], positive=True)
    run.record_constant("bolus (s)", np.unique(bolus[weighted]), bolus_source)
    continuous = labelling != "PASL"
    # For pulsed labelling, BIDS stores the TI as PostLabelingDelay, whereas `plds` omits the bolus.
    times = delays + bolus * bool(arguments.plds if listed_delays else continuous)
    _check_inversion_times(
        arguments, sidecar, labelling, times[weighted], bolus[weighted], delay_source
    )
    acquisition = Acquisition(volume_types, times, bolus, continuous, offsets)
    acquisition.build_timing()
    return AslScan(
        image, sidecar, labelling, acquisition, mask, missing_ti_mask, source == _DEFAULT_SOURCE
    )
