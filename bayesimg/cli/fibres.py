"""`bayesimg-fibres`: crossing fibres, with the flags of xfibres or of bedpostx."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.mcmc_flags import MCMC_FLAGS
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.errors import InputError
from bayesimg.workflows.fibres.arguments import INPUT_NAMES, FibresArguments

_BEDPOSTX_FLAGS = {
    "-n": "--nf",
    "-w": "--fudge",
    "-b": "--bi",
    "-j": "--nj",
    "-s": "--se",
    "-model": "--model",
    "-g": "--folder-gradnonlin",
    "-c": "--no-cuda-queue",
}

_EPILOG = """\b
With a subject's DIRECTORY first, it reads data, nodif_brain_mask, bvals and bvecs there, writes
DIRECTORY.bedpostX, and takes bedpostx's flags and defaults as well:
  -n FIBRES (3)   -model N (2)   -w ARD_WEIGHT (1)   -g (use grad_dev)
  -b BURN_IN (1000)   -j JUMPS (1250)   -s SAMPLE_EVERY (25)
Without one, the default output directory is logdir.

\b
Examples:
  bayesimg-fibres subject --report
  bayesimg-fibres -k dwi -m mask -b bvals -r bvecs --ld=out --nf=3 --model=2 --nj=1250 --se=25
"""


class _FibresCommand(Command):
    def make_context(self, info_name: str | None, args: list[str], *rest: Any, **extra: Any) -> Any:
        """Translate bedpostx's flags into xfibres's, in which -b and -m mean something else."""
        if args and not args[0].startswith("-"):
            args = [_BEDPOSTX_FLAGS.get(argument, argument) for argument in args]
        return super().make_context(info_name, args, *rest, **extra)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Read a leading positional argument as the subject's directory."""
        if args and not args[0].startswith("-"):
            args = [f"--folder={args[0]}", *args[1:]]
        elif flags := [flag for flag in args if flag in _BEDPOSTX_FLAGS and flag != "-b"]:
            raise InputError(
                f"{flags[0]} is one of bedpostx's flags, which need the subject's directory first"
            )
        return super().parse_args(ctx, args)

    def format_argv(self, values: Mapping[str, Any]) -> list[str]:
        """Put any `subject_directory` first."""
        remaining = dict(values)
        subject = remaining.pop("subject_directory", None)
        return [str(subject)] * (subject is not None) + super().format_argv(remaining)


@click.command(
    cls=_FibresCommand,
    rejected_flags={"--rfudge": "R has a Gaussian prior, set by --Rmean and --Rstd"},
    epilog=_EPILOG,
    no_args_is_help=True,
    options_metavar="[DIRECTORY] [OPTIONS]",
)
@add_options(
    FibresArguments,
    default_output=None,
    output_directory="-o --logdir --ld",
    data="-k --data --datafile",
    mask="-m --mask --maskfile",
    bvals="-b --bvals",
    bvecs="-r --bvecs",
    nfibres="--nfibres --nf",
    subject_directory=None,
    **MCMC_FLAGS,
)
# Shards store these two flags, into which bedpostx's syntax is translated.
@click.option(
    "--folder",
    "subject",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    hidden=True,
)
@click.option("--folder-gradnonlin", "uses_grad_dev", is_flag=True, hidden=True)
@add_ignored_options(
    "every voxel is initialised from its tensor and nonlinear fits",
    *("--nospat", "--nonlinear", "--cnonlinear"),
    is_flag=True,
)
@add_ignored_options("jobs are never submitted", "--no-cuda-queue", is_flag=True)
@add_verbose_options("--verbose -V")
@add_ignored_options("absent fibres can return, so ARD needs no delay", "--burnin_noard --bn")
@add_ignored_options("proposals adapt throughout burn-in only", "--updateproposalevery --upe")
def fibres(subject: Path | None, uses_grad_dev: bool, **options: Any) -> None:
    """Sample up to three fibres in every voxel, and how many there are."""
    if subject:
        options["subject_directory"] = subject
        if uses_grad_dev and not options["gradnonlin"]:
            options["gradnonlin"] = subject / "grad_dev"
    elif missing := [f"--{name}" for name in INPUT_NAMES if not options[name]]:
        raise InputError(f"expected a subject's directory first, or else {', '.join(missing)}")
    # A link to the directory gets its results beside the link, as with bedpostx.
    default_output = f"{os.path.abspath(subject)}.bedpostX" if subject else "logdir"  # noqa: PTH100
    options["output_directory"] = options["output_directory"] or default_output
    invoke_workflow("run_fibres", options)
