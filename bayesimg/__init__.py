"""Bayesian analysis of brain MRI. Each command `bayesimg-NAME` is also a function, `run_NAME`."""

import importlib

__version__ = "0.2.0"

COMMAND_NAMES = (
    *("asl", "bms", "brainmask", "connect", "dcm", "decode", "dim", "fibres", "fieldmap", "fit"),
    *("glm", "group", "hrf", "ica", "mixture", "permute", "phase", "ppm", "prf", "realign"),
    *("regions", "register", "resample", "segment", "shape", "tbss", "tensor", "track"),
    *("transform", "unwarp", "warp"),
)
# The commands that compose the others.
PIPELINE_NAMES = ("bids",)
WORKFLOW_NAMES = (
    *(f"run_{name}" for name in COMMAND_NAMES if name != "shape"),
    *("run_fieldmap_prepare", "run_register_epi", "run_tbss_skeleton", "run_unwarp_apply"),
    *("run_shape_train", "run_shape_fit", "run_shape_group"),
    *("run_transform_compose", "run_transform_convert", "run_transform_invert"),
)

TYPE_CHECKING = False  # importing typing would triple the time that this import takes
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def __getattr__(name: str) -> Callable[..., Any]:
    """Import a workflow on first use, so that `import bayesimg` loads no library."""
    if name == "run_bids":
        return importlib.import_module("bayesimg.pipelines.study").run_bids
    if name not in WORKFLOW_NAMES:
        raise AttributeError(f"module 'bayesimg' has no attribute {name!r}")
    module = importlib.import_module(f"bayesimg.workflows.{name.split('_')[1]}.workflow")
    return getattr(module, name)


def __dir__() -> list[str]:
    return [*globals(), *WORKFLOW_NAMES, "run_bids"]
