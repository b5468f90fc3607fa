"""`run_phase`: read phase and magnitude images, and unwrap the phase."""

from collections.abc import Sequence

import numpy as np

from bayesimg.analyses.distortion.phase_units import convert_to_radians, validate_echo_time
from bayesimg.analyses.distortion.unwrapping import find_discontinuities, unwrap_series
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.readouts import read_echo_time
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents, SummaryRow
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.phase.arguments import PhaseArguments
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.scan_inputs import concatenate_volumes, open_images, read_magnitude

log = get_logger(__name__)

# A larger fraction of exact zeros is a background that was masked out.
_MAX_ZERO_FRACTION = 0.05
_MAX_DISCONTINUOUS_FRACTION = 0.2


def _build_output_layout(arguments: PhaseArguments) -> OutputLayout:
    paths = {"unwrapped": arguments.out, "mask": arguments.savemask, "wrapped": arguments.rawphase}
    return OutputLayout("phase", log_name="", destinations=paths)


def _resolve_echo_times(
    arguments: PhaseArguments, images: Sequence[Image], run: RunContext
) -> Floats | None:
    if arguments.echo_time:
        times, source = [time / 1000 for time in arguments.echo_time], "`echo_time`"
        for time in times:
            validate_echo_time(time, source, in_ms=True)
    elif len(images) > 1 and all(image.volume_count == 1 for image in images):
        times, source = list(filter(None, map(read_echo_time, images))), "the sidecars"
        if len(set(times)) < len(images):
            return None
    else:
        return None
    return np.array(run.record_constant("echo times in s", times, source))


def _find_mask(
    arguments: PhaseArguments, like: Image, phase: Floats, magnitude: Floats | None
) -> Mask:
    """Return the voxels to unwrap, from `phase` as it is stored."""
    mask = np.isfinite(phase).all(axis=3)
    if arguments.mask is not None:
        mask &= open_image(arguments.mask, "`mask`", like).read_mask()
    elif np.mean(is_zero := ~phase.any(axis=3)) > _MAX_ZERO_FRACTION:
        mask &= ~is_zero
    if arguments.thresh is not None:
        if magnitude is None:
            raise InputError("`thresh` needs `abs`")
        mask &= magnitude[..., 0] > arguments.thresh
    if not mask.any():
        raise InputError(f"{like.label}: expected finite phase values in the mask, found none")
    return mask


def _check_continuity(unwrapped: Floats, magnitude: Floats | None, mask: Mask) -> SummaryRow:
    """Return the share of the signal that is still next to a jump of over pi."""
    is_discontinuous = find_discontinuities(unwrapped, mask)
    weights = mask if magnitude is None else np.square(magnitude[..., 0])
    fraction = float(np.sum(weights, where=is_discontinuous) / np.sum(weights, where=mask))
    passed = magnitude is None or fraction < _MAX_DISCONTINUOUS_FRACTION
    advice = "the phase is noise, or aliased in space, in much of the image"
    if not passed:
        log.warning("%.0f%% of the signal is next to a jump of over pi: %s", 100 * fraction, advice)
    expected = "" if magnitude is None else f"under {_MAX_DISCONTINUOUS_FRACTION:.0%}"
    return SummaryRow(
        "Signal next to a jump of over pi", f"{fraction:.2%}", expected, passed, advice
    )


@define_workflow(PhaseArguments, _build_output_layout)
def run_phase(arguments: PhaseArguments, run: RunContext) -> WorkflowResult:
    """Unwrap phase images, by adding multiples of 2 pi.

    Returns
    -------
    WorkflowResult
        The maps "unwrapped" and "wrapped", in radians, and "mask".
    """
    images = open_images(arguments.phase, "`phase`")
    first, grid = images[0], images[0].grid
    magnitude_images = open_images(arguments.abs, "`abs`", first)
    counts = [sum(each.volume_count for each in group) for group in (images, magnitude_images)]
    if counts[1] not in (0, 1, counts[0]):
        raise InputError(f"`abs`: expected 1 or {counts[0]} volume(s), found {counts[1]}")
    echo_times = _resolve_echo_times(arguments, images, run)
    run.outputs.check_names(["unwrapped", "mask", "wrapped"])
    stored = [image.read_array() for image in images]
    phase = concatenate_volumes(
        [convert_to_radians(array, each.label) for array, each in zip(stored, images, strict=True)]
    )
    magnitude = (
        concatenate_volumes(list(map(read_magnitude, magnitude_images))) if counts[1] else None
    )
    mask = _find_mask(arguments, first, concatenate_volumes(stored), magnitude)
    unwrapped = unwrap_series(
        phase, magnitude, mask, echo_times, by_slice=arguments.slices, jobs=run.runner
    )
    for name, array in (("unwrapped", unwrapped), ("mask", mask), ("wrapped", phase)):
        run.outputs.add_image(name, array, grid)
    findings = [
        SummaryRow("Unwrapped voxels", str(np.count_nonzero(mask))),
        _check_continuity(unwrapped[..., 0], magnitude, mask),
    ]
    run.add_summary(findings)
    panels = [
        SlicePanel.from_volumes(
            title, array[..., -1], grid, outline=mask, colours=colours, units="rad", signed=True
        )
        for title, array, colours in (
            ("Wrapped phase", phase, "twilight"),
            ("Unwrapped phase", unwrapped, "RdBu_r"),
        )
    ]
    return run.finish(ReportContents("Phase unwrapping", findings=findings, slices=panels))
