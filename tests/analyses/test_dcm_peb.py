"""Model reduction, its search, and parametric empirical Bayes, against direct computations."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, optimize, special, stats

from bayesimg.analyses.dcm import Settings, estimate_peb, fit_dcm, fit_study
from bayesimg.analyses.dcm.peb import fit_hierarchical_model
from bayesimg.simulation import dcm as simulation
from bayesimg.stats.model_reduction import GaussianLikelihood, average_reduced_models

(FORWARD, _), CONDITIONS = simulation.build_attention_experiment()


def fit_linear_model(design, data, prior_mean, prior_variance):
    """Return the posterior mean, covariance and log evidence, computed in the space of the data."""
    cross = prior_variance[:, None] * design.T
    marginal = design @ cross + np.eye(len(data))
    gain = cross @ np.linalg.inv(marginal)
    return (
        prior_mean + gain @ (data - design @ prior_mean),
        np.diag(prior_variance) - gain @ cross.T,
        stats.multivariate_normal(design @ prior_mean, marginal).logpdf(data),
    )


@given(st.integers(0, 1000), st.lists(st.sampled_from([0, 0.1, 3.0]), min_size=4, max_size=4))
def test_reduction_matches_refit_of_linear_model(seed, variances):
    rng = np.random.default_rng(seed)
    design, data, means = rng.normal(size=(9, 4)), rng.normal(size=9), rng.normal(size=(2, 4))
    *full, full_evidence = fit_linear_model(design, data, means[0], np.ones(4))
    likelihood = GaussianLikelihood.from_posterior(*full, means[0], np.eye(4))
    actual = likelihood.apply_prior(means[1], np.diag(variances))
    expected = fit_linear_model(design, data, means[1], np.array(variances))
    np.testing.assert_allclose(actual.mean, expected[0], atol=1e-9)
    np.testing.assert_allclose(actual.covariance, expected[1], atol=1e-9)
    change = actual.log_evidence - likelihood.apply_prior(means[0], np.eye(4)).log_evidence
    assert change == pytest.approx(expected[2] - full_evidence, abs=1e-8)


def test_reduction_matches_refit_of_dynamic_causal_model(rng):
    truth = simulation.draw_subject_parameters(rng, FORWARD)
    index = FORWARD.parameter_names.index("V1 -> V5 by Attention")
    truth[index] = 0.03
    session = simulation.simulate_dcm_session(rng, FORWARD, truth, CONDITIONS)
    is_retained = np.arange(len(truth)) != index
    covariance = FORWARD.prior_covariance
    reduced_network = replace(
        FORWARD,
        prior_covariance=covariance[is_retained][:, is_retained],
        free_indices=FORWARD.free_indices[is_retained],
    )
    full, refit = (
        fit_dcm(network, session, Settings(percent=True)) for network in (FORWARD, reduced_network)
    )
    mean = FORWARD.prior_mean[FORWARD.free_indices]
    likelihood = GaussianLikelihood.from_posterior(
        full.posterior.mean, full.laplace_covariance, mean, covariance
    )
    reduced = likelihood.apply_prior(mean, covariance * is_retained)
    change = reduced.log_evidence - likelihood.apply_prior(mean, covariance).log_evidence
    expected = refit.posterior.free_energy - full.posterior.free_energy
    assert expected > 1 and change == pytest.approx(expected, abs=0.3)
    assert np.abs((reduced.mean[is_retained] - refit.posterior.mean) / refit.sd).max() < 0.5


def test_search_matches_refits_of_all_models(rng):
    design = rng.normal(size=(30, 8))
    design[:, 1] = design[:, 0] + 0.2 * design[:, 1]
    data = design @ [0.8, 0, 0, 0.3, 0, 0, 0.4, 0] + rng.normal(size=30)
    variances = rng.uniform(0.3, 2, 8)
    switches = np.array(list(itertools.product((0, 1), repeat=8)))
    fits = [fit_linear_model(design, data, np.zeros(8), variances * row) for row in switches]
    means, covariances, log_evidence = map(np.array, zip(*fits, strict=True))
    prior = 1 / special.comb(4, switches.reshape(-1, 2, 4).sum(axis=2)).prod(axis=1) / 25
    weights = special.softmax(log_evidence + np.log(prior))
    likelihood = GaussianLikelihood(design.T @ data, design.T @ design)
    actual = average_reduced_models(likelihood, variances.reshape(2, 4), np.arange(4) // 2, rng)
    mean = weights @ means
    sd = np.sqrt(weights @ (np.einsum("mii->mi", covariances) + means**2) - mean**2)
    np.testing.assert_allclose(actual.probability.ravel(), weights @ switches, atol=0.04)
    np.testing.assert_allclose((actual.mean.ravel() - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose(actual.sd.ravel(), sd, rtol=0.1)
    is_present = switches.reshape(-1, 4, 2).any(axis=2)
    posterior_odds, prior_odds = (p @ is_present / (p @ ~is_present) for p in (weights, prior))
    expected = np.minimum(np.log(posterior_odds / prior_odds), 10)
    np.testing.assert_allclose(actual.set_log_bayes_factor.ravel(), expected, atol=0.4)


def test_hierarchical_model_matches_joint_fit_of_all_data(rng):
    design = np.column_stack([np.ones(8), rng.normal(size=8)])
    first_levels, variances = rng.normal(size=(8, 6, 3)), rng.uniform(1, 3, (2, 3))
    parameters = design @ rng.normal(size=(2, 3)) + rng.normal(0, [0.1, 0.5, 1], (8, 3))
    data = np.matvec(first_levels, parameters) + rng.normal(size=(8, 6))
    blocks = linalg.block_diag(*first_levels)
    joint_design = np.hstack([blocks @ np.kron(design, np.eye(3)), blocks])

    def fit_joint_model(deviates):
        between = np.tile(variances[0] / 16 * np.exp(2 * deviates), 8)
        return fit_linear_model(
            joint_design, data.ravel(), np.zeros(30), np.r_[variances.ravel(), between]
        )

    mode = optimize.minimize(lambda x: x @ x / 2 - fit_joint_model(x)[2], np.zeros(3)).x
    mean, covariance, _ = fit_joint_model(mode)
    subjects = GaussianLikelihood(np.vecmat(data, first_levels), first_levels.mT @ first_levels)
    actual = fit_hierarchical_model(subjects, design, variances)
    np.testing.assert_allclose(actual.location, mode, atol=3e-3)
    np.testing.assert_allclose(actual.posterior.mean, mean[:6], atol=1e-3)
    np.testing.assert_allclose(actual.posterior.covariance, covariance[:6, :6], atol=1e-3)


def test_peb_recovers_means_and_covariate_effect(rng):
    covariate, index = np.linspace(-1, 1, 12), FORWARD.parameter_names.index("V5 -> SPC")
    truth = np.array([simulation.draw_subject_parameters(rng, FORWARD) for _ in covariate])
    truth[:, index] += 0.15 * covariate
    tasks = [
        [(FORWARD, simulation.simulate_dcm_session(rng, FORWARD, row, CONDITIONS), Settings())]
        for row in truth
    ]
    result = estimate_peb(tasks, fit_study(tasks, 1), {"age": 50 + 10 * covariate}, jobs=1)
    expected = [simulation.MEAN_PARAMETERS.get(name, 0) for name in result.connections]
    assert np.abs((result.mean[0] - expected) / result.sd[0]).max() < 3
    assert np.flatnonzero(result.average.probability[1] > 0.95).tolist() == [index]
    assert result.average.mean[1, index] == pytest.approx(0.015, abs=0.005)
    assert result.regions[result.average.set_log_bayes_factor[1].argmax()] == "SPC"


def test_between_subject_variation_does_not_bias_group_means(rng):
    truth = np.array([simulation.draw_subject_parameters(rng, FORWARD) for _ in range(16)])
    is_modulation = np.equal(FORWARD.parameter_fields, "B")
    truth[:, is_modulation] += rng.normal(0, 0.05, (len(truth), 2))
    tasks = [
        [(FORWARD, simulation.simulate_dcm_session(rng, FORWARD, row, CONDITIONS, 0.2), Settings())]
        for row in truth
    ]
    result = estimate_peb(tasks, fit_study(tasks, 1), fields="A", jobs=1)
    errors = result.mean[0] - truth.mean(axis=0)[np.equal(FORWARD.parameter_fields, "A")]
    assert np.abs(errors / result.sd[0]).max() < 2.5
