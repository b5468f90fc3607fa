"""`bayesimg-regions`: regional means with their uncertainty."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.regions.arguments import RegionsArguments

_EPILOG = """\b
Each INPUT is an output directory, a map, a 4D series, or an earlier table to be joined.

\b
Examples:
  bayesimg-regions asl -t asl_to_T1.mat -t T1_warp -o table --report
  bayesimg-regions sub-*/glm -t '{subject}/bold_to_T1.mat' -t '{subject}/T1_warp' -o study
  bayesimg-regions bold.dtseries.nii --atlas=parcels.dlabel.nii -o series
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@add_options(
    RegionsArguments,
    inputs=None,
    atlas="-a --atlas",
    transform="-t --transform",
    mask="-m --mask",
    seed=None,
)
def regions(**options: Any) -> None:
    """Average maps or series over the regions of an atlas, with SDs where the inputs give them."""
    invoke_workflow("run_regions", options)
