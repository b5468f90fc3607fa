"""The summary and report of `run_ppm` for a map."""

import numpy as np

from bayesimg.analyses.ppm import ProbabilityMaps
from bayesimg.report.contents import MapPanel, Plot, PlotSeries, ReportContents, SummaryRow
from bayesimg.workflows.ppm.arguments import EffectSizes
from bayesimg.workflows.thresholded import ThresholdedMap, describe_student_t_tails

_STRONG_LOG_BAYES_FACTOR = np.log(20)


def _summarise_bayes_factors(result: ProbabilityMaps) -> SummaryRow:
    if (log_factor := result.log_bayes_factor) is not None:
        counts = (
            f"{np.sum(log_factor > _STRONG_LOG_BAYES_FACTOR)} voxels for an effect, "
            f"{np.sum(log_factor < -_STRONG_LOG_BAYES_FACTOR)} for the null"
        )
        return SummaryRow("Bayes factors over 20", counts)
    is_flat = result.effect.prior == "flat"
    reason = (
        "the prior is flat; set `prior_sd`"
        if is_flat
        else "they require a zero-mean Gaussian prior"
    )
    return SummaryRow("Bayes factors", f"none, since {reason}")


def _describe_null(result: ProbabilityMaps, *, fits_null: bool) -> str:
    if null := result.empirical_null:
        return f"empirical, {null.sd:.2f} times the theoretical SD{describe_student_t_tails(null)}"
    return "theoretical" + ", since there are too few null voxels to estimate it" * fits_null


def _build_plots(result: ProbabilityMaps) -> list[Plot]:
    probability = result.probability
    bars = PlotSeries.from_histogram(probability, 40, (0, 1))
    order = np.argsort(-result.log_odds)
    voxel_counts = np.unique(np.geomspace(1, len(order), 200).astype(int))
    rates = [
        PlotSeries.from_arrays(
            np.log10(voxel_counts),
            np.cumsum(1 - probabilities[order])[voxel_counts - 1] / voxel_counts,
            label,
        )
        for label, probabilities in (
            ("with a null class", result.true_probability),
            ("by ppm alone", probability),
        )
    ]
    return [
        Plot("Histogram", "ppm", "voxels", [bars]),
        Plot("Expected false discovery rate", "log₁₀ of suprathreshold voxel count", "", rates),
    ]


def build_report(
    name: str,
    result: ProbabilityMaps,
    sizes: EffectSizes,
    thresholded: ThresholdedMap,
    *,
    below: bool,
    two_sided: bool,
    fits_null: bool,
    effect_units: str,
) -> ReportContents:
    """Build the probability maps, the false discovery rate curve and the cluster table."""
    is_single_row, dof = len(result.effect.mean) == 1, float(np.median(result.effect.dof))
    hypothesis = f"is {'below' if below else 'above'} {sizes.effect:.5g}"
    if two_sided:
        hypothesis = f"is beyond {sizes.effect:.5g} in the direction of its mean"
    elif not is_single_row:
        hypothesis = "is not all 0"
    colour_map = "RdBu_r" if two_sided else "winter" if below else "autumn"
    background, units = ("effect", effect_units) if is_single_row else ("log_bf10", "nats")
    maps = [
        MapPanel("thresh", "Thresholded map", units, colour_map, over=background, signed=two_sided),
        MapPanel("ppm", f"Probability that {name} {hypothesis}", "", "inferno", top=1.0),
    ]
    if is_single_row:
        maps.append(MapPanel("effect", name, units, "RdBu_r", signed=True))
    if sizes.interval:
        low, high = sizes.interval
        maps.append(
            MapPanel("prob_interval", f"Probability of {low:.5g} to {high:.5g}", "", top=1.0)
        )
    if result.log_bayes_factor is not None:
        maps.append(
            MapPanel("log_bf10", "Log Bayes factor for an effect", "nats", "RdBu_r", signed=True)
        )
    summary_rows = [
        SummaryRow("Hypothesis", f"{name} {hypothesis}"),
        SummaryRow(
            "Posterior", f"t with {dof:.4g} degrees of freedom" if dof < 1e5 else "Gaussian"
        ),
        _summarise_bayes_factors(result),
        SummaryRow("Null distribution", _describe_null(result, fits_null=fits_null)),
        thresholded.build_summary_row(),
    ]
    diagnostic = MapPanel("prob_true", "Probability with a null class", "", "inferno", top=1.0)
    title = "Posterior probability map"
    return ReportContents(
        title,
        "status",
        maps,
        _build_plots(result),
        [diagnostic],
        summary_rows,
        thresholded.build_report_tables(),
    )
