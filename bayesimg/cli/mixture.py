"""`bayesimg-mixture`: adaptive thresholds for a z or t map, with the flags of mm."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.mixture.arguments import MixtureArguments

_FIXED_FIELD = "the spatial prior has no precision parameter; --nonspatial disables it"
_FIXED_CLASSES = "the classes are fitted jointly with the field; --null-sd fixes the null class"
_REJECTED = {
    **dict.fromkeys(("--fmp", "--fixmrfprec"), _FIXED_FIELD),
    **dict.fromkeys(("--nut", "--noupdatetheta"), _FIXED_CLASSES),
}

_EPILOG = """\b
Examples:
  bayesimg-mixture --sdf=zstat1 --mask=mask --logdir=out --report
  bayesimg-mixture --sdf=tstat1 --dof=19 --fdr=0.05 --logdir=out
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True, rejected_flags=_REJECTED)
@add_options(
    MixtureArguments,
    default_output="logdir",
    spatialdatafile="--sdf --spatialdatafile",
    mask="-m --mask",
    nonspatial="--nonspatial --ns",
    threshold="--th --thresh --threshold",
    output_directory="-l --logdir --ld",
)
@add_ignored_options(
    "the MRF weight is estimated to convergence from any initial value",
    *("--mps --mrfprecstart", "--mpm --mrfprecmultiplier", "--im --initmultiplier"),
)
@add_ignored_options("the fit runs until it has converged", "--ni --niters")
@add_ignored_options("the classes are discrete", "--phi")
@add_ignored_options("the report uses the statistic map", "--edf --epiexampledatafile")
@add_ignored_options("the provenance file always has the run time", "--timingon", is_flag=True)
@add_verbose_options("--verbose -V")
@add_verbose_options("--debuglevel --debug", is_flag=False)
def mixture(**options: Any) -> None:
    """Estimate the probability that each voxel of a map is active, and threshold it."""
    invoke_workflow("run_mixture", options)
