"""`bayesimg-bms`: Bayesian model selection, for a table or in every voxel."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import Decorator, add_options
from bayesimg.workflows.bms.arguments import BmsArguments

_EPILOG = """\b
IMAGES is one image with a volume per subject, or a quoted glob pattern that matches one image,
or one output directory of bayesimg-glm, for each subject.

\b
Examples:
  bayesimg-bms --table evidence.tsv -o out
  bayesimg-bms --evidence short.nii.gz --evidence long.nii.gz --mask mask -o out --report
  bayesimg-bms --evidence 'short=sub-*/short' --evidence 'long=sub-*/long' --regions atlas -o out
"""


def _add_repeatable_option(flag: str, metavar: str, text: str) -> Decorator:
    return click.option(flag, multiple=True, metavar=metavar, help=text)


@click.command(cls=Command, epilog=_EPILOG, no_args_is_help=True)
@click.argument("more_evidence", nargs=-1, metavar="")
@_add_repeatable_option("--evidence", "[MODEL=]IMAGES", "Log evidence maps; once for each model.")
@_add_repeatable_option("--family", "NAME=A,B,...", "Also compare families; once for each.")
@_add_repeatable_option(
    "--parameter", "MODEL=IMAGES", "Average these maps over models; MODEL=0 if a model lacks it."
)
@_add_repeatable_option("--variance", "MODEL=IMAGES", "The posterior variances of --parameter.")
@add_options(
    BmsArguments, evidence=None, family=None, parameter=None, variance=None, mask="-m --mask"
)
def bms(more_evidence: tuple[str, ...], **options: Any) -> None:
    """Compare models across subjects by their log evidences, with fixed and random effects."""
    if more_evidence and len(options["evidence"]) != 1:
        raise click.UsageError(
            f"unexpected argument {more_evidence[0]}: give --evidence once before all models, or "
            "before each, and quote patterns"
        )
    invoke_workflow("run_bms", options | {"evidence": options["evidence"] + more_evidence})
