"""Remove the tissue contrast from M0, to calibrate partial-volume-corrected perfusion.

A voxel's M0 is the coil sensitivity times the mean of its tissues' magnetisations, weighted by
their fractions. Dividing one tissue's perfusion by it would restore the partial-volume effect.
"""

import numpy as np
import scipy

from bayesimg.analyses.asl.calibration import Calibration, extrapolate_m0_edges, find_valid_m0
from bayesimg.analyses.asl.constants import REFERENCE_TISSUES
from bayesimg.arrays import Floats, Mask
from bayesimg.logs import get_logger

log = get_logger(__name__)

_MAX_PAIRS_PER_AXIS = 10_000
# Log M0 ratios between neighbours are fitted with a robust loss of this scale.
_LOG_RATIO_SCALE = 0.05
# The prior SD of a tissue's log magnetisation; it dominates if fractions do not vary.
_LOG_CONTRAST_SD = 0.3
# On the mask's edge, the rest of a voxel with less brain than this may be skull or air, not CSF.
_MIN_EDGE_BRAIN_FRACTION = 0.95


def _estimate_tissue_contrast(
    m0: Floats, fractions: Floats, mask: Mask, prior_mean: Floats
) -> Floats:
    """Return the M0 of each tissue relative to the first. `fractions` is [x, y, z, tissue].

    Coil sensitivity cancels in the ratio of neighbouring voxels.
    """
    pairs = []
    for step in np.eye(3, dtype=int):
        indices = np.argwhere(mask)
        indices = indices[(indices + step < mask.shape).all(axis=1)]
        indices = indices[mask[*(indices + step).T]]
        indices = indices[:: len(indices) // _MAX_PAIRS_PER_AXIS + 1]
        pairs.append([indices.T, (indices + step).T])
    first, second = map(tuple, np.concatenate(pairs, axis=2))
    log_ratios = np.log(m0[first] / m0[second])
    first_fractions, second_fractions = fractions[first], fractions[second]
    log_prior = np.log(prior_mean[1:] / prior_mean[0])

    def compute_residuals(log_contrast: Floats) -> Floats:
        contrast = np.exp(np.r_[0, log_contrast])
        predicted = np.log((first_fractions @ contrast) / (second_fractions @ contrast))
        prior = (log_contrast - log_prior) / _LOG_CONTRAST_SD
        return np.r_[(log_ratios - predicted) / _LOG_RATIO_SCALE, prior]

    solution = scipy.optimize.least_squares(compute_residuals, log_prior, loss="soft_l1")
    return np.exp(np.r_[0, solution.x])


def estimate_unmixed_blood_m0(
    calibration: Calibration,
    grey: Floats,
    white: Floats,
    mask: Mask,
    spacing: tuple[float, ...],
) -> Floats:
    """Return a voxelwise M0 of blood that does not depend on the fractions `grey` and `white`.

    The rest of each voxel is CSF. `calibration.partition` applies to equal parts of grey and white
    matter, as the whole-brain 0.9 is the mean of their 0.98 and 0.82.
    """
    m0 = calibration.gain * calibration.compute_relaxed_m0()
    fractions = np.stack([grey, white, np.maximum(1 - grey - white, 0)], axis=3)
    fractions /= fractions.sum(axis=3, keepdims=True)
    # `compute_relaxed_m0` corrects every voxel with grey matter's T1.
    t1s = calibration.t1, calibration.t1_white, REFERENCE_TISSUES["csf"].t1
    grey_recovery = calibration.compute_recovery(calibration.t1)
    recovery = np.array([np.mean(calibration.compute_recovery(t1) / grey_recovery) for t1 in t1s])
    partitions = np.array([REFERENCE_TISSUES[name].partition for name in ("gm", "wm", "csf")])

    valid = find_valid_m0(m0, mask)
    interior = scipy.ndimage.binary_erosion(valid, border_value=1)
    contrast = _estimate_tissue_contrast(m0, fractions, interior, partitions * recovery)
    log.info("M0 relative to grey matter: white matter %.3g, CSF %.3g", *contrast[1:])
    brain_m0 = m0 / (fractions @ contrast) * np.mean(contrast[:2] / recovery[:2])
    suspect = grey + white < _MIN_EDGE_BRAIN_FRACTION
    extrapolated, _ = extrapolate_m0_edges(
        brain_m0, mask, spacing, correct_edges=calibration.correct_edges, suspect=suspect
    )
    return extrapolated / calibration.partition
