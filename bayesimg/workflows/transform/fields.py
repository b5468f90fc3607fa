"""`run_transform_compose` and `run_transform_invert`: combine and invert warp fields."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.fsl_chain import FslTransform, build_chain
from bayesimg.geometry.jacobians import compute_jacobian_determinants, iterate_corner_determinants
from bayesimg.geometry.resampling import Resampler
from bayesimg.geometry.transforms import DisplacementField, Warp
from bayesimg.io.images import open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.transforms import add_warp, read_flirt_matrix
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents, SummaryRow
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.transform.arguments import (
    TransformComposeArguments,
    TransformInvertArguments,
)
from bayesimg.workflows.transform_inputs import check_last_step, read_warp

log = get_logger(__name__)

WARP_NAME, _JACOBIAN_NAME = "warp", "jacobian"


def _check_folds(determinants: Floats, label: str) -> None:
    if fold_count := np.count_nonzero(determinants <= 0):
        log.warning(
            "%s folds at %d of %d voxels, where its Jacobian determinant is not positive",
            label,
            fold_count,
            determinants.size,
        )


def finish_with_field(run: RunContext, field: DisplacementField) -> WorkflowResult:
    """Return the result of a run whose output is a `field`, with a warning if it folds."""
    _check_folds(determinants := compute_jacobian_determinants(field), "the output field")
    row = SummaryRow(
        "Jacobian determinant", f"{determinants.min():.3g} to {determinants.max():.3g}"
    )
    panel = SlicePanel.from_volumes(row.name, determinants, field.grid, colours="viridis")
    return run.finish(ReportContents("Warp field", findings=[row], slices=[panel]))


def _read_shift_map(source: ImageSource, direction: str) -> Warp:
    image, axis = open_image(source, "`shiftmap`"), "xyz".index(direction[0])
    if not np.isfinite(shifts := image.read_volume()).all():
        raise InputError(f"{image.label}: expected finite shifts, found NaN or inf")
    field = np.zeros((*image.grid.shape, 3), np.float32)
    field[..., axis] = shifts * image.grid.pixdim[axis] * (-1 if "-" in direction else 1)
    return Warp(field, image.grid, is_relative=True)


def _build_compose_layout(arguments: TransformComposeArguments) -> OutputLayout:
    destinations = {WARP_NAME: arguments.out, _JACOBIAN_NAME: arguments.jacobian}
    return OutputLayout("transform", log_name="", destinations=destinations)


@define_workflow(TransformComposeArguments, _build_compose_layout)
def run_transform_compose(arguments: TransformComposeArguments, run: RunContext) -> WorkflowResult:
    """Combine a shift map, matrices and fields into one field, as convertwarp does.

    Returns
    -------
    WorkflowResult
        The maps "warp" and "jacobian".
    """
    grid = open_image(arguments.ref, "`ref`").grid
    run.outputs.check_names([WARP_NAME, _JACOBIAN_NAME])
    steps: list[FslTransform] = []
    is_marked_relative = arguments.rel
    if arguments.shiftmap is not None:
        steps.append(_read_shift_map(arguments.shiftmap, arguments.shiftdir))
    for name in ("premat", "warp1", "midmat", "warp2", "postmat"):
        if (source := getattr(arguments, name)) is None:
            continue
        if name.endswith("mat"):
            steps.append(read_flirt_matrix(source, f"`{name}`"))
        else:
            steps.append(warp := read_warp(source, f"`{name}`", arguments.is_relative))
            intent = open_image(source, f"`{name}`").grid.header["intent_code"]
            is_marked_relative |= bool(warp.is_relative and intent)
    check_last_step(steps, grid)
    # Any grid serves as the source, since the chain ends in scaled-voxel coordinates.
    field = DisplacementField.from_transform(build_chain(steps, grid, grid), grid, jobs=run.runner)
    is_relative = arguments.relout or (is_marked_relative and not arguments.absout)
    add_warp(run.outputs, WARP_NAME, field.to_fsl(grid, relative=is_relative))
    run.outputs.add_volumes(_JACOBIAN_NAME, lambda: iterate_corner_determinants(field), 8, grid)
    return finish_with_field(run, field)


def _build_invert_layout(arguments: TransformInvertArguments) -> OutputLayout:
    return OutputLayout("transform", log_name="", destinations={WARP_NAME: arguments.out})


@define_workflow(TransformInvertArguments, _build_invert_layout)
def run_transform_invert(arguments: TransformInvertArguments, run: RunContext) -> WorkflowResult:
    """Invert a field by Newton's method at each voxel, in place of invwarp.

    Returns
    -------
    WorkflowResult
        The map "warp".
    """
    reference = open_image(arguments.ref, "`ref`")
    run.outputs.check_names([WARP_NAME])
    warp = read_warp(arguments.warp, "`warp`", arguments.is_relative)
    forward = DisplacementField.from_fsl(warp, reference.grid, relative=bool(warp.is_relative))
    if not Resampler(reference.grid, warp.grid, forward).has_overlap():
        raise InputError(
            f"`warp` maps no voxel into {reference.label}: expected the image that it resamples"
        )
    _check_folds(compute_jacobian_determinants(forward), "`warp`")
    inverse = forward.invert(reference.grid, jobs=run.runner)
    add_warp(run.outputs, WARP_NAME, inverse.to_fsl(warp.grid, relative=True))
    return finish_with_field(run, inverse)
