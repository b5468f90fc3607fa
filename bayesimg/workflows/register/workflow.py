"""`run_register` and its subcommand for EPI images."""

from bayesimg.workflows.register.epi import run_register_epi
from bayesimg.workflows.register.linear import run_register

__all__ = ["run_register", "run_register_epi"]
