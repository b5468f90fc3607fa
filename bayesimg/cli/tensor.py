"""`bayesimg-tensor`: diffusion tensors, with the flags of dtifit."""

from typing import Any

import click

from bayesimg.cli.base import Command, require_output
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import add_ignored_options, add_options, add_verbose_options
from bayesimg.workflows.tensor.arguments import TensorArguments

_EPILOG = """\b
Examples:
  bayesimg-tensor -k dwi -m mask -b bvals -r bvecs -o dti --report
"""
_REGION_FLAGS = (
    *("--littlebit", "-x", "-X", "-y", "-Y", "-z", "-Z"),
    *(f"--{axis}{bound}" for axis in "xyz" for bound in ("min", "max")),
)
_REJECTED_FLAGS = {
    **dict.fromkeys(("--kurt", "--kurtdir"), "the model has no kurtosis term"),
    "--cni": "the model has no confound regressors",
    **dict.fromkeys(_REGION_FLAGS, "select the region with --mask"),
}


@click.command(cls=Command, rejected_flags=_REJECTED_FLAGS, epilog=_EPILOG, no_args_is_help=True)
@add_options(
    TensorArguments,
    data="-k --data",
    mask="-m --mask",
    bvals="-b --bvals",
    bvecs="-r --bvecs",
    out="-o --out",
    save_tensor="--save_tensor --save-tensor",
    seed=None,
)
@add_ignored_options("the fit is always weighted", "--wls -w", is_flag=True)
@add_verbose_options("--verbose -V")
def tensor(**options: Any) -> None:
    """Fit a diffusion tensor in every voxel, with the uncertainty of FA, MD and its direction."""
    require_output(options, "--out", "out")
    invoke_workflow("run_tensor", options)
