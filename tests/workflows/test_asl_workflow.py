"""`run_asl` applies the BIDS rules from Python, and accepts images in memory."""

import nibabel as nib
import numpy as np
import pytest
from asl_inputs import (
    SERIES,
    SHAPE,
    compute_difference,
    compute_m0,
    write_bids_series,
    write_m0scan,
)

import bayesimg
from bayesimg.errors import InputError

TIMING = {"casl": True, "bolus": 1.5, "plds": 2}


def build_image(value, *volume_count):
    array = np.random.default_rng(0).normal(value, 0.01, (*SHAPE, *volume_count))
    return nib.Nifti1Image(array, np.diag([3.0, 3, 3, 1]))


def assert_perfusion_recovered(result):
    assert result.maps["native_space/perfusion_calib"].get_fdata() == pytest.approx(60, rel=0.005)


@pytest.mark.usefixtures("shell")
def test_loaded_image_locates_its_bids_files():
    write_bids_series()
    write_m0scan()
    assert_perfusion_recovered(bayesimg.run_asl(nib.load(f"{SERIES}.nii.gz"), mask="mask"))


def test_images_in_memory_are_described_by_arguments():
    series, m0 = build_image(compute_difference(), 4), build_image(compute_m0())
    assert_perfusion_recovered(
        bayesimg.run_asl(series, mask=build_image(1), calib=m0, tr=4, **TIMING)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "pass `tis` or `plds`"),
        (TIMING | {"tis": 3.5}, "either `tis` or `plds`"),
        (TIMING | {"cgain": np.inf}, "`cgain`: expected a finite number"),
        (TIMING | {"pvgm": build_image(1)}, "both `pvgm` and `pvwm`"),
    ],
)
def test_errors_name_the_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        bayesimg.run_asl(build_image(compute_difference(), 4), **arguments)
