import numpy as np

from bayesimg.engine.variational_laplace.cluster_covariance import (
    assign_spatial_clusters,
    compute_cluster_covariance,
)


def test_covariance_matches_the_scatter_of_estimates_under_correlated_noise():
    rng = np.random.default_rng(0)
    design = rng.standard_normal((24, 1, 3)) + rng.standard_normal((24, 20, 3))
    noise = rng.standard_normal((3000, 24, 1)) + rng.standard_normal((3000, 24, 20))
    estimates = noise.reshape(3000, -1) @ np.linalg.pinv(design.reshape(-1, 3)).T
    residuals = noise - np.einsum("cnp,dp->dcn", design, estimates)
    scores = np.einsum("cnp,dcn->dcp", design, residuals)
    actual = compute_cluster_covariance(scores, design.mT @ design).mean(axis=0)
    np.testing.assert_allclose(actual.diagonal(), estimates.var(axis=0), rtol=0.12)


def test_clusters_are_compact_and_of_equal_size():
    points = np.random.default_rng(0).permutation(np.argwhere(np.ones((8, 4, 4))))
    labels = assign_spatial_clusters(points, 16)
    assert (np.bincount(labels) == 8).all()
    assert all((np.ptp(points[labels == label], axis=0) == 1).all() for label in range(16))
