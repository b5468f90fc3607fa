"""Assemble the calibration of an ASL series: from the arguments, else from BIDS."""

import math
import re
from dataclasses import replace

import numpy as np

from bayesimg.analyses.asl import constants
from bayesimg.analyses.asl.calibration import Calibration, Reference, resample_volumes
from bayesimg.analyses.asl.m0_volumes import select_m0_volumes
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io import m0scan
from bayesimg.io.asl_sidecar import check_readout, read_efficiency
from bayesimg.io.bids import Sidecar
from bayesimg.io.images import find_images, open_image
from bayesimg.io.m0scan import VolumeSet
from bayesimg.logs import get_logger
from bayesimg.models.aslrest import check_seconds
from bayesimg.workflows.asl.arguments import AslArguments
from bayesimg.workflows.asl.scan import AslScan
from bayesimg.workflows.asl.settings import log_unused_arguments, resolve_seconds, resolve_t1
from bayesimg.workflows.context import RunContext

log = get_logger(__name__)

_REFERENCE_ARGUMENTS = ("csf", "tissref", "t1csf", "t2csf", "t2bl", "te")
# Over a longer interval, the uncertainty of tissue T2 would change M0 by more than about 3%.
_MAX_ECHO_TIME_DIFFERENCE_MS = 5.0


def _read_m0_type(scan: AslScan) -> str:
    sidecar, is_included = scan.sidecar, "m0scan" in scan.acquisition.kinds
    if "M0Type" not in sidecar:
        if is_included or "M0Estimate" in sidecar:
            return "Included" if is_included else "Estimate"
        is_separate = scan.is_bids and m0scan.find_m0scans(scan.image.path, sidecar)
        return "Separate" if is_separate else "Absent"
    m0_type = sidecar.get_choice("M0Type", ("Separate", "Included", "Estimate", "Absent"))
    if m0_type == "Included" and not is_included:
        raise InputError(
            f"{sidecar.describe_source('M0Type')} is Included, but no volume is listed as m0scan: "
            "list the volume types with `aslcontext`, or pass M0 with `calib`"
        )
    if m0_type == "Absent" and is_included:
        raise InputError(
            f"{sidecar.describe_source('M0Type')} is Absent, but a volume is listed as m0scan"
        )
    return m0_type


def _open_separate_m0(arguments: AslArguments, scan: AslScan, run: RunContext) -> VolumeSet:
    if arguments.calib is not None:
        image = open_image(arguments.calib, "`calib`")
    else:
        paths = m0scan.find_m0scans(scan.image.path, scan.sidecar)
        if len(paths) != 1:
            raise InputError(
                f"M0Type is Separate: expected one m0scan image for {scan.image.path}, beside it "
                f"or in fmap/; found {', '.join(path.name for path in paths) or 'none'}. Name it "
                "with `calib`"
            )
        image = open_image(paths[0], "the M0 scan")
    source = "the BIDS m0scan" if arguments.calib is None else "`calib`"
    run.record_constant("M0", str(image.path or "an image in memory"), source)
    m0 = VolumeSet(image, Sidecar.from_image_path(image.path), np.ones(image.volume_count, bool))
    check_readout(m0.sidecar, m0.selected)
    if not arguments.corrects_distortion:
        m0scan.warn_if_distortions_differ(scan.sidecar, m0.sidecar)
    return m0


def find_m0(arguments: AslArguments, scan: AslScan, run: RunContext) -> VolumeSet | float | None:
    """Return the volumes of an M0 image, the M0 of blood, or None if there is no M0."""
    sidecar, volume_types = scan.sidecar, scan.acquisition.kinds
    if arguments.m0 is not None:
        return run.record_constant("M0 of blood", arguments.m0, "`m0`")
    calib = arguments.calib
    if isinstance(calib, str) and re.fullmatch(r"[\d.]+", calib) and not find_images(calib):
        raise InputError(
            f"`calib` takes an image; pass the number {calib}, which must be arterial blood's "
            "M0, as `m0`"
        )
    match _read_m0_type(scan) if calib is None else "Separate":
        case "Separate":
            return _open_separate_m0(arguments, scan, run)
        case "Estimate":
            key = "M0Estimate"
            return run.record_constant(
                "M0 of blood", sidecar.get_number(key), sidecar.describe_source(key)
            )
        case "Included":
            selected = np.equal(volume_types, "m0scan")
            indices = np.flatnonzero(selected).tolist()
            run.record_constant("M0", f"volume(s) {indices} of the series", "the volume list")
            return VolumeSet(scan.image, sidecar, selected)
    key = "BackgroundSuppression"
    if "control" not in volume_types or key not in sidecar or sidecar.is_true(key):
        log.warning(
            "there is no M0 (`calib` or `m0`)%s, so perfusion is in the scanner's units",
            f", and with M0Type Absent it requires controls with {key} false"
            * ("M0Type" in sidecar),
        )
        return None
    run.record_constant(
        "M0", "the mean control image", f"M0Type Absent and {sidecar.describe_source(key)}"
    )
    if not scan.acquisition.continuous:
        log.warning(
            "with M0Type Absent, M0 is the mean control image; if the sequence presaturates the "
            "slices, pass its TI as `tr`"
        )
    return VolumeSet(scan.image, sidecar, np.equal(volume_types, "control"))


