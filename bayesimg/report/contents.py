"""The contents of a report. They are stored in the provenance file, for later rendering."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.report.slices import SlicePanel


@dataclass(frozen=True)
class MapPanel:
    """A mosaic of an output image, over anatomy.

    Slices pass through the peaks of the nearest thresholded map or z map (`units` "z") in its list.

    Attributes
    ----------
    root
        The image is a variance, and its square root is drawn.
    brightness
        The image holds directions, drawn in RGB and modulated by this other image.
    outlines
        Label images whose boundaries are drawn.
    over
        If set, the map is thresholded: anatomy shows where it is 0. The value is not used.
    volume
        The index of the volume to draw from a 4D image.
    signed
        The colour scale is centred on 0.
    top
        Fixes the colour scale from 0 to this value.
    significance
        An image of 1 - p. The map is thresholded at p ≤ 0.05.
    """

    image: str
    title: str
    units: str
    colours: str = "viridis"
    from_zero: bool = False
    root: bool = False
    brightness: str | None = None
    outlines: list[str] = field(default_factory=list)
    over: str | None = None
    volume: int | None = None
    signed: bool = False
    top: float | None = None
    significance: str | None = None


@dataclass(frozen=True)
class PlotSeries:
    """Values drawn in the style "line", "points", "crosses", "bars" or "band".

    The points of a band form a closed polygon.
    """

    x: list[float]
    y: list[float]
    label: str
    style: str

    @classmethod
    def from_arrays(cls, x: ArrayLike, y: ArrayLike, label: str, style: str = "line") -> PlotSeries:
        """Build a series from the finite points, rounded to five significant digits."""
        points = np.array([x, y], dtype=float)
        rounded = [
            [float(f"{value:.5g}") for value in row]
            for row in points[:, np.isfinite(points).all(axis=0)]
        ]
        return cls(rounded[0], rounded[1], label, style)

    @classmethod
    def from_histogram(
        cls, values: ArrayLike, bin_count: int, value_range: tuple[float, float] | None = None
    ) -> PlotSeries:
        """Build a histogram of `values`."""
        counts, edges = np.histogram(np.asarray(values), bin_count, value_range)
        return cls.from_arrays((edges[1:] + edges[:-1]) / 2, counts, "", "bars")


@dataclass(frozen=True)
class Plot:
    """One set of axes."""

    title: str
    x_label: str
    y_label: str
    lines: list[PlotSeries]


@dataclass(frozen=True)
class MatrixPanel:
    """A matrix of values from -1 to 1, stored as `percentages`, [row, column]."""

    title: str
    x_label: str
    row_names: list[str]
    percentages: str

    @classmethod
    def from_array(
        cls, title: str, x_label: str, row_names: Sequence[str], values: ArrayLike
    ) -> MatrixPanel:
        """Encode `values`, of which those after the `row_names` have no label."""
        array = np.rint(100 * np.clip(np.nan_to_num(values), -1, 1)).astype(np.int8)
        names = [*row_names, *[""] * (len(array) - len(row_names))]
        return cls(title, x_label, names, base64.b64encode(zlib.compress(array.tobytes())).decode())

    def decode_values(self) -> Floats:
        """Return the matrix."""
        array = np.frombuffer(zlib.decompress(base64.b64decode(self.percentages)), np.int8)
        return array.reshape(len(self.row_names), -1) / 100


@dataclass(frozen=True)
class SummaryRow:
    """A row of the summary. One with an `expected` range is a check."""

    name: str
    value: str
    expected: str = ""
    passed: bool = True
    advice: str = ""


@dataclass(frozen=True)
class ReportTable:
    """A table of text or numbers."""

    title: str
    headings: list[str]
    rows: list[list[Any]]

    @classmethod
    def from_columns(
        cls, title: str, columns: Mapping[str, Any], max_rows: int | None = None
    ) -> ReportTable:
        """Build a table from the first `max_rows` rows, with four significant digits."""
        cells = [np.asarray(column)[:max_rows].tolist() for column in columns.values()]
        rows = [[_format_cell(cell) for cell in row] for row in zip(*cells, strict=True)]
        return cls(title, [heading.replace("_", " ") for heading in columns], rows)


@dataclass(frozen=True)
class ReportSection:
    """A section with separate maps and plots, such as those of one component."""

    title: str
    maps: list[MapPanel]
    plots: list[Plot]


@dataclass(frozen=True)
class DiagramEdge:
    """A signed, directed edge. Its source is a node or an external input."""

    source: str
    target: str
    value: float
    certain: bool


@dataclass(frozen=True)
class NetworkDiagram:
    """A directed graph, drawn with its nodes on a circle."""

    title: str
    nodes: list[str]
    arrows: list[DiagramEdge]


@dataclass(frozen=True)
class ReportContents:
    """A complete report. `status` names the status map, which marks the fitted voxels."""

    title: str
    status: str | None = None
    maps: list[MapPanel] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    diagnostics: list[MapPanel] = field(default_factory=list)
    findings: list[SummaryRow] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    sections: list[ReportSection] = field(default_factory=list)
    graphs: list[NetworkDiagram] = field(default_factory=list)
    slices: list[SlicePanel] = field(default_factory=list)
    matrices: list[MatrixPanel] = field(default_factory=list)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> ReportContents:
        """Invert `dataclasses.asdict`."""
        return cls(
            title=stored["title"],
            status=stored["status"],
            maps=_parse_maps(stored["maps"]),
            plots=_parse_plots(stored["plots"]),
            diagnostics=_parse_maps(stored["diagnostics"]),
            findings=[SummaryRow(**entry) for entry in stored["findings"]],
            tables=[ReportTable(**entry) for entry in stored["tables"]],
            sections=[
                ReportSection(
                    entry["title"], _parse_maps(entry["maps"]), _parse_plots(entry["plots"])
                )
                for entry in stored["sections"]
            ],
            graphs=[
                NetworkDiagram(
                    entry["title"], entry["nodes"], [DiagramEdge(**a) for a in entry["arrows"]]
                )
                for entry in stored.get("graphs", [])
            ],
            slices=[SlicePanel(**entry) for entry in stored.get("slices", [])],
            matrices=[MatrixPanel(**entry) for entry in stored.get("matrices", [])],
        )


def _format_cell(cell: Any) -> Any:
    if not isinstance(cell, float):
        return cell
    return f"{cell:.0f}" if 1e3 <= abs(cell) < 1e9 else f"{cell:.4g}"


def _parse_maps(stored: list[dict[str, Any]]) -> list[MapPanel]:
    return [MapPanel(**entry) for entry in stored]


def _parse_plots(stored: list[dict[str, Any]]) -> list[Plot]:
    return [
        replace(Plot(**plot), lines=[PlotSeries(**line) for line in plot["lines"]])
        for plot in stored
    ]
