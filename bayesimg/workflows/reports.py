"""Render the HTML report of a run from its provenance file and images."""

import dataclasses
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bayesimg.errors import InputError
from bayesimg.io import sources
from bayesimg.io.images import Image, open_image
from bayesimg.io.locks import lock_directory, lock_run
from bayesimg.io.outputs import read_provenance
from bayesimg.io.ownership import FIGURES_SUFFIX, PROVENANCE_GLOB, compute_checksum
from bayesimg.io.staging import (
    create_staging_directory,
    find_pending_directories,
    is_inside,
    recover_pending_files,
)
from bayesimg.report.contents import ReportContents
from bayesimg.workflows.arguments import ClusterArguments, CommonArguments, ImageSource


def _convert_to_json(value: Any) -> Any:
    """Return numbers and text as they are, and only the type of an image, array or function."""
    if isinstance(value, list | tuple):
        return list(map(_convert_to_json, value))
    if isinstance(value, Mapping):
        return {str(key): _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else f"<{type(value).__name__}>"


def open_background(source: ImageSource | None) -> Image | None:
    """Open the argument `background`, and read it once, which rejects a truncated file."""
    if source is None:
        return None
    if (image := open_image(source, "`background`")).grid.brain_models:
        raise InputError(f"{image.label}: expected NIfTI, found surface data")
    image.read_mean()
    return image


def describe_report_sources(arguments: CommonArguments, background: Image | None) -> dict[str, Any]:
    """Return the provenance keys from which a report gets its methods and its anatomy."""
    common_names = {field.name for field in dataclasses.fields(ClusterArguments)}
    values = {name: value for name, value in vars(arguments).items() if name not in common_names}
    meshes = [values.get(name) for name in ("surface_left", "surface_right")]
    return {
        "arguments": _convert_to_json(values),
        "inputs": {str(file.path.absolute()): file.checksum for file in sources.list_inputs()},
        "background": background and background.path and str(background.path.absolute()),
    } | (
        {"meshes": [path and str(Path(path).absolute()) for path in meshes]} if any(meshes) else {}
    )


def render_report(
    provenance: dict[str, Any], directory: Path, run_name: str, background: Image | None = None
) -> dict[str, bytes]:
    """Return the figures and the page, by file name, of the run whose images are in `directory`."""
    from bayesimg.report.page import render_page
    from bayesimg.workflows.report_images import create_renderer

    contents = ReportContents.from_dict(provenance["report"])
    renderer, scenes = create_renderer(contents, provenance, directory, background)
    report = render_page(contents, provenance, renderer, scenes)
    files = {f"{run_name}{FIGURES_SUFFIX}/{k}": data for k, data in report.figure_files.items()}
    return files | {f"{run_name}.html": report.page.encode("utf-8", "backslashreplace")}


def _publish_report(path: Path, provenance: dict[str, Any], files: dict[str, bytes]) -> None:
    """Write `files`, and list them in the provenance file `path`, for a rerun to remove."""
    directory = path.parent
    if not all(is_inside(directory / name, directory) for name in files):
        raise InputError(f"{directory / path.stem}{FIGURES_SUFFIX} links to another directory")
    with create_staging_directory(directory, path.stem) as stage, lock_directory(directory):
        if read_provenance(path) != provenance:
            raise InputError(f"another run changed {path} while its report was drawn: run again")
        for name, content in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_bytes(content)
            if name not in provenance["outputs"]:
                provenance["outputs"].append(name)
            if not name.endswith(".html"):
                provenance.setdefault("checksums", {})[name] = compute_checksum(stage / name)
        (stage / path.name).write_text(json.dumps(provenance, indent=1) + "\n", "utf-8")
        for name in (path.name, *files):
            (directory / name).parent.mkdir(exist_ok=True)
            (stage / name).replace(directory / name)


def write_reports(directory: Path, background: str | None = None) -> Iterator[Path]:
    """Write the report of each finished run in `directory`, and yield its path."""
    from jinja2 import UndefinedError

    image = open_background(background)
    for pending in find_pending_directories(directory):
        with lock_run(directory, pending.stem), lock_directory(directory):
            recover_pending_files(directory)
    for path in sorted(directory.glob(PROVENANCE_GLOB)):
        with lock_run(directory, path.stem):
            if not (provenance := read_provenance(path)).get("report"):
                continue
            try:
                files = render_report(provenance, directory, path.stem, image)
                _publish_report(path, provenance, files)
            except InputError:
                raise
            except (LookupError, TypeError, ValueError, AttributeError, UndefinedError) as error:
                raise InputError(f"{path} is corrupt: {error!r}") from error
        yield path.with_suffix(".html")
