import numpy as np
import pytest
import scipy
from hypothesis import given
from hypothesis import strategies as st

from bayesimg.errors import InputError
from bayesimg.io.events import read_events
from bayesimg.models.drift import build_cosine_drift
from bayesimg.models.hrf_basis import (
    BASIS_NAMES,
    build_canonical_basis,
    build_named_basis,
    compute_double_gamma,
)
from bayesimg.models.stimulus import Condition

TIMES = 1.7 * np.arange(60)
EVENT_ROWS = st.lists(
    st.tuples(st.floats(-10, 90), st.sampled_from([0, 0.3, 2, 17.5]), st.floats(-2, 2)),
    min_size=1,
    max_size=6,
)


def build_condition(rows):
    return Condition("a", *np.array(rows, float).T)


def write_text(tmp_path, text):
    (tmp_path / "table.tsv").write_text(text)
    return tmp_path / "table.tsv"


@given(EVENT_ROWS)
def test_convolution_matches_closed_form(rows):
    def evaluate_hrf(function, t):
        return 1.2 * (function(t, 6) - function(t, 16) / 6)

    pdf, cdf = scipy.stats.gamma.pdf, scipy.stats.gamma.cdf
    expected = sum(
        amplitude * (evaluate_hrf(cdf, TIMES - onset) - evaluate_hrf(cdf, TIMES - onset - duration))
        if duration
        else amplitude * evaluate_hrf(pdf, TIMES - onset)
        for onset, duration, amplitude in rows
    )
    actual = build_canonical_basis().build_regressors(build_condition(rows), TIMES)[:, 0]
    assert actual == pytest.approx(expected, abs=0.004 * len(rows))


@pytest.mark.parametrize(("onset", "duration"), [(4.0, 0), (4.01, 0), (4.0, 0.002)])
def test_brief_event_timing_is_independent_of_bin_alignment(onset, duration):
    times = np.arange(30.0)
    actual = build_canonical_basis().build_regressors(
        build_condition([(onset, duration, 1)]), times
    )[:, 0]
    expected = compute_double_gamma(times - onset - duration / 2)
    assert actual / (duration or 1) == pytest.approx(expected, abs=5e-5)


@given(EVENT_ROWS)
def test_sampling_preserves_area(rows):
    area = sum(amplitude * (duration or 1) for _, duration, amplitude in rows)
    assert 0.4 * build_condition(rows).average_in_bins(0.4, 400, -12).sum() == pytest.approx(
        area, abs=1e-4
    )


def test_impulse_at_volume_time_falls_in_first_bin():
    design = build_named_basis("fir", 0.7).build_regressors(
        build_condition([(2.1, 0, 1)]), 0.7 * np.arange(60)
    )
    assert design[3:49] == pytest.approx(np.eye(46))
    assert build_condition([(2.1, 0, 1)]).average_in_bins(0.7, 5).argmax() == 3


@pytest.mark.parametrize("name", BASIS_NAMES)
def test_each_basis_approximates_canonical_hrf(name):
    basis, brief = build_named_basis(name, 1.0), build_condition([(0, 1, 1)])
    design, canonical = (
        basis.build_regressors(brief, TIMES),
        build_canonical_basis().build_regressors(brief, TIMES)[:, 0],
    )
    assert design.shape[1] == len(basis.names)
    assert np.corrcoef(design @ np.linalg.lstsq(design, canonical)[0], canonical)[0, 1] > 0.93


def test_drift_spans_only_low_frequencies():
    drift = np.column_stack([np.ones(300), build_cosine_drift(300, 2.0)])
    waves = np.sin(2 * np.pi * 2.0 * np.arange(300)[:, None] / [300, 60])
    slow, fast = np.linalg.lstsq(drift, waves)[1] / 150
    assert slow < 0.02 and fast > 0.95
    with pytest.raises(InputError, match="period in seconds"):
        build_cosine_drift(300, 2.0, 0.008)


def test_modulators_are_centred_within_their_condition(tmp_path):
    text = "Onset;Duration;Trial Type;rt\n1;0;b;2\n5,5;1;a;n/a\n9;0;b;4\n11;0;b;n/a\n12;n/a;n/a;1\n"
    a, b, modulated = read_events(write_text(tmp_path, text), "`events`", 20, ["rt"])
    assert (a.name, b.name, modulated.name) == ("a", "b", "b_x_rt")
    assert (a.onsets.tolist(), modulated.amplitudes.tolist()) == ([5.5], [-1, 1, 0])


@pytest.mark.parametrize(
    ("row", "pattern"),
    [("3\t-1", "0 or more"), ("3\t500", "exceed the run"), ("x\t1", "number")],
)
def test_invalid_event_is_reported_with_line_number(tmp_path, row, pattern):
    with pytest.raises(InputError, match=f"line 3.*{pattern}"):
        read_events(write_text(tmp_path, f"onset\tduration\n1\t1\n{row}\n"), "`events`", 30)


def test_condition_with_two_spellings_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'Face' and 'face'"):
        read_events(write_text(tmp_path, "onset,duration,trial_type\n1,1,face\n5,1,Face\n"), "", 30)


