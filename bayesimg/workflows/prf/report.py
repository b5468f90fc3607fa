"""The contents of the report on receptive fields."""

import numpy as np

from bayesimg.analyses.prf import PrfFit, Settings
from bayesimg.analyses.time_series import STRONG_LOG_BAYES_FACTOR
from bayesimg.arrays import Floats
from bayesimg.report.contents import MapPanel, Plot, PlotSeries, ReportContents, SummaryRow

_LENGTH_UNITS = "units of `width`"
_MAPS = [
    MapPanel("variance_explained", "Variance explained", "", "magma"),
    MapPanel("mean_polar_angle", "Polar angle, anticlockwise from the right", "degrees", "hsv"),
    MapPanel("mean_eccentricity", "Eccentricity", _LENGTH_UNITS, "viridis"),
    MapPanel("mean_x", "x", _LENGTH_UNITS, "coolwarm"),
    MapPanel("mean_size", "Size", _LENGTH_UNITS, "viridis"),
    MapPanel("std_x", "x: posterior SD", _LENGTH_UNITS, "magma"),
]
_POLAR_MAP_NAMES = ("mean_polar_angle", "mean_eccentricity")
_DIAGNOSTICS = [
    MapPanel("log_bayes_factor", "Log Bayes factor against no response", "nats", from_zero=True),
    MapPanel(
        "log_bayes_factor_surround", "Mexican hat against Gaussian", "nats", "RdBu_r", signed=True
    ),
    MapPanel("noise_ar1", "AR(1) coefficient of the noise", "", "magma"),
    MapPanel("effective_samples", "Effective sample size", "", "magma"),
]
_MAX_SCATTER_POINTS = 1500


def _plot_frames(movie: Floats, width: float) -> list[Plot]:
    """Plot a frame from the right and one from the top, in the coordinates of the results."""
    stride = -(-max(movie.shape[1:]) // 60)
    frames = np.asarray(movie[:, ::stride, ::stride], float)
    x, y = (
        (np.arange(0, n, stride) - (n - 1) / 2) * width / movie.shape[1] for n in movie.shape[1:]
    )
    if len(y) == 1:
        volumes, x_indices = np.nonzero(frames[:200, :, 0] > frames.max() / 2)
        points = PlotSeries.from_arrays(volumes, x[x_indices], "", "points")
        return [Plot("Stimulus", "volume index", "x", [points])]
    border = PlotSeries.from_arrays(x[[0, -1, -1, 0, 0]], y[[0, 0, -1, -1, 0]], "")
    plots = []
    for moment, side in ((frames.sum(axis=2) @ x, "right"), (frames.sum(axis=1) @ y, "top")):
        index = int(np.argmax(moment >= 0.8 * moment.max() if moment.max() > 0 else moment))
        x_indices, y_indices = np.nonzero(frames[index] > frames[index].max() / 2)
        lines = [PlotSeries.from_arrays(x[x_indices], y[y_indices], "", "points"), border]
        title = f"Orientation check: the frame at index {index} was at the {side}"
        plots.append(Plot(title, "x", "y", lines))
    return plots


def _plot_fits(fit: PrfFit, series: Floats, responsive_count: int) -> list[Plot]:
    order = np.argsort(-fit.values["variance_explained"])
    columns = np.flatnonzero(fit.requested.gather(fit.voxels.mask))
    plots = []
    for rank in sorted({0, responsive_count // 2}):
        data, signal = fit.compute_time_course(order[rank], series[:, columns[order[rank]]])
        volumes = np.arange(len(data))
        lines = [
            PlotSeries.from_arrays(volumes, data, "data", "points"),
            PlotSeries.from_arrays(volumes, signal, "fit"),
        ]
        position = fit.voxels.get_voxel_coordinates(order[rank])
        label = f"Voxel {position}" if len(position) > 1 else f"Series {position[0]}"
        plots.append(Plot(f"{label}, rank {rank + 1}", "volume", "signal, less drift", lines))
    return plots


def build_report(
    fit: PrfFit, series: Floats, movie: Floats, settings: Settings, *, has_maps: bool
) -> ReportContents:
    """Describe the report. `series` is [volume, voxel], and `movie` is [volume, x, y]."""
    responsive = np.flatnonzero(fit.values["log_bayes_factor"] > STRONG_LOG_BAYES_FACTOR)
    sample = responsive[:: len(responsive) // _MAX_SCATTER_POINTS + 1]
    means = {name: estimate.mean[sample] for name, estimate in fit.estimates.items()}
    pairs = [("x", "y"), ("eccentricity", "size")] if "y" in means else [("x", "size")]
    scatter_plots = [
        Plot("Responsive voxels", x, y, [PlotSeries.from_arrays(means[x], means[y], "", "points")])
        for x, y in pairs
    ]
    surround = fit.values["log_bayes_factor_surround"][responsive]
    counts = {
        "Responsive voxels": len(responsive),
        "With a surround": np.sum(surround > STRONG_LOG_BAYES_FACTOR),
        "Without a surround": np.sum(surround < -STRONG_LOG_BAYES_FACTOR),
    }
    maps = [panel for panel in _MAPS if "y" in means or panel.image not in _POLAR_MAP_NAMES]
    return ReportContents(
        f"Receptive fields: {settings.model}",
        "status" if has_maps else None,
        maps * has_maps,
        [
            *_plot_frames(movie, settings.width),
            *scatter_plots,
            *_plot_fits(fit, series, len(responsive)),
        ],
        _DIAGNOSTICS * has_maps,
        [SummaryRow(f"{name} (Bayes factor > 20)", f"{count:,}") for name, count in counts.items()],
    )
