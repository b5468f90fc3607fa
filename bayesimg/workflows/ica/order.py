"""The eigenspectrum and the evidence for each order, as files and as a report."""

import numpy as np

from bayesimg.analyses.ica.order import OrderEvidence
from bayesimg.arrays import Floats
from bayesimg.io.output_collection import OutputCollection
from bayesimg.io.tables import format_table
from bayesimg.report.contents import Plot, PlotSeries, ReportContents, SummaryRow

ORDER_TABLE_NAMES = ("eigenspectrum.tsv", "order.tsv")


def add_order_tables(outputs: OutputCollection, order: OrderEvidence) -> None:
    """Add the eigenspectrum, and the evidence for each model order."""
    spectrum = {
        "rank": range(1, len(order.eigenvalues) + 1),
        "eigenvalue": order.eigenvalues,
        "expected_noise": order.expected,
        "adjusted": order.adjusted,
    }
    outputs.add_text("eigenspectrum.tsv", format_table(spectrum))
    orders = {"order": range(len(order.posterior)), "posterior": order.posterior}
    outputs.add_text("order.tsv", format_table(orders | order.log_evidence))


def build_order_report(
    order: OrderEvidence, correlations: Floats, selected_order: int
) -> ReportContents:
    """Return the report of the model order. `correlations` are the noise's, by axis."""
    ranks = np.arange(1, len(order.eigenvalues) + 1)
    observed, expected = np.log10(order.eigenvalues), np.log10(order.expected)
    # The smallest eigenvalues may be nearly 0.
    is_plotted = observed > observed[len(observed) // 2] - 1.5
    spectrum = [
        PlotSeries.from_arrays(ranks[is_plotted], observed[is_plotted], "data", "points"),
        PlotSeries.from_arrays(
            ranks[is_plotted][selected_order:], expected[is_plotted][selected_order:], "noise alone"
        ),
        PlotSeries.from_arrays(
            [selected_order + 0.5] * 2,
            [observed[is_plotted][-1], observed[0]],
            f"order {selected_order}",
        ),
    ]
    nearby_orders = np.flatnonzero(np.abs(np.arange(len(order.posterior)) - order.best()) <= 8)
    evidences = [
        PlotSeries.from_arrays(nearby_orders, scores[nearby_orders] - scores.max(), name)
        for name, scores in order.log_evidence.items()
    ]
    posterior = [PlotSeries.from_arrays(nearby_orders, order.posterior[nearby_orders], "", "bars")]
    plots = [
        Plot("Eigenspectrum", "rank", "log₁₀ of variance relative to noise", spectrum),
        Plot("Evidence", "order", "log evidence relative to its maximum", evidences),
        Plot("Posterior", "order", "probability", posterior),
    ]
    orders = ", ".join(f"{name} {order.best(name)}" for name in order.log_evidence)
    findings = [
        SummaryRow("Components", str(selected_order)),
        SummaryRow("Order by each criterion", orders),
        SummaryRow("Noise correlation of neighbours", ", ".join(f"{r:.2f}" for r in correlations)),
        SummaryRow("Independent samples", f"{order.sample_count:.0f}"),
    ]
    return ReportContents("Model order", plots=plots, findings=findings)
