"""`bayesimg warmup`: compile everything ahead of time."""

import click

from bayesimg import COMMAND_NAMES
from bayesimg.cli.base import Command
from bayesimg.cli.commands import import_example
from bayesimg.cli.console import print_message
from bayesimg.cli.invocation import create_progress_display
from bayesimg.errors import InputError


@click.command(cls=Command)
def warmup() -> None:
    """Compile every kernel of every command, so that no later run waits for that.

    Compiled code is stored per user and CPU type, in BAYESIMG_CACHE_DIR or else your user's cache
    directory.

    \b
    Example:
      BAYESIMG_CACHE_DIR=$HOME/bayesimg-cache bayesimg warmup
    """
    from bayesimg.numerics.cache import get_cache_directory
    from bayesimg.parallel.runner import Runner

    if get_cache_directory() is None:
        raise InputError(
            "the cache directory is not writable, or is writable by other users: set "
            "BAYESIMG_CACHE_DIR to a directory that only the current user can write"
        )
    runner = Runner(1, create_progress_display())
    for name in COMMAND_NAMES:
        import_example(name).warm_up(runner)
    print_message(f"Compiled code is in {get_cache_directory()}")
