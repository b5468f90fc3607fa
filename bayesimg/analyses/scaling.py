"""Remove the scanner's gain from time series: as percent signal change, or between runs."""

from collections.abc import Sequence

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# A series has a baseline if its mean is this many times its SD. Rayleigh noise, as in air, has 1.9.
MIN_BASELINE_SNR = 3.0
# The user's mask excludes air, and may include edge voxels that motion makes as noisy.
MIN_MASKED_BASELINE_SNR = 1.0


def scale_to_percent(
    series: Floats, label: str, *, is_masked: bool, is_required: bool = True
) -> bool:
    """Scale each voxel of [volume, voxel] to a mean of 100, in place, and return whether it did.

    A voxel without a baseline has no percent change. It is set to 0, which excludes it from fits.
    A whole run without one is an error if scaling `is_required`, and otherwise stays unchanged.
    """
    with np.errstate(invalid="ignore"):
        means = series.mean(axis=0, dtype=float)
        variances = np.einsum("tv,tv->v", series, series, dtype=float) / len(series) - means**2
        is_varying = series.max(axis=0) > series.min(axis=0)
        sds = np.sqrt(np.maximum(variances, 0))
        has_baseline = is_varying & (means > MIN_BASELINE_SNR * sds)
    # Most voxels may be air, so they are weighted by their power and not counted.
    if np.sum(means[has_baseline] ** 2) < np.nansum(variances[is_varying]):
        problem = (
            f"{label}: percent signal change needs voxel means above {MIN_BASELINE_SNR:g} times "
            f"their SD, found in {has_baseline.sum()} of {is_varying.sum()} voxels"
        )
        remedy = (
            "pass `scale=none` for data that are demeaned, standardised or already a percentage"
        )
        if is_required:
            raise InputError(f"{problem}; {remedy}")
        log.warning("%s, so the effects are in the data's units; %s", problem, remedy)
        return False
    if is_masked:
        has_baseline = is_varying & (means > MIN_MASKED_BASELINE_SNR * sds)
    series[:, ~has_baseline] = 0
    series *= np.divide(100, means, out=np.zeros(len(means)), where=has_baseline)
    return True


def compute_run_gains(run_means: Floats, noise_sds: Floats) -> Floats:
    """Return the factors that give runs the same mean, or ones if any run has no baseline."""
    has_baselines = (run_means > MIN_BASELINE_SNR * noise_sds).all()
    return run_means.mean() / run_means if has_baselines else np.ones(len(run_means))


def equalise_run_gains(series: Floats, runs: Sequence[Integers], is_valid: Mask) -> Floats:
    """Scale the rows of each run of [volume, voxel] to one mean, in place. Return the factors."""
    blocks = (series[rows][:, is_valid] for rows in runs)
    moments = [(block.mean(dtype=float), np.median(block.std(axis=0))) for block in blocks]
    gains = compute_run_gains(*np.transpose(moments))
    for rows, gain in zip(runs, gains, strict=True):
        series[rows] *= gain
    return gains
