import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bayesimg.analyses.distortion.phase_difference import find_field_mask, measure_field
from bayesimg.analyses.distortion.phase_units import convert_to_radians
from bayesimg.analyses.distortion.unwrapping import unwrap_series, unwrap_volume
from bayesimg.errors import InputError

SHAPES = st.tuples(*[st.integers(1, 9)] * 3)


def wrap_phase(phase):
    return np.angle(np.exp(1j * phase)).astype(np.float32)


def count_wrong_voxels(unwrapped, truth):
    cycles = np.rint((unwrapped - truth) / (2 * np.pi))
    return np.count_nonzero(cycles != np.median(cycles))


def create_peak(shape, height, width):
    offsets = np.indices(shape).T - (np.array(shape) - 1) / 2
    return height * np.exp(-np.sum(offsets**2, axis=-1).T / (2 * width**2))


@given(SHAPES, st.integers(0, 2**16), st.floats(0.05, 1), st.booleans())
def test_any_phase_changes_only_by_cycles_and_only_in_the_mask(shape, seed, density, by_slice):
    rng = np.random.default_rng(seed)
    phase = rng.uniform(-np.pi, np.pi, shape).astype(np.float32)
    mask = rng.random(shape) < density
    mask.flat[0] = True
    magnitude = rng.random(shape, np.float32)
    result = unwrap_volume(np.where(mask, phase, np.nan), magnitude, mask, by_slice=by_slice)
    np.testing.assert_allclose(wrap_phase(result - phase)[mask], 0, atol=1e-4)
    assert not result[~mask].any() and abs(np.median(result[mask])) <= np.pi + 1e-4


@given(SHAPES, st.tuples(*[st.floats(-2.9, 2.9)] * 3), st.booleans())
def test_ramps_match_numpy(shape, slopes, by_slice):
    phase = expected = wrap_phase(np.tensordot(slopes, np.indices(shape), 1))
    for axis in range(3):
        expected = np.unwrap(expected, axis=axis)
    result = unwrap_volume(phase, None, np.ones(shape, bool), by_slice=by_slice)
    assert count_wrong_voxels(result, expected) == 0


def test_slopes_above_pi_per_voxel_are_extrapolated(rng):
    truth = create_peak((32, 32, 32), 28, 4)
    assert np.abs(np.diff(truth, axis=0)).max() > 4
    magnitude = np.prod(np.sinc(np.array(np.gradient(truth)) / (2 * np.pi)), axis=0)
    phase = wrap_phase(truth + rng.normal(0, 0.05, truth.shape))
    result = unwrap_volume(phase, magnitude.astype(np.float32), np.ones(truth.shape, bool))
    assert count_wrong_voxels(result, truth) == 0


def test_noise_between_objects_starts_no_ramp_in_either(rng):
    shape = (40, 16, 16)
    truth, amplitude = np.tensordot((0.5, 0.9, -0.7), np.indices(shape), 1), np.ones(shape)
    amplitude[16:24] = 0
    signal = amplitude * np.exp(1j * truth) + rng.normal(0, 0.05, (*shape, 2)) @ [1, 1j]
    result = unwrap_volume(np.angle(signal), np.abs(signal), np.ones(shape, bool))
    assert [count_wrong_voxels(result[s], truth[s]) for s in (np.s_[:15], np.s_[26:])] == [0, 0]


def test_component_continues_the_nearest_one():
    truth, mask = 0.7 * np.indices((30, 6, 6))[0], np.ones((30, 6, 6), bool)
    mask[24:26] = False
    assert count_wrong_voxels(unwrap_volume(wrap_phase(truth), None, mask)[mask], truth[mask]) == 0


def test_echo_times_unwrap_an_echo_that_is_aliased_in_space(rng):
    times, shape = np.array([4, 7, 16, 40]), (16, 16, 8)
    frequency = 0.2 * (np.indices(shape)[0] - 7.5)
    truth = create_peak(shape, 2, 5)[..., None] + frequency[..., None] * times
    phase = wrap_phase(truth + rng.normal(0, 0.03, truth.shape))
    result = unwrap_series(phase, None, np.ones(shape, bool), times / 1000, jobs=1)
    np.testing.assert_allclose(result, truth, atol=0.2)
    assert count_wrong_voxels(unwrap_series(phase, None, np.ones(shape, bool), jobs=1), truth)


@pytest.mark.parametrize(("low", "high"), [(0, 4096), (-4096, 4096), (-3141.6, 3141.6)])
def test_scanner_ranges_become_radians(rng, low, high):
    expected = rng.uniform(-np.pi, np.pi, (20, 20, 5))
    stored = np.floor(low + (expected + np.pi) / (2 * np.pi) * (high - low)).astype(np.float32)
    np.testing.assert_allclose(convert_to_radians(stored, "phase"), expected, atol=2e-3)


def test_other_units_are_rejected(rng):
    cycles = rng.uniform(-0.5, 0.5, (20, 20, 10))
    magnitude = np.minimum(rng.exponential(600, cycles.shape), 4095).round()
    for values, phrase in (
        (cycles, "period of 0.99"),
        (360 * cycles, "degrees"),
        (magnitude, "magn"),
    ):
        with pytest.raises(InputError, match=phrase):
            convert_to_radians(values, "phase")
    smooth = ndimage.gaussian_filter(cycles, 2)
    assert convert_to_radians(smooth, "phase") is smooth


def test_field_from_phase_has_the_right_unit_and_sd_and_loses_its_spike(rng):
    shape, delta_te = (24, 24, 24), 0.003
    x, y, z = np.indices(shape) - 11.5
    truth, mask = 150 * x + 4 * (y**2 - z**2), x**2 + y**2 + z**2 < 120
    amplitude = 1 + 0.05 * z
    first, second = (
        amplitude * np.exp(1j * truth * time) + rng.normal(0, 0.04, (*shape, 2)) @ [1, 1j]
        for time in (0, delta_te)
    )
    difference = np.angle(second / first)
    difference[spike := (11, 11, np.flatnonzero(mask[11, 11])[-1])] += 2.5
    measured = measure_field(difference, np.abs(first), mask, (2, 2, 2), delta_te)
    errors = (measured.field + measured.median - truth) / np.where(mask, measured.sd, 1)
    assert np.mean(np.abs(errors[mask]) < 1.96) == pytest.approx(0.95, abs=0.015)
    assert abs(measured.field[spike] + measured.median - truth[spike]) < 0.5 / delta_te
    assert np.median(measured.field[mask]) == pytest.approx(0, abs=1e-2)
    for background in (0, rng.rayleigh(0.02, shape)):
        actual = find_field_mask(np.where(mask, amplitude, background), (4, 4, 4))
        assert np.mean(actual == mask) > 0.98
