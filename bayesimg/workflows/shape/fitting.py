"""`run_shape_fit`: read a model and an image, segment it, and collect the outputs."""

import numpy as np

from bayesimg.analyses.shape import ShapeFit, ShapeModel, fit_shape
from bayesimg.arrays import Floats
from bayesimg.engine.posterior import Status
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.surfaces import format_surface, format_vertex_values
from bayesimg.io.tables import format_table
from bayesimg.io.transforms import read_flirt_matrix
from bayesimg.report.contents import MapPanel, ReportContents, SummaryRow
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.shape.arguments import ShapeFitArguments
from bayesimg.workflows.shape.inputs import MESH_NAME, read_model

_IMAGE_NAMES = "seg", "probability", "neighbourhood", "status"
_SD_NAME, _VOLUME_NAME = "mesh_sd.shape.gii", "volume.tsv"
_NEIGHBOURHOOD_MARGIN = 3


def _read_initial_affine(path: str, grid: Grid, model: ShapeModel) -> Floats:
    """Convert a FLIRT matrix to one between the world coordinates of the image and template."""
    matrix = read_flirt_matrix(path, "`init`")
    return AffineTransform.from_fsl(matrix, grid, model.template.grid).invert().matrix


def _build_report(fit: ShapeFit, volume_row: SummaryRow) -> ReportContents:
    summary = [
        volume_row,
        SummaryRow("Median vertex SD", f"{np.median(fit.vertex_sd):.2f} mm"),
        *(
            SummaryRow(
                name.capitalize(),
                f"{check.value:.2f}",
                f"under {check.limit:.2f}",
                check.passed,
                check.diagnosis,
            )
            for name, check in fit.checks.items()
        ),
    ]
    maps = [
        MapPanel("neighbourhood", "The segmentation's contour", "", "gray", outlines=["seg"]),
        MapPanel("probability", "Probability of being in the structure", "", top=1.0),
    ]
    return ReportContents("Shape and appearance fit", "status", maps, [], [], summary)


@define_workflow(ShapeFitArguments, OutputLayout("shape"), positional_count=2)
def run_shape_fit(arguments: ShapeFitArguments, run: RunContext) -> WorkflowResult:
    """Segment a structure with a trained model.

    Returns
    -------
    WorkflowResult
        The maps "seg", "probability", "neighbourhood" and "status". Its `values` are "volume_mm3",
        "lower_95", "upper_95" and "plausible".
    """
    path = run.resolve_directory(arguments.model)
    if isinstance(arguments.model, WorkflowResult):
        path /= f"{arguments.model.layout.prefix.removesuffix('_')}.npz"
    model, digest = read_model(str(path))
    image = open_image(arguments.image, "`image`")
    run.outputs.check_names(_IMAGE_NAMES, [MESH_NAME, _SD_NAME, _VOLUME_NAME])
    volume = image.read_volume()
    init = _read_initial_affine(arguments.init, image.grid, model) if arguments.init else None

    fit = fit_shape(model, volume, image.grid.affine, init, image.label)

    status = np.zeros(volume.shape, np.uint8)
    box = image.grid.find_bounding_box(fit.mesh.vertices, _NEIGHBOURHOOD_MARGIN * model.joint.unit)
    status[box] = Status.FITTED if fit.plausible else Status.UNCONVERGED
    arrays = fit.segmentation, fit.probability, np.where(status, volume, 0), status
    for name, array in zip(_IMAGE_NAMES, arrays, strict=True):
        run.outputs.add_image(name, array, image.grid)
    metadata = {"ShapeModel": digest, "Plausible": str(fit.plausible)}
    run.outputs.add_text(MESH_NAME, format_surface(fit.mesh.vertices, fit.mesh.faces, metadata))
    run.outputs.add_text(_SD_NAME, format_vertex_values({"SD along the normal": fit.vertex_sd}))
    low, high = fit.volume_interval
    values = {"volume_mm3": fit.volume, "lower_95": low, "upper_95": high}
    values["plausible"] = fit.plausible
    run.outputs.add_text(_VOLUME_NAME, format_table({key: [values[key]] for key in values}))
    volume_row = SummaryRow(
        "Volume", f"{fit.volume:.0f} mm³, with a 95% interval of {low:.0f} to {high:.0f}"
    )
    run.add_summary([volume_row])
    return run.finish(_build_report(fit, volume_row), values=values, model=digest, **values)
