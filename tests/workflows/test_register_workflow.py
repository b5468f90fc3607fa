import functools
import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import load_image, run_interface, save_image

import bayesimg
from bayesimg.errors import InputError
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.transforms import AffineTransform, DisplacementField
from bayesimg.simulation.head import create_head_grid, simulate_head

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::ResourceWarning")

TO_HEAD = build_affine([0.05, -0.03, 0.04, 3, -4, 2], build_generators(6, np.zeros(3)))
ECHO_SPACING = 0.0005


def compute_field(points):
    """In rad/s: two bumps of opposite sign."""
    bumps = [
        np.exp(-np.sum((points - centre) ** 2, -1) / 2500)
        for centre in ([25, 45, 0], [-25, -45, 20])
    ]
    return 1 + 450 * (bumps[0] - bumps[1])


@functools.cache
def simulate_session(radiological):
    """The distortion is along FSL's x, which points to the head's left in either voxel order."""
    rng, grid = np.random.default_rng(0), create_head_grid(4, radiological=radiological)
    head, centres = simulate_head(rng), grid.get_voxel_centres()
    fractions, to_head = head.compute_fractions(centres, 4), AffineTransform(TO_HEAD)
    step = np.array([-4, 0, 0]) * ECHO_SPACING * grid.shape[0] / (2 * np.pi)
    points = centres
    for _ in range(4):
        points = centres - compute_field(to_head.map_points(points))[..., None] * step
    distorted_to_head = DisplacementField(to_head.map_points(points) - centres, grid)
    t1, is_brain = head.render_image(rng, grid), fractions[:3].sum(axis=0) > 0.5
    return grid, {
        "T1": t1,
        "brain": t1 * is_brain,
        "wmseg": fractions[2],
        "field": compute_field(centres) * is_brain,
        "epi": head.render_image(rng, grid, "EPI", to_head, bias_sd=0.1),
        "distorted": head.render_image(rng, grid, "EPI", distorted_to_head),
    }


def write_session(radiological=True):
    grid, images = simulate_session(radiological)
    for name, image in images.items():
        save_image(name, image, grid.affine)
    return grid


def compute_error(matrix):
    """Convert FLIRT's matrix to world coordinates with fslpy."""
    from fsl.data.image import Image
    from fsl.transform.flirt import fromFlirt

    actual = fromFlirt(matrix, Image("epi"), Image("T1"), "world", "world")
    points = np.column_stack([np.random.default_rng(0).uniform(-50, 50, (99, 3)), np.ones(99)])
    return np.sqrt(np.mean(np.sum((points @ (actual - TO_HEAD).T) ** 2, axis=1)))


@pytest.mark.parametrize("radiological", [True, False])
def test_matrix_agrees_with_fslpy_and_applies_as_it_was_estimated(shell, radiological):
    grid = write_session(radiological)
    result = bayesimg.run_register("epi", ref="T1", dof=6, nosearch=True, omat="a.b.mat", out="a")
    assert compute_error(np.loadtxt("a.b.mat")) < 0.5
    applied = bayesimg.run_register("epi", ref="T1", applyxfm=True, init="a.b.mat")
    np.testing.assert_allclose(applied.maps["registered"].get_fdata(), load_image("a"), atol=0.1)

    covariance = np.loadtxt("a.b_covariance.txt").reshape(3, 4, 3, 4)
    points = np.argwhere(load_image("epi") > 300)
    points = np.column_stack([points, np.ones(len(points))]) @ (grid.world_to_fsl @ grid.affine).T
    variance = np.einsum("ijik,nj,nk->", covariance, points, points) / len(points)
    assert np.loadtxt("a.b_error.rms") == pytest.approx(np.sqrt(variance), rel=0.2)
    assert result.values["expected_error"] == pytest.approx(np.sqrt(variance), rel=0.2)


@pytest.mark.parametrize("radiological", [True, False])
def test_field_map_corrects_the_distortion_and_a_wrong_sign_is_rejected(shell, radiological):
    write_session(radiological)
    np.savetxt("identity.mat", np.eye(4))
    arguments = {"ref": "T1", "cost": "bbr", "wmseg": "wmseg", "init": "identity.mat"}
    arguments |= {"fieldmap": "field", "echospacing": ECHO_SPACING}
    result = bayesimg.run_register("distorted", pedir=1, **arguments)
    assert compute_error(result.values["matrix"]) < min(1.3, 2 * result.values["expected_error"])
    is_brain = load_image("brain") > 0
    is_white, actual = load_image("wmseg") > 0.9, result.maps["registered"].get_fdata()
    assert actual[is_white].std() < 0.25 * actual[is_brain].std()
    with pytest.raises(InputError, match="a wrong sign doubles the distortion"):
        bayesimg.run_register("distorted", pedir=-1, **arguments)


@pytest.mark.parametrize("radiological", [True, False])
def test_epi_reg_reads_the_readout_and_the_field_unit_from_sidecars(shell, radiological):
    grid = write_session(radiological)
    field = load_image("field")
    save_image("field_hz", field / (2 * np.pi), grid.affine)
    Path("field_hz.json").write_text('{"Units": "Hz"}')
    arguments = {"t1": "T1", "t1brain": "brain", "wmseg": "wmseg", "nofmapreg": True}
    arguments |= {"fmap": "field_hz", "fmapmagbrain": "brain"}
    with pytest.raises(InputError, match="expected `pedir` or a sidecar"):
        bayesimg.run_register_epi("distorted", **arguments)
    sidecar = {"PhaseEncodingDirection": "i" if radiological else "i-"}
    Path("distorted.json").write_text(json.dumps(sidecar | {"EffectiveEchoSpacing": ECHO_SPACING}))
    result = bayesimg.run_register_epi("distorted", **arguments)
    assert compute_error(result.values["matrix"]) < min(1.3, 2 * result.values["expected_error"])
    actual = result.maps["registered_fieldmaprads2str"].get_fdata()
    np.testing.assert_allclose(actual[field != 0], field[field != 0], atol=0.01)


