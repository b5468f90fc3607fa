"""`bayesimg-fit`: any voxelwise model by any method, with fabber's flags."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import click

from bayesimg.cli.base import Command
from bayesimg.cli.invocation import invoke_workflow
from bayesimg.cli.mcmc_flags import MCMC_FLAGS
from bayesimg.cli.options import Decorator, add_options
from bayesimg.errors import InputError
from bayesimg.workflows.fit.arguments import (
    MODEL_NAMES,
    FitArguments,
    MethodName,
    normalise_option_name,
)

_OPTION_REFERENCE = re.compile(r"`(model_options\[)?([^`=\s\]]+)\]?(=[^`\s]*)?`")
_OPTION_FILE_FLAGS = ("-@", "-f", "--optfile")
_MAX_NESTING = 8
# fabber takes these without --data, so they are rejected before that is reported as missing.
_UNSUPPORTED_MODES = {
    "--data1": "join the series into one image, in the order of --data-order, and pass --data",
    **dict.fromkeys(
        ("--listparams", "--descparams", "--listoutputs"),
        "a fit lists its parameters in paramnames.txt, and their priors in the log",
    ),
    **dict.fromkeys(
        ("--evaluate", "--evaluate-params", "--evaluate-nt", "--evaluate-data"),
        "--save-model-fit writes the prediction of a fit",
    ),
}

_EPILOG = """\b
Priors, for N = 1, 2, ...:
  --PSP_bynameN=NAME            the parameter that the next five apply to
  --PSP_bynameN_type=N|M|A|I    Gaussian, spatial, ARD, or centred on an image
  --PSP_bynameN_mean=X  --PSP_bynameN_prec=X  --PSP_bynameN_image=IMAGE
  --PSP_bynameN_transform=I|L|S|F    identity, log, softplus, fraction

\b
Models:
  aslrest  --ti1=S ... or --pld1=S ... or --tiimg=IMAGE   --tau=S or --tau1=S ...   --casl
           --repeats=N or --rpt1=N ...   --iaf=diff|tc|ct --ibf=tis|rpt
           --slicedt=S --sliceband=N
           --inctiss --infertiss --incbat --inferbat --inferart --infertau --infert1
           --incwm --incpve --pvcorr --pvgm=IMAGE --pvwm=IMAGE --disp=gamma --inferdisp --ardoff
           --bat --batsd --batwm --batart --t1 --t1b --t1wm --lambda --lambdawm
  dualecho --data2=IMAGE --te1=MS --te2=MS --iaf=tc|ct --drift=N
           --events=FILE --tr=S --slice-time-ref=F, or --basis=DESIGN
  exp      --dt=STEP --num-exps=N
  linear   --basis=DESIGN --add-ones-regressor
  poly     --degree=N
  FILE.py  one flag for each input of signal(): a number, a list, a text file or an image

\b
Example:
  bayesimg-fit --data=asl --mask=mask --output=out --method=vb --model=aslrest --casl \\
    --tau=1.4 --pld1=0.25 --pld2=0.75 --pld3=1.25 --pld4=1.75 --repeats=8 --bat=1.3 \\
    --inctiss --infertiss --incbat --inferbat
