"""Print to the standard streams, which may be closed or full."""

import os
import sys
from pathlib import Path

import click

# The key in click's `Context.meta` that is set once a command has an output directory.
HAS_OUTPUT_FILES = "has output files"


def open_closed_streams() -> None:
    """Replace stdout and stderr by the null device if the process started without them."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115


def print_message(text: str, *, to_stderr: bool = False) -> None:
    """Print a line over any progress bar. Failure is an error only if the line is the result."""
    stream = sys.stderr if to_stderr else sys.stdout
    try:
        if sys.stderr.isatty():
            click.echo("\r\x1b[K", nl=False, err=True)
        click.echo(text, err=to_stderr)
    except OSError as error:
        # Otherwise the interpreter would fail again as it flushes the stream at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        context = click.get_current_context(silent=True)
        if not to_stderr and context and not context.meta.get(HAS_OUTPUT_FILES):
            error.filename = "standard output"
            raise
