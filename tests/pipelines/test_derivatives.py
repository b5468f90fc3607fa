"""Both levels of the GLM, from small series in fMRIPrep's layout."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy.special import gammainc

SHAPE, VOLUME_COUNT, SUBJECT_COUNT = (8, 8, 8), 60, 9
AFFINE = nib.affines.from_matvec(4 * np.eye(3), [20, -70, -20])
SPACE = "space-MNI152NLin2009cAsym_res-2"
ONSETS = {"face": np.array([4, 44, 84]), "house": np.array([24, 64, 104])}
ACTIVE = np.zeros(SHAPE, bool)
ACTIVE[2:5, 2:5, 2:5] = True
COMMAND = "bayesimg-bids raw out group --derivatives=fmriprep --fwhm=0 --permutations=200 --jobs=1"


def compute_response(onsets):
    delays = 2.0 * np.arange(VOLUME_COUNT)[:, None] + 1 - onsets
    start, end = (
        (6 * gammainc(6, d.clip(0)) - gammainc(16, d.clip(0))) / 5 for d in (delays, delays - 10)
    )
    return (start - end).sum(axis=1)


def write_subject(rng, subject):
    (directory := Path("fmriprep", subject, "func")).mkdir(parents=True)
    (raw := Path("raw", subject, "func")).mkdir(parents=True)
    rows = [f"{onset}\t10\t{name}\n" for name, onsets in ONSETS.items() for onset in onsets]
    (raw / f"{subject}_task-a_run-01_events.tsv").write_text(
        "onset\tduration\ttrial_type\n" + "".join(rows)
    )
    stem = directory / f"{subject}_task-a_run-1"
    series = 1000 + 20 * ACTIVE[..., None] * compute_response(ONSETS["face"])
    series = (series + rng.normal(0, 5, series.shape)).astype(np.float32)
    for name, array in (("preproc_bold", series), ("brain_mask", np.ones(SHAPE, np.uint8))):
        image = nib.Nifti1Image(array, AFFINE)
        image.header["pixdim"][4] = 2
        nib.save(image, f"{stem}_{SPACE}_desc-{name}.nii.gz")
    models = nib.cifti2.BrainModelAxis.from_surface(np.arange(ACTIVE.size), 600, "CortexLeft")
    axes = nib.cifti2.SeriesAxis(0, 2, VOLUME_COUNT), models
    nib.save(
        nib.Cifti2Image(series.reshape(-1, VOLUME_COUNT).T, axes),
        f"{stem}_space-fsLR_den-91k_bold.dtseries.nii",
    )
    confounds = rng.standard_normal((VOLUME_COUNT, 2))
    np.savetxt(
        f"{stem}_desc-confounds_timeseries.tsv",
        confounds,
        delimiter="\t",
        header="trans_x\trot_x",
        comments="",
    )


@pytest.fixture(autouse=True)
def study(shell, rng):
    for number in range(SUBJECT_COUNT):
        write_subject(rng, f"sub-{number}")
    for root in ("raw", "fmriprep"):
        Path(root, "dataset_description.json").write_text("{}")
    Path("raw/task-a_bold.json").write_text('{"RepetitionTime": 2, "SliceTiming": [0.5, 1.5]}')


def load_group_map(name):
    [path] = Path("out/group/func").glob(f"*_{name}_statmap.*")
    return nib.load(path).get_fdata().reshape(SHAPE)


def test_failed_subject_is_excluded_and_only_new_contrasts_are_fitted(shell):
    path = next(Path("fmriprep/sub-8").rglob("*_bold.nii.gz"))
    path.write_bytes(path.read_bytes()[:9999])
    process = shell.run(f"{COMMAND} --contrast=face")
    assert process.returncode == 1 and "sub-8: task-a_glm" in process.stderr
    assert "sub-7" in (page := Path("out/group.html").read_text()) and "sub-7, sub-8" not in page
    np.testing.assert_array_equal(load_group_map("desc-mean_stat-zThresholded") > 0, ACTIVE)
    assert load_group_map("desc-mean_stat-effect")[ACTIVE].mean() == pytest.approx(2, rel=0.05)
    assert "Right" in next(Path("out/group/func").glob("*clusters.tsv")).read_text()

    process = shell.run(f"{COMMAND} --contrast=face --contrast=house")
    assert "group: 1 step(s) run, 1 cached" in process.stdout
    assert not load_group_map("contrast-house_desc-mean_stat-zThresholded").any()


def test_participant_level_warns_of_earlier_group_results(shell):
    Path("out/group").mkdir(parents=True)
    line = COMMAND.replace(" group ", " participant ") + " --participant-label 0"
    assert "rerun the group level" in shell.assert_succeeds(line)
    assert "rerun the group level" not in shell.assert_succeeds(line)


def test_stats_model_is_fitted_to_cifti(shell):
    names = ["trial_type.face", "trial_type.house"]
    run = {
        "Transformations": {"Instructions": [{"Name": "Convolve", "Input": names, "Model": "spm"}]},
        "Model": {"X": [*names, "trans_x", 1]},
        "DummyContrasts": {"Contrasts": names, "Test": "t"},
    }
    contrast = {"Name": "any", "ConditionList": names, "Weights": [[1, 0], [0, 1]], "Test": "F"}
    nodes = [
        {"Level": "Run", "Name": "run", "GroupBy": ["run", "subject"], **run},
        {
            "Level": "Dataset",
            "Name": "joint",
            "GroupBy": [],
            "Model": {"X": names},
            "Contrasts": [contrast],
        },
    ]
    Path("model.json").write_text(json.dumps({"Input": {"task": "a", "run": 1}, "Nodes": nodes}))
    shell.assert_succeeds(f"{COMMAND} --space=fsLR --model=model.json")
    is_significant = load_group_map("node-joint_desc-any_stat-zThresholded") > 0
    assert is_significant[ACTIVE].mean() > 0.8 and not is_significant[~ACTIVE].any()


def test_missing_derivative_is_named(shell):
    next(Path("fmriprep/sub-2").rglob("*timeseries.tsv")).unlink()
    assert "sub-2_task-a_run-1_desc-confounds_timeseries.tsv" in shell.run(COMMAND).stderr
    shell.assert_fails(f"{COMMAND} --space=T1w", "fsLR_den-91k", "--space")


@pytest.mark.filterwarnings("ignore")
def test_dask_workers_fill_the_same_cache(shell):
    from distributed import LocalCluster

    line = COMMAND.replace(" group ", " participant ") + " --participant-label 0 1"
    settings = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with LocalCluster(processes=False, protocol="tcp://", host="127.0.0.1", **settings) as cluster:
        output = shell.assert_succeeds(f"{line} --scheduler={cluster.scheduler_address}")
    assert output.count("1 step(s) run") == 2
    assert shell.assert_succeeds(line).count("0 step(s) run, 1 cached") == 2
