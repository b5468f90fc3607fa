"""`run_connect`: read the samples and regions, sample the pathway, and collect the outputs."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bayesimg.analyses.connect import curves, evidence, likelihood, pipeline
from bayesimg.analyses.connect.pipeline import UNCONVERGED_RHAT, Connection, ConnectSettings
from bayesimg.arrays import Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io import tracts
from bayesimg.io.images import find_images, open_image
from bayesimg.io.output_directory import OutputLayout
from bayesimg.io.outputs import format_json_result
from bayesimg.logs import get_logger
from bayesimg.report.contents import (
    MapPanel,
    Plot,
    PlotSeries,
    ReportContents,
    ReportTable,
    SummaryRow,
)
from bayesimg.workflows.connect.arguments import ConnectArguments
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.definition import define_workflow
from bayesimg.workflows.result import WorkflowResult
from bayesimg.workflows.tract_projections import plot_tract_projections

log = get_logger(__name__)

_IMAGE_NAMES = "density", "dyads", "dyads_dispersion", "status"
_STREAMLINE_NAMES = "paths.tck", "paths.trk"
_SUMMARY_NAME = "connect.json"


def _build_summary(result: Connection) -> dict[str, Any]:
    low, median, high = np.quantile(result.lengths, [0.025, 0.5, 0.975]).tolist()
    return {
        "log_bayes_factor": result.log_bayes_factor,
        "monte_carlo_error": result.monte_carlo_error,
        "length_mm": {"median": median, "interval_95": [low, high]},
        "convergence": {
            "converged": result.rhat < UNCONVERGED_RHAT,
            "rhat": result.rhat,
            "stages": result.stages,
            "acceptance": result.acceptance,
            "log_bayes_factors": result.run_log_bayes_factors,
        },
    }


def _warn_if_unconverged(result: Connection) -> None:
    if not result.rhat < UNCONVERGED_RHAT:
        log.warning(
            "the runs did not converge to the same pathway (R-hat %.2f, expected below %g): "
            "increase `moves` and `particles`",
            result.rhat,
            UNCONVERGED_RHAT,
        )
    if abs(result.log_bayes_factor) < 2 * result.monte_carlo_error:
        log.warning(
            "the log Bayes factor %.2f is within twice its Monte Carlo error %.2f, so its sign "
            "is uncertain: increase `runs`",
            result.log_bayes_factor,
            result.monte_carlo_error,
        )


def _describe_evidence(result: Connection) -> str:
    factor = result.log_bayes_factor
    if factor >= evidence.DECISIVE:
        interpretation = "favours a connection"
    elif factor > -evidence.DECISIVE:
        interpretation = "is inconclusive"
    else:
        interpretation = (
            "means that a broken pathway or one to another target fits better; a weaker "
            "connection is not ruled out"
        )
    return f"{factor:.2f} +- {result.monte_carlo_error:.2f}, which {interpretation}"


def _build_report(
    result: Connection, space: Grid, region_mask: Mask, evidence_text: str
) -> ReportContents:
    lengths = PlotSeries.from_histogram(result.lengths, 25)
    runs = result.run_log_bayes_factors
    return ReportContents(
        "Global tractography",
        "status",
        [
            MapPanel(
                "density",
                "Probability of the pathway, if there is one",
                "",
                "inferno",
                from_zero=True,
            ),
            MapPanel(
                "dyads",
                "Fibre direction along the pathway",
                "probability",
                "gray",
                from_zero=True,
                brightness="density",
            ),
        ],
        [
            *plot_tract_projections(result.density, space, region_mask, "the regions"),
            Plot("Length of the pathway", "mm", "paths", [lengths]),
        ],
        [],
        [
            SummaryRow("Log Bayes factor", evidence_text),
            SummaryRow(
                "R-hat between runs",
                f"{result.rhat:.2f}",
                f"under {UNCONVERGED_RHAT}",
                result.rhat < UNCONVERGED_RHAT,
                "raise `moves` and `particles`",
            ),
        ],
        [
            ReportTable.from_columns(
                "Each run's estimate", {"run": range(1, len(runs) + 1), "log Bayes factor": runs}
            )
        ],
    )


@define_workflow(ConnectArguments, OutputLayout("connect"))
def run_connect(arguments: ConnectArguments, run: RunContext) -> WorkflowResult:
    """Estimate the pathway between two regions, and the evidence that there is one.

    Returns
    -------
    WorkflowResult
        The maps "density", "dyads", "dyads_dispersion" and "status". Its `values` are the content
        of connect.json, with "log_bayes_factor" among them.
    """
    settings = ConnectSettings(
        controls=arguments.controls,
        runs=arguments.runs,
        particles=arguments.particles,
        moves=arguments.moves,
        seed=arguments.seed,
    )
    directory = run.resolve_directory(arguments.fibres)
    if not directory.is_dir():
        raise InputError(f"`fibres`: expected a directory, found none at {directory}")
    mask, default_mask = arguments.mask, directory / "nodif_brain_mask"
    if mask is None and find_images(default_mask):
        mask = str(default_mask)
    brain_mask = None if mask is None else open_image(mask, "`mask`")
    samples = tracts.open_fibre_samples(str(directory), "`fibres`", brain_mask)
    grid, regions = samples[0][0].grid, {}
    for label, source in (("`from_`", arguments.from_), ("`to`", arguments.to)):
        tracts.reject_surface(source, label)
        image = open_image(source, label, samples[0][0])
        regions[image.label] = image.read_exact_volume()
    run.outputs.check_names(_IMAGE_NAMES, [*_STREAMLINE_NAMES, _SUMMARY_NAME])
    field = tracts.read_fibre_field(samples, brain_mask)

    result = pipeline.connect_regions(field, {**regions}, settings, run.runner)

    _warn_if_unconverged(result)
    run.record_constant("length_price_per_mm", result.length_penalty, "the well-resolved voxels")
    run.record_constant("stiffness_mm", curves.STIFFNESS, "the model")
    run.record_constant("concentration", likelihood.CONCENTRATION, "the model")
    run.record_constant("gap_mm", evidence.GAP_MM, "the model")
    status = (result.density > 0) * np.uint8(1 if result.rhat < UNCONVERGED_RHAT else 2)
    images = result.density, result.dyads, result.dispersion, status
    for name, array in zip(_IMAGE_NAMES, images, strict=True):
        run.outputs.add_image(name, array, grid)
    for name in _STREAMLINE_NAMES:
        run.outputs.add_file(
            name, lambda path: tracts.write_streamlines(path, [*result.paths], field.space)
        )
    summary, evidence_text = _build_summary(result), _describe_evidence(result)
    run.outputs.add_text(_SUMMARY_NAME, format_json_result(summary))
    run.add_summary([f"Log Bayes factor: {evidence_text}"])
    region_mask = np.any([array > 0 for array in regions.values()], axis=0)
    report = _build_report(result, field.space, region_mask, evidence_text)
    return run.finish(report, values=summary, settings=asdict(settings))
