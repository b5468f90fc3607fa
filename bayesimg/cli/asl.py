"""`bayesimg-asl`: from a raw ASL scan to calibrated perfusion, with oxford_asl's flags."""

import math
import re
from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.options import (
    Decorator,
    add_ignored_options,
    add_options,
    add_verbose_options,
    combine_decorators,
    replace_argument_names,
    select_flag,
)
from bayesimg.workflows.arguments import Argument, list_arguments
from bayesimg.workflows.asl.arguments import AslArguments

_REGISTRATION_REASON = "register the series yourself, and pass --asl2struc"
_SENSITIVITY_REASON = "coil sensitivity is not corrected; voxelwise calibration cancels it"
_EPOCHS_REASON = "split the series into epochs, and run each"
_REGISTRATION_FLAGS = "-r --regfrom-method --regfrom-bet-thresh --reg-init-bbr --finalreg"
_REJECTED_FLAGS = dict.fromkeys(_REGISTRATION_FLAGS.split(), _REGISTRATION_REASON) | {
    "--fa": "Look-Locker readouts are not modelled",
    "--gdcwarp": "gradient nonlinearity is not corrected; apply the warp with bayesimg-resample",
    "--region-analysis-psf": "blurring along z is not modelled",
    "--region-analysis-save-rois": "regions are weights, which are not written as masks",
    "--senscorr": _SENSITIVITY_REASON,
    "--cref": _SENSITIVITY_REASON,
    "--isen": _SENSITIVITY_REASON,
    "--elen": _EPOCHS_REASON,
    "--eol": _EPOCHS_REASON,
    "--zblur": "blurring along z is not modelled",
    "--model-options": "use bayesimg-fit for the model's other options",
    "--artonly": "use bayesimg-fit with --inferart alone",
    "--norm": "divide by the grey matter mean that is written",
}
_ARGUMENTS = list_arguments(AslArguments)
_SPELLINGS = {
    "series": "-i --input",
    "mask": "-m --mask",
    "lambda_": "--lambda",
    "struct": "-s --struct",
    "sbrain": "--sbrain --strucbet",
    "struct2std": "-t --struct2std",
    "stdbrain": "-S --stdbrain",
    "artoff": "--artoff --artsupp",
    "calib": "-c --calib",
    "m0": "--M0 --m0",
}
_EPILOG = """\b
Examples:
  bayesimg-asl -i sub-01/perf/sub-01_asl.nii.gz -o out --report
  bayesimg-asl -i asl -o out --iaf=tc --casl --bolus=1.4 --plds=0.25,0.5,0.75,1,1.25,1.5 \\
    --slicedt=0.0465 -c m0 --tr=4.1
  bayesimg-asl -i sub-01/perf/sub-01_asl.nii.gz -o out --mc -s T1 --pvcorr --region-analysis
"""


def _parse_numbers(argument: Argument, text: str) -> Any:
    """Parse one finite number, or for a sequence a comma-separated list."""
    try:
        numbers = [argument.item_type(word) for word in re.findall(r"[^,\s]+", text)]
    except ValueError:
        numbers = []
    if numbers and all(map(math.isfinite, numbers)) and (argument.is_sequence or len(numbers) == 1):
        return numbers if argument.is_sequence else numbers[0]
    plural = "integers" if argument.item_type is int else "numbers"
    expected = f"comma-separated {plural}" if argument.is_sequence else "one number"
    raise click.BadParameter(f"expected {expected}, with a point for decimals; found {text!r}")


def _build_option(argument: Argument) -> Decorator:
    """Return an option in oxford_asl's syntax, such as --spatial=off or --plds=1,2."""
    settings: dict[str, Any] = {"type": bool, "is_flag": False, "flag_value": "on"}
    metavar = "[on|off]"
    if argument.item_type is not bool:
        settings = {"type": lambda text: _parse_numbers(argument, text)}
        metavar = argument.metavar or "X"
    flags = _SPELLINGS.get(argument.name, f"--{argument.name.replace('_', '-')}").split()
    text = argument.description
    return click.option(*flags, argument.name, default=None, metavar=metavar, help=text, **settings)


def _add_asl_options() -> Decorator:
    custom = [
        argument
        for argument in _ARGUMENTS
        if argument.name in AslArguments.__annotations__.keys() - {"pvaligned"}
        and (argument.is_sequence or argument.item_type in (bool, float))
    ]
    flags = _SPELLINGS | {argument.name: None for argument in custom}
    standard = add_options(AslArguments, default_output=".", **flags)
    return combine_decorators([standard, *map(_build_option, custom)])


@click.command(cls=Command, rejected_flags=_REJECTED_FLAGS, epilog=_EPILOG, no_args_is_help=True)
@_add_asl_options()
@add_ignored_options(
    "it configures a step that only oxford_asl has",
    *("--fast", "--fulldata", "--noiseprior", "--advout", "--devel"),
    is_flag=True,
)
@add_ignored_options("variances are always written", "--vars", is_flag=True)
@add_ignored_options("--report shows the quality checks", "--qc-output", is_flag=True)
@add_verbose_options("--debug")
@add_ignored_options("the log is always complete", "--verbose", is_flag=False, flag_value="1")
@click.help_option("--more", hidden=True)
def asl(**options: Any) -> None:
    """Estimate perfusion and arrival time, with their variances, from an ASL series.

    It takes oxford_asl's flags. A BIDS scan needs none of them, and each overrides its sidecar.
    """
    invoke_workflow("run_asl", options)


def _merge_option_help(command: click.Command) -> None:
    """Put the custom and standard options in the arguments' order, and link their references."""
    indices = {argument.name: index for index, argument in enumerate(_ARGUMENTS)}
    command.params.sort(key=lambda option: indices.get(str(option.name), len(indices)))
    flags = {str(option.name): select_flag(option.opts) for option in command.params}
    for option in command.params:
        if isinstance(option, click.Option) and option.help:
            option.help = replace_argument_names(option.help, flags)


_merge_option_help(asl)
