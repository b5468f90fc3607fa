"""The outputs of `run_fibres`, under the names of xfibres or of bedpostx, and its report."""

import numpy as np

from bayesimg.analyses.fibres.orientation import convert_to_angles
from bayesimg.analyses.fibres.pipeline import (
    FibrePosterior,
    Settings,
    create_empty_result,
    predict_voxel_signal,
)
from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.arrays import Floats
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.output_collection import OutputCollection
from bayesimg.report.contents import MapPanel, Plot, PlotSeries, ReportContents, SummaryRow
from bayesimg.workflows.diffusion_inputs import summarise_axis_check

COMPLETION_MARKER = "xfms/eye.mat"
# bedpostx's threshold on a fibre's mean fraction.
FRACTION_THRESHOLD = 0.05


def _collect_images(result: FibrePosterior, *, bedpostx: bool) -> dict[str, Floats]:
    """Return each image's values, as [volume, voxel]."""
    maps = dict(result.maps)
    fibre_numbers = [k for k in (1, 2, 3) if f"dyads{k}" in maps]
    if not bedpostx:
        images = {f"{name}samples": values for name, values in result.samples.items()}
        return images | {name: np.atleast_2d(values) for name, values in maps.items()}
    images = {
        f"merged_{kind}{k}samples": result.samples[f"{kind}{k}"]
        for kind in ("th", "ph", "f")
        for k in fibre_numbers
    }
    fractions = {k: maps[f"mean_f{k}samples"] for k in fibre_numbers}
    maps["mean_fsumsamples"] = np.sum(list(fractions.values()), axis=0)
    for k in fibre_numbers:
        maps[f"mean_th{k}samples"], maps[f"mean_ph{k}samples"] = convert_to_angles(
            maps[f"dyads{k}"]
        )
        if k > 1:
            maps[f"dyads{k}_thr0.05"] = dyads = maps[f"dyads{k}"] * (
                fractions[k] >= FRACTION_THRESHOLD
            )
            maps[f"dyads{k}_thr0.05_modf{k}"] = (
                dyads * fractions[k] / np.maximum(fractions[1], FRACTION_THRESHOLD)
            )
    return images | {name: np.atleast_2d(values) for name, values in maps.items()}


def list_image_names(settings: Settings, *, bedpostx: bool) -> list[str]:
    """Return the images that a run will write."""
    empty_result = create_empty_result(Voxels(np.zeros(1, bool)), settings)
    return [
        *_collect_images(empty_result, bedpostx=bedpostx),
        "status",
        *["nodif_brain_mask"] * bedpostx,
    ]


def add_outputs(
    outputs: OutputCollection, result: FibrePosterior, grid: Grid, *, bedpostx: bool
) -> None:
    """Add the images, and bedpostx's completion marker, for which scripts poll."""
    for name, rows in _collect_images(result, bedpostx=bedpostx).items():
        outputs.add_rows(name, rows, result.voxels, grid)
    outputs.add_image("status", result.get_status_map(), grid)
    if bedpostx:
        outputs.add_image("nodif_brain_mask", result.requested_voxels.mask, grid)
        outputs.add_text(
            COMPLETION_MARKER, "1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n", marks_completion=True
        )


def _plot_example_voxels(
    result: FibrePosterior,
    series: Floats,
    gradients: Gradients,
    settings: Settings,
    coil: Floats | None,
) -> list[Plot]:
    """Plot a voxel that is typical of each number of fibres."""
    plots, maps = [], result.maps
    columns = np.flatnonzero(result.requested_voxels.gather(result.voxels.mask))
    for fibre_count in range(1, settings.variant.fibres + 1):
        fraction = maps[f"mean_f{fibre_count}samples"]
        if not len(candidates := np.flatnonzero(maps[f"prob_nfibres{fibre_count}"] > 0.6)):
            continue
        voxel = int(candidates[np.argsort(fraction[candidates])[len(candidates) * 4 // 5]])
        is_weighted = gradients.values > 0
        cosines = np.abs(gradients.vectors @ maps["dyads1"][:, voxel])[is_weighted]
        predicted = predict_voxel_signal(result, voxel, gradients, settings.variant, coil)
        lines = [
            PlotSeries.from_arrays(cosines, series[is_weighted, columns[voxel]], "data", "points"),
            PlotSeries.from_arrays(cosines, predicted[is_weighted], "fit", "crosses"),
        ]
        coordinates = result.voxels.get_voxel_coordinates(voxel)
        title = f"Voxel {coordinates}, {fibre_count} fibre{'s' * (fibre_count > 1)}"
        plots.append(Plot(title, "cosine between gradient and first fibre", "signal", lines))
    return plots


def build_report(
    result: FibrePosterior,
    series: Floats,
    gradients: Gradients,
    settings: Settings,
    coil: Floats | None,
    suggested_axes: str | None,
) -> ReportContents:
    """Return the report's fibre maps, example fits, diagnostics and summary."""
    fibre_numbers = range(1, settings.variant.fibres + 1)
    maps = [
        MapPanel(
            f"dyads{k}",
            f"Fibre {k}: red is left-right, green anterior-posterior, blue superior-inferior",
            "mean fraction",
            "gray",
            from_zero=True,
            brightness=f"mean_f{k}samples",
        )
        for k in fibre_numbers
    ]
    maps += [
        MapPanel(f"prob_nfibres{k}", f"Probability of {k} fibres", "", "inferno", from_zero=True)
        for k in fibre_numbers[1:]
    ]
    maps.append(MapPanel("cone1", "95% cone of fibre 1", "degrees", "magma", from_zero=True))
    maps.append(MapPanel("mean_dsamples", "Diffusivity", "mm²/s", "gray", from_zero=True))
    diagnostics = [
        MapPanel("rhat", "Split R-hat", ""),
        MapPanel("effective_samples", "Effective sample size", "", from_zero=True),
        MapPanel("acceptance", "Acceptance rate", ""),
        MapPanel("noise_sd", "Noise SD", "", "magma", from_zero=True),
    ]
    summary_rows = [summarise_axis_check(result.voxels, suggested_axes)]
    if len(result.voxels):
        summary_rows += [
            SummaryRow(
                f"Voxels with {k} fibre(s), on average",
                f"{np.nanmean(result.maps[f'prob_nfibres{k}']):.1%}",
            )
            for k in fibre_numbers
        ]
        median_sample_size = np.median(np.nan_to_num(result.maps["effective_samples"]))
        summary_rows.append(
            SummaryRow(
                "Median effective sample size",
                f"{median_sample_size:.0f} of {settings.schedule.draw_count}",
            )
        )
    return ReportContents(
        "Crossing fibres",
        "status",
        maps,
        _plot_example_voxels(result, series, gradients, settings, coil),
        diagnostics,
        summary_rows,
    )
