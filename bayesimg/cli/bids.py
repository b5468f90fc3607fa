"""`bayesimg-bids`: a whole study, from raw BIDS to group results."""

from typing import Any

import click

from bayesimg.cli.base import Command
from bayesimg.cli.console import HAS_OUTPUT_FILES, print_message
from bayesimg.cli.invocation import create_frontend, translate_errors
from bayesimg.cli.options import add_ignored_options, add_options
from bayesimg.errors import InputError
from bayesimg.pipelines.arguments import BidsArguments

_LEVELS = ("participant", "group")
_LIST_FLAGS = (
    *("--participant-label", "--participant_label", "--session-label", "--session_label"),
    *("--task", "--ignore"),
)
_EPILOG = """\b
OUTPUT_DIR receives BIDS derivatives, and index.html. A rerun repeats only what has changed.

\b
Example:
  bayesimg-bids study derivatives participant --participant-label 01 02
  bayesimg-bids study derivatives group --contrast='face - house'
"""


class _BidsCommand(Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """After the level, let one flag take several labels, as BIDS Apps do."""
        words: list[str] = []
        flag, has_level = None, False
        for word in args:
            if word.startswith("-"):
                flag = word if has_level and word in _LIST_FLAGS else None
            elif flag and words[-1] != flag:
                words.append(flag)
            has_level |= word in _LEVELS
            words.append(word)
        return super().parse_args(ctx, words)


@click.command(cls=_BidsCommand, epilog=_EPILOG, no_args_is_help=True)
@click.argument("bids_directory", metavar="BIDS_DIR")
@click.argument("output_directory", metavar="OUTPUT_DIR")
@click.argument("level", type=click.Choice(_LEVELS))
@add_options(
    BidsArguments,
    bids_directory=None,
    output_directory=None,
    level=None,
    report=None,
    background=None,
    participant_label="--participant-label --participant_label",
    session_label="--session-label --session_label",
)
@add_ignored_options("it is always on", "--resume", "--report", is_flag=True)
def bids(**options: Any) -> None:
    """Process a BIDS study: anatomy, field maps, BOLD, ASL and diffusion, and then the group."""
    from bayesimg.pipelines.study import run_bids

    context = click.get_current_context()
    context.meta[HAS_OUTPUT_FILES] = not options["dry_run"]
    with translate_errors(frontend := create_frontend(context)):
        result = run_bids(**options, frontend=frontend)
        if result.report_path:
            print_message(f"Output: {result.output_directory}\nReport: {result.report_path}")
        if result.failures:
            lines = (f"\n  {name}: {e}" for name, errors in result.failures.items() for e in errors)
            raise InputError(f"{len(result.failures)} failure(s):{''.join(lines)}")
