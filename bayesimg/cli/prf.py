"""`bayesimg-prf`: population receptive fields."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.prf.arguments import PrfArguments

_EPILOG = """\b
Frame k of the apertures is shown from k TR to (k + 1) TR. Without y, as for sound frequency, the
receptive fields have one dimension.

\b
Examples:
  bayesimg-prf --in=bold --mask=mask --apertures=movie --width=20 -o out --report
  bayesimg-prf --in=v1.tsv --tr=1.5 --apertures=bars.npy --width=18 --flip-y --fit-hrf -o out
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@add_options(PrfArguments, data="--in -i", mask="-m --mask")
def prf(**options: Any) -> None:
    """Fit a receptive field in every voxel, with its uncertainty and its evidence."""
    invoke_workflow("run_prf", options)
