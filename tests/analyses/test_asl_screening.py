"""Data that contradict the description of an ASL series are an error with the likely cause."""

from pathlib import Path

import numpy as np
import pytest
from asl_inputs import (
    BLOOD_M0,
    COMMAND,
    SHAPE,
    SINGLE_DELAY,
    assert_perfusion_recovered,
    compute_difference,
    compute_m0,
    write_volumes,
)
from helpers import load_image

from bayesimg.analyses.asl.m0_volumes import select_m0_volumes
from bayesimg.analyses.asl.screening import check_signal_present
from bayesimg.analyses.asl.volume_order import (
    check_delay_count,
    check_delay_order,
    check_not_alternating,
    check_short_series_subtracted,
)
from bayesimg.errors import InputError

SIGNAL_BY_DELAY = np.array([7.0, 6.5, 5.5, 4.5, 3.8, 3.2])


def build_order(block_format, delay_count, repeat_count=8):
    arrange = np.tile if block_format == "rpt" else np.repeat
    return arrange(np.arange(delay_count), repeat_count)


def add_noise(rng, time_course):
    """Return [volume, voxel] with global fluctuations, linear drift and thermal noise."""
    global_signal = rng.normal(time_course, 0.5) + np.linspace(0, 0.5, len(time_course))
    return rng.normal(global_signal[:, None], 3, (len(time_course), 800))


@pytest.mark.parametrize("block_format", ["rpt", "tis"])
@pytest.mark.parametrize("delay_count", [1, 2, 3, 6])
def test_correctly_described_differences_pass(rng, block_format, delay_count):
    order = build_order(block_format, delay_count)
    for _ in range(50):
        differences = add_noise(rng, SIGNAL_BY_DELAY[order])
        assert check_not_alternating(differences, order) is None
        assert check_delay_order(differences, order, None) is None
        assert check_delay_count(differences, order, None) is None


@pytest.mark.parametrize("volume_count", [6, 8, 16, 30])
def test_global_fluctuations_pass_alternation_check(rng, volume_count):
    for time_course in rng.normal(5, 1, (200, volume_count, 1)):
        assert check_not_alternating(time_course, np.zeros(volume_count, int)) is None


@pytest.mark.parametrize(("actual", "stated"), [("tis", "rpt"), ("rpt", "tis")])
def test_the_wrong_block_format_is_rejected(rng, actual, stated):
    differences = add_noise(rng, SIGNAL_BY_DELAY[build_order(actual, 6)])
    check_not_alternating(differences, build_order(stated, 6))
    with pytest.raises(InputError, match=f"`ibf={actual}`"):
        check_delay_order(differences, build_order(stated, 6), None)


@pytest.mark.parametrize("block_format", ["rpt", "tis"])
@pytest.mark.parametrize("delay_count", [1, 3, 6])
def test_pairs_described_as_differences_are_rejected(rng, block_format, delay_count):
    order = build_order(block_format, delay_count)
    controls = 300.0 + 40 * order
    series = add_noise(rng, np.column_stack([controls - SIGNAL_BY_DELAY[order], controls]).ravel())
    with pytest.raises(InputError, match="`iaf=tc`"):
        check_not_alternating(series, build_order(block_format, delay_count, 16))


def test_pairs_after_an_m0_volume_described_as_differences_are_rejected(rng):
    series = add_noise(rng, np.r_[1000, np.tile([295, 300], 20)])
    with pytest.raises(InputError, match="`iaf=tc`"):
        check_not_alternating(series, np.zeros(41, int))


def test_four_pairs_described_as_differences_are_rejected(rng):
    with pytest.raises(InputError, match="`iaf=tc`"):
        check_not_alternating(add_noise(rng, np.tile([296, 300], 4)), np.zeros(8, int))


def test_one_pair_described_as_differences_is_rejected_by_its_magnitude(shell):
    write_volumes("asl", [300 - compute_difference(), 300])
    shell.assert_fails(
        f"{SINGLE_DELAY} --iaf=diff --M0={BLOOD_M0}", "ml/100g/min", "--iaf=tc", "--cgain"
    )


def test_differences_described_as_pairs_are_rejected(shell):
    write_volumes("asl", np.full(8, compute_difference()), noise_sd=5)
    shell.assert_fails(f"{SINGLE_DELAY} --iaf=tc", "negative values", "--iaf=diff")


def test_pairs_of_inconsistent_order_are_rejected(rng):
    with pytest.raises(InputError, match="alternate as `iaf`"):
        check_signal_present(add_noise(rng, np.repeat([6, -5], 5)), np.ones(10))


def test_a_single_delay_shorter_than_the_arrival_time_is_rejected(shell):
    write_volumes("asl", np.full(4, compute_difference(2.3, arrival=0.8)))
    command = f"{COMMAND} --casl --bolus=1.5 --plds=0.8 --M0={BLOOD_M0}"
    shell.assert_fails(command, "0.8 s", "1.3 s", "--bat")
    assert "WARNING: the single delay" in shell.assert_succeeds(f"{command} --fixbat")
    assert "WARNING" not in shell.assert_succeeds(f"{command} --bat=0.8")
    assert_perfusion_recovered()


