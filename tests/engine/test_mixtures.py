import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from bayesimg.engine.mixtures.activation import fit_activation_mixture
from bayesimg.engine.mixtures.mixture import GammaComponent, GaussianComponent, Mixture
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.stats import thresholds
from bayesimg.stats.clusters import Clusters


def test_em_matches_numerical_maximum_likelihood(rng):
    x = np.r_[rng.normal(0.2, 1.1, 1500), rng.gamma(8, 0.45, 500)]

    def compute_negative_log_likelihood(p):
        null, active = stats.norm.pdf(x, p[1], p[2]), stats.gamma.pdf(x, p[3], scale=p[4] / p[3])
        return -np.log((1 - p[0]) * null + p[0] * active).sum()

    optimum = optimize.minimize(
        compute_negative_log_likelihood, [0.25, 0.2, 1.1, 8, 3.6], method="Nelder-Mead", tol=1e-4
    )
    initial = Mixture([GaussianComponent(0, 2), GammaComponent(0, 5, 3)], np.array([0.5, 0.5]))
    fit = initial.run_em(x, np.ones(len(x)), 1e-10)
    null, active = fit.components
    assert fit.log_likelihood == pytest.approx(-optimum.fun, abs=0.01)
    actual = [fit.mixing_weights[1], null.mean, null.sd, active.shape, active.mean]
    np.testing.assert_allclose(actual, optimum.x, rtol=0.02)


def test_activation_mixture_is_scale_invariant_and_drops_empty_classes(rng):
    x = np.r_[rng.normal(0, 1, 45_000), rng.gamma(9, 0.4, 5000)]
    fit = fit_activation_mixture(x)
    np.testing.assert_allclose(fit.mixture.mixing_weights, [0.9, 0.1, 0], atol=0.01)
    active = 0.1 * stats.gamma.pdf(x, 9, scale=0.4)
    expected = active / (active + 0.9 * stats.norm.pdf(x))
    assert np.abs(fit.compute_posterior(x)[1] - expected).max() < 0.04
    assert not fit.compute_posterior(x)[2].any()
    rescaled = 7 - 1e-4 * x
    np.testing.assert_allclose(
        fit_activation_mixture(rescaled).compute_posterior(rescaled)[2], expected, atol=0.04
    )


def test_activation_mixture_ignores_noise_and_detects_single_outlier(rng):
    for size in (100, 1000, 30_000):
        for _ in range(5):
            x = rng.normal(size=size)
            assert not fit_activation_mixture(x).compute_posterior(x)[1:].any()
    for outlier in (8, 1e30):
        x[0] = outlier
        probabilities = fit_activation_mixture(x).compute_posterior(x)[1]
        assert np.flatnonzero(probabilities > 0.5).tolist() == [0]
    with pytest.raises(InputError, match="unthresholded"):
        fit_activation_mixture(x * (x > 1))


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40), st.floats(0.001, 0.999))
def test_thresholds_control_their_rates_and_are_optimal(probabilities, rate):
    probabilities = np.array(probabilities)
    candidates = [
        thresholds.ExpectedErrorRates.from_probabilities(probabilities, probabilities >= c)
        for c in probabilities[probabilities > 0]
    ]
    for name, apply_threshold in (
        ("false_discovery_rate", thresholds.threshold_by_fdr),
        ("false_positive_rate", thresholds.threshold_by_fpr),
    ):
        actual = thresholds.ExpectedErrorRates.from_probabilities(
            probabilities, apply_threshold(probabilities, rate)
        )
        assert actual.false_voxels < 1e-9 or getattr(actual, name) <= rate + 1e-6
        assert all(c.voxels <= actual.voxels for c in candidates if getattr(c, name) < rate - 1e-6)
    actual = thresholds.ExpectedErrorRates.from_probabilities(
        probabilities, thresholds.threshold_by_tpr(probabilities, rate)
    )
    assert probabilities.sum() < 1e-290 or actual.true_positive_rate >= rate - 1e-9
    assert all(c.voxels >= actual.voxels for c in candidates if c.true_positive_rate > rate + 1e-9)


def test_cluster_table_lists_sizes_peaks_and_world_coordinates():
    image = np.zeros((6, 5, 4))
    image[0, 0, 0], image[3, 2, 1], image[4, 3, 2] = 9, 4, 5
    voxels = Voxels(np.ones(image.shape, bool), (2, 2, 3))
    values = voxels.gather(image)
    affine = np.array([[-2, 0, 0, 10], [0, 2, 0, -4], [0, 0, 3, 1], [0, 0, 0, 1]])
    table = Clusters.from_mask(voxels, values > 1).build_table(values, affine)
    assert np.array(list(table.values())).T.tolist() == [
        [1, 2, 24, 5, 2, 2, 7, 3, 1, 5.5],
        [2, 1, 12, 9, 10, -4, 1, 10, -4, 1],
    ]
    assert not any(
        map(len, Clusters.from_mask(voxels, values > 10).build_table(values, affine).values())
    )


def test_student_t_density_and_fit_match_scipy(rng):
    samples = 1 + 2 * rng.standard_t(6, 2000)
    component = GaussianComponent(0.0, 1.0).to_student_t(6)
    for _ in range(50):
        component = component.update_parameters(samples, np.full(2000, 1 / 2000))
    _, mean, scale = stats.t.fit(samples, fdf=6)
    expected, points = stats.t(6, mean, scale), np.linspace(-10, 10)
    np.testing.assert_allclose([component.mean, component.sd], [mean, expected.std()], rtol=1e-3)
    np.testing.assert_allclose(component.log_density(points), expected.logpdf(points), atol=0.01)
