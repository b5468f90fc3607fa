"""`run_ppm` for two samples."""

from dataclasses import asdict
from typing import Any

import numpy as np

from bayesimg.analyses.ppm import compare_samples
from bayesimg.analyses.ppm.samples import drop_missing_values
from bayesimg.io.samples import read_samples
from bayesimg.report.contents import Plot, PlotSeries, ReportContents, SummaryRow
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.ppm.arguments import PpmArguments
from bayesimg.workflows.result import WorkflowResult


def run_sample_comparison(arguments: PpmArguments, run: RunContext) -> WorkflowResult:
    """Compute the probability that mean(`b`) - mean(`a`) exceeds `effect`."""
    paired, below = arguments.paired, arguments.below
    samples = read_samples(",".join(arguments.a), ",".join(arguments.b), paired=paired)
    a, b = drop_missing_values(*samples, paired=paired)
    sizes = arguments.parse_sizes(None)
    difference = compare_samples(a, b, paired=paired)
    probability = (difference.below if below else difference.above)(sizes.effect)
    low, high = difference.compute_interval()
    values: dict[str, Any] = {
        "difference": difference.centre,
        "interval_95": [low, high],
        "probability": probability,
    }
    rows = [
        SummaryRow("A", f"{len(a)} numbers, mean {a.mean():.5g}, SD {a.std(ddof=1):.5g}"),
        SummaryRow("B", f"{len(b)} numbers, mean {b.mean():.5g}, SD {b.std(ddof=1):.5g}"),
        SummaryRow("B - A", f"{difference.centre:.5g}, 95% interval {low:.5g} to {high:.5g}"),
        SummaryRow(f"P(B - A {'<' if below else '>'} {sizes.effect:g})", f"{probability:.6g}"),
    ]
    if bounds := sizes.interval:
        values["prob_interval"] = mass = difference.above(bounds[0]) - difference.above(bounds[1])
        rows.append(SummaryRow(f"P({bounds[0]:g} < B - A < {bounds[1]:g})", f"{mass:.6g}"))
    run.add_summary(rows)
    levels = np.linspace(1.5 * low - high / 2, 1.5 * high - low / 2, 60)
    curve = PlotSeries.from_arrays(levels, list(map(difference.above, levels)), "")
    plots = [Plot("P(B - A > d)", "d", "", [curve])]
    return run.finish(
        ReportContents("Two-sample comparison", plots=plots, findings=rows),
        values=values,
        question={"paired": paired, "below": below, **asdict(sizes)},
        **values,
    )