def test_aslcontext_locates_m0_in_a_series_described_by_flags(shell):
    write_volumes("asl", [compute_m0(), *[200, 200 + compute_difference()] * 3])
    shell.assert_fails(f"{SINGLE_DELAY} --iaf=tc", "--aslcontext")
    Path("types.tsv").write_text("volume_type\nm0scan\n" + "label\ncontrol\n" * 3)
    shell.assert_succeeds(f"{SINGLE_DELAY} --aslcontext=types.tsv --tr=4")
    assert_perfusion_recovered()


def test_an_outlier_among_calibration_volumes_is_excluded(shell):
    write_volumes("asl", np.full(4, compute_difference()))
    write_volumes("m0", compute_m0() * np.array([1, 1, 0.4, 1]))
    assert "outlier volume(s) [2]" in shell.assert_succeeds(f"{SINGLE_DELAY} -c m0 --tr=4")
    assert_perfusion_recovered()


@pytest.mark.parametrize("scales", [[1, 0.4], [1, 1, 0.4], [1, 1, 1, 0.4, 0.4]])
def test_calibration_volumes_without_a_majority_are_rejected(scales):
    m0 = np.full((4, 4, 4, len(scales)), 1000 * np.array(scales))
    with pytest.raises(InputError, match="400 in volume"):
        select_m0_volumes(m0, np.full(len(scales), 4.0), "M0")


def test_calibration_volumes_of_different_repetition_times_are_retained():
    times = np.array([1.0, 2.0, 6.0])
    assert select_m0_volumes(np.full((4, 4, 4, 3), compute_m0(times)), times, "M0").all()


@pytest.mark.parametrize("pair_count", [1, 2, 3])
def test_few_pairs_without_iaf_or_m0_are_rejected(shell, rng, pair_count):
    static = rng.uniform(200, 400, (*SHAPE, 1))
    write_volumes("asl", static - np.tile([compute_difference(), 0], pair_count), noise_sd=2)
    shell.assert_fails(SINGLE_DELAY, "--iaf=tc")
    shell.assert_succeeds(f"{SINGLE_DELAY} --iaf=tc --M0={BLOOD_M0}")
    assert load_image("out/native_space/perfusion_calib").mean() == pytest.approx(60, rel=0.1)


def test_explicit_iaf_confirms_noise_free_differences_with_an_offset(shell):
    write_volumes("asl", compute_difference() * np.array([0.98, 1.02]))
    shell.assert_fails(SINGLE_DELAY, "--iaf=diff")
    shell.assert_succeeds(f"{SINGLE_DELAY} --iaf=diff --M0={BLOOD_M0}")
    assert_perfusion_recovered()


@pytest.mark.parametrize("noise_sd", [0, 0.01, 3])
@pytest.mark.parametrize(
    ("time_course", "delay_count"), [([5] * 2, 1), ([5, 5.1, 5.2, 5.3], 1), ([7, 5] * 2, 2)]
)
def test_short_series_of_differences_pass(rng, noise_sd, time_course, delay_count):
    data = rng.normal(time_course, noise_sd, (*SHAPE, len(time_course)))
    order = build_order("rpt", delay_count, len(time_course) // delay_count)
    assert check_short_series_subtracted(data, order, None) is None


def test_one_head_movement_passes_delay_order_check(rng):
    order = build_order("rpt", 6)
    controls = rng.normal(np.repeat([1000, 1050], 24)[:, None], 3, (48, 800))
    assert check_delay_order(add_noise(rng, SIGNAL_BY_DELAY[order]), order, controls) is None


def test_signal_that_varies_widely_between_delays_is_accepted(shell):
    times = [0.6, 0.9, 1.2, 2.7]
    write_volumes("asl", [v for t in times for v in (200, 200 + compute_difference(t, 1.1, 0.5))])
    flags = f"--iaf=tc --casl --bolus=0.5 --bat=1.1 --fixbat --artoff --M0={BLOOD_M0}"
    shell.assert_succeeds(f"{COMMAND} --tis={','.join(map(str, times))} {flags}")
    assert_perfusion_recovered(0.02)


def test_one_tissue_map_as_both_fractions_is_rejected(shell):
    write_volumes("asl", np.full(4, compute_difference()))
    write_volumes("grey", 0.8)
    shell.assert_fails(f"{SINGLE_DELAY} --pvcorr --pvgm=grey --pvwm=grey", "sum to at most 1")


@pytest.mark.parametrize("delays", ["2", "1.5,2,2.5", "1.5,2,2.5,3"])
def test_an_incomplete_list_of_delays_is_rejected(shell, delays):
    pairs = [(200, 200 + compute_difference(time)) for time in np.arange(2.5, 5.5, 0.5)]
    write_volumes("asl", np.tile(np.ravel(pairs), 8), noise_sd=0.5)
    shell.assert_fails(
        f"{COMMAND} --iaf=tc --casl --bolus=1.5 --plds={delays}", "every 6", "--plds"
    )
