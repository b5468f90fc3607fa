import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from bayesimg.geometry import affine_parameters as affine
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.pyramid import downsample_image

CENTRE = np.array([4.0, -7.0, 2.0])


@pytest.mark.parametrize("dof", affine.DEGREES_OF_FREEDOM)
def test_derivatives_match_differences_and_small_steps_match_the_exponential(dof):
    generators = affine.build_generators(dof, CENTRE)
    parameters = np.random.default_rng(0).normal(0, 0.2, dof)
    upper, lower = (
        affine.build_affine(parameters + s * np.eye(dof), generators) for s in (1e-5, -1e-5)
    )
    actual = affine.differentiate_affine(parameters, generators)
    np.testing.assert_allclose(actual, (upper - lower) / 2e-5, atol=1e-7)
    expected = linalg.expm(np.tensordot(parameters / 100, generators, 1))
    np.testing.assert_allclose(
        affine.build_affine(parameters / 100, generators), expected, atol=1e-6
    )


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.floats(-5, 5), min_size=6, max_size=6))
def test_six_parameters_are_rigid_and_invert_by_negation(parameters):
    generators = affine.build_generators(6, CENTRE)
    matrix, inverse = affine.build_affine([parameters, np.negative(parameters)], generators)
    np.testing.assert_allclose(matrix[:3, :3] @ matrix[:3, :3].T, np.eye(3), atol=1e-10)
    np.testing.assert_allclose(matrix @ inverse, np.eye(4), atol=1e-9)


def test_expected_error_matches_displaced_points():
    rng, generators = np.random.default_rng(0), affine.build_generators(12, CENTRE)
    points, factor = rng.normal(10, 40, (50, 3)), rng.normal(0, 1e-3, (12, 12))
    matrices = affine.build_affine(rng.standard_normal((2000, 12)) @ factor, generators)
    moved = points @ matrices[:, :3, :3].mT + matrices[:, None, :3, 3]
    expected = np.sqrt(np.sum((moved - points) ** 2, axis=2).mean(axis=1))
    moments = affine.compute_point_moments(points)
    np.testing.assert_allclose(
        affine.compute_rms_displacement(matrices, np.eye(4), moments), expected
    )
    actual = affine.compute_expected_error(factor.T @ factor, generators, moments)
    assert actual == pytest.approx(np.sqrt(np.mean(expected**2)), rel=0.03)


@pytest.mark.parametrize("spacing", [1.0, 2.6, 4.0])
def test_downsampling_keeps_positions_and_adds_the_requested_variance(spacing):
    grid = Grid((48, 40, 32), np.diag([-1.0, 1.5, 2.0, 1.0]))
    points = grid.get_voxel_centres()
    actual, coarse = downsample_image(np.concatenate([points, points**2], 3), grid, spacing, 3.0)
    centre = tuple(np.array(coarse.shape) // 2)
    position = coarse.get_voxel_centres()[centre]
    np.testing.assert_allclose(actual[centre][:3], position, atol=1e-3)
    np.testing.assert_allclose(actual[centre][3:] - position**2, 9.0, rtol=0.05)
    np.testing.assert_allclose(coarse.centre, grid.centre)