def write_events(tmp_path, rows, header="onset duration trial_type"):
    lines = [header.split(), *rows]
    return write_text(tmp_path, "".join("\t".join(map(str, line)) + "\n" for line in lines))


ONSETS = np.arange(10, 290, 20)


def test_only_bids_missing_value_is_no_condition(tmp_path):
    labels = ["NA", "n/a", "null", "", "None", "nan", "N/A"]
    path = write_events(tmp_path, [(5 * k, 1, label) for k, label in enumerate(labels)])
    names = [condition.name for condition in read_events(path, "`events`", 40)]
    assert names == ["NA", "None", "nan", "null"]


@pytest.mark.parametrize("onsets", [["n/a"], [300], [99999], [301, 305, 310], ["n/a", "", 400]])
def test_events_without_onset_in_run_are_dropped(tmp_path, caplog, onsets):
    path = write_events(tmp_path, [(onset, 2, "a") for onset in [*onsets, *ONSETS]])
    (condition,) = read_events(path, "`events`", 300, tr=2)
    assert condition.onsets.tolist() == ONSETS.tolist()
    assert "dropped, in line(s) 2" in caplog.text


def test_missing_duration_and_modulation_get_condition_median(tmp_path, caplog):
    rows = [(1, 4, "a", 2), (9, "n/a", "a", "n/a"), (19, 6, "a", 4), (25, "n/a", "b", "n/a")]
    path = write_events(tmp_path, rows, "onset duration trial_type modulation")
    first, second = read_events(path, "`events`", 40)
    assert (first.durations.tolist(), first.amplitudes.tolist()) == ([4, 5, 6], [2, 3, 4])
    assert (second.durations.tolist(), second.amplitudes.tolist()) == ([0], [1])
    assert "1 event(s) of a have no duration, and get 5" in caplog.text


@pytest.mark.parametrize(
    ("onset_factor", "duration", "tr", "cause"),
    [
        (1000, 4000, 2, "seem to be milliseconds"),
        (1, 400, 2, "not milliseconds"),
        (1 / 60, 4 / 60, 2, "seem to be minutes"),
        (1 / 60, 4, 2, "seem to be minutes"),
        (1 / 2, 2, 2, "seem to be volumes"),
        (1 / 3, 0, 3, "seem to be volumes"),
        (1.3, 4, 2, "check the TR"),
        (1 / 0.72, 5, 0.72, "not volumes"),
    ],
)
def test_event_times_in_other_units_are_rejected(tmp_path, onset_factor, duration, tr, cause):
    path = write_events(tmp_path, [(onset * onset_factor, duration, "a") for onset in ONSETS])
    with pytest.raises(InputError, match=cause):
        read_events(path, "`events`", 300, tr=tr)


def test_early_end_that_is_ambiguous_gets_warning(tmp_path, caplog):
    read_events(write_events(tmp_path, [(t / 1.5, 2, "a") for t in ONSETS]), "", 300, tr=1.5)
    assert "not volumes or minutes" in caplog.text


def test_sidecar_declares_event_units(tmp_path, caplog):
    path = write_events(tmp_path, [(onset, 2, "a") for onset in ONSETS])
    path.with_suffix(".json").write_text('{"onset": {"Units": "s"}}')
    assert len(read_events(path, "`events`", 600, tr=2)[0].onsets) == len(ONSETS)
    assert not caplog.text
    path.with_suffix(".json").write_text('{"duration": {"Units": "ms"}}')
    with pytest.raises(InputError, match=r"duration in table\.json.*found ms"):
        read_events(path, "`events`", 300)


@pytest.mark.parametrize(("column", "labels"), [("picture", "ab"), ("event_code", "12")])
def test_condition_column_under_another_name_is_rejected(tmp_path, column, labels):
    path = write_events(
        tmp_path, [(1, 1, labels[0]), (9, 1, labels[1])], f"onset duration {column}"
    )
    with pytest.raises(InputError, match=f"trial_type, found {column}"):
        read_events(path, "`events`", 30)
    conditions = read_events(path, "`events`", 30, condition_column=column)
    assert [condition.name for condition in conditions] == list(labels)
    assert len(read_events(path, "`events`", 30, merge=True)) == 1


def test_standard_and_numeric_columns_are_not_conditions(tmp_path):
    rows = [(1, 1, "a.png", 0.4), (9, 1, "b.png", 0.7)]
    path = write_events(tmp_path, rows, "onset duration stim_file rating")
    assert [condition.name for condition in read_events(path, "`events`", 30)] == ["event"]


def test_drift_follows_irregular_onsets():
    onsets = np.concatenate([np.arange(0, 200, 1.0), np.arange(200, 600, 4.0)])
    drift = np.column_stack(
        [np.ones(300), build_cosine_drift(300, np.diff(onsets).mean(), 128, onsets)]
    )
    waves = np.sin(2 * np.pi * onsets[:, None] / [300, 60])
    slow_fraction, fast_fraction = np.linalg.lstsq(drift, waves)[1] / 150
    assert slow_fraction < 0.02 and fast_fraction > 0.9
