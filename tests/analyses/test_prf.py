import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from bayesimg.analyses.prf import Settings, build_field_model, prf
from bayesimg.engine.timeseries.importance_sampling import fit_series_model
from bayesimg.engine.timeseries.nuisance import AR_COEFFICIENT_GRID, NuisanceModel
from bayesimg.errors import InputError
from bayesimg.models.receptive_fields import POSITION_SD, SIZE_PRIOR
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.bold import (
    add_baseline_and_noise,
    compute_prf_signals,
    make_sweeping_bar_apertures,
    simulate_prf_signals,
)

MOVIE = make_sweeping_bar_apertures(32, 12, 4)
SETTINGS = Settings(1.5, 20)
RECTANGULAR_MOVIE = MOVIE[:, :, 3:22]
MODEL = build_field_model(RECTANGULAR_MOVIE, SETTINGS)


def compute_coverage(result, truth, name):
    return np.mean(np.abs(result.mean(name) - truth[name]) < 1.96 * result.sd(name))


def subtract_surround(rng, simulated, movie):
    x, y, size, height = simulated.truth.values()
    surround = compute_prf_signals(movie, 20, 1.5, x, y, size * rng.uniform(2, 3, len(x)))
    return simulated.signal - height * rng.uniform(0.5, 1, len(x)) * surround


@given(st.floats(-10, 10), st.floats(-6, 6), st.floats(0.45, 15))
def test_pyramid_matches_sum_over_pixels(x, y, size):
    position = np.array([x, y]) / POSITION_SD / MODEL.extent
    point = np.r_[position, np.log(size / 20 / SIZE_PRIOR[0]) / SIZE_PRIOR[1]]
    expected = compute_prf_signals(RECTANGULAR_MOVIE, 20, 1.5, *np.array([[x], [y], [size]]))[:, 0]
    actual = MODEL.predict_signal(point[None, None], None)[0, 0]
    assert actual == pytest.approx(expected, abs=0.01 * float(expected.max()) + 1e-4)


@pytest.mark.parametrize("scale", [1e-50, 1e60])
def test_signal_is_invariant_to_movie_scale(scale):
    scaled, point = (
        build_field_model(scale * RECTANGULAR_MOVIE.astype(float), SETTINGS),
        np.zeros((1, 1, 3)),
    )
    assert scaled.predict_signal(point, None) == pytest.approx(MODEL.predict_signal(point, None))


def test_upsampled_movie_gives_same_signal():
    fine = build_field_model(7 * RECTANGULAR_MOVIE.repeat(9, axis=1).repeat(9, axis=2), SETTINGS)
    point = np.array([[[0.4, -0.3, 0.5]]])
    expected = MODEL.predict_signal(point, None)
    assert fine.predict_signal(point, None) == pytest.approx(
        expected, abs=0.01 * float(expected.max())
    )


def test_stimulus_only_in_last_frame_is_rejected(rng):
    movie = np.zeros_like(MOVIE)
    movie[-1] = MOVIE[12]
    with pytest.raises(InputError, match="before their last frame"):
        prf(rng.normal(size=(2, len(movie))), movie, SETTINGS)


class GaussianBumpModel:
    """A series model of two parameters, small enough to integrate on a grid."""

    parameter_count, has_free_amplitude = 2, True

    def predict_signal(self, points, inputs):
        offsets = np.arange(100) - 50 - 10 * points[..., :1]
        return np.exp(-((offsets / (3 * np.exp(0.3 * points[..., 1:]))) ** 2)).astype(np.float32)

    def compute_quantities(self, points, heights, inputs):
        return points.copy()


@pytest.mark.parametrize("height", [-2.0, 0.0, 2.0, 12.0])
def test_sampler_matches_quadrature(height, rng):
    model, nuisance_model = GaussianBumpModel(), NuisanceModel(np.empty((100, 0)))
    series = height * model.predict_signal(np.array([0.7, 0.4]), None) + rng.normal(size=100)
    result = fit_series_model(
        model, series[:, None], nuisance_model, Runner(1), draws_per_iteration=256
    )

    grid = np.stack(np.meshgrid(np.arange(-4, 4, 0.01), np.arange(-4, 4, 0.1)), -1).reshape(-1, 2)
    ar_index = np.flatnonzero(result.ar_coefficient[0] == AR_COEFFICIENT_GRID)
    rows = nuisance_model.whiten_and_residualise(
        np.vstack([series, model.predict_signal(grid, None)])[None], ar_index
    )[0]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    correlation, half_dof = rows[1:] @ rows[0], 99 / 2 - 1
    unexplained = 1 - correlation**2
    log_weights = (
        special.betaln(half_dof, 1) - special.betaln(half_dof, 0.5) - half_dof * np.log(unexplained)
    )
    log_weights += np.log(2) + stats.t.logcdf(
        correlation * np.sqrt(2 * half_dof / unexplained), 2 * half_dof
    )
    log_weights += stats.norm.logpdf(grid).sum(axis=1) + np.log(0.001)
    weights = special.softmax(log_weights)
    mean = weights @ grid
    sd = np.sqrt(weights @ (grid - mean) ** 2)
    assert (np.abs(result.mean[0] - mean) < 0.2 * sd).all()
    assert np.sqrt(result.variance[0]) == pytest.approx(sd, rel=0.15)
    null = nuisance_model.compute_log_evidence(
        nuisance_model.compute_sums_of_squares(nuisance_model.remove_regressors(series[None]))
    )
    difference = result.log_evidence[0] - null[0, ar_index[0]] - special.logsumexp(log_weights)
    # The difference is the sum over the AR grid, of which one point holds about a quarter.
    assert difference == pytest.approx(np.log(np.sqrt(2 * np.pi / 99) / 0.07), abs=0.3)


