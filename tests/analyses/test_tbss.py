"""The skeleton and the projection on phantoms with known ridges, and the checks of subjects."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bayesimg.analyses.tbss.outliers import find_coverage_outliers, find_registration_outliers
from bayesimg.analyses.tbss.skeleton import Projector, compute_distance_map, find_ridges
from bayesimg.analyses.tbss.subjects import prepare_subject, validate_fa
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid

GRID = Grid((24, 24, 24), np.diag([-1.0, 1, 1, 1]))
X, Y, Z = np.indices(GRID.shape)
INTERIOR = (slice(3, -3),) * 3


def render_tract(distances, peak=0.5):
    return (0.1 + peak * np.exp(-(distances**2) / 8)).astype(np.float32)


def project_volume(mean, volume, grid=GRID, tubular_mask=None):
    ridges = find_ridges(mean, grid)
    skeleton = ridges.values > 0.3
    distances = compute_distance_map(skeleton, mean > 0, grid)
    projector = Projector(skeleton, ridges.normals, distances, grid, tubular_mask)
    result = np.zeros(grid.size, np.float32)
    result[projector.voxels] = volume.ravel(order="F")[projector.find_sources(volume)]
    return result.reshape(grid.shape, order="F")


@given(st.tuples(*[st.floats(-1, 1)] * 3).filter(lambda normal: np.linalg.norm(normal) > 0.3))
def test_skeleton_of_a_sheet_is_central_and_has_no_gap(normal):
    normal = np.divide(normal, np.linalg.norm(normal))
    distances = np.tensordot(normal, np.array([X, Y, Z]) - 11.7, 1)
    skeleton = (find_ridges(render_tract(distances), GRID).values > 0.2)[INTERIOR]
    assert np.abs(distances[INTERIOR][skeleton]).max() < 0.87  # half a voxel's diagonal
    assert skeleton[np.abs(distances[INTERIOR]) < 0.4].all()


def test_slope_at_the_mask_edge_is_not_a_ridge():
    assert not find_ridges(np.float32(0.02 * X * (X < 18)), GRID).values[INTERIOR].any()


def test_projection_finds_a_shifted_tract_but_not_its_neighbour():
    mean = np.maximum(render_tract(X - 6), render_tract(X - 17))
    subject = np.maximum(render_tract(X - 7, 0.3), render_tract(X - 15, 0.8))
    projected = project_volume(mean, subject)
    np.testing.assert_allclose(projected[[6, 17], 12, 12], [0.4, 0.9], rtol=1e-6)


def test_axial_search_finds_a_tube_in_any_direction():
    mean, subject = (render_tract(np.hypot(X - x, Y - y)) for x, y in ((12, 12), (14, 13)))
    assert project_volume(mean, subject)[12, 12, 12] < 0.58
    assert project_volume(mean, subject, tubular_mask=X >= 0)[12, 12, 12] == pytest.approx(0.6)


def test_projection_is_independent_of_the_storage_order(rng):
    mean = render_tract(np.hypot(X - 9, Y - 13) - 6).round(2)  # rounded, to create ties
    subject = mean + np.float32(rng.uniform(0, 0.1, GRID.shape))
    flipped = project_volume(mean[::-1], subject[::-1], Grid(GRID.shape, np.eye(4)))
    assert flipped.any()
    np.testing.assert_array_equal(flipped[::-1], project_volume(mean, subject))


def test_preparation_fills_failed_fits_and_erodes_the_edge():
    values = np.pad(np.full((18, 18, 18), 0.4, np.float32), 3)
    values[10, 10, 10], values[14, 14, 14], values[6, 6, 6] = np.nan, 0, 1.2
    expected = np.pad(np.full((16, 16, 16), 0.4), 4)
    expected[6, 6, 6] = 1
    np.testing.assert_allclose(prepare_subject(values, GRID, "FA").fa, expected, rtol=1e-5)


@pytest.mark.parametrize(
    "convert",
    [lambda fa: fa / 300, lambda fa: fa * 1000, lambda fa: fa - 0.2, np.ceil, lambda fa: 1 - fa],
    ids=["diffusivity", "integers", "signed", "mask", "T1"],
)
def test_other_maps_are_rejected(rng, convert):
    fa = rng.beta(2, 5, GRID.shape)
    validate_fa(fa, GRID, "the map")
    with pytest.raises(InputError, match="the map: expected an FA map"):
        validate_fa(convert(fa), GRID, "the map")


def test_outliers_are_rare_in_a_uniform_study(rng):
    correlations = np.append(rng.normal(0.85, 0.015, 500), 0.6)
    assert np.flatnonzero(find_registration_outliers(correlations)).tolist() == [500]
    assert find_coverage_outliers(np.array([0.99, 0.9, 0.7, 1, 0.97])).nonzero()[0].tolist() == [2]
