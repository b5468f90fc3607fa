"""`bayesimg simulate`: data with known truth for each command."""

import shlex
from pathlib import Path
from typing import Any

import click

from bayesimg import COMMAND_NAMES, PIPELINE_NAMES
from bayesimg.cli.base import Command
from bayesimg.cli.commands import get_command, import_example
from bayesimg.cli.console import HAS_OUTPUT_FILES, print_message
from bayesimg.cli.invocation import create_frontend, translate_errors
from bayesimg.cli.options import add_options
from bayesimg.workflows.arguments import create_arguments
from bayesimg.workflows.simulation_arguments import SimulationArguments


@click.command(cls=Command)
@click.argument("name", metavar="COMMAND", type=click.Choice(COMMAND_NAMES + PIPELINE_NAMES))
@add_options(SimulationArguments, jobs=None, report=None, strict=None)
def simulate(name: str, **options: Any) -> None:
    """Simulate input for a command, with the true maps beside it, and print how to analyse it.

    \b
    Example:
      bayesimg simulate asl -o sim
    """
    from bayesimg.io.output_directory import OutputLayout
    from bayesimg.workflows.context import open_run

    context, directory = click.get_current_context(), Path(options["output_directory"])
    context.meta[HAS_OUTPUT_FILES] = True
    frontend, layout = create_frontend(context), OutputLayout("simulate", log_name="")
    with translate_errors(frontend):
        arguments = create_arguments(SimulationArguments, options)
        with open_run(layout, arguments, frontend) as run:
            values = import_example(name).add_example(run.outputs, arguments, directory)
            argv = [f"bayesimg-{name}", *get_command(name).format_argv(values)]
            run.finish(None, analyse=argv)
    print_message(f"Output: {directory}\nAnalyse it with: {shlex.join(argv)}")
