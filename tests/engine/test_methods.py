"""Each method against closed forms and quadrature, and on data drawn from the prior."""

import pickle
from math import exp

import cloudpickle
import numpy as np
import pytest
from helpers import compute_buxton_signal, compute_coverage
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

from bayesimg.analyses.fit import Options, Status, VoxelNoiseModel, fit
from bayesimg.engine.methods import integration
from bayesimg.engine.methods.inference import VoxelBlockFactory
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.models import Model, Parameter, PerVolume, Term, amplitude
from bayesimg.models.aslrest import AslComponents, AslPhysiology, AslTiming, build_aslrest_model
from bayesimg.models.exponentials import build_exponential_model, compute_decay_signal
from bayesimg.models.linear import build_linear_model, build_polynomial_model

METHODS = ["vb", "laplace", "grid", "importance"]
EXACT_METHODS = ["grid", "importance"]
TIMES = np.repeat(np.linspace(1.65, 2.9, 6), 4)


def build_asl_model(**components):
    timing = AslTiming(TIMES, np.full(len(TIMES), 1.4), continuous=True)
    return build_aslrest_model(timing, AslPhysiology(arrival=1.3), AslComponents(**components))


def build_line_model(design, sd):
    model = build_linear_model(design, ["a", "b"])
    for name in "ab":
        model = model.with_prior(name, mean=1.0, sd=sd, relative=False)
    return model


@pytest.fixture
def design():
    return np.column_stack([np.ones(12), np.repeat(np.arange(6.0), 2)])


@pytest.mark.parametrize("method", METHODS)
def test_regression_with_vague_priors_is_students_t(method, design, rng):
    data = rng.normal(design @ [3, -1], 2, (40, 12))
    result = fit(data, build_linear_model(design), Options(method))
    estimates, squares = np.linalg.lstsq(design, data.T)[:2]
    covariance = np.linalg.inv(design.T @ design)[..., None] * squares / (10 - 2)
    np.testing.assert_allclose(result.posterior.mean, estimates, atol=1e-4)
    np.testing.assert_allclose(result.posterior.fitted_covariance, covariance, rtol=1e-4)
    np.testing.assert_allclose(result.posterior.noise_precision, 10 / squares, rtol=1e-4)
    np.testing.assert_allclose(
        result.posterior.noise_precision_variance, 20 / squares**2, rtol=1e-3
    )


@pytest.mark.parametrize("method", METHODS)
def test_known_noise_gives_the_conjugate_posterior_and_evidence(method, design, rng):
    weights = rng.uniform(0.3, 2, 12)
    data = rng.normal(design @ [2, 0.5], 2 / np.sqrt(weights), (10, 12))
    noise = VoxelNoiseModel(sd=2.0, dof=1e7, weights=weights)
    posterior = fit(data, build_line_model(design, 0.7), Options(method, noise)).posterior
    covariance = np.linalg.inv(design.T * weights @ design / 4 + np.eye(2) / 0.49)
    marginal = stats.multivariate_normal(
        design.sum(axis=1), 0.49 * design @ design.T + np.diag(4 / weights)
    )
    np.testing.assert_allclose(
        posterior.mean, covariance @ (design.T * weights @ data.T / 4 + 1 / 0.49), atol=1e-5
    )
    np.testing.assert_allclose(posterior.fitted_covariance[..., 0], covariance, rtol=1e-4)
    np.testing.assert_allclose(posterior.log_evidence, marginal.logpdf(data), atol=1e-3)


def test_unknown_noise_under_a_tight_prior_matches_quadrature(design, rng):
    data = rng.normal(design @ [2, 0.5], 2)
    options = {method: Options(method, VoxelNoiseModel(sd=1.5, dof=3)) for method in ("grid", "vb")}
    posterior, bound = (
        fit([data], build_line_model(design, 0.3), o).posterior for o in options.values()
    )

    def compute_integrand(precision):
        covariance = 0.09 * design @ design.T + np.eye(12) / precision
        density = stats.multivariate_normal.pdf(data, design.sum(axis=1), covariance)
        slope = 1 + 0.09 * design[:, 1] @ np.linalg.solve(covariance, data - design.sum(axis=1))
        return (
            1e12
            * density
            * stats.gamma.pdf(precision, 1.5, scale=1 / 3.375)
            * np.array([1, slope, precision])
        )

    total, slope, precision = integrate.quad_vec(compute_integrand, 1e-3, 5)[0]
    assert posterior.log_evidence[0] == pytest.approx(np.log(total / 1e12), abs=1e-4)
    assert (posterior.mean[1, 0], posterior.noise_precision[0]) == pytest.approx(
        (slope / total, precision / total), rel=1e-4
    )
    assert 0 < posterior.log_evidence[0] - bound.log_evidence[0] < 0.2


