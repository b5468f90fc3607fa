import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import scipy

from bayesimg.errors import InputError
from bayesimg.io.images import open_image
from bayesimg.io.posterior import read_posterior

EVENTS = "bayesimg-glm --in=bold --mask=mask --events=events.tsv"
FILM = "bayesimg-glm --in=bold --pd=design.mat --con=design.con"


def load_map(name):
    return nib.load(f"{name}.nii.gz").get_fdata()


def save_map(name, array, like="bold"):
    source = nib.load(f"{like}.nii.gz")
    nib.save(nib.Nifti1Image(array.astype("f4"), source.affine, source.header), f"{name}.nii.gz")


def read_provenance(directory):
    return json.loads(Path(directory, "bayesimg-glm.json").read_text())


@pytest.fixture
def sim(shell):
    shell.assert_succeeds("bayesimg simulate glm -o . --voxel-size=15 --noise=4")
    return shell


def test_film_gls_flags_give_its_files_and_match_least_squares(sim):
    Path("design.con").write_text("/NumWaves 2\n/NumContrasts 2\n/Matrix\n1 0\n0 1\n")
    Path("design.fts").write_text("/NumWaves 2\n/NumContrasts 1\n/Matrix\n1 1\n")
    sim.assert_succeeds(f"{FILM} --fcon=design.fts --thr=100 --sa --ms=5 --epith=0 --noest")
    inside = load_map("mask") > 0
    data, design = load_map("bold")[inside].T, np.loadtxt("design.mat", skiprows=4)
    data -= data.mean(axis=0)
    weights, sum_of_squares, *_ = np.linalg.lstsq(design, data)
    f = (np.sum(data**2, axis=0) - sum_of_squares) / 2 / (sum_of_squares / 197)
    t = weights[1] / np.sqrt(sum_of_squares / 197 * np.linalg.inv(design.T @ design)[1, 1])
    z = np.sign(t) * scipy.stats.norm.isf(scipy.stats.t.sf(np.abs(t), 197))
    expected = {"pe1": weights[0], "cope2": weights[1], "tstat2": t, "zstat2": z, "fstat1": f}
    expected |= {"sigmasquareds": sum_of_squares / 197, "res4d": (data - design @ weights).T}
    for name, values in expected.items():
        assert np.allclose(load_map(f"results/{name}")[inside], values, rtol=1e-3, atol=1e-3), name
    assert Path("results/dof").read_text() == "197\n"
    assert "--sa has no effect" in Path("results/logfile").read_text()
    assert np.array_equal(load_map("results/mask"), inside)


@pytest.mark.parametrize("prior", ["flat", "shrinkage", "spatial"])
def test_stored_posterior_reproduces_contrasts(sim, prior):
    sim.assert_succeeds(
        f"{EVENTS} --contrast='face - house' --f-contrast='face;house' --prior={prior}"
    )
    stored = read_posterior("results")
    mean, covariance = stored.posterior.contrast([1, -1])
    gather = stored.posterior.voxels.gather
    assert np.allclose(mean[0], gather(load_map("results/cope1")))
    assert np.allclose(covariance[0, 0], gather(load_map("results/varcope1")))
    assert (
        np.corrcoef(mean[0], gather(load_map("truth/face") - load_map("truth/house")))[0, 1] > 0.9
    )
    assert (stored.contrasts.names[0], stored.contrasts.f_tests) == ("face - house", ((1, 2),))
    assert Path("results/log_evidence.nii.gz").exists() == (prior != "flat")
    with np.load("results/posterior.npz") as arrays:
        np.savez("posterior.npz", **{**arrays, "format": 2})
    with pytest.raises(InputError, match="newer"):
        read_posterior(".")


def test_multiple_runs_accept_confounds_modulators_and_report(sim, rng):
    rows = Path("events.tsv").read_text().splitlines()
    Path("events.tsv").write_text(
        "".join(f"{row}\t{k % 3 if k else 'surprise'}\n" for k, row in enumerate(rows))
    )
    data, motion = load_map("bold"), rng.standard_normal(200)
    save_map("second", 2 * (data + 50 * motion * (data > 0)))
    Path("confounds.tsv").write_text("trans_x\tfd\n" + "".join(f"{x}\tn/a\n" for x in motion))
    runs = f"{EVENTS} --in=second --events=events.tsv" + " --confounds=confounds.tsv" * 2
    sim.assert_succeeds(
        f"{runs} --confound-columns='trans_*' --modulator=surprise --basis=derivative --report "
        "--scale=none"
    )
    provenance = read_provenance("results")
    assert provenance["regressors"][:4] == [
        "face",
        "face_derivative",
        "face_x_surprise",
        "face_x_surprise_derivative",
    ]
    assert provenance["constants"]["run_gains"]["value"] == pytest.approx([1.5, 0.75], rel=0.01)
    active = load_map("truth/face") > 5
    assert load_map("results/cope1")[active].mean() == pytest.approx(
        1.5 * load_map("truth/face")[active].mean(), rel=0.06
    )
    assert Path("results/zfstat4.nii.gz").exists() and Path("results/bayesimg-glm.html").exists()


