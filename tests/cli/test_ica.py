"""The command bayesimg-ica: its files, reruns and errors."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image

from bayesimg.simulation.ica_sources import simulate_ica_run

COMMAND = "bayesimg-ica -i bold -m mask -o out"


@pytest.fixture(scope="module")
def truth():
    return simulate_ica_run(
        np.random.default_rng(0), 8, volume_count=61, network_count=2, task_amplitude=0
    )


@pytest.fixture
def simulated_run(shell, truth):
    save_image("bold", truth.series)
    save_image("mask", truth.head.mask)
    return truth


def test_outputs_have_melodic_names_and_are_consistent(shell, simulated_run):
    shell.assert_succeeds(
        "bayesimg-ica --in=bold.nii.gz --nobet --Oall --tr=2 --report -v --update_mask"
    )
    mask = load_image("bold.ica/mask") > 0
    np.testing.assert_array_equal(mask, simulated_run.head.mask)
    z, raw, mean = (
        load_image(f"bold.ica/{name}")[mask] for name in ("melodic_IC", "melodic_oIC", "mean")
    )
    mix, spectra, statistics, unmix, white, dewhite = (
        np.loadtxt(f"bold.ica/melodic_{name}")
        for name in ("mix", "FTmix", "ICstats", "unmix", "white", "dewhite")
    )
    assert (z.shape[1], mix.shape, spectra.shape, statistics.shape) == (3, (61, 3), (31, 3), (3, 4))
    np.testing.assert_allclose(mean, simulated_run.series[mask].mean(axis=1), rtol=1e-5)
    np.testing.assert_allclose(spectra, abs(np.fft.fft(mix, 62, axis=0)[1:32]) ** 2, rtol=1e-4)
    np.testing.assert_allclose(unmix @ mix, np.eye(3), atol=1e-4)
    np.testing.assert_allclose(white @ dewhite, np.eye(3), atol=1e-4)
    assert np.corrcoef(raw.ravel(), (simulated_run.series[mask] @ unmix.T).ravel())[0, 1] > 0.99
    assert statistics[:, 0].sum() == pytest.approx(100)
    for k in range(3):
        is_active = load_image(f"bold.ica/stats/probmap_{k + 1}")[mask] >= 0.5
        np.testing.assert_array_equal(load_image(f"bold.ica/stats/thresh_zstat{k + 1}")[mask], z[:, k] * is_active)  # fmt: skip
        assert is_active.any() and np.loadtxt(f"bold.ica/stats/MMstats_{k + 1}").shape == (3, 3)
    assert "--update_mask has no effect" in Path("bold.ica/log.txt").read_text()
    page = Path("bold.ica/bayesimg-ica.html").read_text()
    assert page.count("Time course; Spectrum") == 3 and "Eigenspectrum" in page
    assert Path("bold.ica/report/00index.html").exists()


def test_reruns_are_identical_and_remove_stale_outputs(shell, simulated_run):
    shell.assert_succeeds(f"{COMMAND} -d 8 --Ostats --mmthresh=0.99 --stability=2")
    assert not load_image("out/stats/thresh_zstat8").any()
    assert np.genfromtxt("out/components.tsv", names=True)["stability"][0] > 0.99
    first = Path("out/melodic_IC.nii.gz").read_bytes()
    shell.assert_succeeds(f"{COMMAND} -d 8 --Ostats --jobs=3")
    assert Path("out/melodic_IC.nii.gz").read_bytes() == first
    shell.assert_succeeds(f"{COMMAND} --dim=-2 --Ostats --vn --nl=pow3")
    assert len(list(Path("out/stats").glob("thresh*"))) == 2
    shell.assert_succeeds(f"{COMMAND} -d 1 --no_mm")
    assert nib.load("out/melodic_IC.nii.gz").ndim == 3 and not Path("out/stats").exists()


def test_starting_maps_are_used(shell, simulated_run):
    shell.assert_succeeds(f"{COMMAND} --Oorig --eps=1e-7")
    shell.assert_succeeds(f"{COMMAND} -o again --init_ica=out/melodic_oIC --maxit=1 --seed=9")
    np.testing.assert_allclose(
        load_image("again/melodic_IC"), load_image("out/melodic_IC"), atol=0.1
    )
    assert load_provenance("again", "ica")["converged"]


def test_unconverged_run_exits_with_3_and_writes_outputs(shell, simulated_run):
    shell.assert_fails(f"{COMMAND} --maxit=1 --strict", "did not converge")
    process = shell.run(f"{COMMAND} --maxit=1")
    assert process.returncode == 3 and "did not converge" in process.stderr
    assert not load_provenance("out", "ica")["converged"] and load_image("out/status").max() == 2
    assert not np.genfromtxt("out/components.tsv", names=True)["converged"].all()
    shell.assert_succeeds(f"{COMMAND} --init_ica=out/melodic_IC -o resumed")


def test_mask_is_estimated_and_constant_voxels_are_excluded(shell, simulated_run, rng):
    series = np.where(
        simulated_run.head.mask[..., None],
        simulated_run.series,
        rng.rayleigh(20, simulated_run.series.shape),
    )
    series[11, 13, 9], series[11, 14, 9, 2] = 1000, np.nan
    save_image("bold", series, np.diag([-8.0, 8, 8, 1]))
    shell.assert_succeeds("bayesimg-ica -i bold -o out --no_mm")
    assert (
        np.sum((load_image("out/mask") > 0) != simulated_run.head.mask)
        < 0.02 * simulated_run.head.mask.sum()
    )
    assert (
        load_image("out/status")[11, 13, 9] == 4 and np.isfinite(load_image("out/melodic_IC")).all()
    )
    shell.assert_succeeds("bayesimg-ica -i bold -o out --no_mm --nomask")
    assert load_image("out/mask").sum() == simulated_run.head.mask.size - 2
    assert "2 voxel(s) of the mask" in shell.assert_succeeds(
        "bayesimg-ica -i bold -o out -m out/status"
    )
    save_image("centred", simulated_run.series - simulated_run.series.mean(axis=3, keepdims=True))
    shell.assert_fails("bayesimg-ica -i centred", "centred", "--nomask")


def test_thresholding_preserves_existing_decomposition(shell, simulated_run):
    shell.assert_succeeds(COMMAND)
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    maps = "out/melodic_IC.nii.gz"
    shell.assert_succeeds(
        f"bayesimg-ica --in={maps} --ICs={maps} --mix=out/melodic_mix -o out --Ostats"
    )
    assert all(path.read_bytes() == content for path, content in before.items())
    actual = load_image("out/stats/thresh_zstat1")
    expected = load_image("out/thresholded_IC")[..., 0]
    assert np.sum((actual != 0) != (expected != 0)) < 0.05 * np.count_nonzero(expected)

    save_image(
        "shifted", (3 * load_image("out/melodic_IC") + 5) * simulated_run.head.mask[..., None]
    )
    Path("one").write_text("1\n")
    shell.assert_succeeds("bayesimg-ica --ICs=shifted --mix=one -o plain --mmthresh=0 --report")
    np.testing.assert_allclose(
        load_image("plain/stats/thresh_zstat2"),
        load_image("out/melodic_IC")[..., 1],
        rtol=0.03,
        atol=0.05,
    )
    shell.assert_fails("bayesimg-ica --ICs=mask --mix=out/melodic_mix", "1 maps", "3 columns")


def test_text_list_and_comma_list_give_same_runs(shell, simulated_run):
    save_image("first run", simulated_run.series[..., :30])
    save_image("second", 2 * simulated_run.series[..., 30:])
    Path("runs.txt").write_text('\ufeff# runs\r\n"first run.nii.gz"\r\n\r\nsecond\r\n', "utf-8")
    shell.assert_succeeds("bayesimg-ica -i runs.txt -m mask -o listed -a concat --Oall")
    shell.assert_succeeds("bayesimg-ica -i 'first run,second' -m mask -o out")
    np.testing.assert_array_equal(load_image("listed/melodic_IC"), load_image("out/melodic_IC"))
    assert np.loadtxt("out/melodic_mix").shape == (61, 3)
    save_image(long := "run" * 50, simulated_run.series[..., :30])
    shell.assert_succeeds(f"bayesimg-ica -i {long},{long} -m mask -d 2 --no_mm")
    assert Path(f"{long}.ica/melodic_mix").exists()


def test_copy_of_run_is_rejected(shell, simulated_run):
    save_image("copy", simulated_run.series)
    shell.assert_fails(f"{COMMAND} -i copy", "copy.nii.gz", "same data", "bold.nii.gz")


def test_joint_model_fits_simulated_design(shell):
    line = shell.assert_succeeds("bayesimg simulate ica -o sim --voxel-size 9").partition("with: ")[
        2
    ]
    Path("design.con").write_text("/ContrastName1 up\n/ContrastName2 down\n/Matrix\n1\n-1\n")
    shell.assert_succeeds(f"{line} --design=sim/design.mat --con=design.con")
    z, artefact = load_image("out/glm/zstat1"), load_image("sim/truth/maps")[..., -2] > 0
    assert np.mean(z[artefact] > 2.3) < 0.1 < 0.5 < np.mean(load_image("out/glm/plain_zstat1")[artefact] > 2.3)  # fmt: skip
    np.testing.assert_allclose(load_image("out/glm/zstat2"), -z, atol=0.05)
    assert load_provenance("out", "ica")["constants"]["components"]["source"] == "ARD"
    assert load_provenance("out", "ica")["constants"]["TR"]["value"] == 2


def test_ica_rejects_invalid_input(shell, simulated_run):
    save_image("empty", 0 * simulated_run.head.mask)
    save_image("moved", simulated_run.series, np.diag([3.0, 3, 5, 1]))
    np.savetxt("short.mat", np.arange(60))
    np.savetxt("twice.mat", np.outer(np.arange(61), [1, 2]))
    np.savetxt("ones.mat", np.column_stack([np.arange(61), np.ones(61)]))
    for options, *phrases in [
        ("-i mask", "mask.nii.gz", "4D", "found 1"),
        ("-i bold -m empty", "empty.nii.gz", "is empty"),
        ("-i bold -d 60", "60 components", "found 61"),
        ("-i bold,moved", "moved.nii.gz", "another grid"),
        ("-i bold,absent", "absent", "not found"),
        ("-i bold --design=short.mat", "60 rows", "61 volumes"),
        ("-i bold --design=twice.mat", "rank-deficient"),
        ("-i bold --design=ones.mat", "C2", "baseline"),
        ("-i bold,bold --design=short.mat", "one run"),
        ("-i bold --Tdes=short.mat", "--Tdes", "not supported"),
        ("-i bold -a tica", "tica"),
        ("-i bold --tr=2000", "seconds"),
        ("-o out", "-i"),
    ]:
        shell.assert_fails(f"bayesimg-ica {options}", *phrases)
