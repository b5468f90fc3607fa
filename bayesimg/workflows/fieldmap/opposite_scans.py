"""`run_fieldmap`: estimate a field from scans with opposite phase encoding."""

import shlex
from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.distortion.correction import Unwarper
from bayesimg.analyses.distortion.encoding import (
    Readout,
    build_shift_transform,
    find_opposite_pair,
)
from bayesimg.analyses.distortion.estimation import FieldEstimate, estimate_field
from bayesimg.analyses.distortion.polarity import compute_correlation
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.coefficients import add_topup_coefficients
from bayesimg.io.images import Image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.readouts import (
    add_field_in_hz,
    compare_with_sidecar,
    format_motion_parameters,
    read_acquisition_table,
    read_readout,
)
from bayesimg.io.transforms import add_warp, format_flirt_matrix
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents, SummaryRow
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.fieldmap.arguments import FieldmapArguments
from bayesimg.workflows.fieldmap.report import build_field_panels, summarise_field
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.scan_inputs import concatenate_volumes, open_images, read_magnitude

log = get_logger(__name__)

# The names of a scan's files have two digits.
_MAX_SCAN_COUNT = 99
_MIN_CORRELATION = 0.7


def _build_output_layout(arguments: FieldmapArguments) -> OutputLayout:
    destinations: dict[str, str | None] = {}
    if arguments.out:
        stem = strip_image_extension(arguments.out)
        destinations |= {name: f"{stem}_{name}" for name in ("fieldcoef", "movpar.txt", "field_sd")}
    destinations |= {
        "field": arguments.fout,
        "corrected": arguments.iout,
        "log.txt": arguments.logout,
    }
    for pattern, prefix in (
        ("warp_{:02}", arguments.dfout),
        ("jacobian_{:02}", arguments.jacout),
        ("motion_{:02}.mat", arguments.rbmout),
    ):
        if prefix:
            for name in map(pattern.format, range(1, _MAX_SCAN_COUNT + 1)):
                destinations[name] = f"{strip_image_extension(prefix)}_{name.partition('_')[2]}"
    return OutputLayout("fieldmap", log_name="", destinations=destinations)


def _resolve_readouts(
    datain: str | None, images: Sequence[Image], run: RunContext
) -> list[Readout]:
    owners = [image for image in images for _ in range(image.volume_count)]
    if not 2 <= len(owners) <= _MAX_SCAN_COUNT:
        raise InputError(
            f"{images[-1].label}: expected 2 to {_MAX_SCAN_COUNT} volumes in all, found "
            f"{len(owners)}"
        )
    grid = images[0].grid
    if datain is None:
        readouts = [read_readout(image, "`datain`") for image in owners]
    else:
        readouts = read_acquisition_table(datain, "`datain`", grid)
        if len(readouts) != len(owners):
            raise InputError(
                f"`datain` ({datain}): expected a row for each of the {len(owners)} volumes of "
                f"{images[-1].label}, found {len(readouts)}"
            )
        # A merged file may have kept the sidecar of its first part.
        for image in images:
            compare_with_sidecar(readouts[owners.index(image)].encoding, image, "`datain`")
    source = "`datain`" if datain else "the sidecars"
    run.record_constant("directions", [each.encoding.format_fsl(grid) for each in readouts], source)
    run.record_constant("readout times in s", [each.time for each in readouts], source)
    return readouts


def _add_scan_transforms(
    arguments: FieldmapArguments,
    run: RunContext,
    estimate: FieldEstimate,
    readouts: Sequence[Readout],
    grid: Grid,
) -> None:
    """Add each scan's matrix, and the warp and Jacobian that apply after it."""
    is_unrestricted = arguments.output_directory or not run.output_directory
    for number, (readout, motion) in enumerate(zip(readouts, estimate.motions, strict=True), 1):
        matrix = AffineTransform(motion).to_fsl(grid, grid)
        run.outputs.add_text(f"motion_{number:02}.mat", format_flirt_matrix(matrix))
        if arguments.dfout or is_unrestricted:
            transform = build_shift_transform(estimate.field * readout.time, readout.encoding, grid)
            add_warp(run.outputs, f"warp_{number:02}", transform.to_fsl(grid, relative=True))
        if arguments.jacout or is_unrestricted:
            jacobian = 1 + readout.rate * np.gradient(estimate.field, axis=readout.axis)
            run.outputs.add_image(f"jacobian_{number:02}", jacobian, grid)


