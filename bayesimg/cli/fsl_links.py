"""`bayesimg fsl-links`: a directory in which the commands have FSL's names."""

import json
import os
import shlex
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

import click

from bayesimg.cli.base import Command
from bayesimg.cli.console import HAS_OUTPUT_FILES, print_message
from bayesimg.errors import InputError

COMMANDS_BY_FSL_NAME = {
    "applytopup": "unwarp applytopup",
    "applywarp": "resample",
    "bedpostx": "fibres",
    "bet": "brainmask",
    "convert_xfm": "transform",
    "convertwarp": "transform convertwarp",
    "dtifit": "tensor",
    "epi_reg": "register epi_reg",
    "fabber": "fit",
    "fabber_asl": "fit",
    "fast": "segment",
    "film_gls": "glm",
    "flameo": "group",
    "flirt": "register",
    "fnirt": "warp",
    "fsl_prepare_fieldmap": "fieldmap fsl_prepare_fieldmap",
    "fugue": "unwarp",
    "invwarp": "transform invwarp",
    "mcflirt": "realign",
    "melodic": "ica",
    "mm": "mixture",
    "oxford_asl": "asl",
    "prelude": "phase",
    "probtrackx2": "track",
    "randomise": "permute",
    "tbss_skeleton": "tbss tbss_skeleton",
    "topup": "fieldmap",
    "xfibres": "fibres",
}
# The release whose flags and files we follow. nipype picks film_gls's flags by it.
_FSL_VERSION = "6.0.0"
_MANIFEST_NAME, _VERSION_FILE = "bayesimg-fsl-links.json", "etc/fslversion"
# From 6.0.6, FSL's set-up script puts this directory on PATH in place of bin.
_WRAPPER_DIRECTORY = "share/fsl/bin"


def _build_launcher(name: str) -> str:
    python, command = shlex.quote(sys.executable), COMMANDS_BY_FSL_NAME[name]
    return f'#!/bin/sh\nexec {python} -P -m bayesimg.cli {command} "$@"\n'


def _select_programs(only: tuple[str, ...]) -> list[str]:
    """Return the FSL programs that `only` lists, by their own names or those of the commands."""
    words = " ".join(only).lower().replace(",", " ").split()
    requested = {word.removeprefix("bayesimg-") for word in words}
    commands = {name: command.split()[0] for name, command in COMMANDS_BY_FSL_NAME.items()}
    if unknown := requested - commands.keys() - set(commands.values()):
        raise InputError(
            f"--only: expected some of {', '.join(commands)}; found {', '.join(sorted(unknown))}"
        )
    return [name for name, command in commands.items() if not only or requested & {name, command}]


def _list_link_targets(
    installation: Path, excluded: Collection[Path], subdirectory: Path = Path()
) -> Iterator[Path]:
    """Yield the largest subtrees of `installation` that contain no `excluded` path."""
    for name in (
        subdirectory / entry.name for entry in sorted((installation / subdirectory).iterdir())
    ):
        if any(name in path.parents for path in excluded):
            yield from _list_link_targets(installation, excluded, name)
        elif name not in excluded and name != Path(_MANIFEST_NAME):
            yield name


def _list_earlier_files(directory: Path) -> list[Path]:
    """Return the files that an earlier call created, and that are still links or launchers."""
    if not (directory / _MANIFEST_NAME).is_file():
        return []
    from bayesimg.io.text import read_json

    paths = [
        directory / str(name)
        for name in read_json(directory / _MANIFEST_NAME, "DIR").get("made", [])
    ]
    return [
        path
        for path in paths
        if path.parent.resolve().is_relative_to(directory)
        and (
            path.is_symlink()
            or path == directory / _VERSION_FILE
            or (path.is_file() and b"-m bayesimg.cli" in path.read_bytes()[:4096])
        )
    ]


def _check_paths_replaceable(
    directory: Path, names: Collection[Path], earlier: Collection[Path]
) -> None:
    for path in (directory / name for name in names):
        is_earlier = any(ancestor in earlier for ancestor in (path, *path.parents))
        becomes_empty = path.is_dir() and all(p in earlier or p.is_dir() for p in path.rglob("*"))
        if not is_earlier and (
            (os.path.lexists(path) and not (becomes_empty and earlier))
            or not path.parent.resolve().is_relative_to(directory)
        ):
            raise InputError(
                f"{path} exists, or lies outside {directory}, and was not created by fsl-links: "
                "choose a new directory, and name an FSL installation with --over"
            )


@click.command("fsl-links", cls=Command)
@click.argument("directory", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--only", multiple=True, metavar="NAME,...", help="These tools alone, as fast,flameo."
)
@click.option(
    "--over",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="FSLDIR",
    help="Link in the rest of this installation, so that DIR can serve as FSLDIR.",
)
def fsl_links(directory: Path, only: tuple[str, ...], over: Path | None) -> None:
    """Make DIR/bin with FSL's names for our commands. No FSL installation is changed.

    \b
    Examples:
      bayesimg fsl-links ~/swap --only fast,flameo
      export PATH=~/swap/bin:$PATH FSLDEVDIR=~/swap
    """
    directory, names = directory.resolve(), _select_programs(only)
    texts = {Path("bin", name): _build_launcher(name) for name in names}
    links = []
    if over:
        if directory.is_relative_to(over) or not (over / "bin").is_dir():
            raise InputError(
                f"--over: expected an FSL installation, with a bin directory, that does not "
                f"hold DIR; found {over}"
            )
        if (over / _WRAPPER_DIRECTORY).is_dir():
            texts |= {Path(_WRAPPER_DIRECTORY, name): _build_launcher(name) for name in names}
    if not (over and (over / _VERSION_FILE).is_file()):
        texts[Path(_VERSION_FILE)] = f"{_FSL_VERSION}\n"
    if over:
        links = list(_list_link_targets(over, texts))
    earlier = _list_earlier_files(directory)
    if not earlier and os.path.lexists(directory / _VERSION_FILE):
        raise InputError(
            f"{directory} is an FSL installation: choose a new directory, and name it with --over"
        )
    _check_paths_replaceable(directory, [*texts, *links], set(earlier))

    for path in earlier:
        path.unlink(missing_ok=True)
    for parent in sorted(
        {p for path in earlier for p in path.parents if directory in p.parents}, reverse=True
    ):
        if not any(parent.iterdir()):
            parent.rmdir()
    directory.mkdir(parents=True, exist_ok=True)
    # First, so that a second call can clean up after an interrupted one.
    manifest = json.dumps({"made": [*map(str, texts), *map(str, links)]}, indent=1)
    (directory / _MANIFEST_NAME).write_text(manifest + "\n", "utf-8")
    for name in (*texts, *links):
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if over and name not in texts:
            path.symlink_to(over / name)
        else:
            path.write_text(texts[name], "utf-8")
            path.chmod(0o755 if name.name in COMMANDS_BY_FSL_NAME else 0o644)
    quoted = shlex.quote(str(directory))
    click.get_current_context().meta[HAS_OUTPUT_FILES] = True
    print_message(f"{directory / 'bin'} has {', '.join(names)}. To use them:")
    print_message(f"export PATH={quoted}/bin:$PATH {'FSLDIR' if over else 'FSLDEVDIR'}={quoted}")
