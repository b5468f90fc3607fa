"""`run_transform_convert`: convert between FSL's and ITK's transform files."""

from bayesimg.errors import InputError
from bayesimg.geometry.fsl_chain import build_chain
from bayesimg.geometry.resampling import Resampler
from bayesimg.geometry.transforms import AffineTransform, DisplacementField
from bayesimg.io.images import open_image, strip_image_extension
from bayesimg.io.itk import add_itk_affine, add_itk_field, read_itk_transform
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.transforms import add_warp, format_flirt_matrix
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.transform.arguments import TransformConvertArguments
from bayesimg.workflows.transform.fields import WARP_NAME, finish_with_field
from bayesimg.workflows.transform.matrices import MATRIX_NAME, finish_with_matrix
from bayesimg.workflows.transform_inputs import check_last_step, read_step

_ITK_AFFINE_NAME = "transform.txt"


def _build_output_layout(arguments: TransformConvertArguments) -> OutputLayout:
    destinations = dict.fromkeys((MATRIX_NAME, _ITK_AFFINE_NAME, WARP_NAME), arguments.out)
    return OutputLayout("transform", log_name="", destinations=destinations)


def _check_affine_name(path: str | None, target: str) -> None:
    """Reject a name under which the other programs would misread an affine."""
    if path and target == "itk" and not path.endswith((".txt", ".tfm", ".mat")):
        raise InputError(f"`out`: expected a name that ends in .txt, .tfm or .mat, found {path}")
    if path and strip_image_extension(path) != path:
        raise InputError(f"`out`: expected the name of a matrix, found that of an image, {path}")


@define_workflow(TransformConvertArguments, _build_output_layout)
def run_transform_convert(arguments: TransformConvertArguments, run: RunContext) -> WorkflowResult:
    """Convert a matrix or a field between FSL's format and that of ITK and ANTs.

    Returns
    -------
    WorkflowResult
        The map "warp"; or for an affine the file "transform.mat" (FSL) or "transform.txt" (ITK),
        with FLIRT's "matrix" in its `values`.
    """
    source, reference = open_image(arguments.src, "`src`"), open_image(arguments.ref, "`ref`")
    if arguments.to == "fsl":
        transform = read_itk_transform(arguments.transform, "the transform")
    else:
        steps = [read_step(arguments.transform, "the transform", arguments.is_relative)]
        check_last_step(steps, reference.grid)
        transform = build_chain(steps, source.grid, reference.grid)
    if not Resampler(source.grid, reference.grid, transform).has_overlap():
        raise InputError(f"{source.label} and {reference.label} do not overlap under the transform")
    if isinstance(transform, AffineTransform):
        _check_affine_name(arguments.out, arguments.to)
        matrix = transform.to_fsl(source.grid, reference.grid)
        if arguments.to == "fsl":
            run.outputs.add_text(MATRIX_NAME, format_flirt_matrix(matrix))
        else:
            add_itk_affine(run.outputs, _ITK_AFFINE_NAME, transform)
        return finish_with_matrix(run, matrix)
    field = DisplacementField.from_transform(transform, reference.grid, jobs=run.runner)
    if arguments.to == "fsl":
        add_warp(run.outputs, WARP_NAME, field.to_fsl(source.grid, relative=True))
    else:
        add_itk_field(run.outputs, WARP_NAME, field)
    return finish_with_field(run, field)
