"""`bayesimg-dcm`: dynamic causal models of fMRI."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.errors import InputError
from bayesimg.workflows.dcm.arguments import DcmArguments

_EPILOG = """\b
A model file has a connection on each line:
  Photic -> V1               an input drives a region
  V1 <-> V5 <-> SPC          regions are reciprocally connected
  V1 -> V5 by Attention      an input modulates a connection

{subject} in a path matches every subject that has such a file.

\b
Examples:
  bayesimg-dcm --in=regions.tsv --events=events.tsv --tr=2 --model=forward.txt -o out --report
  bayesimg-dcm --in='{subject}_regions.tsv' --events='{subject}_events.tsv' --tr=2 \\
    --model=forward.txt --model=backward.txt --participants=participants.tsv --effect=group -o out
  bayesimg-dcm DCM.mat -o out
"""


def _parse_delays(_: click.Context, __: click.Parameter, text: str | None) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(","))) if text else ()
    except ValueError:
        raise InputError(f"--delays: expected comma-separated seconds, found {text}") from None


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.argument("files", nargs=-1, metavar="[DCM.mat ...]")
@click.option(
    "--delays",
    callback=_parse_delays,
    metavar="S,...",
    help="Sampling time within each TR: one value for all regions, or one for each.",
)
@add_options(DcmArguments, data="-i --in", files=None, delays=None, centre="--centre --center")
def dcm(**options: Any) -> None:
    """Estimate effective connectivity between regions, and its modulation by the experiment."""
    invoke_workflow("run_dcm", options)
