"""ICA and model order on data with unequal gain, missing voxels or band-limited noise."""

import numpy as np
import pytest
from scipy import signal

from bayesimg.analyses.ica import decompose, estimate_order, fit_joint, threshold_maps
from bayesimg.geometry.voxels import Voxels

SHAPE = (12, 12, 6)


@pytest.fixture
def runs(rng):
    maps = 3.0 * (rng.random((*SHAPE, 3)) < 0.1)
    return [
        1000 + maps @ rng.normal(size=(3, 40)) + rng.normal(size=(*SHAPE, 40)) for _ in range(3)
    ]


def test_group_does_not_depend_on_gain_of_one_run(runs):
    expected, actual = decompose(*runs), decompose(runs[0], 8 * runs[1], runs[2])
    np.testing.assert_allclose(actual.time_courses, expected.time_courses, atol=1e-3)
    np.testing.assert_allclose(actual.z, expected.z, atol=1e-2)


def test_gain_step_between_concatenated_runs_adds_no_component(runs, caplog):
    noise = estimate_order(np.concatenate([runs[0], 2 * runs[1]], axis=3))
    assert noise.order.best() == 3 and "volume(s) 40," in caplog.text


def test_spike_is_not_detected_as_gain_step(runs, caplog):
    runs[0][..., 20] *= 1.5
    estimate_order(runs[0])
    assert "steps" not in caplog.text


def test_zero_filled_voxels_of_one_run_are_excluded_and_reported(runs, caplog):
    runs[1][:2] = 0
    components = decompose(*runs)
    mask = components.subspace.voxels.mask
    assert len(components.maps) == 3 and mask[2:].all() and not mask[:2].any()
    assert "run 2 is constant, zero-filled or not finite in 144 voxel(s)" in caplog.text


@pytest.mark.parametrize("first_empty_row", [0, 2])
def test_mostly_empty_run_does_not_discard_the_others(runs, caplog, first_empty_row):
    runs[0][first_empty_row:] = 0
    expected, actual = decompose(*runs[1:]), decompose(*runs)
    np.testing.assert_allclose(actual.z, expected.z, atol=1e-2)
    assert len(actual.time_courses) == 120 and not actual.time_courses[:40].any()
    assert "run 1 is excluded" in caplog.text


@pytest.mark.parametrize("value", [0, np.nan])
def test_invalid_map_does_not_discard_the_others(rng, caplog, value):
    voxels = Voxels(np.ones(SHAPE, bool))
    valid_map = rng.normal(size=len(voxels)) + 6 * (np.arange(len(voxels)) < 50)
    result = threshold_maps(np.array([np.full(len(voxels), value), valid_map]), voxels)
    assert not result.apply_threshold(0.5)[0].any() and result.apply_threshold(0.5)[1, :50].all()
    assert "component 1" in caplog.text


def test_band_limited_noise_has_no_components(rng):
    low_pass = signal.butter(4, 0.08, fs=1 / 0.72, output="sos")
    noise = signal.sosfiltfilt(low_pass, rng.normal(size=(*SHAPE, 600)))[..., 200:400]
    assert estimate_order(1000 + noise).order.best() == 0


def test_global_signal_gives_nominal_false_positives_in_joint_model(rng):
    regressor, z = np.sin(np.arange(80) / 4), []
    for _ in range(20):
        global_signal = rng.normal(1, 0.3, (6, 6, 4, 1)) * 3 * rng.normal(size=80)
        data = 1000 + global_signal + rng.normal(size=(6, 6, 4, 80))
        z.append(fit_joint(data, regressor).effects[0].z)
    assert np.mean(np.abs(z) > 1.96) < 0.12
