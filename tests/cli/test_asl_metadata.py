"""Each sidecar field that changes the ASL model is used, or is an error that names it."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from asl_inputs import (
    BIDS_COMMAND,
    BLOOD_M0,
    SERIES,
    SINGLE_DELAY,
    assert_perfusion_recovered,
    compute_difference,
    compute_m0,
    write_bids_series,
    write_m0scan,
    write_sidecar,
    write_volumes,
)

PASL = {"ArterialSpinLabelingType": "PASL", "LabelingDuration": None}
CUTOFF = PASL | {"BolusCutOffFlag": True, "BolusCutOffDelayTime": 0.6}
READOUT_2D = {"MRAcquisitionType": "2D", "SliceTiming": [0, 0, 0]}


def build_philips_fields(rescale_slope, scale_slope, is_float=None, **fields):
    return fields | {
        "PhilipsRescaleSlope": rescale_slope,
        "PhilipsScaleSlope": scale_slope,
        "UsePhilipsFloatNotDisplayScaling": is_float,
    }


@pytest.mark.parametrize(
    ("fields", "flags"),
    [
        (CUTOFF | {"BolusCutOffTechnique": "QUIPSS-II"}, ""),
        (CUTOFF | {"BolusCutOffTechnique": "Q2TIPS", "BolusCutOffDelayTime": [0.6, 1.8]}, ""),
        (CUTOFF | {"BolusCutOffTechnique": "QUIPSS", "BolusCutOffDelayTime": 1.4}, "--bolus=0.6"),
        (CUTOFF | {"BolusCutOffFlag": None}, ""),
        (PASL | {"BolusDuration": 0.6}, ""),
    ],
)
def test_pulsed_bolus_duration_is_read_from_sidecar(shell, fields, flags):
    write_bids_series(compute_difference(2, 0.7, 0.6, 0.98, continuous=False), **fields)
    write_m0scan()
    shell.assert_succeeds(f"{BIDS_COMMAND} {flags}")
    assert_perfusion_recovered()


@pytest.mark.parametrize(
    "target", ["perf/sub-1_asl.nii.gz", ["bids::sub-1/perf/sub-1_asl.nii.gz", "func/other.nii"]]
)
def test_m0scan_in_fmap_with_the_same_phase_encoding_is_used(shell, target):
    write_bids_series(PhaseEncodingDirection="j-")
    write_m0scan("sub-1/fmap/sub-1_dir-AP_m0scan", IntendedFor=target, PhaseEncodingDirection="j-")
    write_m0scan(
        "sub-1/fmap/sub-1_dir-PA_m0scan", 2, IntendedFor=target, PhaseEncodingDirection="j"
    )
    write_m0scan("sub-1/fmap/sub-1_m0scan", 3, IntendedFor="perf/sub-1_run-2_asl.nii.gz")
    assert "WARNING" not in shell.assert_succeeds(BIDS_COMMAND)
    assert_perfusion_recovered()


def test_absent_m0_is_the_mean_control_without_background_suppression(shell):
    write_bids_series(M0Type="Absent")
    shell.assert_succeeds(BIDS_COMMAND)
    assert_perfusion_recovered()


def test_derived_and_noise_volumes_are_not_fitted(shell):
    volumes = [("m0scan", compute_m0(8)), ("norf", 1), ("cbf", 55), ("deltam", 90)]
    write_bids_series(None, volumes, M0Type="Included", RepetitionTimePreparation=[8] + [4] * 11)
    shell.assert_succeeds(BIDS_COMMAND)
    assert_perfusion_recovered()


@pytest.mark.parametrize(
    ("series_fields", "m0_fields", "m0_scale"),
    [
        (build_philips_fields(2, 0.01, 1), build_philips_fields(5, 0.02, 1), 1),
        (build_philips_fields(2, 0.01, 0), build_philips_fields(5, 0.02, 0), 5),
        (build_philips_fields(2, 0.01, 1), build_philips_fields(5, 0.02, False), 0.1),
        (build_philips_fields(2, 0.01), build_philips_fields(2, 0.01), 1),
        (
            build_philips_fields(2, 0.01, 1),
            build_philips_fields(
                5, 0.02, 1, PhilipsRWVSlope=10, ConversionSoftwareVersion="v1.0.20201102"
            ),
            0.2,
        ),
        ({"EchoTime": 0.012}, {"EchoTime": 0.016}, np.exp(-4 / 100)),
        (
            READOUT_2D | {"FlipAngle": 90},
            {"FlipAngle": 30},
            0.5 / (1 - np.sqrt(0.75) * np.exp(-4 / 1.3)),
        ),
    ],
)
def test_m0_is_scaled_to_the_series(shell, series_fields, m0_fields, m0_scale):
    write_bids_series(**series_fields)
    write_m0scan(scale=m0_scale, **m0_fields)
    shell.assert_succeeds(BIDS_COMMAND)
    assert_perfusion_recovered()


@pytest.mark.parametrize(
    ("series_fields", "m0_fields", "phrase"),
    [
        (CUTOFF | {"BolusCutOffTechnique": "QUIPSS"}, {}, "BolusCutOffTechnique"),
        (CUTOFF | {"BolusCutOffDelayTime": 600}, {}, "BolusCutOffDelayTime"),
        (PASL | {"BolusCutOffFlag": False}, {}, "BolusCutOffFlag"),
        ({"PostLabelingDelay": None, "PostLabelDelay": 2}, {}, "PostLabelDelay"),
        ({"LabelingDuration": None, "TagDuration": 1.5}, {}, "TagDuration"),
        ({"LabelingEfficiency": 85}, {}, "LabelingEfficiency"),
        ({"MagneticFieldStrength": 30000}, {}, "MagneticFieldStrength"),
        ({"FlipAngle": [90, 90, 30, 30] * 2}, {}, "FlipAngle"),
        ({"EchoTime": [0.01, 0.01, 0.03, 0.03] * 2}, {}, "EchoTime"),
        ({"VascularCrushingVENC": [0, 0, 4, 4] * 2}, {}, "VascularCrushingVENC"),
        (
            {"BackgroundSuppression": True, "BackgroundSuppressionNumberPulses": -1},
            {},
            "BackgroundSuppressionNumberPulses",
        ),
        ({"EchoTime": 0.012}, {"EchoTime": 0.04}, "EchoTime"),
        ({"FlipAngle": 180}, {"FlipAngle": 120}, "FlipAngle"),
        ({}, {"BackgroundSuppression": True}, "BackgroundSuppression"),
        ({}, {"LookLocker": True}, "LookLocker"),
        ({"ImageType": ["ASL", "NORM"]}, {"ImageType": ["ASL"]}, "ImageType"),
        (build_philips_fields(2, 0.01), build_philips_fields(2, 0.02), "PhilipsScaleSlope"),
        (build_philips_fields(2, 0.01, 0), {}, "PhilipsScaleSlope"),
    ],
)
def test_unsupported_metadata_is_named(shell, series_fields, m0_fields, phrase):
    write_bids_series(**series_fields)
    write_m0scan(**m0_fields)
    shell.assert_fails(BIDS_COMMAND, phrase)


def test_ge_difference_scaling_must_be_stated(shell):
    write_bids_series(M0Type="Included", Manufacturer="GE", NumberOfExcitations=3)
    write_volumes(SERIES, [96 * compute_difference(), compute_m0()])
    Path(f"{SERIES}context.tsv").write_text("volume_type\ndeltam\nm0scan\n")
    shell.assert_fails(BIDS_COMMAND, "NumberOfExcitations", "96", "--cgain")
    shell.assert_succeeds(f"{BIDS_COMMAND} --cgain=96")
    assert_perfusion_recovered()


def test_converter_sidecar_supplies_omitted_flags(shell):
    slice_times = np.array([0.4, 0.2, 0])
    difference = compute_difference(3.5 + slice_times, t1=1.1, t1_blood=1.35)
    write_volumes("asl", np.outer(difference, np.ones(4)))
    write_sidecar("asl", {"MagneticFieldStrength": 1.494, "SliceTiming": slice_times.tolist()})
    shell.assert_succeeds(f"{SINGLE_DELAY} --M0={BLOOD_M0}")
    assert_perfusion_recovered()


def test_slice_duration_in_header_requires_slicedt(shell):
    write_volumes("asl", np.full(4, compute_difference()))
    image = nib.load("asl.nii.gz")
    image.header["slice_code"], image.header["slice_duration"] = 1, 0.04
    nib.save(nib.Nifti1Image(image.get_fdata(), image.affine, image.header), "asl.nii.gz")
    shell.assert_fails(f"{SINGLE_DELAY} --M0={BLOOD_M0}", "slice_duration of 0.04", "--slicedt")
    shell.assert_succeeds(f"{SINGLE_DELAY} --M0={BLOOD_M0} --slicedt=0")
    assert_perfusion_recovered()
