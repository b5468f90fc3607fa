"""Correlated noise and the evidence for noise models, against dense linear algebra and SciPy."""

import numpy as np
import pytest
from scipy import optimize, stats

from bayesimg.analyses.asl.noise import estimate_noise_covariance
from bayesimg.analyses.fit import Options, VoxelNoiseModel, fit
from bayesimg.engine.forward_model.model import Model, Parameter, PerVolume, Term
from bayesimg.engine.methods import noise_evidence
from bayesimg.engine.methods.inference import VoxelBlockFactory
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels

DELAY_INDICES = np.tile(np.arange(4), 5)
LAGS = np.abs(np.subtract.outer(np.arange(20), np.arange(20)))
DELAY_SDS = np.array([1.5, 1.1, 0.8, 0.7])[DELAY_INDICES]
COVARIANCE = (0.7 * np.eye(20) + 0.3 * 0.6**LAGS) * np.outer(DELAY_SDS, DELAY_SDS)


def return_regressor(x):
    return x


def build_linear_model(design):
    names = [f"b{k}" for k in range(design.shape[1])]
    terms = [
        Term(return_regressor, {"x": PerVolume(column)}, name)
        for name, column in zip(names, design.T, strict=True)
    ]
    return Model([Parameter(name, 0.0, 1e4, linear=True) for name in names], terms)


def test_correlated_noise_matches_multivariate_t(rng):
    design = np.c_[np.ones(20), DELAY_INDICES]
    data = rng.multivariate_normal(design @ [3, 1], COVARIANCE, 4)
    noise = VoxelNoiseModel(covariance=COVARIANCE)
    result = fit(data, build_linear_model(design), Options("grid", noise))
    precision = np.linalg.inv(COVARIANCE)
    unscaled = np.linalg.inv(design.T @ precision @ design)
    expected = data @ precision @ design @ unscaled
    residuals = data - expected @ design.T
    squares = np.sum(residuals @ precision * residuals, axis=1)
    np.testing.assert_allclose(result.mean("b1"), expected[:, 1], rtol=1e-4)
    np.testing.assert_allclose(result.sd("b1") ** 2, unscaled[1, 1] * squares / 16, rtol=1e-3)


@pytest.mark.parametrize(
    ("method", "covariance"), [("mcmc", COVARIANCE), ("vb", np.eye(19)), ("vb", -np.eye(20))]
)
def test_invalid_covariance_is_rejected(rng, method, covariance):
    options = Options(method, VoxelNoiseModel(covariance=covariance))
    with pytest.raises(InputError, match="covariance"):
        fit(rng.normal(size=(2, 20)), build_linear_model(np.ones((20, 1))), options)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("covariance", [COVARIANCE, np.eye(20)])
def test_asl_noise_covariance_is_recovered(rng, covariance, is_sorted):
    order = np.argsort(DELAY_INDICES, kind="stable") if is_sorted else np.arange(20)
    expected = covariance[np.ix_(order, order)] / np.diag(covariance).mean()
    noise = rng.multivariate_normal(np.zeros(20), expected, 3999).T * rng.lognormal(size=3999)
    signal = rng.normal(0, 30, (4, 3999))[DELAY_INDICES[order]]
    actual = estimate_noise_covariance(signal + noise, DELAY_INDICES[order], np.ones(20))
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_ar_likelihood_matches_density_of_error_contrasts(rng):
    regressors, residuals = rng.normal(size=(1, 20, 3)), rng.normal(size=(20, 1))
    contrasts = np.linalg.svd(regressors[0])[0][:, 3:]
    errors, expected = contrasts.T @ residuals[:, 0], []
    for coefficient in np.linspace(-0.95, 0.95, 77):
        covariance = contrasts.T @ coefficient**LAGS @ contrasts
        ratio = errors @ np.linalg.solve(covariance, errors) / (errors @ errors)
        expected.append(-(np.linalg.slogdet(covariance)[1] + 17 * np.log(ratio)) / 2)
    actual = noise_evidence.compute_ar_likelihood_ratios(residuals, regressors)
    np.testing.assert_allclose(actual[0], expected, atol=1e-8)


def test_rician_likelihood_ratio_matches_scipy(rng):
    design = np.exp(-np.arange(20) / 5)[:, None]
    series = stats.rice.rvs(10 * design, size=(20, 3), random_state=rng)
    voxels = Voxels.from_mask(series.T, None, (1.0, 1.0, 1.0))
    factory = VoxelBlockFactory.from_model(build_linear_model(design), series, voxels, Options())
    block = factory(slice(None))
    block.initial_values[:] = np.linalg.lstsq(design, series)[0]
    expected = []
    for y, residuals in zip(series.T, (series - design @ block.initial_values).T, strict=True):
        optimum = optimize.minimize(
            lambda x, y=y: -stats.rice.logpdf(y, x[0] * design[:, 0] / x[1], scale=x[1]).sum(),
            [10, 1],
            method="Nelder-Mead",
        )
        gaussian = stats.norm.logpdf(residuals, scale=np.sqrt(np.mean(residuals**2))).sum()
        expected.append(-optimum.fun - gaussian)
    actual = noise_evidence.compute_rician_likelihood_ratios(block, series)
    np.testing.assert_allclose(actual, expected, atol=0.01)
