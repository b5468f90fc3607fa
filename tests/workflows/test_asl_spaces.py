"""Motion and distortion correction, registration and the other spaces of `run_asl`."""

import csv
import shutil
import warnings

import nibabel as nib
import numpy as np
import pytest
from asl_subject import GREY_FLOW, WHITE_FLOW, write_subject
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec

import bayesimg
from bayesimg.analyses.asl.correction import correct_volumes
from bayesimg.analyses.asl.spaces import EstimateResampler, average_over_voxels
from bayesimg.errors import AnalysisWarning, InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import open_image

ACQUISITION = {"iaf": "tc", "casl": True, "plds": 1.8, "bolus": 1.8, "exch": "simple", "tr": 50}
FIELD_MAP = {"fmap": "fmap", "fmapmagbrain": "fmap_brain"}
ANATOMY = {"struct": "T1", "sbrain": "T1_brain", "fastsrc": "T1"}
# From standard to head coordinates, in mm.
STANDARD_SHIFT = np.array([0, 6.0, -9.0])


@pytest.fixture(scope="module")
def simulation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("subject")
    subject = write_subject(directory, voxel_size=6.0, pair_count=3, noise_sd=0.3)
    return subject, directory


@pytest.fixture
def subject(simulation, tmp_path, monkeypatch):
    shutil.copytree(simulation[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return simulation[0]


def run_asl(**arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AnalysisWarning)
        defaults = {"calib": "m0", "stdspace": False, "jobs": 1}
        return bayesimg.run_asl("asl", **ACQUISITION | defaults | arguments)


def compute_rms_error(subject, image, to_head):
    """Return the RMS error of a perfusion map, at a sample of the voxels of brain tissue."""
    indices = np.indices(image.shape).reshape(3, -1).T[:: image.get_fdata().size // 10_000 + 1]
    truth, tissue = subject.compute_perfusion(apply_affine(to_head @ image.affine, indices))
    return np.sqrt(np.mean((image.get_fdata()[*indices.T] - truth)[tissue > 0.9] ** 2))


def write_standard_space():
    """Write a constant warp from the T1's grid, and an atlas of the two hemispheres."""
    t1 = nib.load("T1.nii")
    field = nib.Nifti1Image(np.broadcast_to(STANDARD_SHIFT, (*t1.shape, 3)), t1.affine)
    field.to_filename("warp.nii")
    is_right = open_image("T1", "").grid.get_voxel_centres()[..., 0] > 0
    nib.Nifti1Image(1 + is_right.astype(np.uint8), t1.affine).to_filename("atlas.nii")


def test_moving_distorted_subject_is_recovered_in_every_space(subject):
    write_standard_space()
    result = run_asl(
        **ANATOMY | FIELD_MAP,
        mc=True,
        pvcorr=True,
        warp="warp",
        stdspace=True,
        region_analysis=True,
        region_analysis_atlas="atlas",
    )
    for space, to_head in {
        "native": np.linalg.inv(subject.to_series),
        "struct": np.eye(4),
        "std": from_matvec(np.eye(3), STANDARD_SHIFT),
    }.items():
        assert (
            compute_rms_error(subject, result.maps[f"{space}_space/perfusion_calib"], to_head) < 7
        )
        mask = result.maps[f"{space}_space/mask"].get_fdata() > 0
        variance = result.maps[f"{space}_space/perfusion_var_calib"].get_fdata()
        assert np.mean(variance[mask] > 0) > 0.99 and not variance[~mask].any()
    rows = csv.DictReader(
        result.texts["native_space/region_analysis.tsv"].splitlines(), delimiter="\t"
    )
    means = {(row["map"], row["index"]): float(row["mean"]) for row in rows}
    for index in "12":
        assert means["pvcorr/perfusion_calib", index] == pytest.approx(GREY_FLOW, rel=0.08)
        assert means["pvcorr/perfusion_wm_calib", index] == pytest.approx(WHITE_FLOW, abs=3)
    assert 1 < result.values["mean_framewise_displacement"] < 8


def test_opposite_scan_corrects_a_subject_with_a_positive_determinant(subject, tmp_path):
    for path in tmp_path.glob("*.nii"):
        nib.as_closest_canonical(nib.load(path, mmap=False)).to_filename(path)
    result = run_asl(**ANATOMY, mc=True, cblip="blip")
    image = result.maps["struct_space/perfusion_calib"]
    assert np.linalg.det(image.affine) > 0
    assert compute_rms_error(subject, image, np.eye(4)) < 7


def test_wrong_phase_encoding_sign_is_rejected(subject):
    with pytest.raises(InputError, match="Reverse it"):
        run_asl(**ANATOMY | FIELD_MAP, pedir="y")


def test_opposite_scan_with_the_same_direction_is_rejected(subject):
    with pytest.raises(InputError, match="expected the opposite phase-encoding direction"):
        run_asl(cblip="m0")


def test_fsl_anat_directory_and_given_matrix_supply_the_fractions(subject, tmp_path):
    (tmp_path / "x.anat").mkdir()
    names = {"T1": "T1_biascorr", "T1_brain": "T1_biascorr_brain"}
    for old, new in (names | {f"T1_pve_{k}": f"T1_fast_pve_{k}" for k in range(3)}).items():
        shutil.move(f"{old}.nii", f"x.anat/{new}.nii")
    t1_grid = open_image("x.anat/T1_biascorr", "").grid
    matrix = AffineTransform(subject.to_series).to_fsl(subject.grid, t1_grid)
    np.savetxt("struct2asl.mat", np.linalg.inv(matrix))
    result = run_asl(
        fslanat="x.anat", struct2asl="struct2asl.mat", cmethod="single", spatial=False, wp=True
    )
    csf, grey = subject.compute_fractions(subject.get_native_points())[:2]
    errors = (result.maps["native_space/pvgm_inasl"].get_fdata() - grey)[grey > 0.05]
    assert np.sqrt(np.mean(errors**2)) < 0.08  # the T1's voxels of 3 mm add blur
    assert csf[result.maps["calib/refmask"].get_fdata() > 0].min() > 0.85
    written = np.loadtxt(result.texts["struct_space/asl2struct.mat"].splitlines())
    np.testing.assert_allclose(written, matrix, atol=1e-4)


def test_fractions_are_integrated_over_anisotropic_voxels():
    fine = Grid((24, 24, 24), np.eye(4))
    coarse = Grid((6, 8, 4), from_matvec(np.diag([4.0, 3, 6]), [1.5, 1, 2.5]))
    image = np.random.default_rng(0).random(fine.shape)
    expected = image.reshape(6, 4, 8, 3, 4, 6).mean(axis=(1, 3, 5))
    actual = average_over_voxels(image, fine, coarse, AffineTransform(np.eye(4)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_voxels_that_leave_the_field_of_view_are_nan():
    grid = Grid((6, 6, 6), np.eye(4))
    matrices = from_matvec(np.eye(3), [0, 0, 0.8])[None]
    corrected = correct_volumes(np.ones((6, 6, 6, 1)), grid, grid, matrices)
    assert np.isnan(corrected[:, :, -1]).all()
    np.testing.assert_allclose(corrected[:, :, :-1], 1, atol=1e-5)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(1, 8))
def test_resampled_variance_bounds_that_of_any_covariance(seed, rank):
    rng, grid = np.random.default_rng(seed), Grid((4, 4, 4), np.eye(4))
    transform = AffineTransform(from_matvec(np.eye(3), rng.uniform(-0.5, 0.5, 3)))
    resampler = EstimateResampler(rng.random(grid.shape) < 0.8, grid, grid, transform)
    factors = rng.standard_normal((rank, *grid.shape))
    exact = sum(resampler.resample_mean(factor) ** 2 for factor in factors)
    assert np.all(exact <= resampler.resample_variance((factors**2).sum(axis=0)) + 1e-5)
    constant = resampler.resample_variance(np.full(grid.shape, 4.0))
    np.testing.assert_allclose(constant[resampler.mask], 4, rtol=1e-4)
