"""`run_transform` and its subcommands: invert, compose and convert transforms."""

from bayesimg.workflows.transform.conversion import run_transform_convert
from bayesimg.workflows.transform.fields import run_transform_compose, run_transform_invert
from bayesimg.workflows.transform.matrices import run_transform

__all__ = [
    "run_transform",
    "run_transform_compose",
    "run_transform_convert",
    "run_transform_invert",
]
