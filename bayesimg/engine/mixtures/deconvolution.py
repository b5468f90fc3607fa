"""Empirical Bayes probability that a noisy score's true value is positive (Efron 2016).

The true values have a nonparametric distribution on a grid (Kiefer and Wolfowitz 1956). Atoms at or
below 0 form the null class. There is no atom just above 0, where it would be indistinguishable from
the null, so the estimate is conservative.

Brain-wide noise adds one offset to all scores. It has a Gaussian prior, and is integrated out.
"""

import math
from dataclasses import replace

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.activation import compute_histogram, compute_single_voxel_evidence
from bayesimg.engine.mixtures.mixture import STANDARD_NORMAL, GaussianComponent, Mixture
from bayesimg.engine.mixtures.neighbourhood import NoiseCorrelation
from bayesimg.geometry.domain import Domain
from bayesimg.stats.thresholds import MAX_GLOBAL_P_VALUE, compute_global_p_value

_MAX_ABS_Z = 9.0
_NULL_ATOMS = np.array([0, -0.5, -1, -1.5, -2, -3, -4, -5, -7, -_MAX_ABS_Z])
_POSITIVE_ATOMS = np.array([1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 6, 7, 8, _MAX_ABS_Z])
# The minimum log Bayes factor for the presence of any positive true values.
_MIN_LOG_BAYES_FACTOR = math.log(20)
# A prior count of null voxels (Stephens 2017).
_NULL_PSEUDOCOUNT = 10.0
# The prior SD of the brain-wide offset without residuals: a quarter of the noise variance.
DEFAULT_OFFSET_SD = 0.5
# The quadrature nodes of the offset, in prior SDs. The first stands for all negative offsets, which
# the null atoms below 0 already represent.
_OFFSET_NODES = np.arange(0, 3.6, 0.5)


def _fit_atom_weights(
    unit_noise: GaussianComponent, atoms: Floats, bin_means: Floats, counts: Floats
) -> Mixture[GaussianComponent]:
    weights = np.where(atoms == 0, len(atoms), 1.0)
    components = [replace(unit_noise, mean=atom, is_fixed=True) for atom in atoms]
    return Mixture(components, weights / weights.sum()).run_em(bin_means, counts, 1e-6)


def estimate_offset_sd(residuals: Floats) -> float:
    """Return the SD of the mean of a null z map, from `residuals` [subject, voxel].

    It equals the SD of that mean over all sign flips of the normalised residuals.
    """
    norms = np.sqrt(np.einsum("sv,sv->v", residuals, residuals, dtype=float))
    if not (is_valid := np.isfinite(norms) & (norms > 0)).any():
        return DEFAULT_OFFSET_SD
    return float(np.linalg.norm(np.mean(residuals[:, is_valid] / norms[is_valid], axis=1)))


def estimate_positive_probability(
    voxels: Domain,
    z_scores: Floats,
    noise: GaussianComponent = STANDARD_NORMAL,
    offset_sd: float = DEFAULT_OFFSET_SD,
) -> Floats:
    """Return the probability that each score's true value is positive, under zero-mean `noise`.

    It never exceeds the flat-prior probability, and is 0 everywhere if the map has no evidence of
    positive values. `offset_sd` is the SD of the brain-wide noise, as a fraction of the noise's.
    """
    unit_noise = replace(noise, sd=1.0)
    z_scores = np.clip(z_scores / noise.sd, -_MAX_ABS_Z, _MAX_ABS_Z)
    if compute_global_p_value(z_scores) > MAX_GLOBAL_P_VALUE:
        return np.zeros(len(z_scores))
    unclipped = np.abs(z_scores) < _MAX_ABS_Z
    correlation_volume = NoiseCorrelation.from_null_voxels(
        voxels, z_scores - np.median(z_scores), unclipped
    ).compute_correlation_volume()
    bin_means, counts = compute_histogram(z_scores, unit_noise)
    single_voxel_evidence = compute_single_voxel_evidence(bin_means, counts, unit_noise, 1)
    bin_means, counts = np.append(bin_means, 0.0), np.append(counts, _NULL_PSEUDOCOUNT)
    atoms = np.append(_NULL_ATOMS, _POSITIVE_ATOMS)
    null_fit = _fit_atom_weights(unit_noise, _NULL_ATOMS, bin_means, counts)
    full_fit = _fit_atom_weights(unit_noise, atoms, bin_means, counts)
    if (
        max(
            (full_fit.log_likelihood - null_fit.log_likelihood) / correlation_volume,
            single_voxel_evidence,
        )
        < _MIN_LOG_BAYES_FACTOR
    ):
        return np.zeros(len(z_scores))
    fits = [full_fit] + [
        _fit_atom_weights(unit_noise, atoms + offset, bin_means, counts)
        for offset in offset_sd * _OFFSET_NODES[1:]
    ]
    edges = np.r_[-np.inf, (_OFFSET_NODES[1:] + _OFFSET_NODES[:-1]) / 2, np.inf]
    # An offset fits like a weak effect in most voxels, so the prior on the null fraction decides.
    null_fractions = np.array([fit.mixing_weights[: len(_NULL_ATOMS)].sum() for fit in fits])
    weights = scipy.special.softmax(
        np.log(np.diff(scipy.special.ndtr(edges)))
        + _NULL_PSEUDOCOUNT * np.log(null_fractions + 1e-300)
        + np.array([fit.log_likelihood for fit in fits]) / correlation_volume
    )
    grid = np.linspace(-_MAX_ABS_Z, _MAX_ABS_Z, 1801)
    probabilities = weights @ [
        fit.compute_posterior(grid)[len(_NULL_ATOMS) :].sum(axis=0) for fit in fits
    ]
    return np.interp(z_scores, grid, np.minimum(probabilities, scipy.special.ndtr(grid)))
