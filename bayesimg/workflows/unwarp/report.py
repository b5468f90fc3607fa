"""The parts of the report that both forms of the command share."""

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.report.contents import SummaryRow
from bayesimg.report.slices import SlicePanel


def summarise_shifts(shifts: Floats, mask: Mask) -> SummaryRow:
    """Return the range of `shifts`, in voxels, within `mask`."""
    low, high = np.quantile(shifts[mask], (0.01, 0.99))
    return SummaryRow("Shift, 1st to 99th percentile", f"{low:.2f} to {high:.2f} voxels")


def summarise_sign_check(correlations: tuple[float, float, float]) -> SummaryRow:
    """Return the result of `check_sign`."""
    value = "{1:.3f} before correction, {0:.3f} after, {2:.3f} with the other sign"
    return SummaryRow("Correlation of opposite scans", value.format(*correlations))


def build_shift_panel(shifts: Floats, mask: Mask, grid: Grid) -> SlicePanel:
    """Return a picture of `shifts`, in voxels, within `mask`."""
    return SlicePanel.from_volumes(
        "Shift", shifts * mask, grid, colours="RdBu_r", units="voxels", signed=True
    )
