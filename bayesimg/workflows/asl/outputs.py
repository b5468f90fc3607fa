"""The files of an ASL fit, under oxford_asl's names, and its report."""

from collections.abc import Iterator

import numpy as np

from bayesimg.analyses.asl.pipeline import Perfusion
from bayesimg.analyses.asl.plausibility import PlausibilityCheck, compute_tissue_mean
from bayesimg.arrays import Mask
from bayesimg.engine.methods.error_components import compute_fit_components
from bayesimg.geometry.grid import Grid
from bayesimg.io.error_components import MapErrors, add_error_components
from bayesimg.io.output_collection import OutputCollection
from bayesimg.report.contents import MapPanel, Plot, PlotSeries, ReportContents, SummaryRow
from bayesimg.workflows.fit_summary import plot_example_fits

NATIVE_SPACE = "native_space/"
_OUTPUT_NAMES = {
    "ftiss": "perfusion",
    "fwm": "perfusion_wm",
    "fblood": "aCBV",
    "delttiss": "arrival",
    "deltwm": "arrival_wm",
    "tau": "bolus_duration",
}
_CALIBRATED_PARAMETERS = ("ftiss", "fwm", "fblood")


def _add_fit_maps(
    outputs: OutputCollection,
    result: Perfusion,
    grid: Grid,
    regions: dict[str, Mask],
    *,
    corrected: bool,
) -> dict[str, float]:
    """Add one fit's maps, and return its tissue means."""
    fit = result.corrected if corrected and result.corrected else result.fit
    directory = NATIVE_SPACE + "pvcorr/" * corrected
    means = {}
    for parameter in fit.model.free_parameters:
        if not (name := _OUTPUT_NAMES.get(parameter.name)):
            continue
        mean, variance = map(fit.to_image, fit.get_moments(parameter.name))
        versions = {"": (mean, variance)}
        if parameter.name in _CALIBRATED_PARAMETERS and result.blood_m0 is not None:
            versions["_calib"] = result.calibrated(parameter.name, corrected=corrected)
        # A corrected map is of one tissue, and is undetermined where that tissue is absent.
        map_tissue = "wm" if name.endswith("_wm") else "gm"
        tissue_mask = np.greater(fit.model[f"pv{map_tissue}"].mean, 0.1)
        for suffix, (mean, variance) in versions.items():
            outputs.add_image(f"{directory}{name}{suffix}", mean, grid)
            outputs.add_image(f"{directory}{name}_var{suffix}", variance, grid)
            if corrected:
                outputs.add_image(
                    f"{directory}{name}{suffix}_masked", np.where(tissue_mask, mean, 0), grid
                )
            for tissue, region in regions.items():
                if (tissue == map_tissue or not corrected) and (
                    value := compute_tissue_mean(fit, mean, region)
                ) is not None:
                    means[f"{directory}{name}{suffix}_{tissue}_mean"] = value
    outputs.add_image(f"{directory}status", fit.get_status_map(), grid)
    return means


def generate_map_errors(result: Perfusion) -> Iterator[MapErrors]:
    """Yield the error components of the maps of the uncorrected fit."""
    fit = result.fit
    for parameter, components in compute_fit_components(fit, result.differences).items():
        if name := _OUTPUT_NAMES.get(parameter):
            mean = fit.get_moments(parameter)[0]
            yield name, mean, components
            if parameter in _CALIBRATED_PARAMETERS and result.blood_m0 is not None:
                calibrated = fit.voxels.gather(result.calibrated(parameter)[0])
                yield f"{name}_calib", calibrated, components * (calibrated / mean)


def add_outputs(
    outputs: OutputCollection, result: Perfusion, grid: Grid, regions: dict[str, Mask]
) -> dict[str, float]:
    """Add the files, and return the tissue means. `regions` may hold "gm" and "wm"."""
    means = _add_fit_maps(outputs, result, grid, regions, corrected=False)
    add_error_components(
        outputs, result.fit.voxels, lambda: generate_map_errors(result), NATIVE_SPACE
    )
    if result.corrected:
        means |= _add_fit_maps(outputs, result, grid, regions, corrected=True)
    for name, value in means.items():
        outputs.add_text(f"{name}.txt", f"{value:.6g}\n")
    for tissue, region in regions.items():
        outputs.add_image(f"{NATIVE_SPACE}{tissue}_mask", region & result.fit.voxels.mask, grid)
    outputs.add_image(f"{NATIVE_SPACE}mask", result.fit.requested_voxels.mask, grid)
    outputs.add_text(
        f"{NATIVE_SPACE}pair_weights.txt", "".join(f"{weight:.4g}\n" for weight in result.weights)
    )
    if result.blood_m0 is not None and result.m0_valid_mask is not None:
        outputs.add_image("calib/M0", np.where(result.fit.voxels.mask, result.blood_m0, 0), grid)
        outputs.add_image("calib/M0_valid", result.m0_valid_mask, grid)
    if result.corrected_blood_m0 is not None:
        blood_m0 = np.where(result.fit.voxels.mask, result.corrected_blood_m0, 0)
        outputs.add_image("calib/M0_pvcorr", blood_m0, grid)
    return means


