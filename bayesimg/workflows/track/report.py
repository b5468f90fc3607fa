"""The report of `run_track`."""

from typing import Any

import numpy as np

from bayesimg.analyses.track.pipeline import Tracts
from bayesimg.report.contents import (
    MapPanel,
    Plot,
    PlotSeries,
    ReportContents,
    ReportTable,
    SummaryRow,
)
from bayesimg.workflows.track.connectome import summarise_connectome
from bayesimg.workflows.track.outputs import CLASSIFICATION_NAME, TrackOutputs
from bayesimg.workflows.track.profiles import summarise_profiles
from bayesimg.workflows.tract_projections import plot_tract_projections

_MAX_TABLE_ROWS = 40


def build_report(
    outputs: TrackOutputs, density_name: str, result: Tracts, values: dict[str, Any]
) -> ReportContents:
    """Return the report's maps, plots and summary. `values` are those of the workflow."""
    arguments, target_names = outputs.arguments, outputs.target_names
    unit = "summed mm" if arguments.pd else "streamlines"
    maps = [MapPanel(density_name, "Streamline density", unit, "inferno", from_zero=True)]
    if arguments.ompl:
        title = "Mean distance from the seed"
        maps.append(MapPanel(f"{density_name}_lengths", title, "mm", from_zero=True))
    retained_count, total_count = int(result.kept.sum()), arguments.nsamples * len(result.kept)
    summary = [
        SummaryRow("Seeds", f"{len(result.kept):,}"),
        SummaryRow(
            "Retained streamlines",
            f"{retained_count:,} of {total_count:,} ({retained_count / total_count:.2%})",
            "at least 1",
            retained_count > 0,
            "check the masks and any transform",
        ),
    ]
    tables = []
    if target_names:
        title = "The target with most streamlines from each seed"
        maps.append(MapPanel(CLASSIFICATION_NAME, title, "", "turbo", top=len(target_names)))
        counts = result.counts["targets"].sum(axis=0)
        rows = [
            [int(index) + 1, target_names[index], int(counts[index])]
            for index in np.argsort(-counts, kind="stable")[:_MAX_TABLE_ROWS]
        ]
        column_names = ["Number", "Mask", "Streamlines"]
        tables.append(ReportTable("Targets, by streamline count", column_names, rows))
    fractions = PlotSeries.from_histogram(result.kept / arguments.nsamples, 20, (0, 1))
    seed_mask = result.scatter_to_seeds(np.ones(len(result.seeds)))
    plots = [
        *plot_tract_projections(result.paths, result.space, seed_mask, "seeds"),
        Plot("Retained streamlines per seed", "fraction retained", "seeds", [fractions]),
    ]
    if result.connectome:
        names = values["connectome"]["names"]
        findings, table = summarise_connectome(result.connectome, names, total_count)
        summary, tables = summary + findings, [*tables, table]
    if arguments.sample:
        findings, profiles = summarise_profiles(values["tract_means"], values["tract_profile"])
        summary, plots = summary + findings, profiles + plots
    return ReportContents(
        "Probabilistic tractography", outputs.status_name, maps, plots, [], summary, tables
    )
