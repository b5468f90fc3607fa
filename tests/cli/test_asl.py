import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    AFFINE,
    compute_buxton_signal,
    compute_coverage,
    load_image,
    load_provenance,
    save_image,
)

SHAPE = (20, 20, 10)
X, Y, Z = np.indices(SHAPE)
BRAIN = ((X - 9.5) / 8) ** 2 + ((Y - 9.5) / 8) ** 2 + ((Z - 4.5) / 7) ** 2 < 1
GREY = np.clip(0.5 + 0.8 * np.sin(X / 1.5) * np.cos(Y / 2), 0, 1)
CBF = (20 + 40 * GREY) * BRAIN
M0 = 1000.0 * BRAIN
PLDS = np.arange(1, 7) / 4
COMMAND = (
    "bayesimg-asl -i asl -o out -m mask --iaf=tc --casl --bolus=1.4 "
    "--plds=0.25,0.5,0.75,1,1.25,1.5 -c m0 --tr=5"
)
SUBJECT = "sub-1/perf/sub-1"


def simulate_series(
    rng,
    volume_types,
    times,
    bolus,
    efficiency,
    continuous=True,
    offsets=0.0,
    noise_sd=0.3,
    **kinetics,
):
    times = np.broadcast_to(times, len(volume_types)) + np.reshape(offsets, (-1, 1))
    kinetic_curve = compute_buxton_signal(
        times, 1.3 if continuous else 0.7, bolus, continuous, **kinetics
    )
    difference = (efficiency * M0 / 0.9 * CBF / 6000)[..., None] * kinetic_curve
    sign = np.array(
        [{"label": -1, "deltam": 1}.get(volume_type, 0) for volume_type in volume_types]
    )
    static = np.array(
        [
            {"deltam": 0, "m0scan": -np.expm1(-5 / 1.3)}.get(volume_type, 0.3)
            for volume_type in volume_types
        ]
    )
    return rng.normal(M0[..., None] * static + difference * sign, noise_sd)


def save_m0(name, rng, t1=1.3):
    save_image(name, rng.normal(M0 * -np.expm1(-5 / t1), 1))


def assert_perfusion_recovered(directory="out", tolerance=0.02):
    actual = load_image(f"{directory}/native_space/perfusion_calib")
    ratios = (actual * BRAIN).sum(axis=(0, 1)) / CBF.sum(axis=(0, 1))
    np.testing.assert_allclose(ratios, 1, atol=tolerance)
    assert np.corrcoef(actual[BRAIN], CBF[BRAIN])[0, 1] > 0.97


@pytest.fixture
def raw_series(shell, rng):
    data = simulate_series(
        rng, ["label", "control"] * 24, np.tile(np.repeat(PLDS + 1.4, 2), 4), 1.4, 0.85
    )
    save_image("asl", data)
    save_image("mask", BRAIN)
    save_m0("m0", rng)
    return data


def test_flags_give_calibrated_maps_with_nominal_coverage(shell, raw_series):
    assert "WARNING" not in shell.assert_succeeds(f"{COMMAND} --report")
    assert_perfusion_recovered()
    maps = {
        name: load_image(f"out/native_space/{name}")[BRAIN]
        for name in ("perfusion_calib", "perfusion_var_calib", "arrival", "aCBV_calib")
    }
    assert (
        0.92
        < compute_coverage(
            maps["perfusion_calib"], np.sqrt(maps["perfusion_var_calib"]), CBF[BRAIN]
        )
        < 0.99
    )
    assert (
        maps["arrival"].mean() == pytest.approx(1.3, abs=0.02)
        and abs(maps["aCBV_calib"].mean()) < 0.01
    )
    assert "Largest head displacement" in Path("out/bayesimg-asl.html").read_text()


