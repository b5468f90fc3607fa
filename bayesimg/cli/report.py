"""`bayesimg report`: draw the report of a finished run."""

import logging
from pathlib import Path

import click

from bayesimg.cli.base import Command
from bayesimg.cli.console import HAS_OUTPUT_FILES, print_message
from bayesimg.errors import InputError


def _print_warning(level: int, message: str) -> None:
    if level >= logging.WARNING:
        print_message(f"WARNING: {message.replace('`background`', '--background')}")


@click.command(cls=Command)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--background", metavar="IMAGE", help="Anatomy, in the maps' space, to draw them over."
)
def report(directory: Path, background: str | None) -> None:
    """Draw the HTML report of the run whose output is in DIRECTORY.

    \b
    Example:
      bayesimg report out
    """
    from bayesimg.logs import redirect_logs
    from bayesimg.workflows.reports import write_reports

    click.get_current_context().meta[HAS_OUTPUT_FILES] = True
    with redirect_logs(_print_warning):
        paths = list(write_reports(directory, background))
    if not paths:
        raise InputError(
            f"{directory} holds no finished analysis: there is no provenance file, bayesimg-*.json"
        )
    print_message("\n".join(f"Report: {path}" for path in paths))
