import numpy as np
import pytest
from helpers import compute_coverage
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from bayesimg.analyses.distortion.correction import Distorter, Unwarper, compute_modulation
from bayesimg.analyses.distortion.encoding import PhaseEncoding, Readout
from bayesimg.analyses.distortion.estimation import estimate_field
from bayesimg.analyses.distortion.extension import extend_field
from bayesimg.analyses.distortion.field_system import FieldSystem, Laplacian
from bayesimg.analyses.distortion.filters import despike_field
from bayesimg.analyses.distortion.pair_model import CorrectedScans, compute_cumulative_spline
from bayesimg.analyses.distortion.restoration import restore_series
from bayesimg.errors import InputError
from bayesimg.geometry.affine_parameters import (
    build_affine,
    build_generators,
    compute_point_moments,
    compute_rms_displacement,
)
from bayesimg.geometry.fsl_rigid import build_rigid_matrix, decompose_rigid_matrices
from bayesimg.geometry.grid import Grid
from bayesimg.simulation.distortion import render_truth, simulate_scan
from bayesimg.simulation.head import create_head_grid, simulate_head

AXES, SEEDS = st.integers(0, 2), st.integers(0, 2**16)


def draw_smooth_volume(rng, shape, sd=1.0):
    volume = ndimage.gaussian_filter(rng.normal(size=shape), 1.5)
    return np.asfortranarray(sd * volume / volume.std(), np.float32)


def create_readouts(*directions):
    return [Readout(PhaseEncoding(axis, sign), 0.05) for axis, sign in directions]


@given(AXES, SEEDS, st.sampled_from([("linear", 1), ("cubic", 3)]), st.booleans())
def test_unwarping_matches_scipy(axis, seed, method_and_order, has_moved):
    rng, shape, (method, order) = np.random.default_rng(seed), (14, 15, 16), method_and_order
    volume, shifts = draw_smooth_volume(rng, shape), draw_smooth_volume(rng, shape, 1.5)
    motion = build_affine(rng.normal(0, 0.05, 6), build_generators(6, np.full(3, 7)))
    positions = np.indices(shape, float)
    if has_moved:
        positions = (positions.T @ motion[:3, :3].T + motion[:3, 3]).T
    positions[axis] += shifts
    is_inside = np.all((positions.T > -0.5) & (np.array(shape) - 0.5 > positions.T), axis=-1).T
    expected = ndimage.map_coordinates(volume, positions, order=order, mode="reflect") * is_inside
    grid, motion = Grid(shape, np.eye(4)), motion if has_moved else None
    unwarper = Unwarper(shifts, axis, grid, motion, modulate=False, method=method)
    np.testing.assert_allclose(unwarper.correct_volume(volume), expected, atol=1e-4)


@given(AXES, SEEDS)
def test_distortion_conserves_signal_even_where_it_folds(axis, seed):
    rng = np.random.default_rng(seed)
    volume = np.pad(rng.random((4, 4, 4), np.float32), 6)
    distorted = Distorter(rng.uniform(-3, 3, volume.shape), axis).distort_volume(volume)
    np.testing.assert_allclose(distorted.sum(axis), volume.sum(axis), atol=1e-3)


def test_modulation_is_the_jacobian_and_divides_a_fold():
    index = np.arange(60.0)[:, None, None]
    np.testing.assert_allclose(compute_modulation(0.3 * (index - 30), 0)[10:50], 1.3, rtol=1e-4)
    # Voxels 20 to 30 are mirrored onto 10 to 20, where 30 to 40 arrive too.
    folded = -2 * np.clip(index - 20, 0, 10)
    np.testing.assert_allclose(compute_modulation(folded, 0)[[15, 25, 35]], 1 / 3, rtol=1e-4)


@pytest.mark.parametrize("axis", range(3))
def test_restoration_recovers_detail_that_one_scan_has_lost(axis):
    # Closed form: with y' = c + a (y - c), the distorted image is m(y) / a.
    def compute_profile(position):
        return np.exp(-((position / 7) ** 4)) * (2 + np.cos(1.2 * position))

    shape = np.roll((48, 2, 3), axis)
    position = np.indices(shape)[axis] - 23.5
    fine = position[..., None] + np.linspace(-0.45, 0.45, 10)
    scans = [(compute_profile(fine / a) / a).mean(-1, np.float32)[..., None] for a in (1.7, 0.3)]
    expected, grid = compute_profile(fine).mean(-1), Grid(tuple(shape), np.eye(4))
    readouts = create_readouts((axis, 1), (axis, -1))
    restored = restore_series(scans, readouts, [None] * 2, 14 * position, grid, 1)[..., 0]
    single = Unwarper(-0.7 * position, axis, grid).correct_volume(scans[1][..., 0])
    assert np.abs(restored - expected).max() < 0.1 < 0.8 < np.abs(single - expected).max()


@given(st.tuples(*[st.integers(1, 20)] * 3), SEEDS, st.floats(0, 0.5))
def test_extension_keeps_the_measured_values_and_their_range(shape, seed, density):
    rng = np.random.default_rng(seed)
    field, mask = rng.uniform(10, 20, shape).astype(np.float32), rng.random(shape) < density**3
    mask.flat[-1] = True
    extended = extend_field(np.where(mask, field, np.nan), mask, tuple(rng.uniform(1, 4, 3)))
    np.testing.assert_array_equal(extended[mask], field[mask])
    assert field[mask].min() - 1e-3 < extended.min() and extended.max() < field[mask].max() + 1e-3