PCASL = {
    "ArterialSpinLabelingType": "PCASL",
    "MagneticFieldStrength": 3,
    "MRAcquisitionType": "3D",
    "M0Type": "Separate",
    "BackgroundSuppression": True,
}
INTERLEAVED = (np.arange(10) // 2 + 5 * (np.arange(10) % 2)) * 0.05
BIDS_SCANS = {
    "one difference, M0 included": (
        ["m0scan", "deltam"],
        {
            "PostLabelingDelay": 2.025,
            "LabelingDuration": 1.45,
            "M0Type": "Included",
            "RepetitionTimePreparation": 5,
            "BackgroundSuppressionNumberPulses": 4,
        },
        {"times": 3.475, "bolus": 1.45, "efficiency": 0.85 * 0.95**4, "noise_sd": 0.05},
    ),
    "2D, interleaved slices": (
        ["control", "label"] * 10,
        {
            "PostLabelingDelay": 2,
            "LabelingDuration": 1.8,
            "MRAcquisitionType": "2D",
            "SliceTiming": INTERLEAVED.tolist(),
            "BackgroundSuppressionPulseTime": [2, 3],
        },
        {"times": 3.8, "bolus": 1.8, "efficiency": 0.85 * 0.95**2, "offsets": INTERLEAVED},
    ),
    "pulsed, ten delays": (
        ["label", "control"] * 10,
        {
            "ArterialSpinLabelingType": "PASL",
            "PostLabelingDelay": np.repeat(np.arange(1, 11) * 0.3, 2).tolist(),
            "BolusCutOffFlag": True,
            "BolusCutOffDelayTime": [0.7, 1.6],
            "BackgroundSuppression": False,
        },
        {
            "times": np.repeat(np.arange(1, 11) * 0.3, 2),
            "bolus": 0.7,
            "efficiency": 0.98,
            "continuous": False,
            "noise_sd": 0.15,
        },
    ),
    "six delays in blocks, efficiency stated": (
        ["label", "control"] * 18,
        {
            "PostLabelingDelay": np.repeat(PLDS, 6).tolist(),
            "LabelingDuration": 1.4,
            "LabelingEfficiency": 0.6,
        },
        {"times": np.repeat(PLDS, 6) + 1.4, "bolus": 1.4, "efficiency": 0.6},
    ),
    "1.5 T, M0 as a number": (
        ["control", "label"] * 8,
        {
            "PostLabelingDelay": 2,
            "LabelingDuration": 1.8,
            "MagneticFieldStrength": 1.5,
            "M0Type": "Estimate",
            "M0Estimate": 1000 / 0.9,
            "BackgroundSuppression": False,
        },
        {"times": 3.8, "bolus": 1.8, "efficiency": 0.85, "t1": 1.1, "t1_blood": 1.35},
    ),
}


def write_bids_scan(rng, name, **changes):
    volume_types, sidecar, truth = BIDS_SCANS[name]
    save_image(f"{SUBJECT}_asl", simulate_series(rng, volume_types, **truth))
    save_m0(f"{SUBJECT}_m0scan", rng)
    Path(f"{SUBJECT}_m0scan.json").write_text('{"RepetitionTimePreparation": 5}')
    Path(f"{SUBJECT}_asl.json").write_text(json.dumps(PCASL | sidecar | changes))
    Path(f"{SUBJECT}_aslcontext.tsv").write_bytes(
        "\r\n".join(["volume_type", *volume_types, "", ""]).encode()
    )
    return f"bayesimg-asl -i {SUBJECT}_asl.nii.gz -o out"


@pytest.mark.parametrize("name", BIDS_SCANS)
def test_bids_scan_needs_no_flags(shell, name, rng):
    stdout = shell.assert_succeeds(write_bids_scan(rng, name))
    assert_perfusion_recovered(tolerance=0.03)
    assert np.mean((load_image("out/native_space/mask") > 0) == BRAIN) > 0.99
    assert ("assumed SNR" in stdout) == name.startswith("one difference")
    assert all(entry["source"] for entry in load_provenance("out", "asl")["constants"].values())


def test_m0_may_be_on_another_grid_or_absent(shell, rng):
    command = write_bids_scan(rng, "2D, interleaved slices")
    fine = np.kron(load_image(f"{SUBJECT}_m0scan"), np.ones((2, 2, 1)))[::-1]
    to_coarse = [[-0.5, 0, 0, 19.25], [0, 0.5, 0, -0.25], [0, 0, 1, 0], [0, 0, 0, 1]]
    save_image(f"{SUBJECT}_m0scan", fine, AFFINE @ to_coarse)
    shell.assert_succeeds(command)
    assert_perfusion_recovered(tolerance=0.03)
    assert "no M0" in shell.assert_succeeds(
        write_bids_scan(rng, "2D, interleaved slices", M0Type="Absent")
    )
    assert (
        not list(Path("out").rglob("*calib*"))
        and load_image("out/native_space/perfusion").max() > 0
    )


def test_aslprep_command_line_recovers_tissue_perfusion(shell, rng):
    times = np.repeat(PLDS + 1.4, 2) + 0.05 * (np.arange(10) % 5)[:, None]
    grey = 60 * GREY[..., None] * compute_buxton_signal(times, 1.3, 1.4, outflow=0.01 / 0.98)
    white = (
        20
        * (1 - GREY[..., None])
        * compute_buxton_signal(times, 1.6, 1.4, t1=1.1, outflow=0.003 / 0.82)
    )
    save_image("deltam", rng.normal(10 * 0.8 * M0[..., None] / 0.9 / 6000 * (grey + white), 2))
    for name, image in (("mask", BRAIN), ("gm", GREY), ("wm", 1 - GREY)):
        save_image(name, image)
    save_m0("m0", rng)
    tis = ",".join(f"{time:g}" for time in times[0])
    shell.assert_succeeds(
        f"bayesimg-asl -i deltam.nii.gz -m mask.nii.gz -c m0.nii.gz --cgain 10 --tr 5 --tis {tis} "
        "--bolus 1.4 --casl --slicedt 0.05 --sliceband 5 --alpha 0.8 --pvcorr --pvgm gm.nii.gz "
        "--pvwm wm.nii.gz"
    )
    for name, region, expected in (
        ("perfusion_calib", GREY > 0.3, 60),
        ("perfusion_wm_calib", GREY < 0.7, 20),
    ):
        assert load_image(f"native_space/pvcorr/{name}")[BRAIN & region].mean() == pytest.approx(
            expected, rel=0.05
        )
    assert 50 < float(Path("native_space/perfusion_calib_gm_mean.txt").read_text()) < 61
    assert float(
        Path("native_space/pvcorr/perfusion_wm_calib_wm_mean.txt").read_text()
    ) == pytest.approx(20, rel=0.05)
    assert {"arrival.nii.gz", "aCBV_calib.nii.gz"} < {
        path.name for path in Path("native_space").iterdir()
    }


@pytest.mark.parametrize("continuous", [True, False])
def test_wp_matches_consensus_formula(shell, continuous, rng):
    differences, m0 = rng.normal(8, 1, (*SHAPE, 5)), rng.normal(1000, 20, SHAPE)
    save_image("asl", differences)
    save_image("m0", m0)
    shell.assert_succeeds(
        "bayesimg-asl -i asl -o out -c m0 --tr=30 --wp --bolus=0.8 "
        + ("--casl --plds=1.8" if continuous else "--tis=1.8")
    )
    delivered = 0.85 * 1.65 * -np.expm1(-0.8 / 1.65) if continuous else 0.98 * 0.8
    expected = 6000 * 0.9 * differences.mean(axis=3) * np.exp(1.8 / 1.65) / (2 * delivered * m0)
    np.testing.assert_allclose(load_image("out/native_space/perfusion_calib"), expected, rtol=1e-4)


def test_reference_region_calibration_recovers_perfusion(shell, raw_series):
    csf_m0 = 1000 / 0.9 * 1.15 * -np.expm1(-5 / 4.3) * np.exp(20 / 150 - 20 / 750)
    save_image("m0", np.where(X < 2, csf_m0, 123))
    save_image("csf", X < 2)
    shell.assert_succeeds(f"{COMMAND} --csf=csf --te=20")
    assert_perfusion_recovered()


def test_missing_m0_is_extrapolated_and_corrupted_pair_is_downweighted(shell, raw_series, rng):
    m0 = load_image("m0")
    m0[2:4], m0[10, 10, 5] = 0, np.nan
    raw_series[..., 14] += rng.normal(3, 15, SHAPE)
    save_image("m0", m0)
    save_image("asl", raw_series)
    shell.assert_succeeds(COMMAND)
    assert_perfusion_recovered()
    assert not load_image("out/calib/M0_valid")[2:4].any()
    assert np.flatnonzero(np.loadtxt("out/native_space/pair_weights.txt") < 1).tolist() == [7]


def test_implausible_perfusion_warns(shell, raw_series):
    assert "WARNING: Mean perfusion in the mask" in shell.assert_succeeds(
        f"{COMMAND} --cgain=0.25 --spatial=off --mc=off"
    )


@pytest.mark.parametrize(
    ("flags", "phrases"),
    [
        ("--plds=0.5,1,1.5,2,2.5", ["volume count", "24", "5 delays"]),
        ("-i odd", ["47 volumes", "unpaired"]),
        ("--plds=250,500,750,1000,1250,1500", ["--plds", "milliseconds"]),
        ("--bolus=1400", ["--bolus", "milliseconds"]),
        ("--slicedt=45", ["--slicedt", "milliseconds"]),
        ("--tr=5000", ["--tr", "milliseconds"]),
        ("--alpha=85", ["efficiency", "85"]),
        ("-m shifted", ["-m", "another grid"]),
        ("-m empty", ["-m", "empty"]),
        ("--iaf=ct", ["negative", "swapped"]),
        ("--iaf=diff", ["alternate", "--iaf=tc"]),
        ("--ibf=tis", ["order", "--ibf=rpt"]),
        ("--pvcorr", ["--pvgm"]),
        ("-c calib/M0 -o .", ["is an input"]),
        ("--cmethod=single", ["--csf"]),
        ("-s t1", ["-s", "t1"]),
        ("--fslanat=x.anat", ["--fslanat", "T1_biascorr"]),
        ("--region-analysis", ["--region-analysis", "requires --struct"]),
        ("--pedir=y", ["--pedir", "requires --fmap"]),
        ("-s t1 --fmap=a --cblip=b", ["--fmap", "--cblip", "not both"]),
        ("--nonsense", ["--nonsense"]),
    ],
)
def test_invalid_flags_are_rejected_by_name(shell, raw_series, flags, phrases):
    save_image("odd", raw_series[..., 1:])
    save_image("shifted", BRAIN, AFFINE + np.eye(4, k=3) * 3)
    save_image("empty", 0 * BRAIN)
    save_image("calib/M0", M0)
    command = COMMAND
    for flag in re.findall(r"(?<!\S)-[imco] ", flags):
        command = re.sub(rf" {flag}\S+", "", command)
    shell.assert_fails(f"{command} {flags}", *phrases)


@pytest.mark.parametrize(
    ("changes", "edit", "phrases"),
    [
        ({"PostLabelingDelay": 2000}, None, ["PostLabelingDelay", "milliseconds"]),
        ({"PostLabelingDelay": [1, 2]}, None, ["PostLabelingDelay", "20 volumes", "found 2"]),
        ({"SliceTiming": [0, 0.1]}, None, ["SliceTiming", "10 slices"]),
        ({"LabelingDuration": None}, None, ["lacks LabelingDuration"]),
        ({"LookLocker": True}, None, ["Look-Locker"]),
        ({"M0Type": "Included"}, None, ["no volume is listed as m0scan"]),
        ({}, "label\nn/a", ["volume 3 ", "unpaired label"]),
        ({}, "label", ["lists 19 volumes", "has 20"]),
    ],
)
def test_invalid_sidecar_fields_are_rejected_by_name(shell, changes, edit, phrases, rng):
    command = write_bids_scan(rng, "2D, interleaved slices", **changes)
    if edit is not None:
        context = Path(f"{SUBJECT}_aslcontext.tsv")
        context.write_text(context.read_text().replace("label\ncontrol", edit, 1))
    shell.assert_fails(command, *phrases)
