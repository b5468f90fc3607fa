"""Decide which values of a map are visible, and on which colour scale, on any domain."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.report.colours import ColourScale, find_limits
from bayesimg.report.contents import MapPanel

_OPAQUE_Z = 3.1
_STATISTIC_UNITS = "z", "t", "F"
# 1 - p at p = 0.05, less the rounding error of float32.
_MIN_SIGNIFICANCE = 0.95 - 1e-6
# Few voxels pass a threshold, and the effects of veins and dim voxels can dwarf the others.
_BULK_QUANTILE, _MAX_PEAK_TO_BULK_RATIO = 0.98, 3


def _is_z_map(panel: MapPanel) -> bool:
    return panel.units == "z" or bool(re.search(r"zf?stat\d+$", panel.image))


def apply_significance(
    panel: MapPanel, values: Floats, read_image: Callable[[str], Floats]
) -> Floats:
    """Set `values` to 0 where they are not significant, if `panel` names an image of that."""
    if not panel.significance:
        return values
    significance = read_image(panel.significance).reshape(values.shape)
    return np.where(significance >= _MIN_SIGNIFICANCE, values, 0)


def _choose_scale(panel: MapPanel, values: Floats, *, is_thresholded: bool) -> ColourScale:
    """Choose the scale for the visible `values`. That of a statistic never saturates."""
    values = values if len(values) else np.zeros(1)
    minimum, maximum = float(values.min()), float(values.max())
    palette, opaque_from, magnitude = panel.colours, 0.0, max(-minimum, maximum) or 1.0
    if panel.top:
        low, high = 0.0, panel.top
        opaque_from = 0.9 * (panel.top == 1 and palette != "gray" and not is_thresholded)
    elif is_thresholded:
        bulk = float(np.quantile(np.abs(values), _BULK_QUANTILE))
        if panel.units not in _STATISTIC_UNITS and magnitude > _MAX_PEAK_TO_BULK_RATIO * bulk > 0:
            magnitude = bulk
        palette, low, high = "two-sided", -magnitude, magnitude
        if minimum > 0 or maximum < 0:
            palette = "positive" if minimum > 0 else "negative"
            low, high = max(low, minimum), min(high, maximum)
    elif _is_z_map(panel):
        palette, low, high = "two-sided", -magnitude, magnitude
        opaque_from = _OPAQUE_Z
    else:
        low, high = find_limits(values, from_zero=panel.from_zero, signed=panel.signed)
        if panel.signed:
            palette, opaque_from = "two-sided", 0.6 * high
    if high <= low:
        low, high = min(low, 0.0), max(low, 0.0) or float(low == 0)
    return ColourScale(palette, low, high, minimum, maximum, opaque_from)


@dataclass(frozen=True, eq=False)
class Layer:
    """The `values` of a map, with NaN where it is transparent."""

    panel: MapPanel
    title: str
    values: Floats
    scale: ColourScale
    is_thresholded: bool

    @classmethod
    def from_values(cls, panel: MapPanel, heading: str, values: Floats, mask: Mask) -> Layer:
        """Show `values` within `mask`, less the zeros of a thresholded or sparse map."""
        values = np.sqrt(np.abs(values)) if panel.root else values
        is_visible = mask & np.isfinite(values)
        is_nonzero = is_visible & (values != 0)
        is_sparse = panel.colours != "gray" and 2 * is_nonzero.sum() < is_visible.sum()
        is_thresholded = bool(panel.over or panel.significance or (is_sparse and panel.signed))
        is_visible = is_nonzero if is_sparse or is_thresholded else is_visible
        scale = _choose_scale(panel, values[is_visible], is_thresholded=is_thresholded)
        title = f"{heading}: " * bool(heading) + panel.title
        return cls(panel, title, np.where(is_visible, values, np.nan), scale, is_thresholded)

    @property
    def peak_priority(self) -> int:
        """2 for a statistic, 1 for an effect or probability, and 0 if its peaks mean nothing."""
        return (
            2 if self.is_thresholded or _is_z_map(self.panel) else int(self.scale.opaque_from > 0)
        )

    def list_titles(self) -> list[str]:
        """Return its title, and a second line if nothing passed its threshold."""
        is_empty = self.is_thresholded and np.isnan(self.values).all()
        return [self.title] + ["Nothing exceeds the threshold"] * bool(is_empty)
