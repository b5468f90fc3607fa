"""One small simulated subject goes through every step, and nilearn reads its derivatives."""

import warnings
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from scipy import ndimage

import bayesimg
from bayesimg.analyses.tissue_confounds import compute_compcor, count_non_steady_volumes
from bayesimg.io.output_directory import OutputLayout
from bayesimg.pipelines.example import StudySettings, add_study
from bayesimg.simulation.study import EFFECT_CENTRES
from bayesimg.workflows.arguments import CommonArguments
from bayesimg.workflows.context import Frontend, open_run

SPACE = "space-MNI152NLin2009aSym"
OPTIONS = "--resolution=5 --jobs=1"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def locate_peak(path):
    """Return the centroid, in mm, of the largest cluster above half the maximum."""
    image = nib.load(path)
    weights = np.maximum(image.get_fdata() - image.get_fdata().max() / 2, 0)
    labels, _ = ndimage.label(weights)
    weights *= labels == np.bincount(labels.ravel(), weights.ravel()).argmax()
    indices = np.average(np.argwhere(weights), axis=0, weights=weights[weights > 0])
    return nib.affines.apply_affine(image.affine, indices)


def simulate_study(directory):
    settings = StudySettings(
        subject_count=1, voxel_size=5, t1_voxel_size=3.5, volume_count=30, noise_sd=4
    )
    arguments = CommonArguments(output_directory=str(directory), jobs=1)
    with open_run(OutputLayout("simulate", log_name=""), arguments, Frontend([])) as run:
        add_study(run.outputs, settings)
        run.finish(None)


def check_maps(directory):
    for name in ("face", "house"):
        path = directory / f"func/sub-01_task-faces_{SPACE}_contrast-{name}_stat-z_statmap.nii.gz"
        assert np.linalg.norm(locate_peak(path) - EFFECT_CENTRES[name]) < 5  # one voxel
    grey, white, perfusion, anisotropy = (
        nib.load(directory / f"{datatype}/sub-01_{SPACE}_{name}.nii.gz").get_fdata()
        for datatype, name in (
            *(("anat", "label-GM_probseg"), ("anat", "label-WM_probseg")),
            *(("perf", "cbf"), ("dwi", "model-tensor_param-FA_dwimap")),
        )
    )
    # The truth is 60 and 20 ml/100g/min, and an FA of 0 and 0.69, before partial volumes.
    assert 40 < np.median(perfusion[grey > 0.8]) < 66
    assert 15 < np.median(perfusion[white > 0.9]) < 30
    assert np.median(anisotropy[grey > 0.8]) < 0.2 < 0.5 < np.median(anisotropy[white > 0.9])
    assert Path(f"{directory}.html").read_text().count("<img") >= 15


def check_nilearn_reads_derivatives():
    from nilearn.glm.first_level import first_level_from_bids

    with warnings.catch_warnings(action="ignore"):
        [model], [images], [events], [confounds] = first_level_from_bids(
            "raw",
            "faces",
            SPACE.removeprefix("space-"),
            img_filters=[("desc", "preproc")],
            derivatives_folder=str(Path("out").absolute()),
            slice_time_ref=None,
            mask_img=f"out/sub-01/func/sub-01_task-faces_{SPACE}_desc-brain_mask.nii.gz",
            confounds_strategy=("motion", "high_pass", "wm_csf"),
            confounds_motion="basic",
            noise_model="ols",
        )
        z = model.fit(images, events, confounds).compute_contrast("face")
    assert model.t_r == 2 and 0.45 < model.slice_time_ref < 0.5
    z.to_filename("nilearn.nii")
    assert np.linalg.norm(locate_peak("nilearn.nii") - EFFECT_CENTRES["face"]) < 5


@pytest.mark.filterwarnings("ignore::bayesimg.errors.AnalysisWarning")  # the inputs are coarse
def test_simulated_study_is_recovered(shell):
    simulate_study(Path("raw"))
    raw_files = read_files(Path("raw"))
    shell.assert_succeeds(f"bayesimg-bids raw out participant {OPTIONS}")
    check_maps(Path("out/sub-01"))
    check_nilearn_reads_derivatives()
    assert read_files(Path("raw")) == raw_files

    derivatives = read_files(Path("out"))
    assert bayesimg.run_bids("raw", "out", resolution=5).computed == {"sub-01": []}
    assert read_files(Path("out")) == derivatives
    result = bayesimg.run_bids("raw", "out", "group", resolution=5, contrast="face - house")
    assert result.computed == {"sub-01": ["task-faces_glm"], "group": ["T1w.table", "asl.table"]}
    names = [path.name.split("_")[3] for path in Path("out/sub-01/func").glob("*stat-z*")]
    assert names == ["contrast-faceMinusHouse"]


def test_compcor_finds_a_shared_signal_despite_drift(rng):
    shared, drift = rng.standard_normal(100), np.cos(np.pi * (np.arange(100) + 0.5) / 100)
    series = (
        np.outer(shared, rng.normal(size=300)) + 20 * drift[:, None] + rng.normal(size=(100, 300))
    )
    components, fractions = compute_compcor(series, 2.0, skipped_count=2)
    assert abs(np.corrcoef(components[2:, 0], shared[2:])[0, 1]) > 0.95
    assert not components[:2].any() and fractions[0] > 5 * fractions[1]


def test_only_leading_bright_volumes_are_non_steady(rng):
    signal = 1000 + rng.standard_normal(60)
    signal[[0, 1, 20]] += 100, 20, 50
    assert count_non_steady_volumes(signal) == 2
    assert count_non_steady_volumes(signal[2:]) == 0
