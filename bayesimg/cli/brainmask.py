"""`bayesimg-brainmask`: brain extraction, with the flags of bet."""

from typing import Any

import click

from bayesimg.cli.base import Command, require_output
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.brainmask.arguments import BrainmaskArguments

_EPILOG = """\b
Examples:
  bayesimg-brainmask T1 T1_brain -m --report
  bayesimg-brainmask bold bold_brain -F
"""
_REGISTRATION_REASON = "the brain is located by registration to a template"
_REJECTED_FLAGS = {
    **dict.fromkeys(("-A", "-A2"), "scalp and inner skull surfaces are not estimated"),
    **dict.fromkeys(("-t", "--threshold"), "threshold the brain image afterwards"),
}


@click.command(cls=Command, epilog=_EPILOG, rejected_flags=_REJECTED_FLAGS, no_args_is_help=True)
@click.argument("image", metavar="IMAGE")
@click.argument("out", metavar="PATH", required=False)
@add_options(
    BrainmaskArguments,
    image=None,
    out=None,
    mask="-m --mask",
    nooutput="-n --nooutput",
    fraction="-f --fraction",
    gradient="-g --gradient",
    functional="-F --functional",
    skull="-s --skull",
    outline="-o --outline",
    mesh="-e --mesh",
    seed=None,
)
@click.option("-B", "implies_mask", is_flag=True, hidden=True)
@add_ignored_options(_REGISTRATION_REASON, "-R", is_flag=True)
@add_ignored_options(_REGISTRATION_REASON, "-r --radius", type=float)
@add_ignored_options(_REGISTRATION_REASON, "-c --centre", type=float, nargs=3)
@add_ignored_options("the template excludes the eyes and optic nerves", "-S", is_flag=True)
@add_ignored_options("the surface may extend beyond the field of view", "-Z", is_flag=True)
@add_verbose_options("--verbose -v", "-d")
def brainmask(implies_mask: bool, **options: Any) -> None:
    """Extract the brain from IMAGE, a head of any MR contrast, and write it to PATH."""
    require_output(options, "PATH", "out")
    # bet's -B removes the bias field and the neck, as every run does here, and writes the mask.
    options["mask"] |= implies_mask
    invoke_workflow("run_brainmask", options)
