"""Build click options from a workflow's declared arguments."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING
from typing import Any

import click

from bayesimg import __version__
from bayesimg.errors import InputError
from bayesimg.workflows.arguments import (
    Argument,
    ClusterArguments,
    CommonArguments,
    FilePath,
    ImageSource,
    NamedOutputArguments,
    OutputPath,
    ResultSource,
    list_arguments,
)

type Decorator = Callable[[Any], Any]

# The key in click's `Context.meta` of the log lines about ignored options.
IGNORED_OPTIONS = "ignored options"
_ARGUMENT_REFERENCE = re.compile(r"`(\w+)(=[^`\s]*)?`")
_METAVARS = {
    int: "N",
    float: "X",
    FilePath: "FILE",
    OutputPath: "PATH",
    ImageSource: "IMAGE",
    ResultSource: "DIRECTORY",
}


def combine_decorators(decorators: Iterable[Decorator]) -> Decorator:
    """Return a decorator that adds these options, which the help lists in this order."""
    ordered = list(decorators)

    def decorate(function: Any) -> Any:
        for decorator in reversed(ordered):
            function = decorator(function)
        return function

    return decorate


def select_flag(spellings: Sequence[str], argv: Sequence[str] = ()) -> str:
    """Return the spelling that `argv` uses, or else the first long one."""
    typed = {word.partition("=")[0] for word in argv}
    return min(spellings, key=lambda flag: (flag not in typed, not flag.startswith("--")))


def replace_argument_names(text: str, flags: dict[str, str]) -> str:
    """Replace each `name` or `name=value` in backticks by its entry in `flags`."""
    return _ARGUMENT_REFERENCE.sub(
        lambda match: flags[match[1]] + (match[2] or "") if match[1] in flags else match[0], text
    )


def _build_option(argument: Argument, spellings: list[str], default: Any, text: str) -> Decorator:
    settings: dict[str, Any] = {"required": True} if default is MISSING else {"default": default}
    if argument.item_type is bool:
        settings["is_flag"] = True
    else:
        settings["multiple"] = argument.is_sequence
        settings["metavar"] = argument.metavar or _METAVARS.get(argument.item_type)
        settings["type"] = argument.item_type if argument.item_type in (int, float) else str
    if argument.choices:
        settings["type"] = click.Choice(argument.choices, case_sensitive=False)
    return click.option(*spellings, argument.name, help=text, **settings)


def add_options(
    arguments_class: type[CommonArguments], *, default_output: Any = MISSING, **flags: str | None
) -> Decorator:
    """Add an option for each argument of a workflow.

    Parameters
    ----------
    default_output
        The default output directory. Without it, that option is required.
    **flags
        The spellings of an argument's option, separated by spaces, where they are not just its
        name with hyphens. `None` leaves the option to the command.
    """
    has_named_outputs = issubclass(arguments_class, NamedOutputArguments)
    flags = {
        "output_directory": "--output-directory" if has_named_outputs else "-o --output --out",
        "overwrite": "--overwrite --forcedir",
        **flags,
    }
    spellings = {
        argument.name: names.split()
        for argument in list_arguments(arguments_class)
        if (names := flags.get(argument.name, f"--{argument.name.replace('_', '-')}"))
    }
    displayed = {name: select_flag(names).partition("/")[0] for name, names in spellings.items()}
    options = []
    for argument in (each for each in list_arguments(arguments_class) if each.name in spellings):
        default, text = argument.default, replace_argument_names(argument.description, displayed)
        if argument.name == "output_directory":
            default = None if has_named_outputs else default_output
            text += f" [default: {default}]" if isinstance(default, str) else ""
        options.append(_build_option(argument, spellings[argument.name], default, text))
    if issubclass(arguments_class, ClusterArguments):
        options += _SHARD_OPTIONS
    version_option = click.version_option(__version__, message="bayesimg %(version)s")
    return combine_decorators([*options, version_option])


def add_ignored_options(reason: str, *flags: str, **settings: Any) -> Decorator:
    """Accept flags of FSL's that have no meaning here, and log the `reason`.

    Each of `flags` is one option's spellings, separated by spaces. `settings` go to click.
    """

    def log_option(context: click.Context, option: click.Parameter, value: Any) -> None:
        if value is not None and value is not False:
            context.meta[IGNORED_OPTIONS] += (f"{option.opts[0]} has no effect: {reason}",)

    settings |= {"hidden": True, "expose_value": False, "callback": log_option}
    return combine_decorators(click.option(*flag.split(), **settings) for flag in flags)


def add_verbose_options(*flags: str, is_flag: bool = True) -> Decorator:
    """Accept FSL's flags for a longer log."""
    return add_ignored_options("the log is always complete", *flags, is_flag=is_flag)


def _parse_shard(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard: expected K/N with K from 1 to N, such as 3/16; found {text}")
    return int(match[1]), int(match[2])


overwrite_option: Decorator = click.option(
    "--overwrite", "--forcedir", is_flag=True, help="Replace an earlier run's files."
)
_SHARD_OPTIONS: list[Decorator] = [
    click.option(
        "--shard", metavar="K/N", callback=_parse_shard, help="Run shard K, for `bayesimg merge`."
    ),
    click.option("--resume", is_flag=True, help="Continue a killed run from its checkpoints."),
    click.option("--merge-into", hidden=True),
]