def test_provenance_identifies_comparable_evidences(sim):
    save_map("scaled", load_map("bold") + 50)
    flags = {"a": "", "b": "--basis=gamma --prior-sd=5", "c": "--high-pass=100"}
    for directory, extra_flags in flags.items():
        sim.assert_succeeds(f"{EVENTS} --prior=shrinkage -o {directory} {extra_flags}")
    sim.assert_succeeds(f"{EVENTS.replace('bold', 'scaled')} --prior=shrinkage -o d")
    sim.assert_succeeds(f"{EVENTS} --prior=shrinkage --scale=none -o e")
    a, *others = (read_provenance(directory)["evidence_of"] for directory in "abcde")
    assert [[key for key in a if a[key] != other[key]] for other in others] == [
        [],
        ["nuisance"],
        ["scans"],
        ["scans"],
    ]


def test_stack_is_shrunk_and_shrunken_input_is_rejected(sim, rng):
    save_map(
        "stack",
        load_map("truth/face")[..., None] + 5 * rng.standard_normal((*load_map("mask").shape, 12)),
    )
    sim.assert_succeeds("bayesimg-glm --in=stack --mask=mask --stack --prior=shrinkage")
    inside = load_map("mask") > 0
    shrunken_error, unshrunken_error = (
        (x - load_map("truth/face"))[inside].std()
        for x in (load_map("results/cope1"), load_map("stack").mean(axis=3))
    )
    assert shrunken_error < 0.9 * unshrunken_error
    nib.save(nib.concat_images(["results/cope1.nii.gz"] * 8), "merged.nii.gz")
    sim.assert_fails("bayesimg-glm --in=merged --stack -o again", "shrunken", "flat prior")


def test_group_accepts_flat_fits_and_rejects_shrunken_fit(sim):
    rows = "".join(f"{k}/cope1\t{k}/varcope1\n" for k in range(4))
    Path("subjects.tsv").write_text("cope\tvarcope\n" + rows)
    for k in range(4):
        sim.assert_succeeds(f"{EVENTS} -o {k} --ar-order={k}")
    sim.assert_succeeds("bayesimg-group --table=subjects.tsv --runmode=ols --ld=flat")
    sim.assert_succeeds(f"{EVENTS} -o 2 --prior=shrinkage --overwrite")
    sim.assert_fails("bayesimg-group --table=subjects.tsv --ld=mixed", "2/cope1", "shrunken")
    sim.assert_fails("bayesimg-mixture --sdf=2/zstat1 --logdir=mixture", "shrunken", "bayesimg-ppm")


def test_voxel_with_zero_first_volume_passes_threshold(sim):
    data = load_map("bold")
    data[6, 7, 5, 0], data[0, 0, 0, 0] = 0, 900
    save_map("edited", data)
    voxels, series = open_image("edited", "--in").read_series_above(100)
    assert np.array_equal(voxels.mask, load_map("mask") > 0)
    assert np.array_equal(series, voxels.gather_series(data))


def test_invalid_input_is_named_in_error(sim):
    image = nib.load("bold.nii.gz")
    nib.save(nib.Nifti1Image(image.dataobj[..., :150], image.affine), "no_tr.nii")
    Path("identical.tsv").write_text("onset\tduration\ttrial_type\n350\t5\ta\n350\t5\tb\n")
    for command, *phrases in (
        (f"{EVENTS} --tr=1", "past the end", "line"),
        (f"{EVENTS} --tr=2000", "seconds"),
        ("bayesimg-glm --in=no_tr --events=events.tsv", "no TR"),
        ("bayesimg-glm --in=no_tr --pd=design.mat", "200 rows", "150 volumes"),
        ("bayesimg-glm --in=bold --events=identical.tsv --contrast=a-b", "not estimable"),
        (f"{EVENTS} --contrast='face - cat'", "'cat'", "house"),
        (f"{EVENTS} --modulator=rt", "rt"),
        (f"{EVENTS} --in=bold", "--events once for each"),
        (f"{EVENTS} --in=bold --events=events.tsv", "twice"),
        (f"{EVENTS} --basis=fir --basis-order=200 --basis-window=200 --ar-order=20", "AR order"),
        (f"{EVENTS} --prior-sd=-1", "above 0"),
        (f"{FILM} --thr=5000", "--thr"),
        (f"{FILM} --basis=fir", "--events"),
        (f"{FILM} --vef=x", "--vef"),
        ("bayesimg-glm --in=mask --stack", "series"),
    ):
        sim.assert_fails(command, *phrases)
