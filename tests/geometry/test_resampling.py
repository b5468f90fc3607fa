"""The resampler, against scipy.ndimage."""

import subprocess
import sys

import numpy as np
import pytest
from nibabel.affines import from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.resampling import Interpolator, resample_image
from bayesimg.geometry.transforms import AffineTransform, DisplacementField, compose_transforms

ORDERS = {"nearest": 0, "linear": 1, "cubic": 3}
ROTATION = Rotation.from_euler("xyz", [10, -20, 30], degrees=True).as_matrix()
SOURCE = Grid((20, 22, 18), from_matvec(ROTATION * [-2, 2.5, 3], [20, -20, -20]))
# It spans several blocks.
REFERENCE = Grid((45, 43, 41), from_matvec(np.eye(3), [-30.1, -20.2, -20.3]))


def interpolate_with_scipy(volume, indices, method, fill_value):
    upper = np.array(volume.shape) - 0.5
    clipped = np.moveaxis(np.clip(indices, -0.5, upper), -1, 0)
    values = ndimage.map_coordinates(volume, clipped, order=ORDERS[method], mode="reflect")
    is_inside = np.all((indices >= -0.5) & (indices < upper), axis=-1)
    assert 0.05 < is_inside.mean() < 0.95
    return values if fill_value is None else np.where(is_inside, values, fill_value)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("fill_value", [None, -3, np.nan])
@pytest.mark.parametrize("order", "CF")
def test_interpolator_matches_scipy(rng, method, fill_value, order):
    volume = np.asarray(rng.random((12, 13, 14)), order=order)
    indices = rng.uniform(-2, 15, (40, 50, 3))
    np.testing.assert_allclose(
        Interpolator(volume, method, fill_value).sample_indices(indices),
        interpolate_with_scipy(volume, indices, method, fill_value),
        atol=2e-6,
    )


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 3), (5, 4, 1)])
def test_identity_reproduces_small_volumes(rng, method, shape):
    volume, grid = rng.random(shape), Grid(shape, SOURCE.affine)
    np.testing.assert_allclose(resample_image(volume, grid, grid, method=method), volume, atol=2e-6)


@pytest.mark.parametrize("method", ORDERS)
@pytest.mark.parametrize("has_field", [False, True])
def test_resampling_matches_scipy_at_any_thread_count(rng, method, has_field):
    transform = AffineTransform(from_matvec(ROTATION.T, [1, 2, 3]))
    if has_field:
        field = DisplacementField(np.sin(SOURCE.get_voxel_centres() / 5), SOURCE)
        transform = compose_transforms(transform, field)
    series = rng.random((*SOURCE.shape, 2))
    indices = SOURCE.compute_indices(transform.map_points(REFERENCE.get_voxel_centres()))
    serial, threaded, single = (
        resample_image(image, SOURCE, REFERENCE, transform, method=method, jobs=jobs)
        for image, jobs in ((series, 1), (series, 3), (series[..., 1], 3))
    )
    expected = interpolate_with_scipy(series[..., 1], indices, method, 0)
    np.testing.assert_allclose(single, expected, atol=2e-6)
    np.testing.assert_array_equal(threaded, serial)
    np.testing.assert_array_equal(single, serial[..., 1])


def test_nearest_keeps_labels_exact(rng):
    labels = 2**60 + rng.integers(0, 5, SOURCE.shape)
    result = resample_image(labels, SOURCE, REFERENCE, method="nearest", antialias=True)
    assert result.dtype == np.int64 and set(np.unique(result)) == {0, *np.unique(labels)}


def test_antialiasing_averages_finer_voxels():
    stripes = np.indices((30, 3, 3))[0] % 2
    source, coarse = Grid(stripes.shape, np.eye(4)), Grid((4, 3, 3), np.diag([6.0, 1, 1, 1]))
    assert not resample_image(stripes, source, coarse).any()
    assert resample_image(stripes, source, coarse, antialias=True)[1:] == pytest.approx(0.5, 0.01)


@pytest.mark.parametrize("method", ORDERS)
def test_non_finite_indices_are_outside(method):
    indices = [[np.nan, 0, 0], [0, np.inf, 0], [0, 0, -1e300]]
    assert (Interpolator(np.ones((3, 3, 3)), method, 7).sample_indices(indices) == 7).all()
    assert np.isnan(Interpolator(np.ones((3, 3, 3)), method, None).sample_indices(indices)[0])


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (np.ones((2, 2, 3)), {}, "volumes of shape"),
        (np.ones((2, 2, 2)), {"method": "quintic"}, "`method`"),
        (np.full((2, 2, 2), np.nan), {"method": "cubic"}, "finite"),
        (np.ones((2, 2, 2), int), {"method": "nearest", "fill_value": np.nan}, "`fill_value`"),
    ],
)
def test_invalid_input_is_rejected(image, options, expected):
    with pytest.raises(InputError, match=expected):
        resample_image(image, Grid((2, 2, 2), np.eye(4)), SOURCE, **options)


def test_geometry_and_shape_models_do_not_import_numba():
    code = (
        "import sys, bayesimg.geometry.resampling; "
        "from bayesimg import run_shape_fit, run_shape_train; print('numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
