"""`run_shape_group`: match shapes to a table, test contrasts, and collect the outputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.shape.correspondence import build_corresponding_meshes
from bayesimg.analyses.shape.groups import ShapeEffects, relate_shapes
from bayesimg.analyses.shape.training import crop_label
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.io.images import open_image, strip_image_extension
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.subjects import (
    check_distinct_files,
    check_unique_subjects,
    drop_incomplete_rows,
    get_subject_labels,
    select_covariates,
)
from bayesimg.io.surfaces import format_surface, format_vertex_values, read_surface
from bayesimg.io.tables import format_table, format_truncated_list, read_table
from bayesimg.logs import get_logger
from bayesimg.report.contents import Plot, PlotSeries, ReportContents, SummaryRow
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.shape import inputs
from bayesimg.workflows.shape.arguments import ShapeGroupArguments
from bayesimg.workflows.shape.covariates import ShapeCovariates

log = get_logger(__name__)

_FALSE_DISCOVERY_RATE = 0.05


def _match_sources(
    arguments: ShapeGroupArguments, listed_names: list[str], included_names: list[str]
) -> dict[str, Any]:
    """Return the label image or fit of each included subject. `listed_names` are all the rows."""
    label = "`labels`" if arguments.labels else "`fits`"
    entries: Sequence[Any] = arguments.labels or arguments.fits
    if (directory := inputs.get_directory(entries)) is None:
        if len(entries) != len(listed_names):
            raise InputError(
                f"{label}: expected an entry for each of the {len(listed_names)} rows of `table`, "
                f"found {len(entries)}"
            )
        if len(set(map(id, entries))) < len(entries):
            raise InputError(f"{label}: expected a different entry for each row, found a duplicate")
        return {name: entries[listed_names.index(name)] for name in included_names}
    if arguments.labels:
        paths = inputs.list_images(directory, label)
    else:
        mesh_paths = Path(directory).glob(f"*/{inputs.MESH_NAME}")
        paths = {path.parent.name: path.parent for path in mesh_paths}
    if missing_names := [name for name in included_names if name not in paths]:
        raise InputError(
            f"{label}: {directory} has no entry for the subjects "
            f"{format_truncated_list(missing_names)}"
        )
    if unlisted_names := sorted(paths.keys() - set(listed_names)):
        log.warning(
            "%s: excluded, as not in the table: %s", label, format_truncated_list(unlisted_names)
        )
    return {name: paths[name] for name in included_names}


def _read_fitted_meshes(sources: dict[str, Any], run: RunContext) -> tuple[Floats, Integers]:
    paths = [
        (source if isinstance(source, Path) else run.resolve_directory(source)) / inputs.MESH_NAME
        for source in sources.values()
    ]
    shapes, faces, metadata = zip(*(read_surface(path, "`fits`") for path in paths), strict=True)
    check_distinct_files(paths, [f"`fits` ({path})" for path in paths])
    names, digests = [*sources], [entries.get("ShapeModel") for entries in metadata]
    for name, subject_faces, digest in zip(names, faces, digests, strict=True):
        if digest != digests[0] or not np.array_equal(subject_faces, faces[0]):
            raise InputError(
                f"`fits`: the meshes of {name} and {names[0]} do not correspond: expected the same "
                "model, with neither mirrored"
            )
    pairs = zip(names, metadata, strict=True)
    if implausible := [name for name, entries in pairs if entries.get("Plausible") == "False"]:
        log.warning(
            "these fits were flagged as implausible; check them: %s",
            format_truncated_list(implausible),
        )
    return np.array(shapes), faces[0]


def _build_label_meshes(
    sources: dict[str, Any], label_values: list[int], run: RunContext
) -> tuple[Floats, Integers]:
    images = [open_image(source, "`labels`") for source in sources.values()]
    paths = [image.path for image in images if image.path]
    check_distinct_files(paths, [f"`labels` ({path})" for path in paths])
    labels = [
        crop_label(
            inputs.read_structure(image, label_values),
            image.grid.affine,
            image.label,
        )
        for image in images
    ]
    return build_corresponding_meshes(labels, run.runner)


def _plot_contrast(result: ShapeEffects, index: int, name: str) -> Plot:
    centred = result.mean.vertices - result.mean.vertices.mean(axis=0)
    long_axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
    nearest_axis = np.abs(long_axis).argmax()
    positions = centred @ long_axis * np.sign(long_axis[nearest_axis])
    effect, significant = result.effect[index], result.q[index] < _FALSE_DISCOVERY_RATE
    groups = (
        (~significant, "vertices", "points"),
        (significant, f"q < {_FALSE_DISCOVERY_RATE}", "crosses"),
    )
    return Plot(
        name,
        f"mm along the long axis, towards {('right', 'anterior', 'superior')[nearest_axis]}",
        "outward effect, mm",
        [PlotSeries.from_arrays(positions[mask], effect[mask], *style) for mask, *style in groups],
    )


@define_workflow(ShapeGroupArguments, OutputLayout("shape"))
def run_shape_group(arguments: ShapeGroupArguments, run: RunContext) -> WorkflowResult:
    """Regress shapes on covariates, vertex by vertex.

    Returns
    -------
    WorkflowResult
        No maps. Its `values` are the "vertices" and "faces" of the mean shape, the names of the
        "contrasts", and "effect" (mm outward), "error", "z" and "q", each [contrast, vertex].
    """
    table = read_table(arguments.table, "`table`")
    subject_column, labels = get_subject_labels(table)
    listed_names = [strip_image_extension(label) for label in labels]
    check_unique_subjects(table, listed_names)
    columns = select_covariates(table, arguments.covariates, [subject_column])
    table = drop_incomplete_rows(table, {name: table.find_missing_cells(name) for name in columns})
    covariates = ShapeCovariates(table, columns)
    design, contrasts = covariates.design, covariates.parse_contrasts(arguments.contrast)
    design_rows = [covariates.parse_design_row(text) for text in arguments.at]
    included_names = [strip_image_extension(label) for label in get_subject_labels(table)[1]]
    sources = _match_sources(arguments, listed_names, included_names)
    run.outputs.check_names(files=["mean.surf.gii", "contrasts.tsv"])
    if arguments.labels:
        label_values = inputs.parse_label_values(arguments.label)
        shapes, faces = _build_label_meshes(sources, label_values, run)
    else:
        shapes, faces = _read_fitted_meshes(sources, run)

    from scipy.special import stdtrit

    result = relate_shapes(shapes, faces, design.matrix, contrasts, run.runner)

    add_text, summary = run.outputs.add_text, [SummaryRow("Subjects", str(len(table)))]
    add_text("mean.surf.gii", format_surface(result.mean.vertices, faces))
    for number, (text, row) in enumerate(zip(arguments.at, design_rows, strict=True), 1):
        mesh = result.predict_shape(row)
        add_text(f"at{number}.surf.gii", format_surface(mesh.vertices, faces, {"At": text}))
        summary.append(SummaryRow(f"Volume at {text}", f"{mesh.volume:.0f} mm³"))
    significant = result.q < _FALSE_DISCOVERY_RATE
    inward, outward = (np.sum(significant & (sign * result.z > 0), axis=1) for sign in (-1, 1))
    statistics = {key: getattr(result, key) for key in ("effect", "error", "z", "q")}
    for index, name in enumerate(contrasts.names):
        maps = {key: values[index] for key, values in statistics.items()}
        add_text(f"contrast{index + 1}.shape.gii", format_vertex_values(maps))
        title = f"{name}, at a false discovery rate of {_FALSE_DISCOVERY_RATE}"
        text = f"{inward[index]} inward and {outward[index]} outward, of {shapes.shape[1]} vertices"
        if not significant[index].any():
            dof = len(design.matrix) - np.linalg.matrix_rank(design.matrix)
            limits = np.abs(result.effect[index]) + stdtrit(dof, 0.975) * result.error[index]
            text += f"; the 95% intervals allow effects of up to {limits.max():.2g} mm"
        summary.append(SummaryRow(title, text))
    numbers = range(1, len(significant) + 1)
    counts = {"number": numbers, "contrast": contrasts.names, "inward": inward, "outward": outward}
    add_text("contrasts.tsv", format_table(counts))
    run.add_summary(summary)
    plots = [_plot_contrast(result, index, name) for index, name in enumerate(contrasts.names)]
    mean_shape = {"vertices": result.mean.vertices, "faces": faces}
    return run.finish(
        ReportContents("Shape and covariates", plots=plots, findings=summary),
        values={**mean_shape, "contrasts": contrasts.names, **statistics},
        regressors=design.regressors,
    )
