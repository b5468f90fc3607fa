"""Transform files: FSL's are checked against fslpy, and other suites' are rejected by name."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from fsl.data.image import Image as FslImage
from fsl.transform import flirt, fnirt
from nibabel.affines import apply_affine, from_matvec
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from bayesimg.analyses.track import Registration
from bayesimg.errors import InputError
from bayesimg.geometry.transforms import AffineTransform, compose_transforms
from bayesimg.io.images import open_image
from bayesimg.io.transforms import read_transform

pytestmark = pytest.mark.usefixtures("shell")

ROTATION = Rotation.from_euler("xyz", [4, -3, 6], degrees=True).as_matrix()
MATRIX = from_matvec(ROTATION, [1.5, -2, 1])
POINTS = np.array([[8.0, 9, 7], [10, 8, 9], [9.5, 11.25, 8]])


def save_with_scaled_sform(name, values, pixdim, handedness, intent=0):
    """Save an image whose sform is scaled, so that its column norms differ from pixdim."""
    qform = np.diag([*np.multiply(pixdim, [handedness, 1, 1]), 1])
    image = nib.Nifti1Image(np.asarray(values, np.float32), None)
    image.header.set_qform(qform, "scanner")
    image.header.set_sform(from_matvec(ROTATION * [1.1, 0.9, 1.2], [5, -7, 3]) @ qform, "mni")
    image.header["intent_code"] = intent
    nib.save(image, f"{name}.nii.gz")
    return FslImage(name)


def get_voxel_mappings(forward, inverse=None):
    """Return the mappings between stored voxel indices of `seed` and `dwi`, in both directions."""
    seed, dwi = (open_image(name, "-i").grid for name in ("seed", "dwi"))
    transforms = [read_transform(name, "--xfm") for name in (forward, inverse) if name]
    to_dwi, to_seed = Registration(seed, *transforms).build_mappings(dwi)
    seed_flip, dwi_flip = (AffineTransform(grid.radiological_flip) for grid in (seed, dwi))
    return (
        compose_transforms(seed_flip, to_dwi, dwi_flip).map_points,
        compose_transforms(dwi_flip, to_seed, seed_flip).map_points,
    )


@pytest.fixture(params=[(-1, -1), (-1, 1), (1, -1), (1, 1)])
def images(request):
    return (
        save_with_scaled_sform("seed", np.ones((20, 22, 18)), [1, 1, 1.5], request.param[0]),
        save_with_scaled_sform("dwi", np.ones((11, 10, 9)), [2, 2.5, 3], request.param[1]),
    )


def test_flirt_matrix_uses_pixdim_and_determinant(images):
    np.savetxt("seed2dwi.mat", MATRIX)
    expected = apply_affine(flirt.fromFlirt(MATRIX, *images, "voxel", "voxel"), POINTS)
    to_dwi, to_seed = get_voxel_mappings("seed2dwi.mat")
    np.testing.assert_allclose(to_dwi(POINTS), expected, atol=1e-5)
    np.testing.assert_allclose(to_seed(expected), POINTS, atol=1e-5)


@pytest.mark.parametrize("forward_type", ["relative", "absolute"])
@pytest.mark.parametrize("inverse_type", ["relative", "absolute"])
def test_fnirt_fields_match_fslpy(images, forward_type, inverse_type):
    seed, dwi = images
    for name, reference, matrix, field_type in (
        ("seed2dwi", dwi, np.linalg.inv(MATRIX), forward_type),
        ("dwi2seed", seed, MATRIX, inverse_type),
    ):
        indices = np.moveaxis(np.indices(reference.shape), 0, -1)
        positions = apply_affine(reference.getAffine("voxel", "fsl"), indices)
        field = apply_affine(matrix, positions) - positions * (field_type == "relative")
        handedness = np.sign(np.linalg.det(reference.voxToWorldMat))
        # convertwarp leaves intent 2006 on absolute fields too.
        save_with_scaled_sform(name, field, reference.pixdim, handedness, intent=2006)
    to_dwi, to_seed = get_voxel_mappings("seed2dwi", "dwi2seed")
    points = np.rint(POINTS)
    field = fnirt.readFnirt("dwi2seed", dwi, seed, defType=inverse_type)
    expected = field.transform(points, "voxel", "voxel")
    np.testing.assert_allclose(to_dwi(points), expected, atol=1e-4)
    np.testing.assert_allclose(to_seed(expected), points, atol=1e-4)


def test_matrix_is_in_the_header_unit_of_length():
    for name in ("seed", "dwi"):
        image = nib.Nifti1Image(np.ones((20, 20, 20), np.uint8), np.diag([-200, 200, 200, 1]))
        image.header.set_xyzt_units("micron")
        nib.save(image, f"{name}.nii")
    np.savetxt("shift.mat", from_matvec(np.eye(3), [400, 0, 0]))
    np.testing.assert_allclose(get_voxel_mappings("shift.mat")[0](POINTS) - POINTS, [[2, 0, 0]] * 3)
    np.testing.assert_allclose(open_image("dwi", "-i").grid.fsl_spacing, 0.2)


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        ((1, 3), {"intent_code": 1007}, "ITK/ANTs field in LPS"),
        ((3,), {"intent_code": 1007}, "ITK/ANTs field in LPS"),
        ((1, 3), {"intent_code": 1006}, "RAS world coordinates .intent 1006"),
        ((1, 3), {"intent_code": 1007, "intent_name": "NREG_TRANS"}, "found a NiftyReg"),
        ((1, 3), {}, "5D field"),
        ((3,), {"descrip": "MRtrix version: 3.0.4"}, "MRtrix"),
        ((3,), {"intent_code": 2003}, "directions"),
        *(((3,), {"intent_code": code}, "coefficients") for code in (2007, 2008, 2009, 2016)),
        ((2,), {}, "2 volume"),
    ],
)
def test_unsupported_field_is_rejected_by_name(shape, fields, expected):
    image = nib.Nifti1Image(np.zeros((4, 4, 4, *shape), np.float32), np.eye(4))
    for key, value in fields.items():
        image.header[key] = value
    nib.save(image, "field.nii.gz")
    with pytest.raises(InputError, match=f"--xfm .field.nii.gz.*{expected}"):
        read_transform("field", "--xfm")


IDENTITY = b"1 0 0 0\n0 1 0 0\n0 0 1 0\n0 0 0 1\n"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"#Insight Transform File V1.0\nTransform: AffineTransform_double_3_3\n", "ITK/ANTs"),
        (b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
        (b"type = 1 # LINEAR_RAS_TO_RAS\nnxforms = 1\n1 4 4\n" + IDENTITY, "FreeSurfer LTA"),
        (b"MNI Transform File\nTransform_Type = Linear;\n", "MNI"),
        (b"# command_history: mrregister a b -rigid c\n" + IDENTITY, "MRtrix"),
        (b"# 3dAllineate matrices (DICOM-to-DICOM, row-by-row):\n1 0 0 0 0 1 0 0 0 0 1 0", "AFNI"),
    ],
)
def test_foreign_matrix_is_rejected_whatever_its_extension(content, expected):
    Path("transform.mat").write_bytes(content)
    with pytest.raises(InputError, match=f"--xfm: transform.mat.*{expected}"):
        read_transform("transform.mat", "--xfm")


def test_binary_ants_matrix_is_rejected_by_name():
    parameters = {"AffineTransform_float_3_3": np.ones((12, 1)), "fixed": np.zeros((3, 1))}
    savemat("0GenericAffine.mat", parameters, format="4")
    with pytest.raises(InputError, match="ITK/ANTs"):
        read_transform("0GenericAffine.mat", "--xfm")
