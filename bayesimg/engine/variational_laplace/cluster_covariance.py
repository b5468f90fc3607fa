"""The covariance of a least-squares estimate whose residuals are spatially correlated.

The inverse of the Gauss-Newton precision counts every voxel as independent, and is too narrow. The
sandwich estimator needs independence only between large clusters of voxels, and is the posterior
covariance under a misspecified likelihood (Müller 2013).
"""

import numpy as np

from bayesimg.arrays import Floats, Integers

_MAX_LEVERAGE = 0.99


def assign_spatial_clusters(points: Floats, cluster_count: int) -> Integers:
    """Label `points`, [point, 3], by recursive bisection into compact clusters of equal size."""
    labels = np.zeros(len(points), np.intp)
    pending = [(np.arange(len(points)), 0, min(cluster_count, len(points)))]
    while pending:
        indices, first_label, count = pending.pop()
        if count <= 1:
            labels[indices] = first_label
            continue
        members, half = points[indices], count // 2
        order = indices[np.argsort(members[:, members.var(axis=0).argmax()], kind="stable")]
        split = len(indices) * half // count
        pending.append((order[:split], first_label, half))
        pending.append((order[split:], first_label + half, count - half))
    return labels


def compute_cluster_covariance(
    scores: Floats, precisions: Floats, curvature: Floats | None = None
) -> Floats:
    """Return the leverage-corrected sandwich covariance (CR2; Bell and McCaffrey 2002).

    Parameters
    ----------
    scores : ndarray
        Each cluster's Jᵀr at the estimate, [..., cluster, parameter].
    precisions : ndarray
        Each cluster's JᵀJ, with the same weights, [cluster, parameter, parameter].
    curvature : ndarray, optional
        The negative derivative of the total score, where the sum of `precisions` overstates it.

    Returns
    -------
    ndarray
        [..., parameter, parameter].
    """
    total = precisions.sum(axis=0)
    root = np.linalg.cholesky(total)
    whitening = np.linalg.inv(root)
    leverages, vectors = np.linalg.eigh(whitening @ precisions @ whitening.T)
    inflation = (1 - np.minimum(leverages, _MAX_LEVERAGE)) ** -0.5
    corrections = root @ (vectors * inflation[:, None]) @ vectors.mT @ whitening
    to_shift = np.linalg.solve(total if curvature is None else curvature, corrections)
    shifts = np.einsum("cpq,...cq->...cp", to_shift, scores)
    return shifts.mT @ shifts
