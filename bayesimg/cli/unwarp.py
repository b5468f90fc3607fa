"""`bayesimg-unwarp`: distortion correction, with the flags of fugue and applytopup."""

import re
from typing import Any

import click

from bayesimg.cli.base import Command, CommandWithSubcommands, require_output
from bayesimg.cli.comma_lists import add_number_list, split_paths
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.unwarp.arguments import UnwarpApplyArguments, UnwarpArguments

_EPILOG = """\b
Examples:
  bayesimg-unwarp -i bold --loadfmap=fieldmap --dwell=0.00054 --unwarpdir=y- --icorr -u unwarped
  bayesimg-unwarp -i sub-01_bold --loadfmap=fieldmap --opposite=sub-01_dir-PA_epi -u unwarped
"""
_REJECTED_FLAGS = {
    **dict.fromkeys(("--poly", "--fourier", "--pava"), "regularise the field with --smooth3"),
    **dict.fromkeys(("--nofill", "--noextend"), "the field is always extended beyond its mask"),
    "--phaseconj": "images are corrected by interpolation",
}


class _ApplyCommand(Command):
    """Accepts -d=TYPE, which nipype passes."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [re.sub("^-d=", "--datatype=", word) for word in args])


@click.command(cls=_ApplyCommand, no_args_is_help=True)
@add_number_list(UnwarpApplyArguments, "inindex", "-x", "--inindex")
@add_options(
    UnwarpApplyArguments,
    imain="-i --imain",
    topup="-t --topup",
    datain="-a --datain",
    method="-m --method",
    interp="-n --interp",
    datatype="-d --datatype",
    out="-o --out",
    inindex=None,
    seed=None,
)
@add_verbose_options("--verbose -v")
def applytopup(**options: Any) -> None:
    """Correct distortion and motion by a field from bayesimg-fieldmap or topup.

    \b
    Examples:
      bayesimg-unwarp applytopup -i AP,PA -a acquisition.txt -x 1,2 -t topup -o restored
      bayesimg-unwarp applytopup -i sub-01_bold -x 1 -t topup -m jac -o unwarped
    """
    require_output(options, "--out", "out")
    invoke_workflow("run_unwarp_apply", options | {"imain": split_paths(options["imain"])})


@click.command(
    cls=CommandWithSubcommands,
    commands=[applytopup],
    epilog=_EPILOG,
    no_args_is_help=True,
    rejected_flags=_REJECTED_FLAGS,
)
@add_options(
    UnwarpArguments,
    in_="-i --in",
    phasemap="-p --phasemap",
    median="-m --median",
    smooth3="-s --smooth3",
    unwarp="-u --unwarp",
    warp="-w --warp",
    seed=None,
)
@add_ignored_options("distortion is always applied in image space", "--nokspace", is_flag=True)
@add_verbose_options("--verbose -v")
def unwarp(**options: Any) -> None:
    """Correct the distortion of an echo-planar series by a field map, or apply it."""
    require_output(options, "--unwarp", "unwarp", "warp", "savefmap", "saveshift")
    invoke_workflow("run_unwarp", options)