def test_overflow_in_posterior_tail_does_not_fail_voxel(rng):
    class OverflowingModel(GaussianBumpModel):
        def predict_signal(self, points, inputs):
            return super().predict_signal(points, inputs) * (points[..., :1] <= 0.75)

        def compute_quantities(self, points, heights, inputs):
            return np.where(points[..., :1] > 0.75, np.inf, points)

    model = OverflowingModel()
    series = 12 * model.predict_signal(np.array([0.7, 0.4]), None)[:, None] + rng.normal(
        size=(100, 20)
    )
    result = fit_series_model(model, series, NuisanceModel(np.empty((100, 0))), Runner(1))
    assert result.mean[:, 0] == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize(("model", "fit_hrf"), [("gaussian", False), ("mexican-hat", True)])
def test_intervals_cover_truth_and_evidence_selects_shape(model, fit_hrf, rng):
    simulated = simulate_prf_signals(rng, MOVIE, 20, 1.5, np.full(300, 150.0))
    signal = simulated.signal if model == "gaussian" else subtract_surround(rng, simulated, MOVIE)
    result = prf(
        add_baseline_and_noise(rng, signal, 10).T, MOVIE, Settings(1.5, 20, model, fit_hrf)
    )
    x, y = simulated.truth["x"], simulated.truth["y"]
    truth = simulated.truth | {
        "eccentricity": np.hypot(x, y),
        "polar_angle": np.degrees(np.arctan2(y, x)),
    }
    for name in ("x", "y", "size", "eccentricity", "polar_angle"):
        assert 0.9 <= compute_coverage(result, truth, name) < 0.99, name
    assert np.mean((result.get_map("log_bayes_factor_surround") > 0) == (model != "gaussian")) > 0.9


def test_tones_give_one_dimensional_fields(rng):
    order = np.concatenate([rng.permutation(36) for _ in range(4)])
    tones = (order[:, None] == np.arange(30))[..., None]
    simulated = simulate_prf_signals(rng, tones, 20, 1.5, np.full(300, 50.0))
    result = prf(add_baseline_and_noise(rng, simulated.signal, 10).T, tones[..., 0], SETTINGS)
    assert list(result.estimates) == ["x", "size", "height"]
    assert all(
        0.9 < compute_coverage(result, simulated.truth, name) < 0.98 for name in result.estimates
    )


def test_noise_and_suppression_give_no_field(rng):
    signal = compute_prf_signals(MOVIE, 20, 1.5, *np.array([[0.0], [0.0], [15.0]]))
    scales = np.repeat([0, -30 / signal.max()], [300, 20])
    result = prf(add_baseline_and_noise(rng, signal * scales, 10).T, MOVIE, SETTINGS)
    assert np.mean(result.get_map("log_bayes_factor")[:300] > 3) < 0.02
    assert result.get_map("log_bayes_factor")[300:].max() < 3
    assert np.median(result.sd("x")) > 4


def test_shared_and_voxelwise_hrfs_recover_late_peak(rng):
    simulated = simulate_prf_signals(rng, MOVIE, 20, 1.5, np.full(20, 100.0))
    data = add_baseline_and_noise(rng, np.roll(simulated.signal, 1, axis=0), 10).T
    shared, free = (prf(data, MOVIE, Settings(1.5, 20, fit_hrf=fit)) for fit in (False, True))
    assert np.median(free.mean("time_to_peak")) == pytest.approx(6.5, abs=0.3)
    assert shared.model.fixed_time_to_peak == pytest.approx(6.5, abs=0.3)
    # The canonical HRF would nearly double the sizes.
    assert np.median(shared.mean("size") / simulated.truth["size"]) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("height", [-40.0, 0.0, 15.0, 150.0])
def test_surround_bayes_factor_is_independent_of_fitted_shape(height, rng):
    simulated = simulate_prf_signals(rng, MOVIE, 20, 1.5, np.full(60, height))
    data = add_baseline_and_noise(rng, simulated.signal, 10).T
    gaussian_fit, surround_fit = (
        prf(data, MOVIE, Settings(1.5, 20, shape)) for shape in ("gaussian", "mexican-hat")
    )
    first, second = (
        result.get_map("log_bayes_factor_surround") for result in (gaussian_fit, surround_fit)
    )
    difference = (first - second) / (1 + 0.1 * np.abs(second))
    assert abs(np.median(difference)) < 0.2
    assert np.quantile(np.abs(difference), 0.9) < 0.7