def test_median_filter_matches_scipy(rng):
    field, inner = rng.random((6, 7, 8), np.float32), (slice(1, -1),) * 3
    filtered = despike_field(field, np.ones(field.shape, bool), 0)
    np.testing.assert_array_equal(filtered[inner], ndimage.median_filter(field, 3)[inner])


@given(st.lists(st.floats(-1, 1), min_size=6, max_size=6))
def test_rigid_parameters_survive_a_round_trip(parameters):
    matrix = build_rigid_matrix(np.array(parameters), centre := np.array([90.0, 100, 60]))
    np.testing.assert_allclose(decompose_rigid_matrices(matrix, centre), parameters, atol=1e-9)


@pytest.mark.parametrize("axis", range(3))
def test_gauss_newton_step_matches_a_dense_finite_difference_solution(rng, axis):
    shape, rates = tuple(np.roll((9, 3, 4), axis)), (0.05, -0.05, -0.03)
    grid, size = Grid(shape, np.diag([2.0, 3, 2.5, 1])), 108
    splines = [compute_cumulative_spline(4 + draw_smooth_volume(rng, shape), axis) for _ in rates]
    field = draw_smooth_volume(rng, shape, 2)
    weights, prior_weights = np.exp([draw_smooth_volume(rng, shape, 0.5) for _ in range(2)])
    weights, prior_weights = np.asfortranarray(50 * weights), np.asfortranarray(prior_weights)
    impulses = [column.reshape(shape, order="F") for column in np.eye(size, dtype=np.float32)]

    def compute_residuals(values):
        return np.ravel([r.T for r in CorrectedScans(splines, rates, axis, values).residuals])

    def compute_laplacian(values):
        widths = ([(int(a == b),) * 2 for b in range(3)] for a in range(3))
        terms = (np.pad(np.diff(values, 2, a), w) for a, w in enumerate(widths))
        return sum(term / step**2 for term, step in zip(terms, grid.spacing, strict=True)).ravel(
            "F"
        )

    jacobian = np.transpose(
        [(compute_residuals(field + e) - compute_residuals(field - e)) / 2 for e in impulses]
    )
    laplacian = np.transpose([compute_laplacian(impulse) for impulse in impulses])
    scans = CorrectedScans(splines, rates, axis, field)
    system = FieldSystem(grid, Laplacian(grid), prior_weights, [scans.compute_precision(weights)])
    weighted = jacobian.T * np.tile(weights.ravel("F"), 3)
    precision = weighted @ jacobian + laplacian.T * prior_weights.ravel("F") @ laplacian
    gradient = scans.apply_jacobian_transpose([weights * r for r in scans.residuals]).ravel("F")
    np.testing.assert_allclose(gradient, weighted @ compute_residuals(field), atol=0.02)
    step = system.solve(gradient.reshape(shape, order="F"), 1e-5, 500).ravel("F")
    assert np.linalg.norm(precision @ step - gradient) < 0.01 * np.linalg.norm(gradient)


@pytest.mark.parametrize(
    "directions", [[(1, -1), (1, 1)], [(2, 1), (2, 1), (2, -1)], [(0, 1), (1, 1), (0, -1), (1, -1)]]
)
def test_field_motion_and_sd_are_recovered(rng, directions):
    head, grid, readouts = simulate_head(rng), create_head_grid(5), create_readouts(*directions)
    image, truth, mask = render_truth(head, grid)
    points = grid.get_voxel_centres()
    parameters = np.array([0.03, -0.02, 0.03, 2, -2, 1.5])
    parameters[3 + directions[0][0]] = 0  # it would be a constant field
    centroid = np.average(points.reshape(-1, 3), 0, image.ravel())
    motion = build_affine(parameters, build_generators(6, centroid))
    scans = [simulate_scan(rng, head, grid, readout, None, 40) for readout in readouts[:-1]]
    scans.append(1.2 * simulate_scan(rng, head, grid, readouts[-1], motion, 40))
    estimate = estimate_field(np.stack(scans, -1), grid, readouts, jobs=1)
    offset = np.median((estimate.field - truth)[mask])
    field = estimate.field[mask] - offset
    assert abs(offset) < 0.6 and np.abs(field - truth[mask]).mean() < 0.7 < 8 < truth[mask].std()
    assert 0.85 < compute_coverage(field, estimate.sd[mask], truth[mask]) < 0.99
    moments = compute_point_moments(points[mask])
    assert compute_rms_displacement(estimate.motions[-1], motion, moments) < 0.4


def test_single_slice_is_fitted_and_misdescribed_scans_are_rejected(rng):
    head, readouts = simulate_head(rng), create_readouts((1, 1), (1, -1))
    affine = np.array([[4.0, 0, 0, -88], [0, 4, 0, -104], [0, 0, 4, -14], [0, 0, 0, 1]])
    grid = Grid((45, 53, 1), affine)
    _, truth, mask = render_truth(head, grid)
    first, second, repeat = (simulate_scan(rng, head, grid, readouts[i]) for i in (0, 1, 0))
    estimate = estimate_field(np.stack([first, second], -1), grid, readouts, jobs=1)
    assert np.std((estimate.field - truth)[mask]) < 0.2 * truth[mask].std()
    for scans, stated, phrase in (
        ((first, second), create_readouts((1, 1), (0, -1)), "found only y, x"),
        ((first, second), create_readouts((0, 1), (0, -1)), "differ by shifts along y"),
        ((first, repeat), readouts, "the same phase-encoding direction"),
        ((first, second / 3), readouts, "one contrast"),
    ):
        with pytest.raises(InputError, match=phrase):
            estimate_field(np.stack(scans, -1), grid, stated, jobs=1)
