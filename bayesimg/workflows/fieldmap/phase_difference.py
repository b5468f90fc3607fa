"""`run_fieldmap_prepare`: compute a field from a phase difference, or from two phase images."""

import numpy as np

from bayesimg.analyses.distortion.phase_difference import find_field_mask, measure_field
from bayesimg.analyses.distortion.phase_units import convert_to_radians, validate_echo_time
from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.readouts import read_echo_time
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fieldmap.arguments import FieldmapPrepareArguments
from bayesimg.workflows.fieldmap.report import build_field_panels, summarise_field
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.scan_inputs import read_magnitude

log = get_logger(__name__)


def _build_output_layout(arguments: FieldmapPrepareArguments) -> OutputLayout:
    sd_path = arguments.out and f"{strip_image_extension(arguments.out)}_sd"
    destinations = {"fieldmap": arguments.out, "fieldmap_sd": sd_path}
    return OutputLayout("fieldmap", log_name="", destinations=destinations)


def _resolve_delta_te(
    arguments: FieldmapPrepareArguments, phase: Image, phase2: Image | None, run: RunContext
) -> float:
    """Return the second echo time less the first, in seconds."""
    if phase2:
        first, second = read_echo_time(phase), read_echo_time(phase2)
    else:
        first, second = read_echo_time(phase, "EchoTime1"), read_echo_time(phase, "EchoTime2")
    from_sidecar = round(second - first, 12) if first and second else None
    if arguments.delta_te is not None:
        seconds, source = arguments.delta_te / 1000, "`delta_te`"
    elif from_sidecar is not None:
        seconds, source = from_sidecar, "the sidecars"
    else:
        keys = "EchoTime in each sidecar" if phase2 else "a sidecar with EchoTime1 and EchoTime2"
        raise InputError(
            f"the echo times of {phase.label} are unknown: expected `delta_te`, or {keys}"
        )
    if not (arguments.nocheck and 0 < abs(seconds) < np.inf):
        validate_echo_time(abs(seconds), f"the echo time difference from {source}", in_ms=True)
    if from_sidecar is not None and not np.isclose(seconds, from_sidecar, rtol=0.01):
        log.warning(
            "`delta_te` is %g ms, which is used, but the sidecars give %g ms",
            1000 * seconds,
            1000 * from_sidecar,
        )
    return run.record_constant("echo time difference in s", seconds, source)


@define_workflow(FieldmapPrepareArguments, _build_output_layout, positional_count=2)
def run_fieldmap_prepare(arguments: FieldmapPrepareArguments, run: RunContext) -> WorkflowResult:
    """Compute the off-resonance field and its SD from the phase of two gradient echoes.

    Returns
    -------
    WorkflowResult
        The maps "fieldmap" and "fieldmap_sd", in rad/s, and "mask".
    """
    phase = open_image(arguments.phase, "`phase`")
    phase2 = None if arguments.phase2 is None else open_image(arguments.phase2, "`phase2`", phase)
    magnitude_image, grid = open_image(arguments.magnitude, "`magnitude`", phase), phase.grid
    delta_te = _resolve_delta_te(arguments, phase, phase2, run)
    run.outputs.check_names(["fieldmap", "fieldmap_sd", "mask"])
    first, *second = (
        convert_to_radians(image.read_volume(), image.label, check=not arguments.nocheck)
        for image in filter(None, (phase, phase2))
    )
    difference = second[0] - first if second else first
    magnitude = read_magnitude(magnitude_image).mean(axis=3)
    if arguments.mask is None:
        mask = find_field_mask(magnitude, grid.spacing)
    else:
        mask = open_image(arguments.mask, "`mask`", phase).read_mask() & (magnitude > 0)
    mask &= np.isfinite(difference)
    if not (mask.any() and np.ptp(difference[mask])):
        raise InputError(f"{phase.label}: expected a phase difference that varies in the mask")
    measured = measure_field(difference, magnitude, mask, grid.spacing, delta_te)
    log.info("subtracted the median field, %.2f Hz", measured.median / (2 * np.pi))
    for name, array in (("fieldmap", measured.field), ("fieldmap_sd", measured.sd), ("mask", mask)):
        run.outputs.add_image(name, array, grid)
    field_hz, sd_hz = measured.field / (2 * np.pi), measured.sd / (2 * np.pi)
    run.add_summary(findings := summarise_field(field_hz, sd_hz, mask))
    panels = build_field_panels(field_hz, sd_hz, mask, grid)
    return run.finish(ReportContents("Field from phase", findings=findings, slices=panels))
