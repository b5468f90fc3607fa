"""Simulated fMRI runs with voxelwise haemodynamic responses or receptive fields."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.models.hrf_basis import build_canonical_basis, make_lag_times
from bayesimg.models.hrf_shapes import compute_double_gammas, find_peaks
from bayesimg.models.stimulus import Condition
from bayesimg.simulation.noise import draw_voxelwise_ar1_noise

BASELINE = 1000.0
_CHUNK_SIZE = 2048


@dataclass(frozen=True, eq=False)
class SimulatedSignal:
    """A signal [volume, voxel] without baseline or noise, and the true values by name."""

    signal: Floats
    truth: dict[str, Floats]


def add_baseline_and_noise(rng: np.random.Generator, signal: Floats, noise_sd: float) -> Floats:
    """Add a baseline, a slow drift and AR(1) noise."""
    series = draw_voxelwise_ar1_noise(rng, signal.shape) * np.float32(noise_sd)
    drift_amplitude = rng.normal(0, noise_sd, signal.shape[1])
    for volume, signal_volume, phase in zip(
        series, signal, np.linspace(0, np.pi, len(series)), strict=True
    ):
        volume += signal_volume + BASELINE + drift_amplitude * np.cos(phase)
    return series


def simulate_impulse_events(
    rng: np.random.Generator, names: list[str], duration: float
) -> list[Condition]:
    """Return events 3 to 9 s apart, assigned to the conditions at random."""
    onsets = np.cumsum(rng.uniform(3, 9, int(duration / 3))).round(1) + 0.05
    onsets = onsets[onsets < duration - 15]
    condition_indices = rng.permutation(len(onsets)) % len(names)
    condition_onsets = (onsets[condition_indices == k] for k in range(len(names)))
    return [
        Condition(name, times, np.zeros_like(times), np.ones_like(times))
        for name, times in zip(names, condition_onsets, strict=True)
    ]


def simulate_hrf_signals(
    rng: np.random.Generator, conditions: list[Condition], times: Floats, heights: Floats
) -> SimulatedSignal:
    """Simulate a random double-gamma HRF for each of `heights`, [condition, voxel]."""
    signal, lags = np.zeros((len(times), heights.shape[1]), np.float32), make_lag_times(0.1)
    truth: dict[str, Floats] = {}
    for condition, height in zip(conditions, heights, strict=True):
        lag_matrix = condition.build_lag_matrix(times, 0.1, len(lags))
        peak_times = np.empty(len(height))
        for start in range(0, len(height), _CHUNK_SIZE):
            block_slice = slice(start, start + _CHUNK_SIZE)
            curves = compute_double_gammas(rng.normal(0, 0.8, (len(height[block_slice]), 2)), lags)
            peak_values, peak_times[block_slice] = find_peaks(curves, lags)
            signal[:, block_slice] += lag_matrix @ curves.T * (height[block_slice] / peak_values)
        truth |= {f"height_{condition.name}": height, f"time_to_peak_{condition.name}": peak_times}
    return SimulatedSignal(signal, truth)


def make_sweeping_bar_apertures(
    pixel_count: int = 48, step_count: int = 18, rest_frame_count: int = 6
) -> Floats:
    """Return apertures [volume, x, y] of a bar that sweeps a disc in eight directions."""
    x, y = np.meshgrid(*[(2 * np.arange(pixel_count) + 1) / pixel_count - 1] * 2, indexing="ij")
    frames = [np.zeros_like(x)] * 8
    for angle in np.radians([0, 135, 270, 45, 180, 315, 90, 225]):
        projection = x * np.cos(angle) + y * np.sin(angle)
        bars = (
            np.abs(projection - position) < 0.125
            for position in np.linspace(-0.94, 0.94, step_count)
        )
        frames += [
            *(bar & (x**2 + y**2 < 1) for bar in bars),
            *[np.zeros_like(x)] * rest_frame_count,
        ]
    return np.array(frames, np.float32)


def compute_prf_signals(
    movie: Floats, width: float, tr: float, x: Floats, y: Floats, size: Floats
) -> Floats:
    """Return the signals [volume, voxel] of unit-integral Gaussians, summed over pixels."""
    pixel_size, signal = width / movie.shape[1], np.empty((len(movie), len(x)), np.float32)
    stimulus = Condition("", np.zeros(1), np.full(1, tr), np.ones(1))
    response = build_canonical_basis().build_regressors(stimulus, tr * np.arange(len(movie)))[:, 0]
    lags = np.subtract.outer(*[np.arange(len(movie))] * 2)
    convolved = np.where(lags >= 0, response[lags], 0) @ movie.reshape(len(movie), -1)

    def compute_profile(pixel_count: int, centre: Floats, sd: Floats) -> Floats:
        offsets = pixel_size * (np.arange(pixel_count) - (pixel_count - 1) / 2)[:, None] - centre
        density = np.exp(-((offsets / sd) ** 2) / 2) * pixel_size / (sd * np.sqrt(2 * np.pi))
        return np.where(density > 1e-12, density, 0) if pixel_count > 1 else np.ones_like(offsets)

    for start in range(0, len(x), _CHUNK_SIZE):
        block_slice = slice(start, start + _CHUNK_SIZE)
        x_profiles = compute_profile(movie.shape[1], x[block_slice], size[block_slice])
        y_profiles = compute_profile(movie.shape[2], y[block_slice], size[block_slice])
        fields = x_profiles[:, None] * y_profiles
        signal[:, block_slice] = convolved @ fields.reshape(convolved.shape[1], -1)
    return signal


def simulate_prf_signals(
    rng: np.random.Generator, movie: Floats, width: float, tr: float, peak: Floats
) -> SimulatedSignal:
    """Simulate Gaussian pRFs whose size increases with eccentricity, scaled to `peak`."""
    radius, angle = rng.uniform(
        [[0.02 * width], [-np.pi]], [[0.42 * width], [np.pi]], (2, len(peak))
    )
    x, y = radius * np.cos(angle), radius * np.sin(angle)
    size = (0.03 * width + 0.15 * radius) * rng.lognormal(0, 0.3, len(peak))
    signal = compute_prf_signals(movie, width, tr, x, y, size)
    height = peak / signal.max(axis=0)
    return SimulatedSignal(signal * height, {"x": x, "y": y, "size": size, "height": height})
