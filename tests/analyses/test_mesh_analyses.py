"""The GLM, cluster inference and the spatial mixture on a sphere mesh."""

import numpy as np
import pytest
import scipy
from meshes import (
    build_incidence_matrix,
    compute_great_circle_distances,
    create_sphere,
    draw_smooth_noise,
)

from bayesimg.analyses.glm import glm
from bayesimg.analyses.group import Study, correct, fit_group
from bayesimg.analyses.mixture import fit_mixture
from bayesimg.analyses.ppm import Effect, ppm
from bayesimg.engine.mixtures.neighbourhood import NeighbourhoodShells, NoiseCorrelation
from bayesimg.errors import InputError

REGRESSOR = np.sin(np.arange(80) / 3)


def measure_glm_errors(data, domain, truth, prior):
    """Return the fit, its RMS error and the coverage of its 95% intervals."""
    fit = glm(data, REGRESSOR, domain, prior=prior, jobs=1)
    mean, covariance = fit.posterior.contrast([1])
    errors = mean[0] - fit.posterior.voxels.gather(truth)
    return fit, np.sqrt(np.mean(errors**2)), np.mean(errors**2 < 1.96**2 * covariance[0, 0])


@pytest.mark.parametrize(("prior", "smoothness"), [("laplacian", 200.0), ("spatial", 3000.0)])
def test_glm_covers_a_map_drawn_from_its_prior_and_recovers_the_smoothness(rng, prior, smoothness):
    sphere = create_sphere()
    incidence = build_incidence_matrix(sphere)
    forcing = (
        incidence.T @ rng.standard_normal(incidence.shape[0])
        if prior == "laplacian"
        else rng.standard_normal(len(sphere))
    )
    laplacian = incidence.T @ incidence + 1e-9 * scipy.sparse.eye_array(len(sphere))
    truth = scipy.sparse.linalg.spsolve(laplacian, forcing - forcing.mean()) / smoothness**0.5
    data = 100 + np.outer(truth, REGRESSOR) + 2 * rng.standard_normal((len(sphere), 80))
    fit, error, coverage = measure_glm_errors(data, sphere, truth, prior)
    flat_error = measure_glm_errors(data, sphere, truth, "flat")[1]
    assert error < 0.6 * flat_error
    assert coverage == pytest.approx(0.95, abs=0.025)
    assert fit.prior_parameters["ev1"]["smoothness"] == pytest.approx(smoothness, rel=0.3)


@pytest.mark.parametrize("prior", ["shrinkage", "spatial", "adaptive"])
def test_glm_beats_the_flat_prior_under_smooth_noise_on_a_masked_irregular_mesh(rng, prior):
    sphere = create_sphere(4, 0.2)
    domain = sphere.select_subset(sphere.vertices[:, 2] < 35)
    truth = 0.4 * draw_smooth_noise(rng, sphere, 8, 1)[0]
    data = 100 + np.outer(truth, REGRESSOR) + 2 * draw_smooth_noise(rng, sphere, 2.5, 80).T
    data[domain.indices[:5]] = np.nan
    fit, error, coverage = measure_glm_errors(data, domain, truth, prior)
    assert len(fit.posterior.voxels) == len(fit.requested) - 5 == len(domain) - 5
    assert error < 0.85 * measure_glm_errors(data, domain, truth, "flat")[1]
    # The scales of `shrinkage` assume spatially white noise: see Limits in docs/glm.md.
    assert (0.9 if prior == "shrinkage" else 0.915) < coverage < 0.985


def test_cluster_inference_controls_family_wise_error(rng):
    sphere = create_sphere(3)
    studies = draw_smooth_noise(rng, sphere, 6, 300 * 12).reshape(300, 12, -1)
    tests = [
        correct(fit_group(Study.of(copes), jobs=1), sphere, 100, cluster_z=2.0, seed=seed, jobs=1)[
            0
        ]
        for seed, copes in enumerate(studies)
    ]
    p_values = np.array([[test.voxel_p.min(), test.cluster_p.min(initial=1)] for test in tests])
    assert np.mean(p_values <= 0.05, axis=0) == pytest.approx(0.05, abs=0.03)
    # Ties between the sizes of small clusters make their test conservative.
    assert np.mean(p_values <= 0.5, axis=0) == pytest.approx([0.5, 0.45], abs=0.09)


def test_cluster_inference_finds_a_planted_patch(rng):
    sphere = create_sphere(3)
    patch = compute_great_circle_distances(sphere, 0) < 30
    copes = draw_smooth_noise(rng, sphere, 4, 16) + 1.2 * patch
    (test,) = correct(fit_group(Study.of(copes)), sphere, 200, cluster_z=2.3)
    assert np.flatnonzero(test.cluster_p < 0.05).tolist() == [0]
    assert np.mean((test.clusters.labels == 1) == patch) > 0.98


@pytest.mark.parametrize("kernel_sd", [0, 2.5])
def test_mixture_finds_a_planted_patch_and_nothing_in_a_null_map(rng, kernel_sd):
    sphere = create_sphere(4, 0.2)
    patch = compute_great_circle_distances(sphere, 0) < 25
    (noise,) = draw_smooth_noise(rng, sphere, kernel_sd, 1)
    assert fit_mixture(noise, sphere).probability(0).min() > 0.5
    spatial, nonspatial = (
        fit_mixture(noise + 3 * patch, sphere, spatial=flag).probability(1) > 0.5
        for flag in (True, False)
    )
    assert spatial[patch].mean() > 0.95 and patch[spatial].mean() > 0.95
    assert np.sum(spatial != patch) < np.sum(nonspatial != patch) / 3


def test_noise_correlation_and_shell_means_match_great_circle_geometry(rng):
    sphere, kernel_sd = create_sphere(), 3.0
    (values,) = draw_smooth_noise(rng, sphere, kernel_sd, 1)
    noise = NoiseCorrelation.from_null_voxels(sphere, values, np.ones(len(sphere), bool))
    distances = compute_great_circle_distances(sphere)
    correlations = np.exp(-((distances / kernel_sd) ** 2) / 4)
    assert noise.compute_correlation_volume() == pytest.approx(
        correlations.sum(axis=1).mean(), rel=0.2
    )
    shells = NeighbourhoodShells(sphere, noise)
    means = shells.compute_shell_means(values)
    outer_shell = (distances > shells.radii[-2]) & (distances <= shells.radii[-1])
    assert np.corrcoef(means[-1], outer_shell @ values)[0, 1] > 0.97
    assert np.abs(np.corrcoef(means, values)[-1, :-1]).max() < 0.3


def test_null_map_on_a_mesh_has_no_discoveries(rng):
    sphere = create_sphere()
    data = rng.standard_normal((len(sphere), 80))
    effect = Effect.of_contrast(glm(data, REGRESSOR, sphere).posterior, [1])
    assert not ppm(effect).true_probability.any()
    assert ppm(effect, fit_null=True).empirical_null.sd == pytest.approx(1, abs=0.1)
    with pytest.raises(InputError, match="expected no `spacing`"):
        fit_mixture(data[:, 0], sphere, spacing=(2, 2, 2))
