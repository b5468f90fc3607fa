"""Slice timing, motion and distortion in `run_resample`."""

import json

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bayesimg
from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.analyses.realign.slice_timing import correct_slice_timing
from bayesimg.errors import InputError
from bayesimg.geometry.affine_parameters import build_affine, build_generators
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.transforms import AffineTransform
from bayesimg.io.images import open_image
from bayesimg.io.timing import read_timing
from bayesimg.io.transforms import format_flirt_matrix
from bayesimg.simulation.distortion import render_truth, simulate_scan
from bayesimg.simulation.head import create_head_grid, simulate_head

TR = 2.0
# Interleaved, with two bands.
SLICE_TIMES = np.tile([0.0, 1.0, 0.5, 1.5], 2)


def save_image(path, array, affine=None, **sidecar):
    affine = np.diag([-3.0, 3, 3, 1]) if affine is None else affine
    nib.save(nib.Nifti1Image(np.asarray(array, np.float32), affine), path)
    if sidecar:
        path.with_suffix(".json").write_text(json.dumps(sidecar))
    return path


def save_motion(path, motions, grid):
    matrices = AffineTransform(np.array(motions)).to_fsl(grid, grid)
    path.write_text("".join(map(format_flirt_matrix, matrices)))
    return path


def correct_time_course(values, offset):
    volumes = np.reshape(values, (-1, 1, 1, 1))
    return np.ravel(list(correct_slice_timing(volumes, len(volumes), np.full((1, 1, 1), offset))))


@pytest.mark.parametrize(
    ("direction", "fraction", "start"), [("k", None, 0.75), ("j-", 0.0, 0.0), ("i", 0.5, 1.0)]
)
def test_slices_match_a_sinusoid_at_the_time_that_glm_reads(tmp_path, direction, fraction, start):
    def compute_signal(times):
        return 100 + 0.1 * times + np.sin(2 * np.pi * times / 16)

    shape, onsets = [1, 1, 1, 1], TR * np.arange(30)
    shape["ijk".index(direction[0])] = 8
    times = (SLICE_TIMES[::-1] if "-" in direction else SLICE_TIMES).reshape(shape)
    path = save_image(
        tmp_path / "sub-01_bold.nii",
        np.broadcast_to(compute_signal(onsets + times), (8, 8, 8, 30)),
        RepetitionTime=TR,
        SliceTiming=SLICE_TIMES.tolist(),
        SliceEncodingDirection=direction,
    )
    # By its name, the output inherits the input's SliceTiming.
    out = tmp_path / "sub-01_desc-preproc_bold.nii"
    result = bayesimg.run_resample(
        path, ref=path, slice_timing=True, slice_time_ref=fraction, out=out
    )
    timing = read_timing(open_image(out, "output"))
    assert timing.start == result.values["start_time"] == start
    errors = np.abs(nib.load(out).get_fdata() - compute_signal(timing.times))
    assert errors[..., 4:-4].max() < 3e-4
    assert errors[..., 1:-1].max() < 0.08
    with pytest.raises(InputError, match="describes a series with corrected slice timing"):
        bayesimg.run_resample(path, ref=path, out=out)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(-1, 1), st.integers(2, 20))
def test_linear_drift_is_exact_up_to_the_ends(offset, count):
    expected = np.clip(np.arange(count) + offset, 0, count - 1)
    np.testing.assert_allclose(correct_time_course(np.arange(count), offset), expected, atol=1e-5)


def test_bright_first_volume_does_not_ring():
    corrected = correct_time_course([1.0] + [0.0] * 19, 0.5)
    np.testing.assert_allclose(corrected[:4], [1 / 2, -1 / 16, 3 / 256, -5 / 2048])
    assert not corrected[4:].any()


def test_nan_reaches_only_the_volumes_that_depend_on_it():
    values = np.where(np.arange(20) == 10, np.nan, 1)
    assert np.flatnonzero(np.isnan(correct_time_course(values, 0))).tolist() == [10]
    assert np.flatnonzero(np.isnan(correct_time_course(values, 0.5))).tolist() == [*range(6, 14)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "lacks SliceTiming"),
        ({"SliceTiming": [0, 1]}, "lists 2 times"),
        ({"SliceTiming": [0, 500, 1000]}, "expected 0 to 2 seconds"),
        ({"SliceTiming": [0, 0.5, 1], "SliceTimingCorrected": True}, "uncorrected"),
    ],
)
def test_invalid_slice_timing_is_rejected(tmp_path, fields, message):
    path = save_image(tmp_path / "bold.nii", np.ones((3, 3, 3, 4)), RepetitionTime=TR, **fields)
    with pytest.raises(InputError, match=message):
        bayesimg.run_resample(path, ref=path, slice_timing=True)


