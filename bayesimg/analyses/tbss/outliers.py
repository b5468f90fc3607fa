"""Find the subjects whose registered FA disagrees with the others'."""

import numpy as np

from bayesimg.arrays import Floats, Mask

_MAD_TO_SD = 1.4826
# The modified z score of Iglewicz and Hoaglin (1993).
_MAX_Z_SCORE = 3.5
# A uniform study has so small a spread that a harmless difference would exceed that score.
_MIN_MISMATCH_RATIO = 1.5
_MAX_COVERAGE_DEFICIT = 0.15


def find_registration_outliers(correlations: Floats) -> Mask:
    """Return which `correlations`, each of a subject with the others' mean, are unusually low."""
    log_mismatches = np.log(np.maximum(1 - correlations, 1e-6))
    excesses = log_mismatches - np.median(log_mismatches)
    spread = _MAD_TO_SD * np.median(np.abs(excesses))
    return excesses > max(_MAX_Z_SCORE * spread, np.log(_MIN_MISMATCH_RATIO))


def find_coverage_outliers(coverages: Floats) -> Mask:
    """Return which `coverages`, each a fraction of the white matter, are unusually low."""
    return coverages < np.median(coverages) - _MAX_COVERAGE_DEFICIT
