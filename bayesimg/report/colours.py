"""Choose the limits, colours and opacity with which a map is drawn over anatomy."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats

type Pixels = NDArray[np.uint8]

_ROBUST_QUANTILES = 0.005, 0.995
# An extreme that lies further than this fraction of the robust range beyond it saturates.
_MAX_EXCESS_FRACTION = 0.3
_PALETTE_SIZE = 256
# Colours that are visible on any grey, from the smallest magnitude to the largest.
_RAMPS = {"positive": ((215, 20, 0), (255, 255, 60)), "negative": ((120, 255, 255), (20, 70, 255))}


def find_limits(values: Floats, *, from_zero: bool, signed: bool) -> tuple[float, float]:
    """Return the range of finite `values`, less any outliers that would dominate it."""
    low, high = map(float, np.quantile(values, _ROBUST_QUANTILES))
    minimum, maximum = float(values.min()), float(values.max())
    if signed:
        high, maximum = max(-low, high), max(-minimum, maximum)
        low, minimum = -high, -maximum
    elif from_zero:
        low = minimum = 0.0
    max_excess = _MAX_EXCESS_FRACTION * (high - low) if high > low else np.inf
    return (
        minimum if low - minimum <= max_excess else low,
        maximum if maximum - high <= max_excess else high,
    )


@functools.cache
def get_palette(name: str) -> Pixels:
    """Return a Matplotlib colour map, or "positive", "negative" or "two-sided", [256, RGBA]."""
    if name == "two-sided":
        return np.vstack([get_palette("negative")[::2], get_palette("positive")[1::2]])
    if name in _RAMPS:
        start, stop = ((*colour, 255) for colour in _RAMPS[name])
        return np.linspace(start, stop, _PALETTE_SIZE).round().astype(np.uint8)
    import matplotlib as mpl

    return mpl.colormaps[name](np.linspace(0, 1, _PALETTE_SIZE), bytes=True)


@dataclass(frozen=True)
class ColourScale:
    """A linear scale from `low` to `high`, for data from `minimum` to `maximum`.

    Below the magnitude `opaque_from`, opacity falls quadratically (Allen et al. 2012, Neuron).
    """

    palette_name: str
    low: float
    high: float
    minimum: float
    maximum: float
    opaque_from: float = 0.0

    @property
    def saturation(self) -> tuple[bool, bool]:
        """Whether there are data below `low`, and above `high`, by more than one colour."""
        tolerance = (self.high - self.low) / _PALETTE_SIZE
        return self.minimum < self.low - tolerance, self.maximum > self.high + tolerance

    def normalise_values(self, values: Floats) -> Floats:
        """Map `low` to 0 and `high` to 1."""
        return (values.astype(float) - self.low) / (self.high - self.low)

    def compute_pixels(self, values: Floats) -> Pixels:
        """Map `values` to RGBA along a new last axis. NaN is transparent."""
        indices = np.nan_to_num(self.normalise_values(values)) * _PALETTE_SIZE
        pixels = get_palette(self.palette_name)[np.clip(indices, 0, _PALETTE_SIZE - 1).astype(int)]
        if self.opaque_from:
            pixels[..., 3] = 255 * np.fmin(np.abs(values) / self.opaque_from, 1) ** 2
        pixels[np.isnan(values)] = 0
        return pixels
