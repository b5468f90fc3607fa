"""`bayesimg-phase`: phase unwrapping, with the flags of prelude."""

from typing import Any

import click

from bayesimg.cli.base import Command, require_output
from bayesimg.cli.comma_lists import add_number_list
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.phase.arguments import PhaseArguments

_EPILOG = """\b
Examples:
  bayesimg-phase -a magnitude -p phase -m mask -o unwrapped
  bayesimg-phase -a magnitude -p phase --echo-time=4,8,12 -o unwrapped
"""
_REJECTED_FLAGS = {
    **dict.fromkeys(("-c", "--complex"), "pass the phase and the magnitude, as -p and -a"),
    **dict.fromkeys(("-l", "--labels"), "one region is grown, so there are no labels"),
    **dict.fromkeys(("--start", "--end"), "every volume is unwrapped"),
}
_GROWTH = "one region is grown in 3D, voxel by voxel"


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True, rejected_flags=_REJECTED_FLAGS)
@add_number_list(PhaseArguments, "echo_time", "--echo-time")
@add_options(
    PhaseArguments,
    phase="-p --phase",
    abs="-a --abs",
    mask="-m --mask",
    thresh="-t --thresh",
    slices="-s --slices",
    out="-o -u --out --unwrap",
    rawphase="-r --rawphase",
    echo_time=None,
    seed=None,
)
@add_ignored_options(_GROWTH, "--numphasesplit -n")
@add_ignored_options(_GROWTH, "--force3D -f", "--labelslices", "--removeramps", is_flag=True)
@add_verbose_options("--verbose -v")
def phase(**options: Any) -> None:
    """Unwrap phase images in space and across echoes, by adding multiples of 2 pi."""
    require_output(options, "--out", "out")
    invoke_workflow("run_phase", options)
