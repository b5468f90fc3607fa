"""`run_tbss` and its subcommand for skeletons."""

from bayesimg.workflows.tbss.skeleton import run_tbss_skeleton
from bayesimg.workflows.tbss.study import run_tbss

__all__ = ["run_tbss", "run_tbss_skeleton"]
