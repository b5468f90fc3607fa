"""Grids: world and scaled-voxel coordinates, comparison, and writing without a header."""

import nibabel as nib
import numpy as np
import pytest
from fsl.data.image import Image as FslImage
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.image_output import OutputImage, build_nibabel_image
from bayesimg.io.images import open_image

SHAPE = (3, 4, 5)
ROTATION = Rotation.from_euler("xyz", [10, -20, 30], degrees=True).as_matrix()
AFFINE = from_matvec(ROTATION * [2, 2.5, 3], [1, 2, 3])


def open_grid(affine, unit="mm"):
    image = nib.Nifti1Image(np.ones(SHAPE, np.float32), affine)
    image.header.set_xyzt_units(unit)
    return open_image(image, "`image`").grid


@pytest.mark.parametrize("handedness", [-1, 1])
def test_scaled_voxel_coordinates_match_fslpy(handedness):
    affine = AFFINE * [handedness, 1, 1, 1]
    expected = FslImage(np.ones(SHAPE), xform=affine).getAffine("world", "fsl")
    for grid in (Grid(SHAPE, affine), open_grid(affine)):
        np.testing.assert_allclose(grid.world_to_fsl, expected, atol=1e-5)


def test_affine_is_in_millimetres_and_pixdim_in_the_header_unit():
    grid = open_grid(np.diag([200, 200, 500, 1]), "micron")
    np.testing.assert_allclose([grid.spacing, grid.fsl_spacing], [[0.2, 0.2, 0.5]] * 2)
    np.testing.assert_allclose(grid.pixdim, [200, 200, 500])


def test_grids_match_up_to_rounding_and_a_lost_unit():
    grid = open_grid(AFFINE, "micron")
    assert grid.matches(open_grid(AFFINE, "unknown")) and grid.matches(Grid(SHAPE, grid.affine))
    assert open_grid(AFFINE).matches(Grid(SHAPE, AFFINE))
    assert not grid.matches(open_grid(AFFINE @ from_matvec(np.eye(3), [0.1, 0, 0]), "micron"))
    assert not grid.matches(Grid((3, 4, 6), grid.affine))


def test_field_of_view_extends_half_a_voxel_beyond_the_centres():
    indices = [[-0.49, 0, 0], [-0.51, 0, 0], [2, 3.49, 4], [2, 3.51, 4]]
    is_inside = Grid(SHAPE, AFFINE).contains_points(apply_affine(AFFINE, indices))
    assert is_inside.tolist() == [True, False, True, False]


def test_grid_without_header_is_written_with_its_affine():
    image = build_nibabel_image(OutputImage(lambda: [np.ones(SHAPE)], 1, Grid(SHAPE, AFFINE)))
    np.testing.assert_allclose(image.affine, AFFINE, atol=1e-5)
    np.testing.assert_allclose(image.header.get_zooms(), [2, 2.5, 3], atol=1e-5)


def test_non_finite_pixdim_is_rejected_in_scaled_voxel_coordinates():
    grid = open_grid(AFFINE)
    grid.header["pixdim"][1] = np.nan
    with pytest.raises(InputError, match="finite pixdim"):
        _ = grid.world_to_fsl
