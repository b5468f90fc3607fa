"""`bayesimg-permute`: permutation inference, with the flags of randomise."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.permute.arguments import PermuteArguments

_REJECTED = {
    **dict.fromkeys(("--vxl", "--vxf"), "for voxelwise regressors, use bayesimg-group --vef"),
    **dict.fromkeys(("-Q", "--skipto"), "split a run with --shard=K/N and `bayesimg merge`"),
    "-q": "a run prints its number of permutations, and -n 0 runs all of them",
    "--twopass": "clusters are not normalised for local smoothness",
    "--film": "rows are assumed to be exchangeable, and are not prewhitened",
    "--permout": "permuted maps are not kept; -P writes the permutations",
    "-U": "the nuisance regressors are always handled by Freedman and Lane's method",
}
_EPILOG = """\b
Examples:
  bayesimg-permute -i maps -o out/mean -m mask -1 -T --two-sided
  bayesimg-permute -i all_FA_skeletonised -o tbss -m mean_FA_skeleton_mask \\
      -d design.mat -t design.con --T2 --report
"""


class _PermuteCommand(Command):
    def format_argv(self, values: Mapping[str, Any]) -> list[str]:
        """Join the output directory and the prefix into -o."""
        remaining = dict(values)
        output = Path(remaining.pop("output_directory"), remaining.pop("prefix"))
        return super().format_argv(remaining | {"output": output})


@click.command(cls=_PermuteCommand, epilog=_EPILOG, no_args_is_help=True, rejected_flags=_REJECTED)
@click.option("-o", "--out", "output", metavar="PREFIX", required=True, help="Starts output names.")
@add_options(
    PermuteArguments,
    output_directory=None,
    prefix=None,
    in_="-i --in",
    mask="-m --mask",
    design="-d --design",
    t_contrasts="-t --t-contrasts",
    f_tests="-f --f-tests",
    one_sample="-1 --one-sample",
    demean="-D --demean",
    blocks="-e --blocks",
    permute_blocks="--permuteBlocks --permute-blocks",
    permutations="-n --permutations",
    f_only="--fonly",
    voxelwise="-x --voxelwise",
    tfce="-T --tfce",
    tfce_2d="--T2",
    tfce_h="--tfce_H",
    tfce_e="--tfce_E",
    tfce_c="--tfce_C",
    cluster_extent="-c --cluster-extent",
    cluster_mass="-C --cluster-mass",
    f_cluster_extent="-F --f-cluster-extent",
    f_cluster_mass="-S --f-cluster-mass",
    variance_smoothing="-v --variance-smoothing",
    raw="-R --raw",
    null_distributions="-N --null-distributions",
    permutation_vectors="-P --permutation-vectors",
    glm_output="--glm_output",
)
@add_ignored_options("TFCE is integrated exactly, with no step", "--tfce_D")
@add_ignored_options("constant voxels have no statistic", "--norcmask", is_flag=True)
@add_ignored_options("progress is shown only on a terminal", "--quiet", is_flag=True)
@add_verbose_options("--verbose -V", "--debug")
def permute(output: str, **options: Any) -> None:
    """Test contrasts by permutation, by voxel, cluster extent, cluster mass or TFCE."""
    from bayesimg.io.images import strip_image_extension

    directory, prefix = os.path.split(strip_image_extension(output))
    invoke_workflow(
        "run_permute", options | {"output_directory": directory or ".", "prefix": prefix}
    )
