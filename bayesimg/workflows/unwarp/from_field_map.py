"""`run_unwarp`: correct or apply the distortion that a field map describes."""

from collections.abc import Callable

import numpy as np

from bayesimg.analyses.distortion.correction import Distorter, Unwarper, compute_modulation
from bayesimg.analyses.distortion.encoding import compute_shift_map
from bayesimg.analyses.distortion.polarity import check_sign
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.readouts import read_echo_spacing
from bayesimg.report.contents import ReportContents
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.distortion_inputs import resolve_encoding, validate_shifts
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.scan_inputs import map_volumes, replace_non_finite, validate_scan
from bayesimg.workflows.unwarp.arguments import UnwarpArguments
from bayesimg.workflows.unwarp.field_input import (
    open_field_image,
    read_field,
    resample_field,
    resolve_times,
)
from bayesimg.workflows.unwarp.report import (
    build_shift_panel,
    summarise_shifts,
    summarise_sign_check,
)


def _build_output_layout(arguments: UnwarpArguments) -> OutputLayout:
    destinations = {"unwarped": arguments.unwarp, "warped": arguments.warp}
    destinations |= {"fieldmap": arguments.savefmap, "shiftmap": arguments.saveshift}
    return OutputLayout("unwarp", log_name="", destinations=destinations)


def _resolve_echo_spacing(
    arguments: UnwarpArguments, dwell: float | None, image: Image | None, axis: int, run: RunContext
) -> float | None:
    """Return the echo spacing, which only a conversion between field and shifts needs."""
    is_needed = (
        arguments.savefmap if arguments.loadshift is not None else image or arguments.saveshift
    )
    if dwell is not None:
        return run.record_constant("echo spacing in s", dwell, "`dwell`")
    if not is_needed:
        return None
    if image is None:
        raise InputError("expected `dwell`, to convert between a field and shifts")
    dwell = read_echo_spacing(image, axis, "`dwell`")
    return run.record_constant("echo spacing in s", dwell, "the sidecar")


def _add_series(
    run: RunContext, name: str, image: Image, transform: Callable[[Floats], Floats]
) -> None:
    def transform_volume(volume: Floats) -> Floats:
        return transform(replace_non_finite(volume))

    run.outputs.add_volumes(
        name,
        lambda: map_volumes(transform_volume, image.iterate_volumes(), run.runner),
        image.volume_count,
        image.grid,
    )


def _add_images(
    arguments: UnwarpArguments,
    run: RunContext,
    image: Image,
    first: Floats,
    shifts: Floats,
    axis: int,
) -> list[SlicePanel]:
    """Add the corrected and the distorted series, and return pictures of their first volumes."""
    transforms: dict[str, Callable[[Floats], Floats]] = {}
    if arguments.icorronly:
        modulation = compute_modulation(shifts, axis)
        transforms["unwarped"] = lambda volume: volume * modulation
    elif arguments.unwarp or not arguments.warp:
        unwarper = Unwarper(shifts, axis, image.grid, modulate=arguments.icorr)
        transforms["unwarped"] = unwarper.correct_volume
    if arguments.warp:
        transforms["warped"] = Distorter(shifts, axis).distort_volume
    panels = []
    for name, transform in transforms.items():
        _add_series(run, name, image, transform)
        title = f"The {name} image, with the edges of the input"
        panels.append(SlicePanel.from_volumes(title, transform(first), image.grid, edges=first))
    return panels


@define_workflow(UnwarpArguments, _build_output_layout)
def run_unwarp(arguments: UnwarpArguments, run: RunContext) -> WorkflowResult:
    """Correct the distortion of an echo-planar series by a field map.

    Returns
    -------
    WorkflowResult
        The maps "unwarped" or "warped", "fieldmap" in rad/s and "shiftmap" in voxels, as far as the
        inputs determine them. A series is read and corrected only when it is written or looked up.
    """
    image = None if arguments.in_ is None else open_image(arguments.in_, "`in_`")
    field_image = open_field_image(arguments, image)
    grid = (image or field_image).grid
    encoding = resolve_encoding(arguments.unwarpdir, image, grid, run)
    axis, (dwell, asym) = encoding.axis, resolve_times(arguments)
    dwell = _resolve_echo_spacing(arguments, dwell, image, axis, run)
    run.outputs.check_names(["unwarped", "warped", "fieldmap", "shiftmap"])
    values, mask = resample_field(*read_field(arguments, field_image, asym), field_image, grid)
    field: Floats | None
    if arguments.loadshift is None:
        field, shifts = values, None if dwell is None else compute_shift_map(values, dwell, axis)
    else:
        field = (
            None if dwell is None else values / compute_shift_map(np.ones_like(values), dwell, axis)
        )
        shifts = values
    if field is not None:
        run.outputs.add_image("fieldmap", field if arguments.unmaskfmap else field * mask, grid)
    if shifts is None:
        panel = SlicePanel.from_volumes(
            "Field", values, grid, outline=mask, colours="RdBu_r", units="rad/s", signed=True
        )
        return run.finish(ReportContents("Distortion correction", slices=[panel]))

    validate_shifts(shifts, mask, axis, field_image.label)
    run.outputs.add_image("shiftmap", shifts if arguments.unmaskshift else shifts * mask, grid)
    findings, panels = [summarise_shifts(shifts, mask)], [build_shift_panel(shifts, mask, grid)]
    if image:
        first = validate_scan(image.read_first_volume(), image.label)
        signed = encoding.sign * shifts
        if arguments.opposite is not None:
            opposite = open_image(arguments.opposite, "`opposite`", image)
            volumes = first, validate_scan(opposite.read_first_volume(), opposite.label)
            findings.append(
                summarise_sign_check(check_sign(volumes, (signed, -signed), axis, grid))
            )
        panels = _add_images(arguments, run, image, first, signed, axis) + panels
    run.add_summary(findings)
    return run.finish(ReportContents("Distortion correction", findings=findings, slices=panels))
