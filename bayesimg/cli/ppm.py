"""`bayesimg-ppm`: the posterior probability that an effect exceeds a threshold."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_options
from bayesimg.errors import InputError
from bayesimg.workflows.ppm.arguments import PpmArguments

_EPILOG = """\b
Examples:
  bayesimg-ppm --in=glm --contrast='face - house' --effect=0.5% -o out --report
  bayesimg-ppm --in=asl --parameter=perfusion_calib --effect=20 --below -o out
  bayesimg-ppm --mean=cope1 --variance=varcope1 --dof=19 --prior-sd=30 -o out
  bayesimg-ppm -a 4.1,5.2,4.8,4.4 -b 6.0,5.1,6.6,5.9 --effect=0.5
"""


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.option(
    *("-i", "--in", "in_"),
    type=click.Path(exists=True, file_okay=False),
    metavar="DIRECTORY",
    help="The output of glm, group, fit or asl, or of film_gls or flameo.",
)
@click.option("-a", "--a", metavar="LIST", help="A sample: comma-separated numbers, or a file.")
@click.option("-b", "--b", metavar="LIST", help="A second sample. The effect is mean(B) - mean(A).")
@click.option("--interval", metavar="X,Y", help="Also compute the probability of this interval.")
@add_options(
    PpmArguments,
    default_output=None,
    in_=None,
    a=None,
    b=None,
    interval=None,
    mask="-m --mask",
    probability="--probability --th",
    stated_null="--stated-null/--fitted-null",
)
def ppm(**options: Any) -> None:
    """Map the probability that an effect exceeds a threshold, or compare two samples."""
    if (options["in_"] or options["mean"]) and not options["output_directory"]:
        raise InputError("expected -o DIRECTORY, the output directory for the maps")
    invoke_workflow("run_ppm", options)
