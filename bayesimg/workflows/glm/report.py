"""The contents of the linear model's report."""

import numpy as np

from bayesimg.analyses.glm.contrasts import compute_contrast_dofs
from bayesimg.analyses.glm.design import Design
from bayesimg.analyses.glm.pipeline import GlmFit
from bayesimg.arrays import Floats
from bayesimg.io.posterior import StoredPosterior
from bayesimg.report.contents import (
    MapPanel,
    MatrixPanel,
    Plot,
    PlotSeries,
    ReportContents,
    ReportSection,
    ReportTable,
    SummaryRow,
)
from bayesimg.stats.design import compute_collinearity

_MAX_PLOTTED_COUNT = 8  # of regressors, and of contrasts
_MAX_PLOTTED_VOLUMES, _MAX_MATRIX_ROWS = 600, 100


def _build_contrast_section(
    fit: GlmFit, number: int, name: str, z: Floats, units: str
) -> ReportSection:
    peak_index = int(np.argmax(np.abs(z)))
    data, fitted = fit.compute_time_course(peak_index)
    volumes = np.arange(len(data))[:_MAX_PLOTTED_VOLUMES]
    lines = [
        PlotSeries.from_arrays(volumes, data[volumes], "data, less drift and confounds", "points"),
        PlotSeries.from_arrays(volumes, fitted[volumes], "fit"),
    ]
    maps = [
        MapPanel(f"cope{number}", "Effect", units, "RdBu_r", signed=True),
        MapPanel(f"zstat{number}", "z", "", "RdBu_r", signed=True),
        MapPanel(f"varcope{number}", "Posterior SD", units, "magma", from_zero=True, root=True),
    ]
    position = fit.posterior.voxels.get_voxel_coordinates(peak_index)
    title = f"Peak at {position}{', last run' * (len(fit.runs) > 1)}"
    plots = [Plot(title, "volume", "signal", lines)]
    return ReportSection(f"Contrast {number}: {name}", maps, plots)


def _build_matrix_panels(design: Design, correlations: Floats) -> list[MatrixPanel]:
    rows = np.column_stack([design.effects, design.nuisance])[:_MAX_PLOTTED_VOLUMES].T
    rows, names = rows[:_MAX_MATRIX_ROWS], design.names[:_MAX_MATRIX_ROWS]
    scaled = rows / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-300)
    shown = correlations[:_MAX_MATRIX_ROWS, :_MAX_MATRIX_ROWS]
    return [
        MatrixPanel.from_array("Design and nuisance, over each maximum", "volume", names, scaled),
        MatrixPanel.from_array("Correlations", "regressors, in the same order", names, shown),
    ]


def _build_collinearity_table(
    design: Design, correlations: Floats, inflation: Floats
) -> ReportTable:
    others = np.abs(correlations) - 2 * np.eye(len(correlations))
    closest, indices = others.argmax(axis=1), np.arange(len(others))
    columns = {"regressor": design.names, "variance inflation": inflation}
    if len(others) > 1:
        columns["most correlated with"] = np.array(design.names)[closest]
        columns["correlation"] = correlations[indices, closest]
    return ReportTable.from_columns("Collinearity, with drift and confounds", columns)


def build_report(
    fit: GlmFit, stored: StoredPosterior, maps: dict[str, Floats], design: Design
) -> ReportContents:
    """Describe the report. `design` is that of the last run."""
    posterior, volumes = fit.posterior, np.arange(len(design.effects))[:_MAX_PLOTTED_VOLUMES]
    contrasts, units = stored.contrasts, "%" if stored.units == "percent" else "data units"
    dofs = compute_contrast_dofs(posterior, contrasts)
    ar_orders = sorted({len(run.partial_correlations) for run in fit.runs})
    summary = [
        SummaryRow("Prior", posterior.prior),
        SummaryRow("Runs", str(len(fit.runs))),
        SummaryRow("AR order", ", ".join(map(str, ar_orders))),
        SummaryRow("Residual degrees of freedom", f"{posterior.degrees_of_freedom.residual:.0f}"),
    ]
    regressors = [
        PlotSeries.from_arrays(volumes, column[volumes], name)
        for name, column in zip(design.names[:_MAX_PLOTTED_COUNT], design.effects.T, strict=False)
    ]
    diagnostics = [MapPanel("sigmasquareds", "Noise SD", units, "magma", True, root=True)]
    if max(ar_orders):
        diagnostics.append(MapPanel("threshac1", "Autocorrelation at lag 1", "", volume=1))
    rows = [
        [number, name, int(dof), f"{maps[f'zstat{number}'].max():.2f}"]
        for number, (name, dof) in enumerate(zip(contrasts.names, dofs, strict=True), 1)
    ]
    tables = [ReportTable("Contrasts", ["number", "name", "degrees of freedom", "highest z"], rows)]
    correlations, inflation = compute_collinearity(design.effects, design.nuisance)
    tables.append(_build_collinearity_table(design, correlations, inflation))
    if fit.log_evidence is not None:
        column_names = ["regressor", *next(iter(fit.prior_parameters.values()))]
        rows = [
            [name, *(f"{value:.3g}" for value in parameters.values())]
            for name, parameters in fit.prior_parameters.items()
        ]
        tables.append(ReportTable("Priors", column_names, rows))
    sections = [
        _build_contrast_section(fit, number, name, maps[f"zstat{number}"], units)
        for number, name in enumerate(contrasts.names[:_MAX_PLOTTED_COUNT], 1)
        if dofs[number - 1]
    ]
    plots = [Plot("Regressors", "volume", "", regressors)]
    return ReportContents(
        "Linear model",
        "status",
        [],
        plots,
        diagnostics,
        summary,
        tables,
        sections,
        matrices=_build_matrix_panels(design, correlations),
    )