def _read_m0_volumes(
    arguments: AslArguments, scan: AslScan, m0: VolumeSet, data: Floats, run: RunContext
) -> tuple[Floats, Floats]:
    """Return the M0 volumes to average, and their repetition times.

    They are on the series' grid, unless a correction is to resample them.
    """
    if arguments.tr is None:
        times, source = m0scan.read_repetition_times(m0)
    else:
        times, source = np.full(m0.selected.sum(), arguments.tr), "`tr`"
    check_seconds(source, times, positive=True, max_seconds=100)
    run.record_constant("M0 repetition time (s)", np.unique(times), source)
    is_separate = m0.image is not scan.image
    volumes = m0.image.read_array() if is_separate else data[..., m0.selected]
    label = m0.image.label if is_separate else f"M0 within {m0.image.label}"
    retained = select_m0_volumes(volumes, times, label, trust_order=arguments.calib is not None)
    volumes, grid = volumes[..., retained], scan.image.grid
    if not (arguments.resamples_series or grid.matches(m0.image.grid)):
        log.info("M0 is resampled by its header, without registration, from %s", m0.image.grid)
        volumes = resample_volumes(volumes, m0.image.grid, grid)
    return volumes, times[retained]


def _read_reference(arguments: AslArguments, scan: AslScan, run: RunContext) -> Reference | None:
    default_method = "voxel" if arguments.csf is None or arguments.wp else "single"
    if (arguments.cmethod or default_method) == "voxel":
        log_unused_arguments(arguments, _REFERENCE_ARGUMENTS, "calibration is voxelwise")
        return None
    if arguments.csf is not None:
        mask = open_image(arguments.csf, "`csf`", scan.image).read_mask()
    elif arguments.has_structural:
        mask = np.zeros(scan.image.grid.shape, bool)  # filled after the registration
    else:
        raise InputError(
            "`cmethod=single` requires `csf`, the mask of the reference region, or `struct`"
        )
    log_unused_arguments(arguments, ("t1t", "edgecorr"), "calibration is by a reference region")
    name = arguments.tissref or "csf"
    tissue, default_source = constants.REFERENCE_TISSUES[name], "the default at 3 T"

    def resolve_milliseconds(
        quantity: str, argument: str, user_value: float | None, default: float, source: str
    ) -> float:
        if user_value is None:
            return run.record_constant(f"{quantity} (ms)", default, source)
        if not (user_value >= 1 or (user_value == 0 and argument == "`te`")):
            raise InputError(f"{argument}: expected milliseconds, found {user_value:g}")
        return run.record_constant(f"{quantity} (ms)", user_value, argument)

    sidecar_time = scan.weighted_volumes.read_echo_time() if arguments.te is None else None
    source = "the default" if sidecar_time is None else scan.sidecar.describe_source("EchoTime")
    echo_time = resolve_milliseconds("echo time", "`te`", arguments.te, sidecar_time or 0.0, source)
    required = {"`t1csf`": arguments.t1csf} if name != "csf" else {}
    required |= {"`t2csf`": arguments.t2csf, "`t2bl`": arguments.t2bl} if echo_time else {}
    missing = [argument for argument, value in required.items() if value is None]
    if missing and constants.find_nominal_field(scan.field_strength) != 3:
        raise InputError(
            f"{scan.sidecar.describe_source('MagneticFieldStrength')} is {scan.field_strength:g}, "
            f"but the reference region's defaults are for 3 T: pass {' and '.join(missing)}"
        )
    t2, t2_blood = tissue.t2, constants.BLOOD_T2
    if arguments.t2star:
        t2, t2_blood = tissue.t2_star, constants.BLOOD_T2_STAR
    return Reference(
        mask=mask,
        t1=resolve_seconds(
            run, "reference T1", "`t1csf`", arguments.t1csf, tissue.t1, default_source
        ),
        partition=run.record_constant(
            "reference partition coefficient", tissue.partition, f"the default for {name}"
        ),
        echo_time=echo_time,
        t2=resolve_milliseconds("reference T2", "`t2csf`", arguments.t2csf, t2, default_source),
        t2_blood=resolve_milliseconds(
            "blood T2", "`t2bl`", arguments.t2bl, t2_blood, default_source
        ),
    )