def _check_agreement(before: Sequence[Floats], after: Sequence[Floats]) -> SummaryRow:
    """Return the correlation of two scans' foreground voxels."""
    uncorrected, corrected = compute_correlation(*before), compute_correlation(*after)
    advice = "the scans may differ in contrast, or have moved too far"
    if not (passed := corrected > _MIN_CORRELATION):
        log.warning("the corrected scans have a correlation of only %.2f: %s", corrected, advice)
    value = f"{uncorrected:.3f} before correction, {corrected:.3f} after"
    return SummaryRow(
        "Correlation of opposite scans", value, f"over {_MIN_CORRELATION}", passed, advice
    )


@define_workflow(FieldmapArguments, _build_output_layout)
def run_fieldmap(arguments: FieldmapArguments, run: RunContext) -> WorkflowResult:
    """Estimate the off-resonance field, its SD and head motion from oppositely encoded scans.

    Returns
    -------
    WorkflowResult
        The maps "field" and "field_sd" in Hz, "fieldcoef" and "corrected", and the text
        "movpar.txt". For each volume, from 01: "warp_01", "jacobian_01" and "motion_01.mat".
    """
    images = open_images(arguments.imain, "`imain`")
    grid, readouts = images[0].grid, _resolve_readouts(arguments.datain, images, run)
    run.outputs.check_names(
        ["fieldcoef", "field", "field_sd", "corrected"], ["movpar.txt", "log.txt"]
    )
    series = concatenate_volumes(list(map(read_magnitude, images)))
    estimate = estimate_field(
        series,
        grid,
        readouts,
        estimate_motion=not arguments.no_motion,
        check=not arguments.nocheck,
        seed=arguments.seed,
        jobs=run.runner,
    )
    field, mask = estimate.field, estimate.foreground

    def correct_scan(index: int) -> Floats:
        readout = readouts[index]
        unwarper = Unwarper(field * readout.rate, readout.axis, grid, estimate.motions[index])
        return unwarper.correct_volume(series[..., index])

    corrected = run.runner.map(correct_scan, range(len(readouts)))
    add_topup_coefficients(run.outputs, "fieldcoef", field, grid, (1, 1, 1))
    run.outputs.add_text("movpar.txt", format_motion_parameters(estimate.motions, grid))
    add_field_in_hz(run.outputs, "field", field, grid)
    run.outputs.add_image("field_sd", estimate.sd, grid)
    run.outputs.add_volumes("corrected", lambda: corrected, len(corrected), grid)
    _add_scan_transforms(arguments, run, estimate, readouts, grid)

    pair = find_opposite_pair(readouts) or (0, 1)
    findings = [
        *summarise_field(field, estimate.sd, mask),
        _check_agreement([series[..., i][mask] for i in pair], [corrected[i][mask] for i in pair]),
    ]
    run.add_summary(findings)
    lines = [shlex.join(run.command_line), *(f"{row.name}: {row.value}" for row in findings)]
    run.outputs.add_text("log.txt", "\n".join(lines) + "\n")
    title = "A corrected scan, with the edges of the opposite one"
    panels = [
        SlicePanel.from_volumes(title, corrected[pair[0]], grid, edges=corrected[pair[1]]),
        *build_field_panels(field, estimate.sd, mask, grid),
    ]
    return run.finish(ReportContents("Field from opposite scans", findings=findings, slices=panels))