"""


def _reject_repeated_files(argv: list[str]) -> None:
    """Reject a flag whose file a later occurrence in `argv` would silently replace."""
    values: dict[str, str] = {}
    for argument, next_argument in pairwise([*argv, ""]):
        flag, separator, value = argument.partition("=")
        if not flag.startswith("--") or flag in _OPTION_FILE_FLAGS:
            continue
        if not separator and not next_argument.startswith("-"):
            value = next_argument
        previous_value, values[flag.lower()] = values.get(flag.lower()), value
        if previous_value and previous_value != value:
            from bayesimg.io.images import find_images

            if Path(previous_value).is_file() or find_images(previous_value):
                raise InputError(
                    f"{flag} is repeated: expected one input, found {previous_value} and {value}"
                )


def _expand_option_files(argv: list[str], depth: int = 0) -> list[str]:
    """Replace each option file by its flags, so that the last of a repeated flag wins."""
    _reject_repeated_files(argv)
    expanded, remaining = [], iter(argv)
    for argument in remaining:
        flag, separator, path = argument.partition("=")
        if flag not in _OPTION_FILE_FLAGS:
            expanded.append(argument)
            continue
        from bayesimg.io.text import read_option_file

        if not (path := path if separator else next(remaining, "")):
            raise InputError(f"{flag}: expected the path of an option file, found no value")
        if depth == _MAX_NESTING:
            raise InputError(
                f"{flag}: {path} exceeds the maximum nesting depth of {_MAX_NESTING}; check "
                "whether it includes itself"
            )
        expanded += _expand_option_files(read_option_file(path, flag), depth + 1)
    return expanded


def _parse_model_options(argv: Sequence[str]) -> dict[str, str]:
    """Return the last value of each flag that click does not know, by its name as typed."""
    entries: dict[str, tuple[str, str]] = {}
    pending_name = None
    for argument in argv:
        if argument.startswith("--"):
            name, separator, value = argument[2:].partition("=")
            pending_name = None if separator else name
        elif pending_name:
            name, value, pending_name = pending_name, argument, None
        else:
            raise InputError(f"expected a flag such as --name=value, found {argument!r}")
        entries[normalise_option_name(name)] = name, value
    return dict(entries.values())


def _replace_option_names(text: str, typed_names: Iterable[str]) -> str:
    """Replace references to model options by flags, as typed or else as the help spells them."""
    names = [*re.findall(r"--([\w-]+)", _EPILOG), *typed_names]
    spellings = {normalise_option_name(name): name for name in names}
    stems = {key.rstrip("0123456789") for key in spellings}

    def format_flag(match: re.Match[str]) -> str:
        key = normalise_option_name(match[2])
        is_option = match[1] or key.rstrip("0123456789") in stems
        return f"--{spellings.get(key, match[2])}{match[3] or ''}" if is_option else match[0]

    return _OPTION_REFERENCE.sub(format_flag, text)


class _FitCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _expand_option_files(args))

    def format_argv(self, values: Mapping[str, Any]) -> list[str]:
        """Write each of the `model_options` as a flag."""
        remaining = dict(values)
        model_options = remaining.pop("model_options", {}).items()
        flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in model_options]
        return [*super().format_argv(remaining), *flags]


def _add_list_option(flag: str, names: Sequence[str], text: str) -> Decorator:
    def print_names(context: click.Context, _: click.Parameter, is_set: bool) -> None:
        if is_set:
            click.echo("\n".join(names))
            context.exit()

    return click.option(
        flag, is_flag=True, is_eager=True, expose_value=False, callback=print_names, help=text
    )


@click.command(
    cls=_FitCommand,
    rejected_flags=_UNSUPPORTED_MODES,
    epilog=_EPILOG,
    no_args_is_help=True,
    context_settings={"ignore_unknown_options": True, "token_normalize_func": str.lower},
    options_metavar="[OPTIONS] [-@ OPTION_FILE]",
)
@add_options(FitArguments, output_directory="-o --output", model_options=None, **MCMC_FLAGS)
@_add_list_option("--listmethods", get_args(MethodName), "List the methods and exit.")
@_add_list_option("--listmodels", MODEL_NAMES, "List the models and exit.")
# Shards store these flags under the key "words".
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[MODEL AND PRIOR FLAGS]")
def fit(words: tuple[str, ...], **options: Any) -> None:
    """Fit a model in every voxel, and write its posterior. It takes fabber's flags."""
    model_options = _parse_model_options(words)
    format_options = partial(_replace_option_names, typed_names=model_options)
    options["model_options"] = model_options
    invoke_workflow("run_fit", options, format_options=format_options)
