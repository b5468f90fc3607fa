"""`bayesimg-resample`: apply transforms, with the flags of applywarp."""

from typing import Any

import click

from bayesimg.cli.base import Command, require_output
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.resample.arguments import ResampleArguments

_EPILOG = """\b
Examples:
  bayesimg-resample -i bold -r template --premat=bold_to_T1.mat -w T1_warp -o bold_standard
  bayesimg-resample -i atlas -r T1 -w T1_inverse_warp --interp=nn -o atlas_in_T1
  bayesimg-resample -i bold -r bold --slice-timing --premat=mc.mat --fieldmap=field -o corrected
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@add_options(
    ResampleArguments,
    in_="-i --in",
    ref="-r --ref",
    out="-o --out",
    warp="-w --warp",
    super="-s --super",
    mask="-m --mask",
    datatype="-d --datatype",
    seed=None,
)
@add_ignored_options("--super smooths by the ratio of the voxel sizes", "--superlevel")
@add_verbose_options("--verbose -v")
def resample(**options: Any) -> None:
    """Resample an image through any chain of matrices and warp fields, in one interpolation."""
    require_output(options, "--out", "out")
    invoke_workflow("run_resample", options)
