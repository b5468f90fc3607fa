"""`bayesimg-track`: probabilistic tractography, with the flags of probtrackx2."""

from dataclasses import MISSING
from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import (
    IGNORED_OPTIONS,
    add_ignored_options,
    add_options,
    combine_decorators,
)
from bayesimg.errors import InputError
from bayesimg.workflows.arguments import list_arguments
from bayesimg.workflows.track.arguments import TrackArguments

_REJECTED_FLAGS = {
    "--mesh": "pass the meshes of GIFTI values as --surface-left and --surface-right",
    "--onewayonly": "streamlines leave a surface in both directions",
    "--fopd": "streamlines are counted only on the seed grid",
    "--no_integrity": "every step draws a fibre sample",
    **dict.fromkeys(("--omatrix4", "--target4", "--colmask4"), "only matrices 1 to 3 exist"),
    **dict.fromkeys(
        ("--prefdir", "--locfibchoice", "--loccurvthresh"), "tracking rules cannot vary by voxel"
    ),
    **dict.fromkeys(("--savepaths", "--opathdir"), "save streamlines with --streamlines=NAME.tck"),
    "--otargetpaths": "run once for each target, with the target as --waypoints",
    "--osampfib": "the sampled fibres are not stored",
    "--noprobinterpol": "probabilistic interpolation is always used",
}

_EPILOG = """\b
MASKS is a binary image, or a text file that lists images. Masks and outputs are in seed space.
Seeds, targets and waypoints may be GIFTI surfaces in world coordinates.

\b
Examples:
  bayesimg-track -s s.bedpostX/merged -m s.bedpostX/nodif_brain_mask -x seeds --dir=out \\
      --waypoints=target --loopcheck --streamlines=tract.tck
  bayesimg-track -s s.bedpostX/merged -m s.bedpostX/nodif_brain_mask -x regions.txt --network
"""

# As in probtrackx2, these options take one file, although the workflow also accepts a list.
_MASK_OPTIONS = {
    argument.name: click.option(
        *(("-x", "--seed") if argument.name == "seed_masks" else (f"--{argument.name}",)),
        argument.name,
        metavar=argument.metavar,
        required=argument.default is MISSING,
        help=argument.text,
    )
    for argument in list_arguments(TrackArguments)
    if argument.metavar == "MASKS"
}


@click.command(cls=Command, rejected_flags=_REJECTED_FLAGS, epilog=_EPILOG, no_args_is_help=True)
@combine_decorators(_MASK_OPTIONS.values())
@add_options(
    TrackArguments,
    default_output="logdir",
    output_directory="--dir",
    samples="-s --samples",
    mask="-m --mask",
    out="-o --out",
    nsamples="-P --nsamples",
    nsteps="-S --nsteps",
    cthr="-c --cthr",
    loopcheck="-l --loopcheck",
    usef="-f --usef",
    seed="--rseed",
    **dict.fromkeys(_MASK_OPTIONS),
)
@click.option("--opd", is_flag=True, hidden=True, expose_value=False)
@click.option("--os2t", is_flag=True, hidden=True)
@click.option("-V", "--verbose", type=int, default=0, hidden=True)
@add_ignored_options("surfaces are tested by voxel", "--closestvertex", is_flag=True)
def track(os2t: bool, verbose: int, **options: Any) -> None:
    """Trace streamlines through fibre samples, and count the voxels and regions they visit."""
    if os2t and not options["targetmasks"]:
        raise InputError("--os2t needs --targetmasks")
    if verbose > 1:
        raise InputError("--verbose=2 is not supported: use --streamlines=NAME.tck")
    if verbose:
        log_line = "--verbose has no effect: the log is always complete"
        click.get_current_context().meta[IGNORED_OPTIONS] += (log_line,)
    invoke_workflow("run_track", options)
