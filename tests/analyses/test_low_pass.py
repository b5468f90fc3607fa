"""hrf, prf and decode on low-pass filtered noise, and the detection of such a filter."""

import numpy as np
import pytest
import scipy

from bayesimg.analyses import hrf, prf
from bayesimg.analyses.decode import Experiment, decode
from bayesimg.analyses.low_pass import find_cutoff
from bayesimg.models.hrf_basis import build_canonical_basis
from bayesimg.models.stimulus import Condition

TR, VOLUME_COUNT, CUTOFF_HZ = 1.0, 240, 0.08


def simulate_low_pass_noise(rng, voxel_count):
    """Return [voxel, volume] of unit variance."""
    sections = scipy.signal.butter(4, CUTOFF_HZ, fs=1 / TR, output="sos")
    white = rng.normal(size=(voxel_count, VOLUME_COUNT + 200))
    noise = scipy.signal.sosfiltfilt(sections, white)[:, 100:-100]
    return noise / noise.std()


def test_cutoff_is_half_power_frequency(rng):
    cutoff_hz = find_cutoff(simulate_low_pass_noise(rng, 100).T) / (2 * VOLUME_COUNT * TR)
    # Two passes of a Butterworth filter of order 4 halve the power at this fraction of its cutoff.
    assert cutoff_hz == pytest.approx((np.sqrt(2) - 1) ** (1 / 8) * CUTOFF_HZ, rel=0.1)


@pytest.mark.parametrize("voxel_count", [1, 100])
@pytest.mark.parametrize(("coefficient", "slope"), [(0, 0), (0.9, 0), (1, 0), (0, 1)])
def test_autocorrelation_and_drift_are_not_detected_as_filter(rng, coefficient, slope, voxel_count):
    white = rng.normal(size=(VOLUME_COUNT, voxel_count))
    noise = scipy.signal.lfilter([1], [1, -coefficient], white, axis=0)
    assert find_cutoff(noise + slope * np.arange(VOLUME_COUNT)[:, None]) is None


def test_hrf_interval_covers_height(rng):
    onsets = np.sort(rng.uniform(0, 225, 20))
    condition = Condition("a", onsets, np.zeros(20), np.ones(20))
    signal = build_canonical_basis().build_regressors(condition, TR * np.arange(VOLUME_COUNT))[:, 0]
    data = (
        100 + 2 * signal / build_canonical_basis().curves.max() + simulate_low_pass_noise(rng, 150)
    )
    result = hrf.hrf(data, [condition], hrf.Settings(TR), jobs=1)
    assert np.mean(np.abs(result.mean("height_a") - 2) < 1.96 * result.sd("height_a")) > 0.88


def test_prf_finds_no_field_in_noise(rng):
    apertures = np.eye(20)[np.arange(VOLUME_COUNT) // 2 % 20]
    result = prf.prf(
        100 + simulate_low_pass_noise(rng, 40), apertures, prf.Settings(TR, 20), jobs=1
    )
    assert np.mean(result.get_map("log_bayes_factor") > 3) <= 0.05


def test_decode_z_is_calibrated_in_noise(rng):
    target = np.sin(2 * np.pi * np.arange(VOLUME_COUNT) / 30)
    experiment = Experiment.of(target, runs=np.arange(VOLUME_COUNT) // 120)
    z_values = [
        decode(simulate_low_pass_noise(rng, 6).T, experiment, np.eye(6, 3), jobs=1).validation.z
        for _ in range(30)
    ]
    assert np.sqrt(np.mean(np.square(z_values))) < 1.3
