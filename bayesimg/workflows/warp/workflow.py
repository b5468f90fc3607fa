"""`run_warp`: estimate the nonlinear transform between two images."""

import numpy as np

from bayesimg.analyses.warp.pipeline import NonlinearRegistration, register_nonlinear
from bayesimg.arrays import Floats
from bayesimg.geometry.jacobians import compute_jacobian_determinants
from bayesimg.geometry.resampling import Resampler
from bayesimg.io.images import open_image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.logs import get_logger
from bayesimg.report.contents import ReportContents, SummaryRow
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.resampled_image import add_resampled_image
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.warp.arguments import WarpArguments
from bayesimg.workflows.warp.inputs import (
    check_input_mask,
    read_initial_transform,
    read_masked_volume,
    read_reference,
)
from bayesimg.workflows.warp.outputs import (
    ARGUMENTS_BY_IMAGE_NAME,
    add_field,
    add_intensity_model,
    add_inverse,
)

log = get_logger(__name__)


def _build_output_layout(arguments: WarpArguments) -> OutputLayout:
    destinations = {name: getattr(arguments, key) for name, key in ARGUMENTS_BY_IMAGE_NAME.items()}
    invout, intout = arguments.invout, arguments.intout
    destinations["inverse_error"] = invout and f"{strip_image_extension(invout)}_error"
    destinations["intensity.txt"] = intout and f"{strip_image_extension(intout)}.txt"
    destinations["logfile"] = arguments.logout
    log_name = "logfile" if arguments.logout else ""
    return OutputLayout("warp", log_name=log_name, destinations=destinations)


def _is_requested(arguments: WarpArguments, name: str) -> bool:
    """Return whether the output argument `name` is given, or all outputs are kept."""
    has_named_output = any(_build_output_layout(arguments).destinations.values())
    return bool(getattr(arguments, name) or arguments.output_directory or not has_named_output)


def _compute_jacobian(result: NonlinearRegistration, bounds: tuple[float, ...]) -> Floats:
    """Return the determinants without the affine, and warn of any beyond `bounds`."""
    determinants = compute_jacobian_determinants(result.field)
    determinants /= np.linalg.det(result.field.affine_part)
    low, high = determinants.min(), determinants.max()
    if len(bounds) == 2 and not bounds[0] <= low <= high <= bounds[1]:
        log.warning(
            "the Jacobian determinant ranges from %.3g to %.3g, beyond `jacrange`: raise "
            "`regularisation` for a smoother field",
            low,
            high,
        )
    return determinants


@define_workflow(WarpArguments, _build_output_layout)
def run_warp(arguments: WarpArguments, run: RunContext) -> WorkflowResult:
    """Register an image to a reference, or to the template, by a field without folds.

    Returns
    -------
    WorkflowResult
        The maps "field", "warped", "jacobian", "modulated_reference" and "intensity"; unless only
        other outputs are named, "coefficients", "inverse", "inverse_error" and "sd"; and the values
        "matrix", which is FLIRT's, "regularisation" and "explained_variance".
    """
    run.outputs.check_names(
        [*ARGUMENTS_BY_IMAGE_NAME, "inverse_error"],
        ["affine.mat", "intensity.txt", *["logfile"] * bool(arguments.logout)],
    )
    image = open_image(arguments.in_, "`in_`")
    moving = read_masked_volume(image, arguments.inmask, "`inmask`", arguments.impinval)
    check_input_mask(moving)
    reference = read_reference(arguments, moving)
    grid = reference.image.grid
    result = register_nonlinear(
        *(moving.values, image.grid, reference.values, grid),
        initial=read_initial_transform(arguments, image, reference.image),
        moving_weights=moving.mask,
        reference_weights=reference.mask,
        spacing_mm=np.array(arguments.warpres) if arguments.warpres else None,
        regularisation=arguments.regularisation,
        labels=(image.label, reference.image.label),
        seed=arguments.seed,
        jobs=run.runner,
    )
    fit, lattice = result.fit, result.lattice
    source = "the evidence" if arguments.regularisation is None else "`regularisation`"
    run.record_constant("regularisation", fit.regularisation, source)
    jacobian = _compute_jacobian(result, arguments.jacrange)
    run.outputs.add_image("jacobian", jacobian, grid)
    warped = add_resampled_image(run, "warped", image, [Resampler(image.grid, grid, result.field)])
    add_intensity_model(run, warped, reference.values, grid)
    findings = [
        SummaryRow("Mean local squared correlation", f"{fit.linearisation.explained_variance:.2f}"),
        SummaryRow("Jacobian determinant", f"{jacobian.min():.3g} to {jacobian.max():.3g}"),
    ]
    title = "The warped input, with the reference's edges"
    panels = [
        SlicePanel.from_volumes(title, warped, grid, edges=reference.values),
        SlicePanel.from_volumes(
            "Log₂ of the Jacobian determinant",
            np.log2(jacobian) * result.foreground,
            grid,
            colours="RdBu_r",
            signed=True,
        ),
    ]
    if _is_requested(arguments, "sdout"):
        sd, mask = result.compute_displacement_sd(arguments.seed, run.runner), result.foreground
        run.outputs.add_image("sd", sd, grid)
        findings.append(SummaryRow("Median displacement SD", f"{np.median(sd[mask]):.2g} mm"))
        panels.append(
            SlicePanel.from_volumes("Posterior SD", sd * mask, grid, colours="viridis", units="mm")
        )
    if _is_requested(arguments, "invout"):
        findings.append(add_inverse(run, result.field, image.grid, result.foreground))
    knot_spacing = lattice.knot_spacing if _is_requested(arguments, "cout") else None
    values = {
        "matrix": add_field(run, result.field, image.grid, knot_spacing),
        "regularisation": fit.regularisation,
        "explained_variance": fit.linearisation.explained_variance,
    }
    run.add_summary(findings)
    findings += [
        SummaryRow("Control points", " × ".join(f"{each:.3g}" for each in lattice.spacing) + " mm"),
        SummaryRow("Regularisation", f"{fit.regularisation:.3g} mm⁻³, from {source}"),
    ]
    report = ReportContents("Nonlinear registration", findings=findings, slices=panels)
    return run.finish(report, values=values)
