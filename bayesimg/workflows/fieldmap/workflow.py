"""`run_fieldmap` and its subcommand."""

from bayesimg.workflows.fieldmap.opposite_scans import run_fieldmap
from bayesimg.workflows.fieldmap.phase_difference import run_fieldmap_prepare

__all__ = ["run_fieldmap", "run_fieldmap_prepare"]