def test_free_energy_matches_explicit_lower_bound(design, rng):
    data, (shape, rate) = rng.normal(design @ [2, 0.5], 2), (1.5, 3.375)
    posterior = fit(
        [data], build_line_model(design, 0.7), Options("vb", VoxelNoiseModel(sd=1.5, dof=3))
    ).posterior
    noise = stats.gamma(shape + 6, scale=1 / (shape + 6))
    for _ in range(200):
        covariance = np.linalg.inv(noise.mean() * design.T @ design + np.eye(2) / 0.49)
        mean = covariance @ (noise.mean() * design.T @ data + 1 / 0.49)
        squares = np.sum((data - design @ mean) ** 2) + np.trace(covariance @ design.T @ design)
        noise = stats.gamma(shape + 6, scale=1 / (rate + squares / 2))
    bound = 6 * noise.expect(lambda x: np.log(x / (2 * np.pi))) - noise.mean() * squares / 2
    bound += noise.expect(lambda x: stats.gamma.logpdf(x, shape, scale=1 / rate)) + noise.entropy()
    bound += stats.norm.logpdf(mean, 1, 0.7).sum() - np.trace(covariance) / 0.98
    bound += stats.multivariate_normal(mean, covariance).entropy()
    assert posterior.log_evidence[0] == pytest.approx(bound, abs=1e-3)


def compute_asl_log_posterior(data, flow, arrival, flow_sd):
    squares = np.sum(
        (data - flow[..., None] * compute_buxton_signal(TIMES, arrival[..., None], 1.4)) ** 2,
        axis=-1,
    )
    # A gamma prior on the noise precision, of shape 2 and rate 200, integrates to this.
    likelihood = (
        special.gammaln(14)
        + 2 * np.log(200)
        - 14 * np.log(200 + squares / 2)
        - 12 * np.log(2 * np.pi)
    )
    return likelihood + stats.norm.logpdf(flow, 0, flow_sd) + stats.norm.logpdf(arrival, 1.3, 0.316)


@pytest.mark.parametrize("method", EXACT_METHODS)
@pytest.mark.parametrize(("flow", "arrival"), [(60, 1.0), (15, 1.4), (60, 1.9)])
def test_kinetic_posterior_matches_a_dense_grid(method, flow, arrival, rng):
    data = rng.normal(flow * compute_buxton_signal(TIMES, arrival, 1.4), 10)
    result = fit([data], build_asl_model(), Options(method, VoxelNoiseModel(sd=10, dof=4)))
    flows, arrivals = np.meshgrid(np.arange(-100, 400, 0.5), np.arange(-0.6, 3.2, 0.005))
    density = np.exp(compute_asl_log_posterior(data, flows, arrivals, result.model["ftiss"].sd))
    for name, values in (("ftiss", flows), ("delttiss", arrivals)):
        mean = np.average(values, weights=density)
        sd = np.sqrt(np.average((values - mean) ** 2, weights=density))
        assert result.mean(name)[0] == pytest.approx(mean, abs=0.04 * sd)
        assert result.sd(name)[0] == pytest.approx(sd, rel=0.04)
    assert result.get_log_evidence_map()[0] == pytest.approx(
        np.log(density.sum() * 0.0025), abs=0.02
    )


def test_laplace_mode_matches_scipy(rng):
    data = rng.normal(60 * compute_buxton_signal(TIMES, 1.1, 1.4), 8, (8, len(TIMES)))
    result = fit(data, build_asl_model(), Options("laplace", VoxelNoiseModel(sd=10, dof=4)))
    for series, mode in zip(data, result.posterior.mean.T, strict=True):

        def compute_loss(x, series=series):
            return -compute_asl_log_posterior(series, x[:1], x[1:], result.model["ftiss"].sd)[0]

        assert (
            compute_loss(mode)
            < optimize.minimize(compute_loss, np.add(mode, [3, 0.05]), method="Nelder-Mead").fun
            + 0.01
        )


def test_three_dimensional_grid_matches_importance_sampling(rng):
    times = np.linspace(0, 3, 30)
    model = build_exponential_model(times, 2).with_prior("r1", sd=0.3).with_prior("r2", sd=0.3)
    data = rng.normal(5 * np.exp(-0.8 * times) + 5 * np.exp(-4 * times), 0.2, (6, 30))
    grid, sampled = (
        fit(
            data, model, Options(method, VoxelNoiseModel(autoregressive=True), points=points)
        ).posterior
        for method, points in (("grid", None), ("importance", 20_000))
    )
    np.testing.assert_allclose(grid.log_evidence, sampled.log_evidence, atol=0.05)
    assert np.all(np.abs(grid.mean - sampled.mean) < 0.06 * np.sqrt(grid.variance))
    np.testing.assert_allclose(grid.variance, sampled.variance, rtol=0.15)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("autoregressive", [False, True])
