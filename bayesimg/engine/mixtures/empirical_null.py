"""The empirical null of a z map: the SD and tail weight of its noise (Efron 2004).

A histogram alone cannot distinguish overdispersed noise from widespread effects, but effects are
correlated over longer distances than noise. So the SD is estimated from the voxels whose
neighbourhood has the smallest mean square (effects of both signs may be mixed). That selection is
independent of their noise, and the mixture classes absorb the remaining effects.
"""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.activation import fit_activation_mixture
from bayesimg.engine.mixtures.mixture import GaussianComponent
from bayesimg.engine.mixtures.neighbourhood import NeighbourhoodShells, NoiseCorrelation
from bayesimg.engine.mixtures.spatial_mixture import estimate_null_dof
from bayesimg.geometry.domain import Domain

# Any larger SD is attributed to effects.
_MAX_NULL_SD = 2.0
# The maximum absolute mean of the inner shells in a null neighbourhood.
_MAX_NULL_SHELL_MEAN = 0.5
# The fractions of null voxels at which the estimate gets a weight of 0 and of 1.
_NULL_FRACTION_RAMP = (1 / 3, 1 / 2)
# The fraction of voxels from which the SD is estimated.
_NULL_SAMPLE_QUANTILE = 0.25
_MIN_VOXEL_COUNT = 1000


def estimate_empirical_null(voxels: Domain, z_scores: Floats) -> GaussianComponent | None:
    """Estimate the null distribution of `z_scores`, whose theoretical null is standard normal.

    The result has a mean of 0 and an SD of at least 1. It is None for a small map, and for one that
    is mostly effects, where the null is unidentifiable and its SD matters less.
    """
    # A value shared by many voxels is a background or a clipping limit.
    _, value_indices, repeats = np.unique(z_scores, return_inverse=True, return_counts=True)
    valid_mask = repeats[value_indices] <= len(z_scores) / 20
    voxels, z_scores = voxels.select_subset(valid_mask), z_scores[valid_mask]
    if len(z_scores) < _MIN_VOXEL_COUNT or np.median(np.abs(z_scores)) > _MAX_NULL_SD:
        return None
    noise = NoiseCorrelation.from_variogram_curvature(voxels, z_scores)
    shells, clipped = NeighbourhoodShells(voxels, noise), np.clip(z_scores, -4, 4)
    null_mask = np.abs(shells.compute_shell_means(clipped)[:2].mean(axis=0)) < _MAX_NULL_SHELL_MEAN
    if not (weight := float(np.interp(null_mask.mean(), _NULL_FRACTION_RAMP, (0, 1)))):
        return None
    dof = estimate_null_dof(voxels, z_scores)
    mean_squares = shells.compute_shell_means(clipped**2)[1:].mean(axis=0)
    sample_mask = mean_squares <= np.quantile(mean_squares, _NULL_SAMPLE_QUANTILE)
    sd = fit_activation_mixture(
        z_scores[sample_mask], correlation_volume=noise.compute_correlation_volume(2), dof=dof
    ).null.sd
    null_sd = min(max(sd, 1.0), _MAX_NULL_SD) ** weight
    return GaussianComponent(0.0, null_sd).to_student_t(dof / weight)
