"""`bayesimg-dim`: the number of components in a run."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.dim.arguments import DimArguments

_EPILOG = """\b
Examples:
  order=$(bayesimg-dim -i bold -m mask)
  bayesimg-dim -i bold -m mask -o order --report
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@add_options(
    DimArguments,
    default_output=None,
    data="-i --in",
    mask="-m --mask",
    output_directory="-o --outdir",
)
def dim(**options: Any) -> None:
    """Print the number of components that exceed spatially smooth, autocorrelated noise."""
    options["output_directory"] = options["output_directory"] or None
    invoke_workflow("run_dim", options, quiet=True)
