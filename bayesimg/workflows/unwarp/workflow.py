"""`run_unwarp` and its subcommand."""

from bayesimg.workflows.unwarp.from_coefficients import run_unwarp_apply
from bayesimg.workflows.unwarp.from_field_map import run_unwarp

__all__ = ["run_unwarp", "run_unwarp_apply"]
