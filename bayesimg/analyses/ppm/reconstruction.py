"""Reconstruct an effect's posterior from the moments that other analyses store."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesimg.analyses.ppm.effect import Effect
from bayesimg.arrays import Floats
from bayesimg.engine.methods.gaussian import match_student_t_precision
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.logs import get_logger

log = get_logger(__name__)

# With this many distinct values in a map, this many exact zeros are fill values.
_MIN_VOXEL_COUNT = 100
# A Gaussian prior with this many times the median posterior variance is treated as flat.
_FLAT_PRIOR_VARIANCE_RATIO = 100


def reconstruct_parameter_posterior(
    voxels: Voxels,
    mean: Floats,
    variance: Floats,
    prior: Mapping[str, Any],
    noise_moments: tuple[Floats, Floats] | None,
) -> Effect:
    """Return the posterior of a parameter of a voxelwise fit.

    Parameters
    ----------
    mean, variance
        [voxel] moments, on the transformed scale.
    prior
        The prior's "type", "transform" and "sd".
    noise_moments
        The [voxel] mean and SD of the noise precision. Without them the posterior is Gaussian.
    """
    dof = np.full(len(voxels), np.inf)
    if noise_moments is not None:
        # The shape of the noise precision's gamma distribution is half the t's dof.
        dof = 2 * np.square(noise_moments[0] / noise_moments[1], dtype=float)
        variance = variance * match_student_t_precision(dof, dof)
    is_gaussian = (prior["type"], prior["transform"]) == ("gaussian", "identity")
    is_flat = is_gaussian and prior["sd"] ** 2 > _FLAT_PRIOR_VARIANCE_RATIO * np.median(variance)
    kind: Any = "flat" if is_flat else "unknown"
    return Effect(voxels, mean[None], variance[None, None], dof, kind, None, prior["transform"])


def _has_lower_cutoff(magnitudes: Floats) -> bool:
    """Return whether `magnitudes` start away from 0, at a higher density than at their median."""
    minimum, decile, below, median, above = np.quantile(magnitudes, (0, 0.1, 0.45, 0.5, 0.55))
    return bool(minimum > 0.2 * median and 0 < decile - minimum < above - below)


def check_unthresholded(mean: Floats, sd: Floats, label: str) -> None:
    """Raise InputError if `mean` was thresholded, by its value or by its ratio to `sd`.

    Such a map has no null voxels, so all that remain would be discoveries.
    """
    is_valid = np.isfinite(mean) & (mean != 0) & np.isfinite(sd) & (sd > 0)
    estimates = mean[is_valid].astype(float)
    if len(np.unique(estimates)) < _MIN_VOXEL_COUNT or is_valid.all():
        return
    candidates = [(np.abs(estimates) / sd[is_valid], " SDs")]
    # A mask on both images of a positive quantity may well be a threshold on its value.
    if np.any((sd > 0) & ~is_valid) or estimates.min() < 0 < estimates.max():
        candidates.insert(0, (np.abs(estimates), ""))
    for magnitudes, unit in candidates:
        if _has_lower_cutoff(magnitudes):
            raise InputError(
                f"{label}: expected an unthresholded map, but {np.sum(~is_valid)} voxels are 0 or "
                f"missing, and no other is between 0 and ±{magnitudes.min():.3g}{unit}"
            )


def exclude_zero_filled(mean: Floats, sd: Floats, label: str) -> Floats:
    """Return `sd` with 0 where a map of continuous, signed estimates is filled with 0."""
    is_filled, estimates = (mean == 0) & (sd > 0), mean[np.abs(mean) > 0]
    if min(is_filled.sum(), len(np.unique(estimates))) < _MIN_VOXEL_COUNT:
        return sd
    if not estimates.min() < 0 < estimates.max():
        return sd
    log.warning(
        "%s: %d voxel(s) are exactly 0 but have an SD above 0; they are excluded as missing",
        *(label, is_filled.sum()),
    )
    return np.where(is_filled, 0, sd)
