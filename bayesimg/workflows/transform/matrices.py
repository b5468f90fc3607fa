"""`run_transform`: multiply and invert FLIRT's matrices."""

from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.io import sources
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.transforms import format_flirt_matrix, read_flirt_matrix
from bayesimg.report.contents import ReportContents, ReportTable
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.transform.arguments import TransformArguments

MATRIX_NAME = "transform.mat"


def _build_output_layout(arguments: TransformArguments) -> OutputLayout:
    return OutputLayout("transform", log_name="", destinations={MATRIX_NAME: arguments.omat})


def finish_with_matrix(run: RunContext, matrix: Floats) -> WorkflowResult:
    """Return the result of a run whose output is an affine `matrix`."""
    table = ReportTable.from_columns("Matrix", dict(zip("xyz1", matrix.T, strict=True)))
    return run.finish(ReportContents("Affine transform", tables=[table]), values={"matrix": matrix})


@define_workflow(TransformArguments, _build_output_layout)
def run_transform(arguments: TransformArguments, run: RunContext) -> WorkflowResult:
    """Multiply FLIRT's matrices, or invert one.

    Returns
    -------
    WorkflowResult
        The text "transform.mat". Its `values` hold the same "matrix", [4, 4].
    """
    matrix = read_flirt_matrix(arguments.matrix, "the matrix")
    for path in arguments.concat:
        matrix = read_flirt_matrix(path, "`concat`") @ matrix
    for path in (arguments.matrix, *arguments.concat):
        # Scripts update a matrix in place.
        if arguments.omat and Path(path) == Path(arguments.omat):
            sources.register_input(path, replaceable=True)
    matrix = np.linalg.inv(matrix) if arguments.inverse else matrix
    run.outputs.add_text(MATRIX_NAME, format_flirt_matrix(matrix))
    return finish_with_matrix(run, matrix)
