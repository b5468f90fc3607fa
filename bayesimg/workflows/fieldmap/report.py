"""The parts of the report that both sources of a field share."""

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.report.contents import SummaryRow
from bayesimg.report.slices import SlicePanel


def summarise_field(field: Floats, sd: Floats, mask: Mask) -> list[SummaryRow]:
    """Return the range of `field` and the typical `sd` in `mask`. Both are in Hz."""
    low, high = np.quantile(field[mask], (0.01, 0.99))
    return [
        SummaryRow("Field, 1st to 99th percentile", f"{low:.1f} to {high:.1f} Hz"),
        SummaryRow("Median SD", f"{np.median(sd[mask]):.2g} Hz"),
    ]


def build_field_panels(field: Floats, sd: Floats, mask: Mask, grid: Grid) -> list[SlicePanel]:
    """Return pictures of `field` and `sd`, in Hz, within `mask`."""
    return [
        SlicePanel.from_volumes(
            "Field", field * mask, grid, colours="RdBu_r", units="Hz", signed=True
        ),
        SlicePanel.from_volumes("SD of the field", sd * mask, grid, colours="viridis", units="Hz"),
    ]
