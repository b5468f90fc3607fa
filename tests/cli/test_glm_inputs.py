"""First-level commands on inputs whose units, timing or design could give a wrong map."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import scipy
from fmri_inputs import (
    EVENTS,
    MATRIX,
    ONSETS,
    SHAPE,
    TIMES,
    convolve_events,
    read_map,
    read_units,
    simulate_run,
    write_events,
    write_image,
)

from bayesimg.io.posterior import read_posterior


@pytest.fixture(autouse=True)
def write_default_inputs(shell):
    write_image("bold", simulate_run())
    write_events(task=ONSETS)
    np.savetxt("design.txt", convolve_events())


@pytest.mark.parametrize(
    ("command", "expected_effect", "expected_units"),
    [
        (EVENTS, 2, "percent"),
        (f"{EVENTS} --scale=none", 10, "data"),
        (MATRIX, 10, "data"),
        (f"{MATRIX} --scale=percent", 2, "percent"),
    ],
)
def test_effect_units(shell, command, expected_effect, expected_units):
    shell.assert_succeeds(f"{command} --strict")
    assert read_map("cope1").mean() == pytest.approx(expected_effect, rel=0.01)
    assert read_units() == expected_units


@pytest.mark.parametrize("prior", ["flat", "shrinkage"])
def test_percent_effect_is_independent_of_voxel_and_run_gain(shell, rng, prior):
    for seed, name in enumerate(["bold", "second"]):
        write_image(name, simulate_run(seed) * 5**seed * rng.uniform(0.5, 2, (*SHAPE, 1)))
    shell.assert_succeeds(f"{EVENTS} --in=second --events=events.tsv --prior={prior}")
    assert read_map("cope1") == pytest.approx(2, abs=0.1)
    assert read_posterior("results").posterior.global_mean == pytest.approx(100)


def test_percentage_threshold_of_ppm_is_independent_of_scale(shell):
    for scale in ("percent", "none"):
        shell.assert_succeeds(f"{EVENTS} --scale={scale} -o {scale}")
        shell.assert_succeeds(
            f"bayesimg-ppm --in={scale} --effect=2% --probability=0.9 -o ppm_{scale}"
        )
    first, second = (nib.load(f"ppm_{s}/ppm.nii.gz").get_fdata() for s in ("percent", "none"))
    assert first.std() > 0.1
    assert first == pytest.approx(second, abs=0.02)


def test_voxel_without_baseline_has_no_percent_effect(shell):
    data = simulate_run()
    data[0, 0, 0] -= 499.9
    data[1, 0, 0] -= 500 - 2 * data[1, 0, 0].std()
    write_image("bold", data)
    write_image("mask", np.ones(SHAPE))
    assert "1 voxel(s) of the mask" in shell.assert_succeeds(f"{EVENTS} --mask=mask")
    assert (read_map("status")[0, 0, 0], read_map("cope1")[0, 0, 0]) == (4, 0)
    assert "WARNING" not in shell.assert_succeeds(f"{EVENTS} --overwrite")
    assert read_map("status")[:3, 0, 0].tolist() == [4, 4, 1]
    assert read_map("cope1").max() < 2.2


def test_demeaned_run_keeps_data_units(shell):
    write_image("bold", simulate_run() - 500)
    write_image("second", simulate_run(1))
    for flags in ("--scale=percent", "--strict", "--in=second --events=events.tsv"):
        shell.assert_fails(f"{EVENTS} {flags}", "demeaned", "--scale=none")
    assert "effects are in the data's units" in shell.assert_succeeds(EVENTS)
    assert read_units() == "data"
    assert read_map("cope1").mean() == pytest.approx(10, rel=0.01)


def test_design_is_sampled_at_volume_timing(shell):
    times = np.add.outer(10.0 * np.arange(30), 0.8 * np.arange(4)).ravel()
    write_image("bold", simulate_run(times=times) + 0.02 * (times - times.mean()), tr=2.5)
    Path("bold.json").write_text(json.dumps({"VolumeTiming": times.tolist()}))
    shell.assert_succeeds(f"{EVENTS} --strict")
    assert read_map("cope1").mean() == pytest.approx(2, rel=0.02)
    shell.assert_fails("bayesimg-hrf --in=bold --events=events.tsv -o hrf", "VolumeTiming")


def test_inestimable_contrasts_are_zero_and_keep_their_numbers(shell):
    np.savetxt("design.txt", np.outer(convolve_events(), [0, 1]))
    np.savetxt("design.con", [[1, 0], [0, 1], [0, 0]])
    np.savetxt("design.fts", [[1, 1, 0], [1, 0, 0]])
    output = shell.assert_succeeds(f"{MATRIX} --con=design.con --fcon=design.fts --report")
    assert "contrast 1 (C1) is not estimable" in output
    assert read_map("cope2").mean() == pytest.approx(10, rel=0.01)
    assert read_map("fstat1") == pytest.approx(read_map("tstat2") ** 2, rel=1e-4)
    for name in ("cope1", "varcope1", "zstat1", "cope3", "zfstat2"):
        assert not read_map(name).any(), name
    shell.assert_fails("bayesimg-ppm --in=results --contrast=1 -o ppm", "not estimable")
    shell.assert_succeeds(f"{MATRIX} --overwrite")
    assert read_map("cope2").mean() == pytest.approx(10, rel=0.01)


def test_nearly_collinear_regressors_are_named(shell):
    write_events(cue=ONSETS, target=ONSETS + 0.07)
    correlation = np.corrcoef(convolve_events(), convolve_events(ONSETS + 0.07))[0, 1]
    assert 0.9995 < correlation < 0.9999
    shell.assert_fails(EVENTS, "collinear", "cue", "target")
    shell.assert_fails("bayesimg-hrf --in=bold --events=events.tsv -o hrf", "collinear")
    output = shell.assert_succeeds(
        f"{EVENTS} --contrast='(cue + target)/2' --contrast='cue - target'"
    )
    assert "contrast 2 (cue - target) is inflated" in output
    assert read_map("cope1").mean() == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize("basis", ["dispersion", "fourier", "fir"])
def test_correlated_basis_functions_are_not_reported(shell, basis):
    write_events(first=ONSETS[::2], second=ONSETS[1::2])
    assert "WARNING" not in shell.assert_succeeds(f"{EVENTS} --basis={basis}")


def test_zero_filled_subjects_are_missing_in_stack(shell, rng):
    copes = rng.normal(5, 1, (*SHAPE, 16))
    copes[:2, ..., 11:] = 0
    write_image("copes", copes, description="units=percent")
    assert "24 voxel(s) are 0" in shell.assert_succeeds("bayesimg-glm --in=copes --stack")
    assert (read_map("status")[:2] == 4).all() and not read_map("zstat1")[:2].any()
    assert read_map("cope1")[2:] == pytest.approx(copes[2:].mean(axis=3), rel=1e-5)
    assert read_units() == "percent"
    copes[..., 3] = 0
    write_image("copes", copes)
    shell.assert_fails("bayesimg-glm --in=copes --stack -o other", "volume 4")


@pytest.mark.parametrize(
    "option",
    [
        *("--ar", "--pava", "--sa", "-v", "--mode=volumetric", "--epith=0", "--ms=5"),
        *("--tukey=10", "--mt=4"),
    ],
)
def test_film_gls_option_without_effect_is_logged(shell, option):
    shell.assert_succeeds(f"{MATRIX} {option}")
    assert f"{option.partition('=')[0]} has no effect" in Path("results/logfile").read_text()


@pytest.mark.parametrize(
    "option",
    [
        *("--ac", "--outputPWdata", "--in2=mesh.gii", "--mf=mean_func"),
        *("--mft=timepoint.txt", "--ven=1", "--vef=ev"),
    ],
)
def test_unsupported_film_gls_option_is_rejected_by_name(shell, option):
    shell.assert_fails(f"{MATRIX} {option}", option.partition("=")[0])
    assert "No such option" not in shell.run(f"{MATRIX} {option}").stderr


def test_film_gls_threshold_applies_to_unscaled_mean(shell):
    data = simulate_run()
    data[0] /= 2
    write_image("bold", data)
    shell.assert_succeeds(f"{EVENTS} --thr=300")
    assert read_map("mask").sum() == data[1:, ..., 0].size
    shell.assert_succeeds(f"{MATRIX} --thr=-1000 --overwrite")
    assert read_map("mask").all()


@pytest.mark.parametrize("is_signal_filtered", [False, True])
@pytest.mark.parametrize(("band", "kind"), [(0.07, "lowpass"), ((0.008, 0.1), "bandpass")])
def test_band_limited_noise_gives_calibrated_effect(shell, rng, band, kind, is_signal_filtered):
    times = 0.8 * np.arange(375)
    sections = scipy.signal.butter(4, band, kind, fs=1 / 0.8, output="sos")
    signal, noise = 10 * convolve_events(times=times), rng.normal(0, 6, (10, 10, 4, len(times)))
    if is_signal_filtered:
        data = scipy.signal.sosfiltfilt(sections, signal + noise)
    else:
        data = signal + scipy.signal.sosfiltfilt(sections, noise) + rng.normal(0, 0.1, noise.shape)
    write_image("bold", 500 + data, tr=0.8)
    shell.assert_succeeds(f"{EVENTS} --scale=none")
    assert read_map("cope1").mean() == pytest.approx(10, rel=0.06)
    assert 0.6 < read_map("cope1").var() / read_map("varcope1").mean() < 1.5


def test_hrf_percent_height_is_independent_of_gain(shell):
    command = "bayesimg-hrf --in=bold --events=events.tsv -o results --overwrite"
    shell.assert_succeeds(command)
    expected = read_map("mean_height_task") / 5
    write_image("bold", 7 * simulate_run())
    shell.assert_succeeds(f"{command} --scale=percent")
    assert read_map("mean_height_task") == pytest.approx(expected, rel=0.01)
    assert nib.load("results/mean_height_task.nii.gz").header["descrip"] == b"units=percent"


def test_overparameterised_matrix_needs_no_estimable_default_contrast(shell):
    regressor = convolve_events()
    np.savetxt("design.txt", np.column_stack([regressor, 1 - regressor, np.ones(len(TIMES))]))
    shell.assert_succeeds(MATRIX)
    mean, _ = read_posterior("results").posterior.contrast([1, -1, 0])
    assert mean.mean() == pytest.approx(10, rel=0.01)


def test_decode_is_independent_of_run_gain(shell):
    runs = "--in=bold --in=second --events=events.tsv --events=events.tsv"
    log_bayes_factors = []
    for first_gain, second_gain in ((5, 5), (1, 9)):
        write_image("bold", first_gain * simulate_run())
        write_image("second", second_gain * simulate_run(1))
        shell.assert_succeeds(f"bayesimg-decode {runs} --classes=task -o results --overwrite")
        result = json.loads(Path("results/decode.json").read_text())
        log_bayes_factors.append(result["log_bayes_factor"])
    assert log_bayes_factors[1] == pytest.approx(log_bayes_factors[0], rel=1e-3)
