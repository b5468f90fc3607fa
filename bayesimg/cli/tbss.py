"""`bayesimg-tbss`: FSL's TBSS scripts in one command, and the flags of tbss_skeleton."""

from typing import Any

import click

from bayesimg.cli.base import Command, CommandWithSubcommands, require_output
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.workflows.tbss.arguments import TbssArguments, TbssSkeletonArguments

_PROJECTION_NAMES = "threshold", "distance_map", "search_mask", "data", "projected"


@click.command(
    "tbss_skeleton",
    cls=Command,
    no_args_is_help=True,
    rejected_flags=dict.fromkeys(
        ("-d", "--debug", "-D", "--debug2"), "projection vectors and deprojection are not written"
    ),
)
@click.option(
    "-p",
    "--project",
    type=(float, str, str, str, str),
    metavar="THRESHOLD DISTANCE_MAP SEARCH_MASK DATA PROJECTED",
    help="Set these five options at once.",
)
@add_options(
    TbssSkeletonArguments,
    in_="-i --in",
    out="-o --out",
    alt_data="-a --alt-data",
    alt_skeleton="-s --alt-skeleton",
    seed=None,
)
def tbss_skeleton(project: tuple[Any, ...] | None, **options: Any) -> None:
    """Find the skeleton of a mean FA image, and project registered maps onto it.

    \b
    Examples:
      bayesimg-tbss tbss_skeleton -i mean_FA -o mean_FA_skeleton
      bayesimg-tbss tbss_skeleton -i mean_FA --data=all_FA --projected=all_FA_skeletonised
    """
    if project:
        options |= dict(zip(_PROJECTION_NAMES, project, strict=True))
    if options["data"]:
        require_output(options, "--projected", "projected")
    else:
        require_output(options, "--out", "out")
    invoke_workflow("run_tbss_skeleton", options)


@click.command(
    cls=CommandWithSubcommands,
    commands=[tbss_skeleton],
    epilog="""\b
Examples:
  bayesimg-tbss -o tbss sub-*/dti_FA.nii.gz --measure=MD --report
  bayesimg-permute -i tbss/stats/all_FA_skeletonised -o tbss/FA \\
      -m tbss/stats/mean_FA_skeleton_mask -d design.mat -t design.con --T2
""",
    no_args_is_help=True,
    rejected_flags={
        "-T": "FSL's FMRIB58_FA is not included: pass its path to --target",
        "-n": "the default target is a study template, which replaces the most typical subject",
        "-S": "the skeleton is always that of the study's mean FA",
    },
)
@click.argument("fa_images", nargs=-1, required=True)
@add_options(TbssArguments, fa_images=None, measures="--measure", target="-t --target")
def tbss(**options: Any) -> None:
    """Register FA maps to a study template in standard space, and sample them on its skeleton."""
    invoke_workflow("run_tbss", options)
