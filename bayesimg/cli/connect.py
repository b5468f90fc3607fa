"""`bayesimg-connect`: global tractography between two regions."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.connect.arguments import ConnectArguments

_EPILOG = """\b
FIBRES is an output directory of bayesimg-fibres or bedpostx. The masks are on its grid.

\b
Example:
  bayesimg-connect subject.bedpostX --from=thalamus --to=motor -o out --report
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.argument("fibres")
@add_options(ConnectArguments, fibres=None, from_="--from", mask="-m --mask")
def connect(**options: Any) -> None:
    """Estimate the pathway between two regions, and the evidence that there is one."""
    invoke_workflow("run_connect", options)