def test_intervals_cover_data_drawn_from_the_prior(method, autoregressive, rng):
    voxel_count, times = 2500, np.linspace(0, 2, 40)
    parameters = [
        Parameter("scale", 10, 2, linear=True),
        Parameter("rate", 1.0, 0.3, transform="log"),
    ]
    model = Model(
        parameters,
        [Term(compute_decay_signal, {"time": PerVolume(times), "rate": "rate"}, "scale")],
    )
    truth = {"scale": rng.normal(10, 2, voxel_count), "rate": rng.lognormal(0, 0.3, voxel_count)}
    noise = rng.normal(size=(voxel_count, 40)) / np.sqrt(rng.gamma(3, 1 / 0.75, (voxel_count, 1)))
    if autoregressive:
        truth["noise_ar1"] = rng.normal(0, 0.5, voxel_count)
        for t in range(1, 40):
            noise[:, t] += truth["noise_ar1"] * noise[:, t - 1]
    data = truth["scale"][:, None] * np.exp(-truth["rate"][:, None] * times) + noise
    result = fit(data, model, Options(method, VoxelNoiseModel(autoregressive, sd=0.5, dof=6)))
    for name, values in truth.items():
        min_coverage = 0.935 if method in EXACT_METHODS or not autoregressive else 0.91
        assert (
            min_coverage < compute_coverage(result.mean(name), result.sd(name), values) < 0.965
        ), name


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_exact_methods_cover_the_kinetic_model_despite_its_kinks(method, rng):
    flow, arrival = rng.normal(50, 15, 3000), rng.normal(1.3, 0.316, 3000)
    data = rng.normal(flow[:, None] * compute_buxton_signal(TIMES, arrival[:, None], 1.4), 15)
    result = fit(
        data, build_asl_model().with_prior("ftiss", mean=50, sd=15, relative=False), Options(method)
    )
    assert 0.935 < compute_coverage(result.mean("ftiss"), result.sd("ftiss"), flow) < 0.965
    assert 0.935 < compute_coverage(result.mean("delttiss"), result.sd("delttiss"), arrival) < 0.965


def compute_square(x):
    return x * x


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_exact_methods_find_second_mode(method, rng):
    model = Model([Parameter("x", 0.1, 1.0)], [Term(compute_square, {"x": "x"})])
    data = rng.normal(0.6, 0.02, (20, 1)) + np.tile([-0.7, 0.7], 8)
    result = fit(data, model, Options(method, points=512))
    assert np.all(np.abs(result.mean("x")) < 0.2)
    if method == "importance":
        assert np.all(result.posterior.diagnostics["vb_evidence_gap"] > 0.4)
        assert np.all(result.posterior.diagnostics["vb_sd_ratio"] < 0.5)


def test_ard_variance_maximises_evidence(rng):
    design = np.column_stack([np.ones(20), np.tile([1.0, -1.0], 10)])
    data = rng.normal(5 + np.linspace(0, 2, 50)[:, None] * design[:, 1], 1)
    model = build_linear_model(design, ["a", "b"]).with_prior("b", prior="ard")
    result = fit(data, model, Options("vb", VoxelNoiseModel(sd=1.0, dof=1e7)))
    estimate = data @ design[:, 1] / 20
    variance = np.maximum(estimate**2 - 0.05, 0.005)
    np.testing.assert_allclose(result.mean("b"), estimate * variance / (variance + 0.05), atol=5e-3)


@settings(max_examples=12)
@given(st.sampled_from(METHODS), st.sampled_from([1e-9, 1e-3, 1e4, 1e12]), st.integers(0, 99))
def test_results_are_invariant_to_data_units(method, unit, seed):
    data = np.random.default_rng(seed).normal(
        60 * compute_buxton_signal(TIMES, 1.2, 1.4), 10, (30, len(TIMES))
    )
    reference, scaled = (
        fit(data * factor, build_asl_model(), Options(method)) for factor in (1, unit)
    )
    np.testing.assert_allclose(scaled.mean("ftiss") / unit, reference.mean("ftiss"), rtol=1e-3)
    np.testing.assert_allclose(scaled.sd("delttiss"), reference.sd("delttiss"), rtol=1e-2)


@pytest.mark.parametrize("method", METHODS)
def test_results_do_not_depend_on_the_number_of_jobs(method, rng):
    data = rng.normal(60 * compute_buxton_signal(TIMES, 1.2, 1.4), 20, (17_000, len(TIMES)))
    serial, parallel = (
        fit(data, build_asl_model(), Options(method), jobs=jobs).posterior for jobs in (1, 3)
    )
    np.testing.assert_array_equal(serial.mean, parallel.mean)
    np.testing.assert_array_equal(serial.fitted_covariance, parallel.fitted_covariance)


