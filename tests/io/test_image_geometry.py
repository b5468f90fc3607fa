"""Geometry and integer values survive reading and writing."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from bayesimg.io.image_output import ImageFormat, OutputImage, write_image
from bayesimg.io.images import create_centred_grid, open_image

pytestmark = pytest.mark.usefixtures("shell")

SHAPE = (3, 4, 5)
ROTATION = Rotation.from_euler("xyz", [10, -20, 30], degrees=True).as_matrix()
QFORM = from_matvec(ROTATION * [-2, 2.5, 3], [1, 2, 3])
SFORM = from_matvec([[-2.2, 0.3, 0], [0, 2.4, 0], [0.1, 0, 3.5]], [5, -7, 3])


@pytest.mark.parametrize("codes", [(1, 4), (0, 2), (1, 0), (0, 0)])
@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("output_type", [ImageFormat(), ImageFormat(2), ImageFormat(is_pair=True)])
def test_output_copies_forms_codes_pixdim_and_units(codes, image_class, output_type):
    image = image_class(np.ones((*SHAPE, 2), np.float32), None)
    image.header.set_qform(QFORM, codes[0])
    image.header.set_sform(SFORM, codes[1])
    image.header.set_xyzt_units("micron", "msec")
    image.header["pixdim"][4] = 800
    nib.save(image, "input.nii")
    grid = open_image("input", "-i").grid
    write_image(Path("output"), OutputImage(lambda: [np.ones(SHAPE)] * 2, 2, grid), output_type)
    output = nib.load(output_type.list_file_names("output")[0])
    header = output.header
    assert (header["qform_code"], header["sform_code"]) == codes
    assert header.get_xyzt_units() == ("micron", "msec")
    np.testing.assert_allclose(header.get_qform(), QFORM, atol=1e-5)
    np.testing.assert_allclose(header.get_sform(), SFORM, atol=1e-5)
    np.testing.assert_allclose(header.get_zooms(), [2, 2.5, 3, 800], atol=1e-5)
    np.testing.assert_allclose(output.affine, nib.load("input.nii").affine, atol=1e-5)


def test_new_grid_has_consistent_forms_and_pixdim():
    write_image(
        Path("output"),
        OutputImage(lambda: [np.ones(SHAPE)], 1, create_centred_grid(SHAPE, 2.5)),
        ImageFormat(),
    )
    header = nib.load("output.nii.gz").header
    assert header.get_zooms() == (2.5, 2.5, 2.5) and header["qform_code"] > 0
    np.testing.assert_allclose(header.get_qform(), header.get_sform())


def test_pixdim_that_contradicts_the_sform_is_reported(caplog):
    image = nib.Nifti1Image(np.ones(SHAPE, np.float32), None)
    image.header.set_sform(np.diag([2, 2, 2, 1]), "aligned")
    nib.save(image, "input.nii")
    open_image("input", "-i")
    assert "pixdim" in caplog.text and "1x1x1" in caplog.text


@pytest.mark.parametrize(
    ("dtype", "first_label"),
    [(np.int32, 2**24), (np.uint32, 2**32 - 99), (np.int64, 2**60), (np.float64, 2**40)],
)
def test_large_labels_are_read_exactly(dtype, first_label):
    labels = first_label + np.arange(60).reshape(SHAPE)
    nib.save(nib.Nifti1Image(labels.astype(dtype), np.eye(4), dtype=dtype), "atlas.nii.gz")
    np.testing.assert_array_equal(open_image("atlas", "-i").read_labels(), labels)


@pytest.mark.parametrize(
    ("value", "dtype", "expected_dtype"),
    [
        (True, bool, np.uint8),
        (200, np.uint8, np.uint8),
        (-3, np.int8, np.int32),
        (2**24 + 1, np.int64, np.int32),
        (2**32 - 1, np.uint32, np.int64),
        (0.5, np.float64, np.float32),
    ],
)
def test_integers_are_written_exactly(value, dtype, expected_dtype):
    write_image(
        Path("output"),
        OutputImage(lambda: [np.full(SHAPE, value, dtype)], 1, create_centred_grid(SHAPE, 1)),
        ImageFormat(),
    )
    stored = np.asanyarray(nib.load("output.nii.gz").dataobj)
    assert stored.dtype == expected_dtype and set(stored.ravel().tolist()) == {value}
