"""Recognise the unit of a phase image, and of echo times."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# The values that stand for -pi and pi: 12 and 13 bits, and milliradians.
_SCANNER_RANGES = ((0, 4096), (-4096, 4096), (0, 8192), (-2048, 2048), (-3141.6, 3141.6))
_RANGE_TOLERANCE = 0.01
# In seconds. A gradient echo has decayed by the upper limit.
MIN_ECHO_TIME, MAX_ECHO_TIME = 1e-4, 0.2


def _has_wraps(phase: Floats, span: float) -> bool:
    """Return whether neighbours often differ by almost `span`, the range of all values."""
    lines = phase.reshape(len(phase), -1, order="F")
    is_jump = np.abs(np.diff(lines, axis=0)) > 0.9 * span
    return bool(np.count_nonzero(is_jump & (lines[1:] != 0) & (lines[:-1] != 0)) > lines.size / 500)


def _is_circular(phase: Floats, low: float, high: float) -> bool:
    """Return whether both ends of the range are about as populated, unlike a magnitude's."""
    margin = (high - low) / 20
    bottom = np.count_nonzero((phase < low + margin) & (phase != 0))
    top = np.count_nonzero(phase > high - margin)
    return bool(max(bottom, top) < 10 * min(bottom, top) + 100)


def convert_to_radians(phase: Floats, label: str, *, check: bool = True) -> Floats:
    """Return wrapped `phase` in radians, from radians or from a scanner's integer range.

    Without `check`, values outside ±2 pi are read as 0 to 4096, or as ±4096 if any is negative.
    """
    low, high = (float(ufunc.reduce(phase, axis=None)) for ufunc in (np.fmin, np.fmax))
    span, actual = high - low, f"found values from {low:.5g} to {high:.5g}"
    if not 0 < span < np.inf:
        raise InputError(f"{label}: expected finite phase values that vary, {actual}")
    if max(-low, high, span) <= 2 * np.pi * (1 + _RANGE_TOLERANCE):
        if check and span < 1.8 * np.pi and _has_wraps(phase, span):
            raise InputError(
                f"{label}: expected phase in radians, {actual} that wrap with a period of "
                f"{span:.3g}; rescale it to a range of 2 pi"
            )
        return phase
    for start, stop in _SCANNER_RANGES if check else [_SCANNER_RANGES[low < 0]]:
        is_match = max(abs(low - start), abs(high - stop)) < _RANGE_TOLERANCE * (stop - start)
        if not check or (is_match and _is_circular(phase, start, stop)):
            log.info("%s: read %g to %g as -pi to pi", label, start, stop)
            return (phase - np.float32((start + stop) / 2)) * np.float32(2 * np.pi / (stop - start))
    ranges = ", ".join(f"{start:.0f} to {stop:.0f}" for start, stop in _SCANNER_RANGES)
    raise InputError(
        f"{label}: expected wrapped phase in radians, or filling a scanner's range ({ranges}), "
        f"{actual}; it may be a magnitude image, in degrees, masked, or already unwrapped"
    )


def validate_echo_time(seconds: float, label: str, *, in_ms: bool) -> None:
    """Raise `InputError` unless an echo time, or a difference of two, is in the expected unit."""
    if not MIN_ECHO_TIME <= seconds <= MAX_ECHO_TIME:
        scale, unit, other_unit = (1000, "ms", "seconds") if in_ms else (1, "seconds", "ms")
        raise InputError(
            f"{label}: expected {MIN_ECHO_TIME * scale:g} to {MAX_ECHO_TIME * scale:g} {unit}, "
            f"found {seconds * scale:g}; it may be in {other_unit}"
        )
