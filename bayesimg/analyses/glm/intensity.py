"""Jumps in a run's global intensity that its design does not model."""

import numpy as np

from bayesimg.analyses.scaling import MIN_BASELINE_SNR
from bayesimg.arrays import Floats
from bayesimg.logs import get_logger

log = get_logger(__name__)

# BOLD changes the mean of an image by less than this fraction between two volumes.
MIN_JUMP_FRACTION = 0.05
# A jump is also this many times the median change between volumes, which excludes noise.
MIN_JUMP_RATIO = 10.0
_SAMPLE_VOXEL_COUNT = 5000


def warn_about_intensity_jumps(series: Floats, regressors: Floats, label: str) -> None:
    """Warn if the mean of [volume, voxel] jumps, once [volume, regressor] is regressed out."""
    sample = series[:, :: max(1, series.shape[1] // _SAMPLE_VOXEL_COUNT)]
    sums = sample[:, np.isfinite(sample).all(axis=0)].sum(axis=1, dtype=float)
    if sums.mean() <= MIN_BASELINE_SNR * sums.std():
        return
    design = np.column_stack([np.ones(len(sums)), regressors])
    residuals = sums - design @ np.linalg.lstsq(design, sums)[0]
    changes = np.abs(np.diff(residuals)) / sums.mean()
    threshold = max(MIN_JUMP_FRACTION, MIN_JUMP_RATIO * float(np.median(changes)))
    if changes[index := int(changes.argmax())] > threshold:
        log.warning(
            "%s: the mean intensity jumps by %.0f%% between the volumes at index %d and %d, which "
            "distorts the effects; give non-steady-state or corrupt volumes an indicator column "
            "in `confounds`, and pass concatenated runs as separate `data`",
            *(label, 100 * changes[index], index, index + 1),
        )
