"""The tables, summary and report of one DCM fit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bayesimg.analyses.dcm.fit import DcmFit
from bayesimg.analyses.dcm.study import DcmTask
from bayesimg.models.network import Network
from bayesimg.report.contents import (
    DiagramEdge,
    NetworkDiagram,
    Plot,
    PlotSeries,
    ReportContents,
    ReportTable,
    SummaryRow,
)

FAILURE_REASONS = {
    "unstable": "its neural activity diverges",
    "unconverged": "it did not converge; raise `max_iterations`",
}
_PROBABILITY_THRESHOLD = 0.95
_ADEQUATE_VARIANCE_EXPLAINED = 0.1


def tabulate_parameters(fit: DcmFit) -> dict[str, Any]:
    """Return a row for each free parameter."""
    network = fit.network
    return {
        "name": network.parameter_names,
        "kind": network.parameter_fields,
        "mean": fit.posterior.mean,
        "sd": fit.sd,
        "probability": fit.probability,
        "sign_probability": fit.sign_probability,
        "prior_mean": network.prior_mean[network.free_indices],
        "prior_sd": np.sqrt(np.diag(network.prior_covariance)),
    }


def _unpack_matrices(network: Network, parameters: Any) -> dict[str, Any]:
    matrices = network.unpack_parameters(parameters)
    return {
        "A": matrices.A,
        "B": dict(zip(network.inputs, matrices.B, strict=True)),
        "C": matrices.C,
    }


def build_fit_summary(fit: DcmFit, task: DcmTask) -> dict[str, Any]:
    """Return the content of a fit's dcm.json."""
    (network, session, settings), posterior, mean = task, fit.posterior, fit.mean
    explained, by_region = fit.compute_variance_explained()
    noise = settings.noise
    return {
        "status": fit.status,
        "free_energy": posterior.free_energy,
        "regions": network.regions,
        "inputs": network.inputs,
        **_unpack_matrices(
            network, network.expand_free_parameters(posterior.mean, network.prior_mean)
        ),
        "transit": mean.transit,
        "decay": mean.decay,
        "epsilon": mean.epsilon,
        "sd": _unpack_matrices(network, network.expand_free_parameters(fit.sd, 0.0)),
        "probability": _unpack_matrices(
            network, network.expand_free_parameters(fit.probability, 0.0)
        ),
        "variance_explained": explained,
        "variance_explained_by_region": by_region,
        "noise": noise if isinstance(noise, str) else vars(noise),
        "noise_variance": posterior.noise.variance,
        "noise_ar1": posterior.noise.autocorrelation,
        "lag": fit.lag,
        "data_scale": fit.scale,
        "echo_time": session.echo_time,
        "haemodynamics": "balloon" if settings.balloon else "linear",
        "iterations": posterior.iterations,
        "growth_rate": fit.growth_rate,
        "parameters": tabulate_parameters(fit),
        "covariance": posterior.covariance,
        "predicted": posterior.predicted.T.round(6),
    }


def tabulate_series(fit: DcmFit) -> dict[str, Any]:
    """Return each region's data and fit, both without the confounds."""
    posterior = fit.posterior
    columns: dict[str, Any] = {}
    for region, data, residuals in zip(
        fit.network.regions, posterior.adjusted_data, posterior.residuals, strict=True
    ):
        columns |= {f"{region} data": data, f"{region} fit": data - residuals}
    return columns


def build_diagrams(
    networks: Sequence[Network], values: Mapping[str, tuple[float, bool]]
) -> list[NetworkDiagram]:
    """Return a diagram for each modulator. `values` has each connection's (mean, significance)."""
    panels: dict[str | None, dict[str, DiagramEdge]] = {None: {}}
    for network in networks:
        for name, (source, target, modulator) in zip(
            network.parameter_names, network.connections, strict=False
        ):
            value, is_significant = values[name]
            if source == target and not modulator:
                continue
            panels.setdefault(modulator, {})[name] = DiagramEdge(
                source, target, float(value), bool(is_significant)
            )
    nodes = list(dict.fromkeys(region for network in networks for region in network.regions))
    return [
        NetworkDiagram(
            f"Modulation by {modulator}" if modulator else "Connections and driving inputs",
            nodes,
            [*edges.values()],
        )
        for modulator, edges in panels.items()
    ]


def build_fit_report(fit: DcmFit, task: DcmTask) -> ReportContents:
    """Return the report of one fit."""
    network, session, _ = task
    explained, by_region = fit.compute_variance_explained()
    times = np.broadcast_to(session.times.T, fit.posterior.adjusted_data.shape)
    plots = [
        Plot(
            f"{region}: {fraction:.0%} explained",
            "seconds",
            "scaled signal",
            [
                PlotSeries.from_arrays(time, data, "data", "points"),
                PlotSeries.from_arrays(time, data - residuals, "model"),
            ],
        )
        for region, fraction, time, data, residuals in zip(
            network.regions,
            by_region,
            times,
            fit.posterior.adjusted_data,
            fit.posterior.residuals,
            strict=True,
        )
    ]
    findings = [
        SummaryRow(
            "Status",
            fit.status,
            "fitted",
            fit.status == "fitted",
            FAILURE_REASONS.get(fit.status, ""),
        ),
        SummaryRow("Free energy", f"{fit.posterior.free_energy:.2f}"),
        SummaryRow(
            "Variance explained",
            f"{explained:.1%}",
            f"over {_ADEQUATE_VARIANCE_EXPLAINED:.0%}",
            explained > _ADEQUATE_VARIANCE_EXPLAINED,
            "Check the events' times, the TR and the regions.",
        ),
    ]
    values = zip(fit.posterior.mean, fit.probability > _PROBABILITY_THRESHOLD, strict=True)
    return ReportContents(
        "Dynamic causal model",
        plots=plots,
        findings=findings,
        tables=[ReportTable.from_columns("Parameters", tabulate_parameters(fit))],
        graphs=build_diagrams([network], dict(zip(network.parameter_names, values, strict=True))),
    )
