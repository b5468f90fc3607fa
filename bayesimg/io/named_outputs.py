"""Outputs that the caller names one by one, as for FSL's spatial programs, in any directories."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bayesimg.errors import InputError
from bayesimg.io.image_output import ImageFormat
from bayesimg.io.images import strip_image_extension
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.output_directory import OutputDirectory, OutputLayout, ReportRenderer
from bayesimg.parallel.runner import Runner


def _get_stem(path: str) -> str:
    stripped = strip_image_extension(path)
    return Path(stripped).name if stripped != path else Path(path).stem


class NamedOutputs:
    """Writes each output to its path in `layout.destinations`, or else to `default_directory`.

    Each directory gets a provenance file that lists its own files; the first also gets the report.
    All files are staged before any is published.
    """

    def __init__(self, layout: OutputLayout, default_directory: OutputDirectory | None) -> None:
        self._destinations = {name: path for name, path in layout.destinations.items() if path}
        self._default = default_directory
        self._directories: dict[Path, OutputDirectory] = {}
        for path in self._destinations.values():
            parent, name = os.path.split(path)
            if name in ("", ".", ".."):
                raise InputError(f"expected the name of an output file, found the directory {path}")
            run_layout = replace(layout, prefix=f"{_get_stem(path)}_", keeps_earlier_files=True)
            # FSL's programs replace a named output unasked.
            directory = OutputDirectory(Path(parent), run_layout, ImageFormat(), overwrite=True)
            self._directories.setdefault(Path(parent).resolve(), directory)

    @property
    def _all_directories(self) -> list[OutputDirectory]:
        return [*filter(None, [self._default]), *self._directories.values()]

    @property
    def main_directory(self) -> OutputDirectory:
        """The directory of the report."""
        return self._all_directories[0]

    @contextlib.contextmanager
    def lock(self, shard: tuple[int, int] | None = None) -> Iterator[None]:
        """Lock the run in each of its directories."""
        with contextlib.ExitStack() as locks:
            for directory in self._all_directories:
                locks.enter_context(directory.lock(shard))
            yield

    def _route_name(self, name: str, *, is_image: bool) -> tuple[OutputDirectory, str] | None:
        """Return the directory of an output and its name there, if it is to be written."""
        head = name.partition("/")[0]
        if (path := self._destinations.get(head)) is None:
            return (self._default, name) if self._default else None
        directory = self._directories[Path(path).parent.resolve()]
        file_name = Path(path).name + name.removeprefix(head)
        if is_image:
            file_name = strip_image_extension(file_name)
            directory.image_formats[file_name] = ImageFormat.from_environment(path)
        return directory, file_name

    def _route_names(
        self, images: Iterable[str], files: Iterable[str]
    ) -> dict[OutputDirectory, tuple[dict[str, str], dict[str, str]]]:
        """Return the new names of the images and of the files of each directory, by old name."""
        routes: dict[OutputDirectory, tuple[dict[str, str], dict[str, str]]] = {
            directory: ({}, {}) for directory in self._all_directories
        }
        sources: dict[Path, str] = {}
        for index, names in enumerate((images, files)):
            for name in names:
                if route := self._route_name(name, is_image=index == 0):
                    directory, routes[route[0]][index][name] = route
                    for file_name in directory.list_file_names(route[1], is_image=index == 0):
                        path = directory.path / file_name
                        if sources.setdefault(path.resolve(), name) != name:
                            raise InputError(f"two outputs would both be written to {path}")
        return routes

    def check_names(self, images: Iterable[str], files: Iterable[str]) -> None:
        """Raise `InputError` for any name that cannot, or may not, be written."""
        for directory, (image_names, file_names) in self._route_names(images, files).items():
            directory.check_names(image_names.values(), file_names.values())

    def commit(
        self,
        outputs: OutputCollection,
        provenance: dict[str, Any],
        runner: Runner,
        render_report: ReportRenderer | None = None,
    ) -> None:
        """Write `outputs`, as `OutputDirectory.commit` does."""
        routes = self._route_names(outputs.images, [*outputs.texts, *outputs.file_writers])
        publishers: list[Callable[[], None]] = []
        with contextlib.ExitStack() as stages:
            for directory, (image_names, file_names) in routes.items():
                selected = outputs.select(image_names | file_names)
                if directory is self.main_directory:
                    stage = directory.stage(selected, provenance, runner, render_report)
                elif image_names or file_names:
                    stage = directory.stage(selected, provenance | {"report": None}, runner)
                else:
                    continue
                publishers.append(stages.enter_context(stage))
            for publish in reversed(publishers):
                publish()
