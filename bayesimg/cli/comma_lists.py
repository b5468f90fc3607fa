"""Options that take a list separated by commas, as FSL's do, and may also be repeated."""

from collections.abc import Sequence

import click

from bayesimg.cli.options import Decorator
from bayesimg.workflows.arguments import CommonArguments, list_arguments


def split_paths(values: Sequence[str]) -> list[str]:
    """Split each of `values` at its commas, unless it is the name of an existing image."""
    return [
        path
        for value in values
        for path in ([value] if _is_existing_image(value) else value.split(","))
    ]


def _is_existing_image(name: str) -> bool:
    from bayesimg.io.images import find_images

    return bool(find_images(name))


def add_number_list(arguments_class: type[CommonArguments], name: str, *flags: str) -> Decorator:
    """Add the option of the argument `name`, which is a sequence of numbers."""
    argument = next(each for each in list_arguments(arguments_class) if each.name == name)
    item_type = click.INT if argument.item_type is int else click.FLOAT

    def parse(
        context: click.Context, option: click.Parameter, values: Sequence[str]
    ) -> list[float]:
        return [item_type(item, option, context) for value in values for item in value.split(",")]

    text = argument.description
    metavar = f"{argument.metavar or 'N'},..."
    return click.option(*flags, name, multiple=True, callback=parse, metavar=metavar, help=text)
