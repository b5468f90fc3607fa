"""`bayesimg merge`: combine the results of shards."""

import contextlib
from pathlib import Path

import click

from bayesimg import COMMAND_NAMES
from bayesimg.cli.base import Command
from bayesimg.cli.commands import get_command
from bayesimg.cli.options import overwrite_option
from bayesimg.errors import InputError


@click.command(cls=Command)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--report", is_flag=True, help="Also write an HTML report.")
@overwrite_option
def merge(directory: Path, report: bool, overwrite: bool) -> None:
    """Write the output files into DIRECTORY, once all its shards have finished.

    It reads the shards' inputs again, which must not have changed or moved.

    \b
    Example:
      bayesimg-fibres subject --shard=1/2
      bayesimg-fibres subject --shard=2/2
      bayesimg merge subject.bedpostX
    """
    from bayesimg.io import sources
    from bayesimg.io.shards import open_all_shards

    manifest = open_all_shards(directory)[0].manifest
    if (name := manifest.job.command) not in COMMAND_NAMES:
        raise InputError(f"the shards in {directory} are from an unknown command, {name}")
    argv = [*manifest.words, f"--merge-into={directory.resolve()}"]
    argv += ["--report"] * report + ["--overwrite"] * overwrite
    # Relative names are from where the shards ran, unless that directory has moved.
    working_directory = manifest.working_folder if Path(manifest.working_folder).is_dir() else "."
    with contextlib.chdir(working_directory), sources.track_inputs(manifest.job.inputs):
        # Before anything is parsed, since a model file among the inputs is executed.
        for path in manifest.job.inputs:
            sources.register_input(path).get_checksum()
        with get_command(name).make_context(f"bayesimg-{name}", argv) as context:
            get_command(name).invoke(context)