def test_block_and_posterior_are_picklable(rng):
    def compute_signal(t, scale):
        return scale * exp(-t)

    model = Model(
        [amplitude("scale")], [Term(compute_signal, {"t": PerVolume(TIMES), "scale": "scale"})]
    )
    series = rng.normal(1, 0.1, (len(TIMES), 5))
    problem = fit(series.T, model).problem
    block = VoxelBlockFactory(problem, series, Voxels(np.ones(5, bool)), Options())(slice(None))
    unpickled = pickle.loads(
        pickle.dumps(integration.fit_by_grid(pickle.loads(cloudpickle.dumps(block))))
    )
    np.testing.assert_array_equal(unpickled.mean, integration.fit_by_grid(block).mean)


@pytest.mark.parametrize("method", METHODS)
def test_invalid_voxels_are_excluded_and_marked(method, rng):
    data = rng.normal(5, 1, (6, 10))
    data[0], data[1], data[2, 3], data[3, 0] = 0, 7, np.nan, np.inf
    result = fit(data, build_polynomial_model(10, 1), Options(method), mask=[1, 1, 1, 1, 1, 0])
    assert result.get_status_map().tolist() == [Status.LEFT_OUT] * 4 + [
        Status.FITTED,
        Status.OUTSIDE,
    ]
    assert np.flatnonzero(result.mean("c0")).tolist() == [4]


def compute_ratio(x, divisor):
    return x / divisor


def test_failed_and_unconverged_voxels_are_marked(rng):
    divisor = Parameter("divisor", np.array([1.0, 0.0, 1.0]), 0.0)
    model = Model(
        [amplitude("x"), divisor], [Term(compute_ratio, {"x": "x", "divisor": "divisor"})]
    )
    result = fit(rng.normal(5, 1, (3, 10)), model)
    assert result.get_status_map().tolist() == [Status.FITTED, Status.FAILED, Status.FITTED]
    assert np.isnan(result.mean("x")).tolist() == [False, True, False]
    data = rng.normal(60 * compute_buxton_signal(TIMES, 0.8, 1.4), 1, (5, len(TIMES)))
    assert np.all(
        fit(data, build_asl_model(), Options(max_iterations=1)).get_status_map()
        == Status.UNCONVERGED
    )


def compute_rate_derivative(time, rate):
    return -time * exp(-rate * time)


@pytest.mark.parametrize(
    ("rate", "derivative", "message"),
    [
        (Parameter("rate", 1.0, 0.5), compute_decay_signal, "derivative given for rate"),
        (Parameter("rate", 1.0, 0.5, linear=True), compute_rate_derivative, "not linear"),
    ],
)
def test_wrong_derivative_or_linearity_is_rejected(rate, derivative, message, rng):
    term = Term(
        compute_decay_signal,
        {"time": PerVolume(TIMES), "rate": "rate"},
        "scale",
        {"rate": derivative},
    )
    with pytest.raises(InputError, match=message):
        fit(rng.normal(size=(20, len(TIMES))), Model([amplitude("scale"), rate], [term]))


def test_analytic_derivatives_match_finite_differences(rng):
    data = rng.normal(50 * np.exp(-TIMES), 0.3, (20, len(TIMES)))
    parameters = [amplitude("scale"), Parameter("rate", 1.0, 0.5, transform="log")]
    arguments = {"time": PerVolume(TIMES), "rate": "rate"}
    numerical, analytic = (
        fit(data, Model(parameters, [Term(compute_decay_signal, arguments, "scale", d)]))
        for d in ({}, {"rate": compute_rate_derivative})
    )
    np.testing.assert_allclose(analytic.posterior.variance, numerical.posterior.variance, rtol=1e-5)


@pytest.mark.parametrize(
    ("model", "volume_count", "method", "message"),
    [
        (
            build_asl_model(inferred=["arrival", "bolus", "t1"]),
            24,
            "grid",
            "at most 3 nonlinear parameters, found 4",
        ),
        (build_asl_model(), 23, "vb", "describes 24 volumes, but the data have 23"),
        (build_polynomial_model(2, 1), 2, "vb", "too few to estimate the noise"),
        (
            build_asl_model().with_prior("ftiss", prior="spatial"),
            24,
            "grid",
            "needs the method spatialvb",
        ),
    ],
)
def test_invalid_model_and_method_are_rejected(model, volume_count, method, message, rng):
    with pytest.raises(InputError, match=message):
        fit(rng.normal(size=(3, volume_count)), model, Options(method))
