"""What a step's function uses to call workflows, and to store images, figures and measures."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from isal import igzip
from numpy.typing import NDArray

import bayesimg
from bayesimg.geometry.grid import Grid
from bayesimg.io import sources
from bayesimg.io.image_output import build_nibabel_image
from bayesimg.io.images import open_image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.logs import redirect_logs
from bayesimg.pipelines.files import format_json
from bayesimg.report.contents import ReportContents
from bayesimg.report.slices import SlicePanel
from bayesimg.workflows.context import Frontend
from bayesimg.workflows.result import WorkflowResult

# Matplotlib is not thread-safe, and a Dask worker runs subjects in threads.
_DRAWING_LOCK = threading.Lock()


def create_image(array: NDArray[Any], grid: Grid) -> Any:
    """Return a nibabel image of `array`, with the geometry of `grid`."""
    (outputs := OutputCollection()).add_image("image", array, grid)
    return build_nibabel_image(outputs.images["image"], "image")


def read_volume(source: Any) -> tuple[NDArray[Any], Grid]:
    """Return the first volume and the grid of a path or a nibabel image."""
    image = open_image(source, "the image")
    return image.read_first_volume(), image.grid


class StepContext:
    """One run of a step. File names are relative to its `directory`."""

    def __init__(self, directory: Path, jobs: int, seed: int) -> None:
        self.directory, self.jobs, self.seed = directory, jobs, seed
        self._warnings: list[str] = []
        self._measures: dict[str, float] = {}
        self._figures: dict[str, str] = {}
        self._notes: list[str] = []

    def add_warning(self, message: str) -> None:
        """Record a warning."""
        if message not in self._warnings:
            self._warnings.append(message)

    def add_note(self, text: str) -> None:
        """Record a line for the report."""
        self._notes.append(text)

    def add_measure(self, name: str, value: Any) -> None:
        """Record a quality measure, whose `name` includes its unit."""
        self._measures[name] = float(f"{float(value):.4g}")

    def run_workflow(self, name: str, *args: Any, **kwargs: Any) -> WorkflowResult:
        """Call `bayesimg.run_NAME` with the step's threads and seed."""
        described = Frontend.from_call(f"run_{name}", {"input": args} | kwargs if args else kwargs)
        frontend = replace(described, show_warning=self.add_warning, show_status=self.add_note)
        workflow = getattr(bayesimg, f"run_{name}")
        return workflow(*args, **kwargs, jobs=self.jobs, seed=self.seed, frontend=frontend)

    def save_image(self, name: str, image: Any) -> Path:
        """Write a nibabel image, in the same bytes for the same data, and return its path."""
        content = image.to_bytes()
        path = self.directory / name
        path.write_bytes(igzip.compress(content, 1, mtime=0) if name.endswith(".gz") else content)
        return path

    def save_array(self, name: str, array: NDArray[Any], grid: Grid) -> Path:
        """Write `array` on `grid`, and return its path."""
        return self.save_image(name, create_image(array, grid))

    def save_text(self, name: str, content: str | Mapping[str, Any]) -> Path:
        """Write text, or a mapping as JSON, and return its path."""
        path = self.directory / name
        path.write_text(content if isinstance(content, str) else format_json(content), "utf-8")
        return path

    def _save_figure(self, title: str, png: bytes) -> None:
        name = f"figure_{len(self._figures) + 1:02}.png"
        (self.directory / name).write_bytes(png)
        self._figures[name] = title

    def add_panel(self, panel: SlicePanel) -> None:
        """Draw slices for the report."""
        from bayesimg.report import figures

        with _DRAWING_LOCK:
            self._save_figure(panel.title, figures.draw_slices(panel).png)

    def add_slices(self, title: str, volume: NDArray[Any], grid: Grid, **settings: Any) -> None:
        """Draw a volume for the report, with the `settings` of `SlicePanel.from_volumes`."""
        self.add_panel(SlicePanel.from_volumes(title, volume, grid, **settings))

    def copy_panels(self, result: WorkflowResult, count: int | None = 1) -> None:
        """Draw the first `count` slice panels of a workflow's report."""
        for panel in ReportContents.from_dict(result.provenance["report"]).slices[:count]:
            self.add_panel(panel)

    def copy_plots(self, result: WorkflowResult, title: str) -> None:
        """Draw the first row of plots of a workflow's report."""
        from bayesimg.report import figures

        if plots := ReportContents.from_dict(result.provenance["report"]).plots[:3]:
            with _DRAWING_LOCK:
                self._save_figure(title, figures.draw_plots(plots).png)

    def build_record(self) -> dict[str, Any]:
        """Return what the reports show of this step."""
        return {
            "warnings": self._warnings,
            "notes": self._notes,
            "measures": self._measures,
            "figures": self._figures,
        }


@contextlib.contextmanager
def open_step_context(context: StepContext) -> Iterator[None]:
    """Collect a step's warnings, and make workflows write gzipped NIfTI, as BIDS requires."""
    from bayesimg.workflows.blas_threads import limit_blas_threads

    def handle_message(level: int, message: str) -> None:
        if level >= logging.WARNING:
            context.add_warning(message)

    with contextlib.ExitStack() as stack:
        if (output_type := os.environ.get("FSLOUTPUTTYPE")) not in (None, "", "NIFTI_GZ"):
            os.environ["FSLOUTPUTTYPE"] = "NIFTI_GZ"
            stack.callback(os.environ.update, FSLOUTPUTTYPE=output_type)
        with limit_blas_threads(), sources.track_inputs(), redirect_logs(handle_message):
            yield
