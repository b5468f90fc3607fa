"""An output directory, into which a run's files are written completely or not at all."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bayesimg.io.image_output import ImageFormat, write_image
from bayesimg.io.images import EXTENSIONS, SURFACE_EXTENSIONS
from bayesimg.io.locks import lock_directory, lock_run
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.outputs import PROVENANCE_FORMAT
from bayesimg.io.ownership import ExistingFiles, compute_checksum
from bayesimg.io.staging import (
    create_staging_directory,
    find_pending_directories,
    publish_files,
    recover_pending_files,
)
from bayesimg.parallel.runner import Runner

# Takes the provenance, the staged files' directory and the run's name, and returns files by name.
type ReportRenderer = Callable[[dict[str, Any], Path, str], dict[str, bytes]]


@dataclass(frozen=True)
class OutputLayout:
    """The names of a run's own files.

    Attributes
    ----------
    command
        The command's name, less "bayesimg-".
    prefix
        Starts the names of the provenance file, report and log, so that runs can share a directory.
    log_name
        The log's name after the prefix. If it is empty, no log file is written.
    replace_pattern
        A regular expression for the names that FSL's program replaces unasked, less the prefix and
        any image extension.
    destinations
        The caller's path, if any, for each output image, file or subdirectory that it can name.
        With any such output, the provenance file holds the log.
    keeps_earlier_files
        Whether an earlier run's other files stay, unless this run rewrites their subdirectory.
    """

    command: str
    prefix: str = ""
    log_name: str = "logfile"
    replace_pattern: str = ""
    destinations: Mapping[str, str | None] = field(default_factory=dict)
    keeps_earlier_files: bool = False

    @property
    def run_name(self) -> str:
        """The stem of the provenance file and the report."""
        return f"{self.prefix}bayesimg-{self.command}"

    @property
    def provenance_name(self) -> str:
        """The provenance file's name."""
        return f"{self.run_name}.json"

    @property
    def report_name(self) -> str:
        """The report's file name."""
        return f"{self.run_name}.html"

    @property
    def log_file_name(self) -> str:
        """The log's file name, or "" if there is none."""
        return self.log_name and self.prefix + self.log_name


def _write_text(path: Path, text: str) -> None:
    path.write_text(text, "utf-8", "backslashreplace")


@dataclass(frozen=True, eq=False)
class OutputDirectory:
    """Where one run writes. `commit` is called inside `lock`.

    `image_formats` holds, by image name, the exceptions to `image_format`.
    """

    path: Path
    layout: OutputLayout
    image_format: ImageFormat
    overwrite: bool
    image_formats: dict[str, ImageFormat] = field(default_factory=dict)

    def list_file_names(self, name: str, *, is_image: bool = True) -> list[str]:
        """Return the files of an output."""
        image_format = self.image_formats.get(name, self.image_format)
        return image_format.list_file_names(name) if is_image else [name]

    @contextlib.contextmanager
    def lock(self, shard: tuple[int, int] | None = None) -> Iterator[None]:
        """Exclude other processes that make the same run, or `shard` of it, in this directory."""
        layout = self.layout
        names = [layout.provenance_name, layout.report_name, *filter(None, [layout.log_file_name])]
        self.check_names((), names)
        suffix = "-shard-{}-of-{}".format(*shard) if shard else ""
        with lock_run(self.path, layout.run_name + suffix):
            if find_pending_directories(self.path):
                with lock_directory(self.path):
                    recover_pending_files(self.path)
                self.check_names((), names)
            yield

    def check_names(self, images: Iterable[str], files: Iterable[str]) -> ExistingFiles:
        """Raise `InputError` for any name that cannot, or may not, be written."""
        prefix, pattern = re.escape(self.layout.prefix), self.layout.replace_pattern
        existing = ExistingFiles(
            self.path / self.layout.provenance_name,
            self.layout.command,
            overwrite=self.overwrite,
            replace_pattern=pattern and f"{prefix}(?:{pattern})",
        )
        for name in files:
            existing.check_output(name)
        for image in images:
            names = self.list_file_names(image)
            for name in (image + extension for extension in EXTENSIONS):
                (existing.check_output if name in names else existing.check_other_format)(name)
            # The kind of an output is known only when it is staged.
            for extension in SURFACE_EXTENSIONS:
                existing.check_replaceable(image + extension)
        return existing

    def commit(
        self,
        outputs: OutputCollection,
        provenance: dict[str, Any],
        runner: Runner,
        render_report: ReportRenderer | None = None,
    ) -> None:
        """Write `outputs`."""
        with self.stage(outputs, provenance, runner, render_report) as publish:
            publish()

    @contextlib.contextmanager
    def stage(
        self,
        outputs: OutputCollection,
        provenance: dict[str, Any],
        runner: Runner,
        render_report: ReportRenderer | None = None,
    ) -> Iterator[Callable[[], None]]:
        """Write `outputs` to a hidden directory, and yield the function that publishes them."""
        writers: dict[str, Callable[[Path], object]] = {
            **{name: partial(_write_text, text=text) for name, text in outputs.texts.items()},
            **outputs.file_writers,
        }
        self.check_names(outputs.images, writers)
        file_names, names = list(writers), []
        for name, image in outputs.images.items():
            image_format = self.image_formats.get(name, self.image_format)
            writers[name] = partial(write_image, image=image, image_format=image_format)
            names += image.list_file_names(name, image_format)
        names += file_names
        provenance = {"format": PROVENANCE_FORMAT, **provenance, "outputs": names}
        with create_staging_directory(self.path, self.layout.run_name) as stage:
            for name in names:
                (stage / name).parent.mkdir(parents=True, exist_ok=True)
            runner.map(lambda name: writers[name](stage / name), list(writers))
            provenance["checksums"] = {name: compute_checksum(stage / name) for name in names}
            if render_report:
                for name, content in render_report(provenance, stage, self.layout.run_name).items():
                    (stage / name).parent.mkdir(exist_ok=True)
                    (stage / name).write_bytes(content)
                    names.append(name)
                    if name != self.layout.report_name:
                        provenance["checksums"][name] = compute_checksum(stage / name)

            def publish() -> None:
                with lock_directory(self.path):
                    self._publish_staged_files(stage, provenance, outputs.completion_markers)

            yield publish

    def _publish_staged_files(
        self, stage: Path, provenance: dict[str, Any], markers: list[str]
    ) -> None:
        # Other runs may have changed the directory since the names were checked.
        recover_pending_files(self.path)
        existing = self.check_names((), provenance["outputs"])
        stale_names = existing.find_stale_outputs(
            provenance["outputs"], only_subdirectories=self.layout.keeps_earlier_files
        )
        revised = existing.revise_other_provenances(provenance["outputs"])
        for name, content in (revised | {self.layout.provenance_name: provenance}).items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            _write_text(stage / name, json.dumps(content, indent=1) + "\n")
        last_names = [*revised, *markers, self.layout.provenance_name]
        names = [name for name in provenance["outputs"] if name not in last_names] + last_names
        pending = self.path / f"{self.layout.run_name}.pending"
        publish_files(stage, pending, names, stale_names)
