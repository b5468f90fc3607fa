import gzip
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bayesimg.io.tables import read_table
from bayesimg.models.hrf_basis import compute_double_gamma

HRF = "bayesimg-hrf --in=sim/bold --mask=sim/mask --events=sim/events.tsv"
PRF = "bayesimg-prf --width=20"


def load_map(name):
    return nib.load(f"{name}.nii.gz").get_fdata()


@pytest.fixture
def events(shell):
    shell.assert_succeeds("bayesimg simulate hrf -o sim --voxel-size=15")
    return Path("sim/events.tsv")


@pytest.fixture
def movie(shell):
    shell.assert_succeeds("bayesimg simulate prf -o sim --voxel-size=15 --noise=3")
    return np.moveaxis(load_map("sim/apertures")[:, :, 0], 2, 0)


def test_hrf_writes_maps_report_and_comparable_evidence(shell, events):
    events.write_text(events.read_text().replace("house", "../<b>house"))
    shell.assert_succeeds(f"{HRF} -o one --report")
    shell.assert_succeeds(f"{HRF} -o two --model=smooth --parcels=sim/mask")
    true_heights, inside = load_map("sim/truth/height_house"), load_map("sim/mask") > 0
    assert (
        np.corrcoef(load_map("one/mean_height_____b_house")[inside], true_heights[inside])[0, 1]
        > 0.9
    )
    assert load_map("two/std_time_to_peak_face")[inside].min() > 0
    curves = nib.load("one/std_response_face.nii.gz")
    assert (curves.shape[3], curves.header.get_zooms()[3]) == (31, 1)
    assert "<b>house" not in Path("one/bayesimg-hrf.html").read_text()
    shell.assert_succeeds(
        "bayesimg-bms --evidence a=one/log_evidence b=two/log_evidence -o compared"
    )
    shell.assert_fails(f"{HRF} -o one", "--overwrite")
    shell.assert_succeeds(f"{HRF} -o one --overwrite --merge --high-pass=0")
    assert json.loads(Path("one/bayesimg-hrf.json").read_text())["conditions"] == ["all"]
    assert not Path("one/mean_height_face.nii.gz").exists()
    shell.assert_fails(
        "bayesimg-bms --evidence a=one/log_evidence b=two/log_evidence -o no", "nuisance"
    )


def test_hrf_rejects_invalid_events(shell, events):
    text = events.read_text()
    for row, phrase in [
        ("\n".join(f"{500 + k}\t0\tlate" for k in range(9)), "past the end"),
        ("-90\t1\tearly", "early has no events"),
        ("10\t0\ta*b\n20\t0\ta/b", "share their files"),
    ]:
        events.write_text(f"{text}{row}\n")
        shell.assert_fails(f"{HRF} -o out", phrase)
    events.write_text(text)
    assert "the last event ends" in shell.assert_succeeds(f"{HRF} -o slow --tr=4")
    shell.assert_fails(f"{HRF} -o out --parcels=sim/truth/height_face", "height_face", "labels")


def test_prf_gives_same_fields_from_image_and_table(shell, movie):
    shell.assert_succeeds(
        f"{PRF} --in=sim/bold --mask=sim/mask --apertures=sim/apertures -o maps --report"
    )
    inside = load_map("sim/mask") > 0
    is_strong = load_map("maps/variance_explained") > 0.7
    assert is_strong.sum() > 20
    for name in ("x", "y", "size"):
        assert (
            np.median(
                np.abs(load_map(f"maps/mean_{name}") - load_map(f"sim/truth/{name}"))[is_strong]
            )
            < 0.2
        )

    series = load_map("sim/bold")[inside].T
    with gzip.open("series.tsv.gz", "wt") as file:
        header = "".join(f"\t{k}" for k in range(series.shape[1]))
        np.savetxt(
            file, np.c_[np.arange(len(series)), series], "%.9g", "\t", header=header, comments=""
        )
    np.savez("movie.npz", 255 * movie[:, :, ::-1])
    shell.assert_succeeds(
        f"{PRF} --in=series.tsv.gz --tr=1.5 --apertures=movie.npz --flip-y -o table --report"
    )
    actual = read_table("table/fields.tsv", "").get_numbers("mean_y")
    assert actual[is_strong[inside]] == pytest.approx(load_map("maps/mean_y")[is_strong], abs=0.03)
    assert '"Series ' in Path("table/bayesimg-prf.json").read_text()


