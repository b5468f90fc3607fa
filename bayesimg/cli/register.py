"""`bayesimg-register`: linear registration, with the flags of flirt and epi_reg."""

from typing import Any

import click

from bayesimg.cli.base import Command, CommandWithSubcommands, require_output
from bayesimg.cli.console import print_message
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import (
    add_ignored_options,
    add_options,
    add_verbose_options,
    combine_decorators,
)
from bayesimg.workflows.arguments import list_arguments
from bayesimg.workflows.register.arguments import RegisterArguments, RegisterEpiArguments

_EPILOG = """\b
Examples:
  bayesimg-register -in T1_brain -ref template -omat T1_to_template.mat -out T1_standard
  bayesimg-register -in bold -ref T1 -dof 6 -omat bold_to_T1.mat --report
  bayesimg-register -in atlas -ref T1 -applyxfm -init to_T1.mat -interp nearestneighbour -o labels
"""
_SEARCH_RANGES = ("searchrx", "searchry", "searchrz")
_FLIRT_FLAGS: dict[str, Any] = {
    name: f"-{name} --{name}" for name in RegisterArguments.__annotations__
} | {"in_": "-in --in", "out": "-out -o --out", "seed": None, **dict.fromkeys(_SEARCH_RANGES)}


@click.command(
    "epi_reg",
    cls=Command,
    no_args_is_help=True,
    rejected_flags={"--gdc": "correct the gradient distortion of the images first"},
)
@add_options(RegisterEpiArguments, seed=None)
@add_ignored_options("there are no intermediate files", "--noclean", is_flag=True)
@add_verbose_options("--verbose -v")
def epi_reg(**options: Any) -> None:
    """Register an EPI image to a T1 image by its white-matter boundary.

    \b
    Example:
      bayesimg-register epi_reg --epi=bold --t1=T1 --t1brain=T1_brain --out=bold_to_T1
    """
    require_output(options, "--out", "out")
    invoke_workflow("run_register_epi", options)


@click.command(
    cls=CommandWithSubcommands,
    commands=[epi_reg],
    epilog=_EPILOG,
    no_args_is_help=True,
    rejected_flags={
        "-2D": "only volumes are registered",
        **dict.fromkeys(("-wmcoords", "-wmnorms"), "the boundary is found from -wmseg"),
    },
)
@add_options(RegisterArguments, **_FLIRT_FLAGS)
@combine_decorators(
    click.option(
        f"-{each.name}", f"--{each.name}", type=float, nargs=2, metavar="MIN MAX", help=each.text
    )
    for each in list_arguments(RegisterArguments)
    if each.name in _SEARCH_RANGES
)
@add_ignored_options("one model serves every contrast", "-searchcost", "-bins")
@add_ignored_options(
    "the sampling follows the images' sizes",
    "-coarsesearch",
    "-finesearch",
    "-basescale",
    "-minsampling",
)
@add_ignored_options(
    "the sampling follows the images' sizes", "-noresample", "-forcescaling", is_flag=True
)
@add_ignored_options("outliers have bounded leverage", "-noclamp", is_flag=True)
@add_ignored_options("the sinc window is fixed", "-sincwidth", "-sincwindow")
@add_ignored_options("the result does not depend on it", "-anglerep")
@add_ignored_options("the boundary cost is signed", "-bbrtype", type=click.Choice(["signed"]))
@add_verbose_options("-v --verbose", "-displayinit")
@add_verbose_options("-verbose", is_flag=False)
def register(**options: Any) -> None:
    """Register two images of any contrast. Without an output, the matrix is printed."""
    is_printed = not any(options[name] for name in ("omat", "out", "output_directory"))
    if options["applyxfm"] or options["applyisoxfm"]:
        require_output(options, "-out", "out", "omat")
    # A script reads the cost from the first line.
    is_quiet = is_printed or "measurecost1" in (options["schedule"] or "")
    result = invoke_workflow("run_register", options, quiet=is_quiet)
    if is_printed:
        print_message(result.texts["registered.mat"].rstrip())