@pytest.mark.parametrize("interp", ["nn", "trilinear", "spline"])
def test_masked_series_equals_the_unmasked_one_within_the_mask(tmp_path, interp):
    rng, grid = np.random.default_rng(0), Grid((9, 8, 7), np.diag([3.0, 3, 3, 1]))
    series, mask = rng.normal(size=(*grid.shape, 3)), rng.random(grid.shape) < 0.5
    series[4, 4, 4, 1] = np.nan
    path = save_image(tmp_path / "bold.nii", series, grid.affine)
    parameters = rng.normal(size=(3, 6)) * np.repeat([0.05, 2], 3)
    motions = build_affine(parameters, build_generators(6, grid.centre))
    options = {"ref": path, "interp": interp, "premat": save_motion(tmp_path / "m", motions, grid)}
    expected = bayesimg.run_resample(path, **options).maps["resampled"].get_fdata()
    options["mask"] = save_image(tmp_path / "mask.nii", mask, grid.affine)
    actual = bayesimg.run_resample(path, **options).maps["resampled"].get_fdata()
    np.testing.assert_allclose(actual, np.where(mask[..., None], expected, 0), atol=1e-5)


@pytest.mark.parametrize(("flips", "direction"), [(False, "j-"), (True, "j"), (True, "i")])
def test_motion_and_distortion_are_corrected_together(tmp_path, flips, direction):
    rng, grid = np.random.default_rng(0), create_head_grid(6.0)
    flip = np.eye(4)
    flip[0] = -1, 0, 0, grid.shape[0] - 1
    grid = Grid(grid.shape, grid.affine @ flip if flips else grid.affine)
    encoding = PhaseEncoding("ij".index(direction[0]), -1 if "-" in direction else 1)
    head, readout = simulate_head(rng), Readout(encoding, 0.04)
    parameters = [np.zeros(6), [0.05, -0.03, 0.08, 3, -4, 2]]
    motions = build_affine(parameters, build_generators(6, np.zeros(3)))
    scans = [simulate_scan(rng, head, grid, readout, motion, 0) for motion in motions]
    path = save_image(
        tmp_path / "bold.nii",
        np.stack(scans, axis=3),
        grid.affine,
        PhaseEncodingDirection=direction,
        EffectiveEchoSpacing=readout.time / grid.shape[encoding.axis],
    )
    truth, field, mask = render_truth(head, grid)
    fieldmap = save_image(tmp_path / "field.nii", field, grid.affine, Units="Hz")
    premat = save_motion(tmp_path / "motion.mat", motions, grid)

    def compute_errors(**options):
        result = bayesimg.run_resample(path, ref=path, premat=premat, interp="spline", **options)
        return np.abs(result.maps["resampled"].get_fdata()[mask] - truth[mask, None]).mean(axis=0)

    errors = compute_errors(fieldmap=fieldmap)
    assert (errors < 0.6 * compute_errors()).all()
    assert (errors < 0.8 * compute_errors(fieldmap=fieldmap, nojacobian=True)).all()
    motions[:, 0, 3] += 50
    save_motion(premat, motions, grid)
    with pytest.raises(InputError, match="expected head motion"):
        compute_errors(fieldmap=fieldmap)


@pytest.mark.parametrize("dummy_scans", [None, 2])
def test_non_steady_volumes_enter_no_other_volume(tmp_path, rng, dummy_scans):
    series = 1000 + rng.standard_normal((3, 3, 8, 30))
    series[..., :2] += 300, 60
    path = save_image(
        tmp_path / "bold.nii", series, RepetitionTime=TR, SliceTiming=SLICE_TIMES.tolist()
    )
    result = bayesimg.run_resample(path, ref=path, slice_timing=True, dummy_scans=dummy_scans)
    corrected = result.maps["resampled"].get_fdata()
    np.testing.assert_allclose(corrected[..., :2], series[..., :2], rtol=1e-5)
    assert np.abs(corrected[..., 2:] - 1000).max() < 5
    with pytest.raises(InputError, match="at most 28"):
        bayesimg.run_resample(path, ref=path, slice_timing=True, dummy_scans=29)
