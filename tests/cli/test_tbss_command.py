"""`bayesimg-tbss` on simulated studies, and nipype's interface to tbss_skeleton."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import scipy
from helpers import load_image, run_interface, save_image

import bayesimg
from bayesimg.errors import AnalysisWarning, InputError
from bayesimg.geometry.pyramid import downsample_image
from bayesimg.simulation.fa_maps import simulate_fa_map
from bayesimg.simulation.head import create_head_grid
from bayesimg.workflows.tbss.example import render_standard_fa

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")
GRID = create_head_grid(5.0)


@pytest.fixture(scope="module")
def standard_fa():
    return downsample_image(*render_standard_fa(), 3.0)


def simulate_subject(fa, grid, seed):
    return simulate_fa_map(np.random.default_rng(seed), fa, grid, GRID, 0.01)


def test_study_recovers_a_fall_in_either_storage_order(shell, standard_fa):
    fa, standard = standard_fa
    patient_fa = fa * np.where(standard.get_voxel_centres()[..., 0] < 0, 0.9, 1)
    flip = np.array([[-1, 0, 0, GRID.shape[0] - 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    # Each patient has the anatomy of a control, and the names are not sorted.
    for name, truth, seed in (
        ("d", fa, 0),
        ("c", fa, 1),
        ("b", patient_fa, 0),
        ("a", patient_fa, 1),
    ):
        values, affine = simulate_subject(truth, standard, seed), GRID.affine
        if name == "a":
            values, affine = values[::-1], affine @ flip
        save_image(f"{name}_FA", values, affine)
        save_image(f"{name}_MD", (1 - values) * (values > 0), affine)
        save_image(f"other/{name}_FA", 2 * values, affine)
    inputs = {path: path.read_bytes() for path in Path().rglob("*.nii.gz")}
    shell.assert_succeeds(
        "bayesimg-tbss -o out d_FA c_FA b_FA a_FA --resolution=5 --iterations=1 --jobs=1 "
        "--measure=MD --measure=double=other"
    )
    assert all(path.read_bytes() == content for path, content in inputs.items())
    rows = Path("out/stats/subjects.tsv").read_text().splitlines()[1:]
    assert [row.split("\t")[1][0] for row in rows] == list("dcba")

    skeleton = load_image("out/stats/mean_FA_skeleton_mask") > 0
    np.testing.assert_array_equal(skeleton, load_image("out/stats/mean_FA_skeleton") >= 0.2)
    values = load_image("out/stats/all_FA_skeletonised")[skeleton]
    affine = nib.load("out/stats/mean_FA.nii.gz").affine
    points = nib.affines.apply_affine(affine, np.argwhere(skeleton))
    for is_selected, expected in ((points[:, 0] < -10, 0.1), (points[:, 0] > 10, 0)):
        fall = 1 - values[is_selected, 2:].mean() / values[is_selected, :2].mean()
        assert fall == pytest.approx(expected, abs=0.01)
    true_fa = scipy.ndimage.map_coordinates(fa, standard.compute_indices(points).T, order=1)
    assert np.mean(true_fa > 0.2) > 0.95
    for name, expected in (("MD", 1 - values), ("double", 2 * values)):
        actual = load_image(f"out/stats/all_{name}_skeletonised")[skeleton]
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    shell.assert_succeeds(
        "bayesimg-resample -i a_FA -r out/stats/mean_FA -w out/transforms/subject4_warp -o warped"
    )
    errors = load_image("warped") - load_image("out/stats/all_FA")[..., 3]
    assert np.percentile(np.abs(errors[skeleton]), 90) < 1e-3


def test_outlier_is_named_with_a_target(standard_fa, rng):
    fa, standard = downsample_image(*standard_fa, 8.0)
    volumes = [simulate_subject(*standard_fa, seed) for seed in range(4)]
    artefact = scipy.ndimage.gaussian_filter(rng.normal(size=GRID.shape), 1.5)
    volumes[2] = np.minimum(volumes[2] * np.exp(0.4 * artefact / artefact.std()), 1)
    images = [nib.Nifti1Image(np.float32(volume), GRID.affine) for volume in volumes]
    target = nib.Nifti1Image(10_000 * fa, standard.affine)
    with pytest.warns(AnalysisWarning, match="subject 3 .* is a registration outlier"):
        result = bayesimg.run_tbss(images, target=target, method="registration", jobs=1)
    assert result.values["outlier"].tolist() == [0, 0, 1, 0]
    names = "all_FA", "all_FA_skeletonised", "mean_FA_skeleton_mask"
    registered, sampled, skeleton = (result.maps[f"stats/{name}"].get_fdata() for name in names)
    assert skeleton.shape == fa.shape
    np.testing.assert_array_equal(sampled, registered * skeleton[..., None])


def test_map_with_the_range_of_fa_but_another_contrast_is_rejected(standard_fa):
    fa = simulate_subject(*standard_fa, 0)
    images = [nib.Nifti1Image(each, GRID.affine) for each in (np.abs(0.6 - fa) * (fa > 0), fa)]
    with pytest.raises(InputError, match=r"subject 1 .* highest in white matter"):
        bayesimg.run_tbss(images, resolution=8, jobs=1)


def test_bad_inputs_are_rejected_by_name(shell, standard_fa):
    fa = simulate_subject(*standard_fa, 0)
    for name, values in {"a_FA": fa, "b_FA": fa, "a_MD": fa / 300, "noisy": fa + 0.2}.items():
        save_image(name, values, GRID.affine)
    save_image("a_L1", fa / 300, GRID.affine), save_image("b_L1", fa / 0.3, GRID.affine)
    for arguments, *phrases in (
        ("a_FA b_FA --measure=L1", "one unit", "a_L1", "b_L1"),
        ("a_FA", "at least 2"),
        ("a_FA a_FA", "same file"),
        ("a_FA a_MD", "a_MD", "expected an FA map"),
        ("a_FA noisy", "noisy", "brain mask"),
        ("a_FA b_FA --measure=MD", "b_MD", "not found"),
        ("a_FA b_FA --measure=FA", "--measure", "distinct"),
        ("a_FA b_FA -T", "--target"),
    ):
        shell.assert_fails(f"bayesimg-tbss -o out {arguments}", *phrases)
    assert not Path("out").exists()


def test_nipype_runs_tract_skeleton(simulate_input, shell, monkeypatch, tmp_path):
    # nipype does not quote the path of the cingulum mask, so FSLDIR must have no space.
    shell.assert_succeeds("bayesimg fsl-links fsl --only tbss")
    monkeypatch.setenv("FSLDIR", str(tmp_path / "fsl"))
    x = np.indices((20, 9, 9))[0]
    is_ridge = np.pad((x == 10)[1:-1, 1:-1, 1:-1], 1)
    mean, *subjects = (0.1 + 0.5 * np.exp(-((x - centre) ** 2) / 8) for centre in (10, 9, 12))
    volumes = {"mean": mean, "all": np.stack(subjects, -1), "positions": np.stack([x, x], -1)}
    for name, values in (volumes | {"distances": np.abs(x - 10)}).items():
        save_image(name, values, np.diag([-1, 1, 1, 1]))
    outputs = run_interface(
        "TractSkeleton", "skeleton_file", in_file="mean.nii.gz", skeleton_file=True
    )
    np.testing.assert_allclose(nib.load(outputs["skeleton_file"]).get_fdata(), 0.6 * is_ridge, 1e-6)
    outputs = run_interface(
        "TractSkeleton", "projected_data", in_file="mean.nii.gz", project_data=True, threshold=0.2,
        distance_map="distances.nii.gz", data_file="all.nii.gz",
        alt_data_file="positions.nii.gz", alt_skeleton=outputs["skeleton_file"],
    )  # fmt: skip
    projected = nib.load(outputs["projected_data"]).get_fdata()
    np.testing.assert_array_equal(projected, is_ridge[..., None] * [9, 12])


def test_search_mask_selects_the_axial_search(shell):
    x, y, _ = np.indices((16, 16, 5))
    for name, (x0, y0) in {"mean": (8, 8), "subject": (10, 9)}.items():
        save_image(name, 0.1 + 0.5 * np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / 8))
    save_image("distances", np.hypot(x - 8, y - 8))
    save_image("search", x >= 0)
    line = "bayesimg-tbss tbss_skeleton -i mean -p 0.55 distances {} subject projected"
    shell.assert_succeeds(line.format("search"))
    assert load_image("projected")[8, 8, 2] == pytest.approx(0.6)
    shell.assert_fails(line.format("missing"), "missing", "not found")
