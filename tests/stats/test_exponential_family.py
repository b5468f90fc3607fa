"""Empirical Bayes against the closed form of the normal-normal model."""

from dataclasses import replace

import numpy as np
import pytest

from bayesimg.stats.exponential_family import ExponentialFamily, maximise_marginal_likelihood

NODES = np.linspace(-10, 10, 801)
# A zero-mean Gaussian with a variance of 2.
PRIOR = ExponentialFamily(
    np.array([0.0, -0.25]),
    NODES,
    np.zeros_like(NODES),
    lambda x: np.stack([x, x**2], axis=-1),
    np.outer([-np.inf, np.inf], [1, 1]),
)


def simulate_data_and_draws(rng):
    data = rng.normal(0.7, np.sqrt(0.8**2 + 1), 1000)
    return data, rng.normal(data[:, None] * 2 / 3, np.sqrt(2 / 3), (len(data), 200))


def test_estimate_matches_closed_form(rng):
    data, draws = simulate_data_and_draws(rng)
    (coefficients,), _ = maximise_marginal_likelihood([PRIOR], [draws], [PRIOR], [0])
    actual = replace(PRIOR, coefficients=coefficients).compute_mean_and_sd(NODES)
    assert actual == pytest.approx((data.mean(), np.sqrt(data.var() - 1)), abs=0.04)


def test_bound_gives_the_constrained_maximum(rng):
    data, draws = simulate_data_and_draws(rng)
    bounded = replace(PRIOR, bounds=np.array([[-np.inf, -np.inf], [0.0, np.inf]]))
    (coefficients,), _ = maximise_marginal_likelihood([bounded], [draws], [PRIOR], [0])
    assert coefficients[0] == 0
    assert -0.5 / coefficients[1] == pytest.approx(np.mean(data**2) - 1, abs=0.04)


def test_estimate_without_units_is_the_default():
    initial = replace(PRIOR, coefficients=np.array([1.0, -1.0]))
    (coefficients,), _ = maximise_marginal_likelihood([initial], [np.empty((0, 5))], [PRIOR], [1e3])
    np.testing.assert_allclose(coefficients, PRIOR.coefficients, atol=0.005)
