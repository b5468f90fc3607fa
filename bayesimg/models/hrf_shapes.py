"""Parametric HRF shapes, and the peak and width of a sampled curve."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.numerics.compiler import kernel

# The search for a peak ends at this time, in seconds.
MAX_PEAK_TIME = 16.0
# The median in seconds, and the SD of the logarithm.
PEAK_TIME_PRIOR = (5.0, 0.25)


def compute_double_gammas(deviates: Floats, times: Floats) -> Floats:
    """Return double gammas [..., time] for standard normal `deviates` of peak time and width.

    `deviates` are [..., 2], and zeros give the canonical HRF. The first lobe has an area of 1.2.
    """
    delay_deviate, width_deviate = np.moveaxis(deviates, -1, 0)[..., None]

    def compute_lobe(mode: Floats, sharpness: Floats | float) -> Floats:
        scaled = np.maximum(times, 1e-9) / mode
        # Stirling's formula for the gamma function.
        area = mode * np.sqrt(2 * np.pi / sharpness) * np.exp(1 / (12 * sharpness))
        return np.exp(sharpness * (np.log(scaled) + 1 - scaled)) / area

    mode = PEAK_TIME_PRIOR[0] * np.exp(PEAK_TIME_PRIOR[1] * delay_deviate)
    first = compute_lobe(mode, 5 * np.exp(0.25 * delay_deviate - 0.5 * width_deviate))
    return 1.2 * (first - compute_lobe(mode + 10, 15.0) / 6)


def compute_half_cosines(unit_parameters: Floats, times: Floats) -> Floats:
    """Return half-cosine HRFs, [curve, time] (Woolrich et al. 2004).

    `unit_parameters` [curve, 5] in [0, 1] span the plausible ranges of the delay, the rise, fall
    and recovery times, and the undershoot depth.
    """
    low, high = np.array([[0.0, 2.5, 4.0, 5.0, 0.0], [1.5, 6.5, 11.0, 14.0, 0.35]])
    delay, rise, fall, recovery, undershoot = (low + unit_parameters * (high - low)).T[..., None]

    def compute_ramp(start: Floats, length: Floats) -> Floats:
        return (1 - np.cos(np.pi * np.clip((times - start) / length, 0, 1))) / 2

    peak = delay + rise
    return (
        compute_ramp(delay, rise)
        - (1 + undershoot) * compute_ramp(peak, fall)
        + undershoot * compute_ramp(peak + fall, recovery)
    )


@kernel
def _interpolate_peaks(curves: Floats, end_index: int, heights: Floats, positions: Floats) -> None:
    for n in range(len(curves)):
        curve = curves[n]
        peak_index, max_magnitude = 1, abs(curve[1])
        for k in range(2, end_index):
            peak_index = k if abs(curve[k]) > max_magnitude else peak_index
            max_magnitude = max(abs(curve[k]), max_magnitude)
        before, centre, after = curve[peak_index - 1], curve[peak_index], curve[peak_index + 1]
        gradient, curvature = (after - before) / 2, 2 * centre - before - after
        # The third difference of the four nearest samples, since the response is asymmetric.
        k = min(
            max(peak_index - 1 if abs(after) > abs(before) else peak_index - 2, 0), len(curve) - 4
        )
        skew = curve[k + 3] - curve[k] - 3 * (curve[k + 2] - curve[k + 1])
        shift = 0.0
        for _ in range(2 if curvature != 0 else 0):
            shift = min(max((gradient + skew * (shift**2 / 2 - 1 / 6)) / curvature, -0.6), 0.6)
        heights[n] = centre + shift * (gradient - curvature * shift / 2 + skew * (shift**2 - 1) / 6)
        positions[n] = peak_index + shift


def find_peaks(curves: Floats, times: Floats) -> tuple[Floats, Floats]:
    """Return the signed height and the time of the largest extremum of `curves` [..., time].

    It is interpolated by a cubic, so `times` must be evenly spaced.
    """
    flat = np.ascontiguousarray(curves.reshape(-1, curves.shape[-1]), np.float32)
    heights, positions = np.empty(curves.shape[:-1]), np.empty(curves.shape[:-1])
    _interpolate_peaks(
        flat, int(np.searchsorted(times, MAX_PEAK_TIME)), heights.ravel(), positions.ravel()
    )
    return heights, times[0] + positions * (times[1] - times[0])


def compute_fwhm(curves: Floats, step: float) -> Floats:
    """Return the full width at half maximum of `curves` [..., time] of height 1."""
    left, right = curves[..., :-1], curves[..., 1:]
    fraction = (np.maximum(left, right) - 0.5) / (np.abs(right - left) + 1e-12)
    return step * np.clip(fraction, 0, 1).sum(axis=-1)