def test_epi_reg_rejects_a_head_as_the_brain(shell):
    write_session()
    with pytest.raises(InputError, match=r"`t1brain`.*expected an extracted brain, found a head"):
        bayesimg.run_register_epi("epi", t1="T1", t1brain="T1")


def test_initial_matrix_takes_precedence_over_the_headers(shell):
    write_session()
    np.savetxt("init.mat", TO_HEAD)
    result = bayesimg.run_register("epi", ref="T1", applyxfm=True, init="init.mat", usesqform=True)
    np.testing.assert_allclose(result.values["matrix"], TO_HEAD, atol=1e-6)


@pytest.mark.parametrize("radiological", [True, False])
def test_isotropic_resampling_keeps_world_positions(radiological):
    grid = create_head_grid(6, radiological=radiological)
    image = nib.Nifti1Image(grid.get_voxel_centres().astype(np.float32), grid.affine)
    actual = bayesimg.run_register(image, ref=image, applyisoxfm=4.4).maps["registered"]
    assert actual.shape == (40, 49, 43, 3)
    np.testing.assert_allclose(
        actual.get_fdata()[9, 8, 7], (actual.affine @ [9, 8, 7, 1])[:3], atol=1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"init": "mirror.mat"}, "mirror"),
        ({"init": "singular.mat"}, "invertible"),
        ({"init": "distant.mat", "applyxfm": True}, "do not overlap"),
        ({"init": "distant.mat", "cost": "bbr", "wmseg": "wmseg"}, "overlaps white matter"),
        ({"refweight": "shifted"}, "`refweight`.*affine"),
        (
            {"fieldmap": "shifted", "echospacing": 5e-4, "pedir": 2, "applyxfm": True},
            "`fieldmap`.*affine",
        ),
        ({"fieldmap": "field", "echospacing": 0.5, "pedir": 2, "applyxfm": True}, "in ms"),
        ({"fieldmap": "field"}, "missing `echospacing`, `pedir`"),
        ({"cost": "bbr"}, "`wmseg`"),
        ({"cost": "bbr", "wmseg": "T1"}, "from 0 to 1"),
        ({"cost": "bbr", "wmseg": "wmseg", "nosearch": True, "bbrslope": 0.5}, "darker"),
        ({"schedule": "sch2D_6dof"}, "bbr.sch"),
    ],
)
def test_invalid_input_is_rejected_and_nothing_is_written(shell, tmp_path, arguments, message):
    grid, distant = write_session(), np.eye(4)
    distant[0, 3] = 900
    for name, matrix in {
        "mirror": np.diag([-1, 1, 1, 1]),
        "singular": np.diag([0, 1, 1, 1]),
        "distant": distant,
    }.items():
        np.savetxt(f"{name}.mat", matrix)
    save_image("shifted", np.ones(grid.shape), distant @ grid.affine)
    with pytest.raises(InputError, match=message):
        bayesimg.run_register("epi", ref="T1", omat="out.mat", out="out", **arguments)
    assert not list(tmp_path.glob("out*"))


def test_measured_cost_is_lower_at_the_true_pose_and_is_printed_first(shell):
    grid = write_session()
    np.savetxt("true.mat", AffineTransform(TO_HEAD).invert().to_fsl(grid, grid))
    for extra in ({}, {"cost": "bbr", "wmseg": "wmseg"}):
        aligned, misaligned = (
            bayesimg.run_register("epi", ref="T1", schedule="measurecost1.sch", init=init, **extra)
            for init in ("true.mat", None)
        )
        assert aligned.values["cost"] < misaligned.values["cost"] - 0.1
        assert float(aligned.summary[0]) == pytest.approx(aligned.values["cost"], abs=1e-6)


def test_nipype_runs_flirt_and_epi_reg(simulate_input):
    write_session()
    actual = run_interface(
        "FLIRT", "out_file", "out_matrix_file",
        in_file="epi.nii.gz", reference="T1.nii.gz", dof=6, cost="mutualinfo", cost_func="normmi",
        searchr_x=[-20, 20], searchr_y=[-20, 20], searchr_z=[0, 0], bins=640, padding_size=1,
    )  # fmt: skip
    assert compute_error(np.loadtxt(actual["out_matrix_file"])) < 0.5
    actual = run_interface(
        "EpiReg", "out_file", "out_1vol", "fmap2str_mat", "fmap2epi_mat", "fmap_epi", "fmap_str",
        "fmapmag_str", "shiftmap", "fullwarp", "epi2str_inv", "epi2str_mat", "wmedge", "wmseg", "seg",
        epi="distorted.nii.gz", t1_head="T1.nii.gz", t1_brain="brain.nii.gz", fmap="field.nii.gz",
        fmapmag="T1.nii.gz", fmapmagbrain="brain.nii.gz", echospacing=ECHO_SPACING, pedir="x",
    )  # fmt: skip
    matrix = np.loadtxt(actual["epi2str_mat"])
    assert compute_error(matrix) < 1.0
    np.testing.assert_allclose(matrix @ np.loadtxt(actual["epi2str_inv"]), np.eye(4), atol=1e-6)
    warped = bayesimg.run_resample("distorted", ref="T1", warp=actual["fullwarp"], interp="spline")
    is_brain = load_image("brain") > 0
    np.testing.assert_allclose(
        warped.maps["resampled"].get_fdata()[is_brain], load_image("epi2struct")[is_brain], atol=0.5
    )
