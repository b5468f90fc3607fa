"""`bayesimg-realign`: motion correction, with the flags of mcflirt."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.realign.arguments import RealignArguments

_EPILOG = """\b
Examples:
  bayesimg-realign -in bold -out bold_mc -plots -spline_final --report
  bayesimg-realign -in dwi -refvol 0 --bvecs=dwi.bvec -out dwi_mc
  bayesimg-realign -in dwi_AP --append=dwi_PA --eddy --fieldmap=field -out dwi_corrected
"""
_SINGLE_DASH_NAMES = (
    *("refvol", "mats", "plots", "rmsabs", "rmsrel", "meanvol", "stats", "dof"),
    *("spline_final", "sinc_final", "nn_final"),
)
_REJECTED_FLAGS = {
    "-init": "each volume starts from its header, and a global search follows if that fails",
    "-2d": "the registration is always three-dimensional",
}


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True, rejected_flags=_REJECTED_FLAGS)
@add_options(
    RealignArguments,
    in_="-in --in",
    out="-out -o --out",
    reffile="-reffile -r --reffile",
    seed=None,
    **{name: f"-{name} --{name.replace('_', '-')}" for name in _SINGLE_DASH_NAMES},
)
@add_ignored_options("the intensity model adapts to each volume's contrast", "-cost", "-bins")
@add_ignored_options(
    "Gauss-Newton runs until it converges", "-stages", "-smooth", "-scaling", "-rotation"
)
@add_ignored_options("the fit uses the most informative voxels", "-gdt", "-edge", is_flag=True)
@add_verbose_options("-report")
@add_verbose_options("-verbose", is_flag=False)
def realign(**options: Any) -> None:
    """Correct head motion in a BOLD, ASL or diffusion series, with each volume's error."""
    if not (options["out"] or options["output_directory"]):
        from bayesimg.io.images import strip_image_extension

        options["out"] = f"{strip_image_extension(options['in_'])}_mcf"
    invoke_workflow("run_realign", options)
