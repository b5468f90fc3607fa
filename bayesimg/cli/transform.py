"""`bayesimg-transform`: the flags of convert_xfm, convertwarp and invwarp, and ITK's files."""

from typing import Any

import click

from bayesimg.cli.base import Command, CommandWithSubcommands, require_output
from bayesimg.cli.console import print_message
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.transform.arguments import (
    TransformArguments,
    TransformComposeArguments,
    TransformConvertArguments,
    TransformInvertArguments,
)


@click.command(
    cls=Command,
    no_args_is_help=True,
    rejected_flags=dict.fromkeys(
        ("--constrainj", "--jmin", "--jmax", "--jstats"),
        "the field is never altered, and its report gives the range of its Jacobian",
    ),
)
@add_options(
    TransformComposeArguments,
    ref="-r --ref",
    out="-o --out",
    shiftmap="-s --shiftmap",
    shiftdir="-d --shiftdir",
    premat="-m --premat",
    warp1="-w --warp1",
    jacobian="-j --jacobian",
    seed=None,
)
@add_verbose_options("--verbose -v")
def convertwarp(**options: Any) -> None:
    """Combine a shift map, matrices and fields into one field.

    \b
    Example:
      bayesimg-transform convertwarp -r template -m bold_to_T1.mat -w T1_warp --relout -o bold_warp
    """
    require_output(options, "--out", "out", "jacobian")
    invoke_workflow("run_transform_compose", options)


@click.command(cls=Command, no_args_is_help=True)
@add_options(TransformInvertArguments, warp="-w --warp", ref="-r --ref", out="-o --out", seed=None)
@add_ignored_options("the inverse is solved exactly", "--jmin", "--jmax", "--niter", "--regularise")
@add_ignored_options("the inverse is solved exactly", "--noconstraint", is_flag=True)
@add_verbose_options("--verbose -v")
def invwarp(**options: Any) -> None:
    """Invert a field.

    \b
    Example:
      bayesimg-transform invwarp -w T1_warp -r T1 -o T1_inverse_warp
    """
    require_output(options, "--out", "out")
    invoke_workflow("run_transform_invert", options)


@click.command(cls=Command, no_args_is_help=True)
@click.argument("transform")
@add_options(TransformConvertArguments, transform=None, ref="-r --ref", out="-o --out", seed=None)
def convert(**options: Any) -> None:
    """Convert a matrix or a field between FSL's format and that of ITK and ANTs.

    \b
    Example:
      bayesimg-transform convert 0GenericAffine.mat --to=fsl --src=T1 --ref=template -o T1.mat
    """
    require_output(options, "--out", "out")
    invoke_workflow("run_transform_convert", options)


@click.command(
    cls=CommandWithSubcommands,
    commands=[convertwarp, invwarp, convert],
    epilog="""\b
Examples:
  bayesimg-transform -omat T1_to_bold.mat -inverse bold_to_T1.mat
  bayesimg-transform -omat a_to_c.mat -concat b_to_c.mat a_to_b.mat
""",
    no_args_is_help=True,
    rejected_flags={"-fixscaleskew": "register with the degrees of freedom that you need"},
)
@click.argument("matrix")
@add_options(
    TransformArguments,
    matrix=None,
    concat="-concat --concat",
    inverse="-inverse --inverse",
    omat="-omat --omat",
    seed=None,
)
@add_verbose_options("--verbose -v")
def transform(**options: Any) -> None:
    """Multiply or invert FLIRT's matrices. Without an output, the result is printed."""
    is_printed = not (options["omat"] or options["output_directory"])
    result = invoke_workflow("run_transform", options, quiet=is_printed)
    if is_printed:
        print_message(result.texts["transform.mat"].rstrip())
