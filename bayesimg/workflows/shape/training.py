"""`run_shape_train`: pair images with labels, train a model, and collect the outputs."""

from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.analyses.shape import Subject, train_shape
from bayesimg.errors import InputError
from bayesimg.io.images import create_grid, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.tables import format_table, format_truncated_list
from bayesimg.report.contents import Plot, PlotSeries, ReportContents, ReportTable, SummaryRow
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.shape import inputs
from bayesimg.workflows.shape.arguments import ShapeTrainArguments


def _pair_sources(arguments: ShapeTrainArguments) -> dict[str, tuple[Any, Any]]:
    """Return each subject's image and label: by name from directories, by position from lists."""
    image_directory, label_directory = map(
        inputs.get_directory, (arguments.images, arguments.labels)
    )
    if image_directory is None or label_directory is None:
        if len(arguments.images) != len(arguments.labels):
            raise InputError(
                "`images` and `labels`: expected two directories or two lists of equal length, "
                f"found {len(arguments.images)} and {len(arguments.labels)} entries"
            )
        pairs = zip(arguments.images, arguments.labels, strict=True)
        return {f"subject {number}": pair for number, pair in enumerate(pairs, 1)}
    images = inputs.list_images(image_directory, "`images`")
    labels = inputs.list_images(label_directory, "`labels`")
    mismatches = [
        f"only {argument} has {format_truncated_list(names)}"
        for argument, names in (
            ("`images`", sorted(images.keys() - labels.keys())),
            ("`labels`", sorted(labels.keys() - images.keys())),
        )
        if names
    ]
    if mismatches:
        raise InputError(f"images and labels are paired by name, but {'; '.join(mismatches)}")
    if Path(image_directory).samefile(label_directory):
        raise InputError(
            f"`images` and `labels`: expected different directories, found {image_directory} for "
            "both"
        )
    return {name: (images[name], labels[name]) for name in images}


@define_workflow(
    ShapeTrainArguments,
    lambda arguments: OutputLayout("shape", f"{arguments.model_name}_"),
    positional_count=2,
)
def run_shape_train(arguments: ShapeTrainArguments, run: RunContext) -> WorkflowResult:
    """Train a model of a structure's shape and appearance on labelled images.

    Returns
    -------
    WorkflowResult
        The model, for `run_shape_fit`, with the mean training image as the map "model_mean". Its
        `values` are the cross-validation's columns: "subject", "dice", "volume_error_percent".
    """
    label_values, prefix = inputs.parse_label_values(arguments.label), run.outputs.prefix
    file_name, pairs = f"{arguments.model_name}.npz", {}
    for name, (image_source, label_source) in _pair_sources(arguments).items():
        image = open_image(image_source, "`images`")
        pairs[name] = image, open_image(label_source, "`labels`", image)
    run.outputs.check_names([f"{prefix}mean"], [file_name, f"{prefix}validation.tsv"])
    subjects = (
        Subject.of(
            image.read_volume(),
            inputs.read_structure(label, label_values),
            image.grid.affine,
            name,
        )
        for name, (image, label) in pairs.items()
    )

    model = train_shape(subjects, run.runner)

    dice, errors = model.validation.dice, 100 * np.expm1(-model.validation.volume_error)
    columns = {"subject": np.array([*pairs]), "dice": dice, "volume_error_percent": errors}
    run.outputs.add_file(
        file_name, lambda path: np.savez(path, allow_pickle=False, **model.to_arrays())
    )
    template_grid = create_grid(model.template.values.shape, model.template.affine, "aligned")
    run.outputs.add_image(f"{prefix}mean", model.template.values, template_grid)
    run.outputs.add_text(f"{prefix}validation.tsv", format_table(columns))
    summary = [
        SummaryRow("Subjects", str(len(pairs))),
        SummaryRow("Vertices", str(len(model.joint.mean))),
        SummaryRow("Cross-validated Dice", f"{dice.mean():.3f}"),
        SummaryRow("Cross-validated volume error", f"{np.sqrt(np.mean(errors**2)):.1f}% RMS"),
    ]
    run.add_summary(summary)
    points = PlotSeries.from_arrays(errors, dice, "subjects", "points")
    sorted_columns = {name: column[np.argsort(dice)] for name, column in columns.items()}
    report = ReportContents(
        "Shape model",
        plots=[Plot("Cross-validation", "volume error, %", "Dice", [points])],
        findings=summary,
        tables=[ReportTable.from_columns("Subjects with the lowest Dice", sorted_columns, 5)],
    )
    return run.finish(report, values=columns, labels=label_values or "all but 0")