def test_prf_samples_frame_start_unless_sidecar_has_start_time(shell, rng):
    tones = np.concatenate([rng.permutation(15) for _ in range(8)])[:, None] == np.arange(15)
    neural_signal = tones @ np.exp(-((np.arange(15) - 9) ** 2) / 8)
    oversampled = np.convolve(
        neural_signal.repeat(40), compute_double_gamma(np.arange(-0.025, 32, 0.05))
    )
    np.save("tones.npy", tones)
    np.savetxt(
        "two.tsv",
        np.c_[oversampled[:4800:40], oversampled[20:4800:40]] + rng.normal(0, 0.1, (120, 2)),
    )
    command = (
        "bayesimg-prf --in=two.tsv --apertures=tones.npy --width=15 --fit-hrf -o out --overwrite"
    )
    shell.assert_fails(command, "give --tr")
    for start_time, sidecar in enumerate([{}, {"StartTime": 1}]):
        Path("two.json").write_text(json.dumps({"RepetitionTime": 2, **sidecar}))
        shell.assert_succeeds(command)
        peaks = read_table("out/fields.tsv", "").get_numbers("mean_time_to_peak")
        assert peaks == pytest.approx(np.array([5, 4]) + start_time, abs=0.3)


def test_prf_shards_merge_unless_input_changed(shell, movie, monkeypatch):
    monkeypatch.setattr("bayesimg.engine.timeseries.importance_sampling._MAX_BLOCK_ELEMENTS", 1)
    series = load_map("sim/bold")[load_map("sim/mask") > 0][:20].T
    np.savetxt("series.tsv.gz", series)
    np.save("movie.npy", movie)
    command = f"{PRF} --in=series.tsv.gz --tr=1.5 --apertures=movie.npy"
    shell.assert_succeeds(f"{command} -o whole")
    for shard in (2, 1):
        shell.assert_succeeds(f"{command} -o parts --shard={shard}/2")
    for name, save, changed in [
        ("movie.npy", np.save, movie[::-1]),
        ("series.tsv.gz", np.savetxt, series[::-1]),
    ]:
        original_bytes = Path(name).read_bytes()
        save(name, changed)
        shell.assert_fails("bayesimg merge parts", name)
        Path(name).write_bytes(original_bytes)
    shell.assert_succeeds("bayesimg merge parts")
    assert Path("parts/fields.tsv").read_text() == Path("whole/fields.tsv").read_text()


def test_prf_rejects_invalid_apertures(shell, movie):
    for array, phrase in [
        (movie[1:], "199 frames, but the run has 200 volumes"),
        (movie.T, "time must be the first axis"),
        (movie - 0.5, "0 where nothing is shown"),
        (0 * movie, "must change"),
        (np.array([{}]), "not an array of numbers"),
    ]:
        np.save("bad.npy", array)
        shell.assert_fails(f"{PRF} --in=sim/bold --apertures=bad.npy -o out", "--apertures", phrase)
    shell.assert_fails(f"{PRF} --in=sim/bold --apertures=sim/bold -o out", "(x, y, 1, time)")
    Path("gap.tsv").write_text("5\t\t3\n4\t\t6\n" * 100)
    shell.assert_fails(
        f"{PRF} --in=gap.tsv --tr=1.5 --apertures=sim/apertures -o out", "cell is empty"
    )


def test_glm_constrained_prior_increases_power(shell):
    shell.assert_succeeds("bayesimg simulate hrf -o sim --voxel-size=9 --noise=30")
    command = f"{HRF.replace('-hrf', '-glm')} --basis=constrained --basis-order=5"
    inside, active = load_map("sim/mask") > 0, load_map("sim/truth/height_face") > 0
    power = {}
    for prior in ("flat", "shrinkage"):
        shell.assert_succeeds(f"{command} --prior={prior} -o {prior}")
        score = load_map(f"{prior}/fstat1")
        power[prior] = np.mean(score[active] > np.quantile(score[inside & ~active], 0.99))
    assert power["shrinkage"] > 1.3 * power["flat"], power
    priors = json.loads(Path("shrinkage/bayesimg-glm.json").read_text())["priors"]
    assert (
        priors["face_shape1"]["sd"] == priors["face_shape5"]["sd"] != priors["house_shape1"]["sd"]
    )
    shell.assert_fails(f"{command} --basis-order=50 -o out", "1 to 12")