def _build_map_panels(result: Perfusion) -> list[MapPanel]:
    calibrated = result.blood_m0 is not None
    suffix = "_calib" * calibrated
    flow_units, volume_units = (
        ("ml/100g/min", "%") if calibrated else ("scanner units", "scanner units")
    )
    free_names = [parameter.name for parameter in result.fit.model.free_parameters]
    maps = [
        MapPanel(
            f"{NATIVE_SPACE}perfusion{suffix}", "Perfusion", flow_units, "inferno", from_zero=True
        ),
        MapPanel(
            f"{NATIVE_SPACE}perfusion_var{suffix}",
            "Perfusion: posterior SD",
            flow_units,
            "magma",
            from_zero=True,
            root=True,
        ),
    ]
    if "delttiss" in free_names:
        maps.append(MapPanel(f"{NATIVE_SPACE}arrival", "Arrival time", "s"))
        maps.append(
            MapPanel(
                f"{NATIVE_SPACE}arrival_var",
                "Arrival time: posterior SD",
                "s",
                "magma",
                from_zero=True,
                root=True,
            )
        )
    if "fblood" in free_names:
        maps.append(
            MapPanel(
                f"{NATIVE_SPACE}aCBV{suffix}",
                "Arterial blood volume",
                volume_units,
                "inferno",
                from_zero=True,
            )
        )
    if result.corrected:
        for name, tissue in (("perfusion", "Grey"), ("perfusion_wm", "White")):
            maps.append(
                MapPanel(
                    f"{NATIVE_SPACE}pvcorr/{name}{suffix}_masked",
                    f"{tissue} matter perfusion",
                    flow_units,
                    "inferno",
                    from_zero=True,
                )
            )
    return maps


def _plot_series(result: Perfusion) -> list[Plot]:
    fit, times = result.fit, result.timing.times
    labels = "time from the start of labelling (s)", "control minus label"
    order = np.argsort(times, kind="stable")
    measured = result.differences.mean(axis=1, where=fit.valid_mask, dtype=float)
    predicted = np.nanmean(
        fit.predict_signal(np.arange(0, len(fit.voxels), len(fit.voxels) // 20_000 + 1)), axis=1
    )
    series = [
        PlotSeries.from_arrays(times[order], measured[order], "data", "points"),
        PlotSeries.from_arrays(times[order], predicted[order], "fit"),
    ]
    weights = PlotSeries.from_arrays(np.arange(len(times)), result.weights, "", "bars")
    plots = plot_example_fits(fit, result.differences, "ftiss", times, labels)
    plots += [
        Plot("Mean over the mask", *labels, series),
        Plot("Weight of each pair", "pair", "weight", [weights]),
    ]
    if len(volume_indices := np.flatnonzero(np.isfinite(result.motion))):
        plots.append(
            Plot(
                "Head displacement",
                "volume",
                "mm",
                [PlotSeries.from_arrays(volume_indices, result.motion[volume_indices], "")],
            )
        )
    return plots


def build_report(
    result: Perfusion, checks: list[PlausibilityCheck], means: dict[str, float]
) -> ReportContents:
    """Return the contents of the HTML report."""
    rows = [
        SummaryRow(
            check.name,
            f"{check.value:.3g} {check.units}",
            f"{check.low:g} to {check.high:g}",
            check.passed,
            check.advice,
        )
        for check in checks
    ]
    if not np.isfinite(result.motion).any():
        rows.append(
            SummaryRow(
                "Head displacement",
                "not measured: it needs label and control volumes of six slices or more",
            )
        )
    rows += [
        SummaryRow(name.removeprefix(NATIVE_SPACE), f"{value:.4g}") for name, value in means.items()
    ]
    m0 = [
        MapPanel(
            "calib/M0", "Magnetisation of arterial blood", "scanner units", "gray", from_zero=True
        )
    ]
    diagnostics = m0 if result.blood_m0 is not None else []
    return ReportContents(
        "ASL perfusion",
        f"{NATIVE_SPACE}status",
        _build_map_panels(result),
        _plot_series(result),
        diagnostics,
        rows,
    )
