"""The outputs of `run_fit`, under fabber's names, and its report."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.noise import AR_COEFFICIENT
from bayesimg.engine.methods.error_components import compute_fit_components
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.geometry.grid import Grid
from bayesimg.io.error_components import MapErrors, add_error_components
from bayesimg.io.mvn import SYMMETRIC_MATRIX_INTENT, build_mvn_rows
from bayesimg.io.output_collection import OutputCollection
from bayesimg.models.dualecho import EchoWhitening
from bayesimg.report.contents import MapPanel, ReportContents
from bayesimg.workflows.fit.arguments import FitArguments
from bayesimg.workflows.fit.models import ConfiguredModel
from bayesimg.workflows.fit_summary import plot_example_fits

_DIAGNOSTIC_TITLES = {
    "iterations": "Iterations",
    "acceptance": "Acceptance rate",
    "rhat": "Split R-hat",
    "grid_error": "Grid error estimate",
    "effective_samples": "Effective sample size",
    "vb_evidence_gap": "Log evidence minus the variational free energy",
    "vb_mean_error": "Error of the variational mean, in SDs",
    "vb_sd_ratio": "Variational SD over the true SD",
}
MAX_PLOTTED_PARAMETERS = 8


def list_image_names(output_names: list[str]) -> list[str]:
    """Return every image that a run may write, whatever its options."""
    names = [
        f"{kind}_{name}"
        for name in (*output_names, AR_COEFFICIENT.name)
        for kind in ("mean", "std", "var", "zstat", "quantiles", "draws")
    ]
    names += ["noise_means", "noise_stdevs", "finalMVN", "freeEnergy", "status"]
    return [*names, "modelfit", "residuals", *_DIAGNOSTIC_TITLES]


def _build_joint_gaussian(fit: VoxelwiseFit, output_names: list[str]) -> tuple[Floats, Floats]:
    """Return the joint mean and covariance of these parameters and the noise precision."""
    names = [parameter.name for parameter in fit.parameters]
    rows = [names.index(name) for name in output_names]
    mean, covariance = fit.get_joint_gaussian()
    joint_covariance = np.zeros((len(rows) + 1, len(rows) + 1, mean.shape[1]), np.float32)
    joint_covariance[:-1, :-1] = covariance[np.ix_(rows, rows)]
    joint_covariance[-1, -1] = fit.posterior.noise_precision_variance
    return np.vstack([mean[rows], fit.posterior.noise_precision]), joint_covariance


def _generate_map_errors(fit: VoxelwiseFit, series: Floats) -> Iterator[MapErrors]:
    for name, components in compute_fit_components(fit, series).items():
        yield f"mean_{name}", fit.get_moments(name)[0], components


def add_outputs(
    outputs: OutputCollection,
    fit: VoxelwiseFit,
    series: Floats,
    output_names: list[str],
    grid: Grid,
    arguments: FitArguments,
    whitening: EchoWhitening | None,
) -> None:
    """Add the maps of the parameters in `output_names`, of the noise and of the diagnostics."""
    add_rows: Callable[..., None] = partial(outputs.add_rows, voxels=fit.voxels, grid=grid)
    posterior = fit.posterior
    mapped_names = [*output_names, *[AR_COEFFICIENT.name] * fit.autoregressive]
    for name in mapped_names:
        mean, variance = fit.get_moments(name)
        sd = np.sqrt(variance)
        add_rows(f"mean_{name}", [mean])
        add_rows(f"std_{name}", [sd])
        add_rows(f"zstat_{name}", [np.divide(mean, sd, out=np.zeros_like(mean), where=sd != 0)])
        if arguments.save_var:
            add_rows(f"var_{name}", [variance])
    add_rows("noise_means", [posterior.noise_precision])
    add_rows("noise_stdevs", [np.sqrt(posterior.noise_precision_variance)])
    if fit.has_evidence:
        add_rows("freeEnergy", [posterior.log_evidence])
    transforms = {parameter.name: parameter.transform for parameter in fit.parameters}
    mvn = build_mvn_rows(
        *_build_joint_gaussian(fit, mapped_names),
        [*map(transforms.__getitem__, mapped_names), "identity"],
    )
    add_rows("finalMVN", mvn, intent=SYMMETRIC_MATRIX_INTENT)
    for name, values in posterior.diagnostics.items():
        add_rows(name, [values])
    predict_signal = cache(fit.predict_signal)
    unwhiten = partial(whitening.unwhiten, valid_mask=fit.valid_mask) if whitening else np.asarray
    if arguments.save_model_fit:
        add_rows("modelfit", unwhiten(predict_signal()))
    if arguments.save_residuals:
        add_rows("residuals", unwhiten(series[:, fit.valid_mask] - predict_signal()))
    if arguments.error_components:
        add_error_components(outputs, fit.voxels, partial(_generate_map_errors, fit, series))
    outputs.add_image("status", fit.get_status_map(), grid)
    outputs.add_text("paramnames.txt", "".join(f"{name}\n" for name in output_names))


def build_report(
    fit: VoxelwiseFit,
    series: Floats,
    configured: ConfiguredModel,
    title: str,
    derived_names: Iterable[str] = (),
) -> ReportContents:
    """Return the report's parameter maps, example fits and diagnostics."""
    maps = []
    quantities = [(p.name, p.units) for p in fit.problem.free_parameters]
    quantities += [(name, "") for name in derived_names]
    for name, units in quantities[:MAX_PLOTTED_PARAMETERS]:
        maps += [
            MapPanel(f"mean_{name}", f"{name}: posterior mean", units),
            MapPanel(f"std_{name}", f"{name}: posterior SD", units, "magma"),
        ]
    diagnostics = [MapPanel("freeEnergy", "Log evidence", "nats")] * fit.has_evidence
    diagnostics.append(MapPanel("noise_means", "Noise precision", "", "magma"))
    diagnostics += [
        MapPanel(name, _DIAGNOSTIC_TITLES[name], "", "magma") for name in fit.posterior.diagnostics
    ]
    label, x = configured.plot_axis or ("volume", np.arange(len(series), dtype=float))
    plots = plot_example_fits(fit, series, fit.model.free_parameters[0].name, x, (label, "signal"))
    return ReportContents(title, "status", maps, plots, diagnostics)
