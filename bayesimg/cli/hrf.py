"""`bayesimg-hrf`: each voxel's haemodynamic response."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.hrf.arguments import HrfArguments

_EPILOG = """\b
Models:
  parametric   a double gamma with free height, time to peak and width
  constrained  a basis derived from plausible shapes, with a prior on its weights
  smooth       any shape, under a smoothness prior whose scale is estimated
  balloon      the Balloon model, with priors on its physiological parameters

\b
Examples:
  bayesimg-hrf --in=bold --mask=mask --events=events.tsv --model=constrained -o out --report
  bayesimg-hrf --in=run1 --in=run2 --events=run1.tsv --events=run2.tsv -o out
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@add_options(HrfArguments, data="--in -i", mask="-m --mask")
def hrf(**options: Any) -> None:
    """Estimate each voxel's response to each condition: its height, time to peak and curve."""
    invoke_workflow("run_hrf", options)
