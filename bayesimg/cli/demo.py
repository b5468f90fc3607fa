"""`bayesimg demo`: several commands on simulated data."""

import html
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import click

from bayesimg.cli.base import Command
from bayesimg.cli.commands import get_command
from bayesimg.cli.console import print_message
from bayesimg.cli.invocation import create_progress_display
from bayesimg.cli.options import overwrite_option
from bayesimg.errors import InputError

# Each tool, the slowest first, with any flags that its example lacks.
_EXTRA_FLAGS = {
    "fibres": [],
    "asl": [],
    "group": [],
    "segment": [],
    "mixture": [],
    "dim": ["--outdir=out"],
    "ppm": [],
}
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<title>bayesimg: demo</title>
<style>
  body {{ font: 15px/1.45 system-ui, sans-serif; color: #1c242c; max-width: 60em; margin: auto; }}
  li {{ margin: 1em 0; }}
</style>
<h1>bayesimg on simulated data</h1>
<p>Each tool's directory holds its input, with the true maps in <code>input/truth</code>.</p>
<ul>
{items}
</ul>
</html>
"""


def _run_command(directory: Path, *argv: str) -> None:
    command_line = [sys.executable, "-P", "-m", "bayesimg.cli", *argv]
    process = subprocess.run(
        command_line, cwd=directory, capture_output=True, text=True, check=False
    )
    if process.returncode:
        raise InputError(f"{argv[0]} failed in {directory}: {process.stderr.strip()}")


def _run_example(directory: Path, name: str, voxel_size: float | None) -> str:
    """Simulate and analyse, each in its own process so that tools compile side by side."""
    from bayesimg.io.outputs import read_provenance

    (tool_directory := directory / name).mkdir(parents=True, exist_ok=True)
    size = [f"--voxel-size={voxel_size}"] if voxel_size else []
    _run_command(tool_directory, "simulate", name, "-o", "input", "--overwrite", *size)
    argv = [
        *read_provenance(tool_directory / "input/bayesimg-simulate.json")["analyse"],
        *_EXTRA_FLAGS[name],
    ]
    _run_command(tool_directory, name, *argv[1:], "--report", "--overwrite")
    report = next(tool_directory.rglob(f"*bayesimg-{name}.html")).relative_to(directory)
    summary, command_line = (
        get_command(name).get_short_help_str(200),
        shlex.join([*argv, "--report"]),
    )
    return (
        f'<li><a href="{quote(str(report))}"><b>bayesimg-{name}</b></a> {html.escape(summary)}'
        f"<br><code>{html.escape(command_line)}</code></li>"
    )


@click.command(cls=Command)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="bayesimg-demo",
    metavar="DIRECTORY",
    help="Where to write. [default: bayesimg-demo]",
)
@click.option(
    "--voxel-size",
    type=click.FloatRange(0.5, 15),
    metavar="MM",
    help="From 0.5 to 15. [default: typical of such data]",
)
@overwrite_option
def demo(output: Path, voxel_size: float | None, overwrite: bool) -> None:
    """Run seven tools on simulated data, and write one page that links their reports.

    \b
    Example:
      bayesimg demo -o tour
    """
    from bayesimg.parallel.runner import Runner

    index = output / "index.html"
    for path in (index, *(output / name for name in _EXTRA_FLAGS)):
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists: choose another directory, or pass --overwrite")
    print_message(f"Running {', '.join(_EXTRA_FLAGS)}. A first run also compiles them.")
    items = Runner(None, create_progress_display()).map(
        lambda name: _run_example(output, name, voxel_size), list(_EXTRA_FLAGS), "tools"
    )
    index.write_text(_PAGE_TEMPLATE.format(items="\n".join(items)), "utf-8")
    print_message(f"Open {index}")
