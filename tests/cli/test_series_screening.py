"""First-level commands on missing and duplicate data, and on events that overlap or repeat."""

from pathlib import Path

import numpy as np
import pytest
from fmri_inputs import (
    EVENTS,
    ONSETS,
    SHAPE,
    TIMES,
    read_map,
    simulate_run,
    write_events,
    write_image,
)

DECODE = "bayesimg-decode --in=bold --events=events.tsv --classes=task -o results"


@pytest.fixture(autouse=True)
def write_default_inputs(shell):
    write_image("bold", simulate_run())
    write_events(task=ONSETS)


def write_rows(header, rows):
    lines = [header.split(), *rows]
    Path("events.tsv").write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))


def write_padded_run(value):
    data = simulate_run()
    data[..., -12:] = value
    write_image("bold", data)


@pytest.mark.parametrize("value", [0, np.nan])
@pytest.mark.parametrize(
    "command",
    [
        EVENTS,
        DECODE,
        "bayesimg-hrf --in=bold --events=events.tsv -o results",
        "bayesimg-dim -i bold",
    ],
)
def test_missing_volumes_are_rejected(shell, command, value):
    write_padded_run(value)
    shell.assert_fails(command, "12 of 150 are 0 or NaN", "index 138")


def test_ica_rejects_zero_padding(shell):
    write_padded_run(0)
    shell.assert_fails("bayesimg-ica -i bold --nobet -o results", "12 of 150 are 0 or NaN")


@pytest.mark.parametrize("value", [0, np.nan])
def test_censored_volumes_do_not_bias_percent_effect(shell, value):
    write_padded_run(value)
    np.savetxt("indicators.txt", np.eye(len(TIMES))[:, -12:])
    shell.assert_succeeds(f"{EVENTS} --confounds=indicators.txt --strict")
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.01)


def test_zero_volume_of_demeaned_run_is_data(shell):
    data = simulate_run() - 500
    data[..., 0] = 0
    write_image("bold", data)
    shell.assert_succeeds(f"{EVENTS} --scale=none --strict")
    assert read_map("cope1").mean() == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("prior", ["flat", "shrinkage"])
def test_zero_filled_voxels_are_excluded(shell, prior):
    data = simulate_run()
    data[:, :, 0, 7:10] = 0
    write_image("bold", data)
    assert "20 voxel(s) are zero-filled in some volumes" in shell.assert_succeeds(
        f"{EVENTS} --prior={prior}"
    )
    assert not read_map("mask")[:, :, 0].any()
    assert read_map("cope1")[:, :, 1:] == pytest.approx(2, abs=0.15)


@pytest.mark.parametrize("command", [EVENTS, DECODE])
def test_copy_of_run_is_rejected(shell, command):
    write_image("copy", simulate_run())
    shell.assert_fails(f"{command} --in=copy --events=events.tsv", "the same data")


def test_duplicate_subject_in_stack_is_rejected(shell, rng):
    write_image("stack", rng.normal(size=(*SHAPE, 6))[..., [0, 1, 2, 3, 1, 5]])
    shell.assert_fails("bayesimg-glm --in=stack --stack", "volumes 2 and 5 are identical")


def test_duplicate_event_rows_do_not_halve_effect(shell):
    write_events(task=np.tile(ONSETS, 2))
    assert "10 row(s) that repeat" in shell.assert_succeeds(EVENTS)
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.01)


def test_short_durations_in_milliseconds_are_rejected(shell):
    write_rows("onset duration", [(onset, 80) for onset in ONSETS])
    shell.assert_fails(EVENTS, "9 of the 10 events", "milliseconds")
    Path("events.json").write_text('{"onset": {"Units": "s"}}')
    assert "overlap" not in shell.assert_succeeds(EVENTS)


def test_two_rows_per_event_get_warning(shell):
    rows = [(onset, 5, "task", side) for onset in ONSETS for side in ("left", "right")]
    write_rows("onset duration trial_type side", rows)
    assert "10 of the 20 events of task overlap" in shell.assert_succeeds(EVENTS)


def test_integer_codes_without_trial_type_get_warning(shell):
    write_rows("onset duration emotion", [(x, 5, 1 + k % 2) for k, x in enumerate(ONSETS)])
    assert "emotion holds the codes 1, 2" in shell.assert_succeeds(EVENTS)


def test_events_long_before_run_get_warning(shell):
    write_events(task=[-999, *ONSETS])
    assert "1 event(s), from -999 s" in shell.assert_succeeds(EVENTS)
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.01)


def test_integer_and_float_spellings_of_condition_are_rejected(shell):
    write_events(**{"1": ONSETS[::2], "1.0": ONSETS[1::2]})
    shell.assert_fails(EVENTS, "'1' and '1.0' may be one condition")


def test_trailing_rest_is_accepted_at_tr_of_one_second(shell):
    write_image("bold", simulate_run(times=np.arange(350.0)), tr=1)
    shell.assert_succeeds(f"{EVENTS} --strict")
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.01)


def test_onsets_in_volumes_are_rejected_in_short_run(shell):
    write_image("bold", simulate_run()[..., :55])
    write_events(task=[4, 18, 32, 46])
    shell.assert_fails(EVENTS, "seem to be volumes")


def test_non_steady_state_volumes_get_warning_unless_modelled(shell):
    data = simulate_run()
    data[..., :3] *= [1.5, 1.2, 1.07]
    write_image("bold", data)
    assert "between the volumes at index 0 and 1" in shell.assert_succeeds(
        f"{EVENTS} -o unmodelled"
    )
    np.savetxt("indicators.txt", np.eye(len(TIMES))[:, :3])
    shell.assert_succeeds(f"{EVENTS} --confounds=indicators.txt --strict")
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.01)


def test_gain_step_of_concatenated_runs_gets_warning(shell):
    data = simulate_run()
    data[..., 75:] *= 1.3
    write_image("bold", data)
    assert "between the volumes at index 74 and 75" in shell.assert_succeeds(EVENTS)


def test_dcm_rejects_copy_of_subject(shell):
    shell.assert_succeeds("bayesimg simulate dcm -o sim")
    Path("sim/sub-03_regions.tsv").write_bytes(Path("sim/sub-01_regions.tsv").read_bytes())
    shell.assert_fails(
        "bayesimg-dcm '--in=sim/{subject}_regions.tsv' --events=sim/events.tsv --tr=2 "
        "--model=sim/forward.txt -o results",
        "sub-01 and sub-03 have identical series",
    )
