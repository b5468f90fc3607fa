"""What a workflow returns."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import nibabel as nib

import bayesimg
from bayesimg.errors import AnalysisWarning
from bayesimg.io import sources
from bayesimg.io.image_output import ImageFormat, build_nibabel_image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.output_directory import OutputDirectory, OutputLayout
from bayesimg.logs import redirect_logs
from bayesimg.parallel.runner import Runner
from bayesimg.workflows.blas_threads import limit_blas_threads
from bayesimg.workflows.reports import render_report


def issue_warning(message: str) -> None:
    """Issue an `AnalysisWarning` from the line that called bayesimg."""
    internal = tuple(str(Path(str(package.__file__)).parent) for package in (bayesimg, logging))
    warnings.warn(message, AnalysisWarning, skip_file_prefixes=internal)


def _forward_warning(level: int, message: str) -> None:
    if level >= logging.WARNING:
        issue_warning(message)


class _LazyMaps(Mapping[str, nib.Nifti1Image]):
    """Builds an image when it is looked up, since whole grids are far larger than their masks."""

    def __init__(self, outputs: OutputCollection) -> None:
        self._images = outputs.images

    def __getitem__(self, name: str) -> nib.Nifti1Image:
        with limit_blas_threads():
            return build_nibabel_image(self._images[name], name)

    def __contains__(self, name: object) -> bool:
        return name in self._images

    def __iter__(self) -> Iterator[str]:
        return iter(self._images)

    def __len__(self) -> int:
        return len(self._images)

    def __repr__(self) -> str:
        return f"<maps {', '.join(self)}>"


@dataclass(frozen=True, eq=False)
class WorkflowResult:
    """The outputs of one run, held in memory whether or not they were written.

    Attributes
    ----------
    values : dict
        Numbers and tables that the workflow's docstring lists.
    summary : list of str
        The lines that the command prints.
    provenance : dict
        The content of the provenance file, less its list of files.
    output_directory : Path or None
        Where the files were written.
    report_path : Path or None
        The report, if one was written.
    """

    values: dict[str, Any] = field(repr=False)
    summary: list[str]
    provenance: dict[str, Any] = field(repr=False)
    output_directory: Path | None
    report_path: Path | None
    layout: OutputLayout = field(repr=False)
    _outputs: OutputCollection = field(repr=False)
    _is_input_replaceable: Mapping[Path, bool] = field(repr=False)

    @property
    def maps(self) -> Mapping[str, nib.Nifti1Image]:
        """The images, by the command's file names less their extension, such as "zstat1"."""
        return _LazyMaps(self._outputs)

    @property
    def texts(self) -> Mapping[str, str]:
        """The content of the command's text files, by file name."""
        return self._outputs.texts

    @property
    def warnings(self) -> list[str]:
        """The warnings that the run issued."""
        return self.provenance["warnings"]

    def save(
        self,
        output_directory: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        report: bool = False,
    ) -> None:
        """Write the command's files, as passing these arguments to the workflow would."""
        image_format = ImageFormat.from_environment()
        directory = OutputDirectory(Path(output_directory), self.layout, image_format, overwrite)
        render = render_report if report else None
        with limit_blas_threads(), sources.track_inputs(), redirect_logs(_forward_warning):
            for path, is_replaceable in self._is_input_replaceable.items():
                if path.is_file():
                    sources.register_input(path, replaceable=is_replaceable)
            with directory.lock():
                directory.commit(self._outputs, self.provenance, Runner(), render)
