"""`bayesimg-group`: mixed-effects group inference, with the flags of flameo."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.errors import InputError
from bayesimg.workflows.group.arguments import GroupArguments

_NO_SAMPLING = "the posterior is integrated in every voxel, not sampled"
_REQUIRED_FLAGS = {"cope": "--cope", "designfile": "--dm", "tcontrastsfile": "--tc"}

_EPILOG = """\b
A --table has a row for each subject. Its column cope names an image, and so may varcope and
dof. The other columns are covariates, unless they are identifiers: a text column is a factor,
and a numeric column has a slope.

\b
Examples:
  bayesimg-group --cope=cope --varcope=varcope --mask=mask --dm=design.mat --tc=design.con --ld=out
  bayesimg-group sub-*/glm --effect="face - house" --table=participants.tsv --ld=out
  bayesimg-group --table=subjects.tsv --mask=mask --contrast="patients - controls" \\
      --inferoutliers --permutations=5000 --ld=out --report
"""


# The workflow accepts lists of images, but flameo's flags are given once.
@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.argument("glm_directories", nargs=-1, metavar="[GLM_DIRECTORY]...")
@click.option("--cope", "--copefile", metavar="IMAGE", help="Effects, a volume per subject.")
@click.option(
    "--varcope", "--vc", "--vcope", "--varcopefile", metavar="IMAGE", help="Their variances."
)
@click.option(
    *("--dvc", "--dvcope", "--dofvarcope", "--dofvarcopefile", "dofvarcope"),
    metavar="IMAGE",
    help="The variances' degrees of freedom.",
)
@click.option(
    *("--vef", "--voxelwise_ev_filenames", "voxelwise_ev_filenames"),
    metavar="IMAGE,...",
    help="The values of voxelwise regressors.",
)
@add_options(
    GroupArguments,
    default_output="logdir",
    glm_directories=None,
    cope=None,
    varcope=None,
    dofvarcope=None,
    voxelwise_ev_filenames=None,
    voxelwise_ev_numbers="--ven --voxelwise_ev_numbers",
    mask="--mask --maskfile",
    designfile="--dm --designfile",
    tcontrastsfile="--tc --tcf --tcontrastsfile",
    fcontrastsfile="--fc --fcf --fcontrastsfile",
    covsplitfile="--cs --csf --covsplitfile",
    inferoutliers="--inferoutliers --io",
    nopeoutput="--nopeoutput --npo",
    output_directory="--logdir --ld",
)
@add_ignored_options(_NO_SAMPLING, "--njumps --nj", "--burnin --bi", "--sampleevery --se")
@add_ignored_options(_NO_SAMPLING, "--zlowerthreshold --zlt", "--zupperthreshold --zut")
@add_ignored_options(_NO_SAMPLING, "--fixmean --fm", is_flag=True)
@add_ignored_options("the degrees of freedom have no sampling noise", "--sigma_dofs --sdof")
@add_ignored_options("outlier inference runs until it converges", "--io_niters --ioni")
@add_ignored_options("the outlier fraction has a prior in each voxel, and is not smoothed", "--so")
@add_ignored_options("the degrees of freedom are always written", "--outputdof --od", is_flag=True)
@add_ignored_options("the provenance file always has the run time", "--timingon --to", is_flag=True)
@add_ignored_options("CIFTI-2 is recognised by its content", "--CIFTI", is_flag=True)
@add_verbose_options("--verbose -V -v")
@add_verbose_options("--debuglevel --debug --db", is_flag=False)
def group(**options: Any) -> None:
    """Infer group effects from subjects' effects and their variances."""
    # As in flameo, the design has no default here, so that an omitted flag is noticed.
    missing_flags = [flag for name, flag in _REQUIRED_FLAGS.items() if not options[name]]
    if missing_flags and not (options["table"] or options["glm_directories"]):
        raise InputError(
            f"expected glm directories or --table, or else the flags {', '.join(missing_flags)}"
        )
    invoke_workflow("run_group", options)
