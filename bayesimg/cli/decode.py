"""`bayesimg-decode`: multivariate Bayes."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.decode.arguments import DecodeArguments

_EPILOG = """\b
The target table has a row for each volume, a column named target, and optionally one named run.
Give --target, --events and --confounds once for each --in; a table may also cover all runs.

\b
Examples:
  bayesimg-decode --in=bold --mask=roi --target=target.tsv --prior=sparse,smooth -o out --report
  bayesimg-decode --in=run1 --in=run2 --events=run1.tsv --events=run2.tsv --classes=face,house \\
    --mask=fusiform --mask=early_visual -o out
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@add_options(DecodeArguments, data="-i --in", mask="-m --mask")
def decode(**options: Any) -> None:
    """Test whether a variable can be decoded from a region, and compare priors on the pattern."""
    invoke_workflow("run_decode", options)
