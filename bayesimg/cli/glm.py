"""`bayesimg-glm`: the first-level linear model, with the flags of film_gls."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options
from bayesimg.workflows.glm.arguments import GlmArguments

_POOLING_REASON = (
    "autocorrelations are always pooled over space, by a weight estimated from the data"
)
_NOISE_REASON = "the noise model is always autoregressive: see --ar-order"
_REJECTED_FLAGS = {
    "--ac": "the effects are always fitted; the autocorrelations are in threshac1",
    "--outputpwdata": "prewhitened data are not written, only their residuals",
    "--in2": "pass the mesh as --surface-left or --surface-right",
    "--mf": "the baseline of perfusion subtraction is not re-estimated",
    "--mft": "the baseline of perfusion subtraction is not re-estimated",
    "--ven": "regressors cannot vary over voxels",
    "--vef": "regressors cannot vary over voxels",
}

_EPILOG = """\b
For several runs, give --in, --events (or --pd) and --confounds once for each, in the same order.
With --events, effects are in percent signal change. With --pd, they are in the data's units, and
drift is modelled only if --high-pass is given.

\b
Examples:
  bayesimg-glm --in=bold --pd=design.mat --con=design.con --rn=stats --thr=1000
  bayesimg-glm --in=bold --mask=mask --events=events.tsv --contrast='face - house' -o out
  bayesimg-glm --in=bold --mask=mask --events=events.tsv --prior=spatial -o out --report
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True, rejected_flags=_REJECTED_FLAGS)
@add_options(
    GlmArguments,
    default_output="results",
    data="--in -i",
    output_directory="--rn -o --output --out",
    mask="-m --mask",
    design="--pd --design",
    residuals="--residuals/--no-residuals",
)
@add_ignored_options(_POOLING_REASON, "--sa", is_flag=True)
@add_ignored_options(_POOLING_REASON, "--ms", "--epith", type=float)
@add_ignored_options(_NOISE_REASON, "--ar", "--pava", is_flag=True)
@add_ignored_options(_NOISE_REASON, "--tukey", "--mt", type=float)
@add_ignored_options(
    "the input's format gives its kind", "--mode", type=click.Choice(["volumetric", "surface"])
)
@add_ignored_options(
    "the log is always complete, and prewhitened data are not written", "-v --verbose", is_flag=True
)
def glm(**options: Any) -> None:
    """Fit a linear model with autocorrelated noise to fMRI, under a flat or an estimated prior."""
    invoke_workflow("run_glm", options)
