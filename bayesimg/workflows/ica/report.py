"""The report of `run_ica`."""

from dataclasses import replace
from typing import Any

import numpy as np

from bayesimg.analyses.ica.components import IndependentComponents, compute_power_spectra
from bayesimg.analyses.ica.joint import JointFit
from bayesimg.arrays import Floats
from bayesimg.report.contents import (
    MapPanel,
    Plot,
    PlotSeries,
    ReportContents,
    ReportSection,
    ReportTable,
    SummaryRow,
)
from bayesimg.stats.design import Contrasts

_COLOUR_MAP = "RdYlBu_r"


def _build_sections(
    panel: MapPanel, count: int, time_courses: Floats | None, tr: float | None
) -> list[ReportSection]:
    """Return a section for each component, with its map, time course and power spectrum."""
    plots: list[list[Plot]] = [[] for _ in range(count)]
    if time_courses is not None:
        step, units = tr or 1.0, ("seconds", "Hz") if tr else ("volume", "cycles per volume")
        spectra, times = compute_power_spectra(time_courses), step * np.arange(len(time_courses))
        frequencies = np.arange(1, len(spectra) + 1) / (2 * len(spectra) * step)
        plots = [
            [
                Plot("Time course", units[0], "", [PlotSeries.from_arrays(times, time_course, "")]),
                Plot(
                    "Spectrum",
                    units[1],
                    "power",
                    [PlotSeries.from_arrays(frequencies, spectrum, "")],
                ),
            ]
            for time_course, spectrum in zip(time_courses.T, spectra.T, strict=True)
        ]
    return [
        ReportSection(f"Component {k + 1}", [replace(panel, volume=k)], plots[k])
        for k in range(count)
    ]


def describe_convergence(components: IndependentComponents) -> str:
    """Describe the optimiser's outcome."""
    outcome = "converged" if components.converged.all() else "did not converge"
    return f"{outcome} in {components.iteration_count} iterations"


def append_components(
    contents: ReportContents,
    components: IndependentComponents,
    table: dict[str, Any],
    tr: float | None,
    *,
    is_thresholded: bool,
) -> ReportContents:
    """Return `contents` with the components. A group shows its first run's time courses."""
    panel = MapPanel("melodic_IC", "Unthresholded", "z", _COLOUR_MAP, signed=True)
    if is_thresholded:
        panel = replace(panel, image="thresholded_IC", title="Thresholded", over="mean")
    time_courses = components.time_courses[: components.subspace.lengths[0]]
    column_names = [name.replace("_percent", " %").replace("_", " ").capitalize() for name in table]
    rows = np.column_stack([*table.values()]).round(2).tolist()
    return replace(
        contents,
        findings=[*contents.findings, SummaryRow("ICA", describe_convergence(components))],
        tables=[ReportTable("Components", column_names, rows)],
        sections=_build_sections(panel, len(components.maps), time_courses, tr),
    )


def append_effects(
    contents: ReportContents, joint: JointFit, contrasts: Contrasts
) -> ReportContents:
    """Return `contents` with each contrast's z maps and its correlated components."""
    maps, rows = [], []
    for contrast_number, (name, effect) in enumerate(
        zip(contrasts.names, joint.effects, strict=True), 1
    ):
        maps += [
            MapPanel(
                f"glm/{stem}{contrast_number}", f"{name}: {title}", "z", _COLOUR_MAP, signed=True
            )
            for stem, title in (("zstat", "joint model"), ("plain_zstat", "plain GLM"))
        ]
        rows += [
            [
                name,
                number,
                round(correlation, 2),
                "retained" if joint.is_response[number - 1] else "removed",
            ]
            for number, correlation in enumerate(effect.correlations.tolist(), 1)
            if abs(correlation) > 0.25
        ]
    column_names = ["Contrast", "Component", "Correlation", "In the effect"]
    tables = [ReportTable("Task-correlated components", column_names, rows)] * bool(rows)
    return replace(contents, maps=maps, tables=[*tables, *contents.tables])


def build_threshold_report(
    prefix: str, count: int, time_courses: Floats | None, tr: float | None
) -> ReportContents:
    """Return the report of maps that were only thresholded."""
    panel = MapPanel(f"{prefix}thresholded_IC", "Thresholded", "z", _COLOUR_MAP, signed=True)
    sections = _build_sections(panel, count, time_courses, tr)
    return ReportContents("Thresholded components", f"{prefix}status", sections=sections)
