"""The covariance of a shell's volumes, and the shrinkage of eddy-current coefficients."""

import numpy as np

from bayesimg.arrays import Floats, Integers

_HARMONIC_DEGREES = (2, 4, 6)
_VARIANCE_ITERATIONS, _SHRINKAGE_ITERATIONS = 15, 50


def build_covariance_components(directions: Floats, series_indices: Integers) -> Floats:
    """Return the covariances between volumes of noise, series, and each even spherical harmonic.

    `directions` is [volume, 3], with zeros for unweighted volumes. Diffusion is even in the
    gradient and eddy currents are odd, which separates them.
    """
    components = [np.eye(len(directions))]
    if 1 < len(np.unique(series_indices)) < len(series_indices):
        components.append((series_indices[:, None] == series_indices).astype(float))
    if directions.any():
        cosines = np.clip(directions @ directions.T, -1, 1)
        components += [np.polynomial.Legendre.basis(each)(cosines) for each in _HARMONIC_DEGREES]
    return np.array(components)


def estimate_precision(components: Floats, scatter: Floats) -> Floats:
    """Fit the variances of `components` to `scatter` by REML, with a free mean for each voxel.

    Returns P, [volume, volume]. For a voxel's values v, (P v)[k] / P[k, k] is the error of the
    prediction of volume k from all others. The updates are those of Zhou et al. (2019).
    """
    variances = np.full(len(components), np.trace(scatter) / len(scatter))
    floor = 1e-4 * variances[0] + 1e-12
    for _ in range(_VARIANCE_ITERATIONS):
        precision = np.linalg.inv(np.tensordot(np.maximum(variances, floor), components, 1))
        totals = precision.sum(axis=0)
        precision -= np.outer(totals, totals) / totals.sum()
        observed = np.tensordot(components, precision @ scatter @ precision, 2)
        expected = np.tensordot(components, precision, 2)
        variances *= np.sqrt(np.maximum(observed, 0) / np.maximum(expected, 1e-12))
    return precision


def shrink_coefficients(
    precision: Floats, information: Floats, groups: Integers
) -> tuple[Floats, Floats]:
    """Return the posterior mean and covariance, with a prior variance for each of `groups`.

    The log likelihood is `information` c - cᵀ `precision` c / 2. The variances maximise the
    evidence (MacKay 1992), so a group that the data do not support shrinks to 0.
    """
    variances = np.ones(len(groups))
    for _ in range(_SHRINKAGE_ITERATIONS):
        covariance = np.linalg.inv(precision + np.diag(1 / variances))
        mean = covariance @ information
        determined = 1 - covariance.diagonal() / variances
        ratios = np.bincount(groups, mean**2) / np.maximum(np.bincount(groups, determined), 1e-6)
        variances = np.maximum(ratios, 1e-10)[groups]
    return mean, covariance