def _resolve_gain(
    arguments: AslArguments,
    scan: AslScan,
    m0: VolumeSet,
    reference: Reference | None,
    run: RunContext,
) -> float:
    """Return the series' gain relative to M0: `cgain`, else what the sidecars imply."""
    if arguments.cgain is not None:
        return run.record_constant("gain", arguments.cgain, "`cgain`")
    series = scan.weighted_volumes
    if "deltam" in scan.acquisition.kinds:
        m0scan.check_difference_scaling(scan.sidecar)
    factors = m0scan.compute_gain(series, m0)
    if series.read_field("EchoTime") != m0.read_field("EchoTime"):
        series_time, m0_time = series.read_echo_time(), m0.read_echo_time()
        if series_time is not None and m0_time is not None:
            if not reference and abs(m0_time - series_time) > _MAX_ECHO_TIME_DIFFERENCE_MS:
                raise InputError(
                    f"{m0.sidecar.describe_source('EchoTime')}: expected M0's within "
                    f"{_MAX_ECHO_TIME_DIFFERENCE_MS:g} ms of the series' {series_time:g} ms, found "
                    f"{m0_time:g} ms: pass exp((M0's - the series') / tissue T2) as `cgain`"
                )
            grey = constants.REFERENCE_TISSUES["gm"]
            # A 2D ASL readout is gradient-echo EPI, and a 3D one is a spin-echo train.
            t2 = grey.t2_star if arguments.t2star or series.is_2d else grey.t2
            t2 = reference.t2 if reference else t2
            factors["EchoTime"] = math.exp((m0_time - series_time) / t2)
    if not factors:
        return 1.0
    source = ", ".join(f"{factor:.4g} from {key}" for key, factor in factors.items())
    return run.record_constant("gain", math.prod(factors.values()), source)


def read_calibration(
    arguments: AslArguments,
    scan: AslScan,
    m0: VolumeSet | float | None,
    data: Floats,
    run: RunContext,
) -> Calibration | None:
    """Return the calibration by `m0`, from `find_m0`, or None where the scan has no M0."""
    if not isinstance(m0, VolumeSet):
        if arguments.csf is not None:
            raise InputError("`csf` needs an M0 image (`calib`), found none")
        image_arguments = (
            "tr",
            "cgain",
            "t1t",
            "cmethod",
            "edgecorr",
            "t2star",
            *_REFERENCE_ARGUMENTS,
        )
        log_unused_arguments(arguments, image_arguments, "there is no M0 image")
    if m0 is None:
        log_unused_arguments(arguments, ("alpha",), "there is no M0")
        return None
    efficiency, source = (
        read_efficiency(scan.sidecar, scan.labelling)
        if arguments.alpha is None
        else (arguments.alpha, "`alpha`")
    )
    run.record_constant("labelling efficiency", efficiency, source)
    if not isinstance(m0, VolumeSet):
        return Calibration(m0, efficiency)

    reference = _read_reference(arguments, scan, run)
    gain = _resolve_gain(arguments, scan, m0, reference, run)
    volumes, repetition_times = _read_m0_volumes(arguments, scan, m0, data, run)
    calibration = Calibration(volumes, efficiency, repetition_times, gain=gain, reference=reference)
    if angle := m0.read_excitation_angle():
        source = m0.sidecar.describe_source("FlipAngle")
        calibration = replace(
            calibration, flip_angle=run.record_constant("M0 flip angle", angle, source)
        )
    if reference:
        return calibration
    partition, source = (
        (constants.PARTITION, "the consensus value")
        if arguments.lambda_ is None
        else (arguments.lambda_, "`lambda_`")
    )
    calibration = replace(
        calibration,
        t1=resolve_t1(scan, run, "M0's tissue T1", "`t1t`", arguments.t1t, "grey"),
        partition=run.record_constant("partition coefficient", partition, source),
        correct_edges=arguments.edgecorr is not False,
    )
    if arguments.pvcorr:
        t1_white = resolve_t1(scan, run, "white matter T1", "`t1wm`", arguments.t1wm, "white")
        calibration = replace(calibration, t1_white=t1_white)
    return calibration
