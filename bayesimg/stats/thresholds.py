"""Thresholds on posterior probabilities and p values, and the error rates that they imply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError

FALSE_DISCOVERY_RATE, BENJAMINI_HOCHBERG = "false discovery rate", "Benjamini-Hochberg rate"
# The largest p value of a map's global null hypothesis at which a non-null class is fitted.
MAX_GLOBAL_P_VALUE = 0.05
# Without this bound, many certain voxels would let the FDR admit almost certainly null ones.
_MIN_DISCOVERY_PROBABILITY = 0.1


@dataclass(frozen=True)
class ExpectedErrorRates:
    """Expected error rates of a thresholded map, from posterior probabilities of activation."""

    voxels: int
    least_probability: float | None
    false_voxels: float
    false_discovery_rate: float
    false_positive_rate: float
    true_positive_rate: float

    @classmethod
    def from_probabilities(
        cls, probabilities: Floats, suprathreshold_mask: Mask
    ) -> ExpectedErrorRates:
        """Compute the expected error rates of `suprathreshold_mask`."""
        voxel_count = int(suprathreshold_mask.sum())
        expected_active = float(probabilities.sum(dtype=float))
        true_positives = float(probabilities[suprathreshold_mask].sum(dtype=float))
        selected, false_positives = probabilities[suprathreshold_mask], voxel_count - true_positives
        return cls(
            voxels=voxel_count,
            least_probability=float(selected.min()) if voxel_count else None,
            false_voxels=false_positives,
            false_discovery_rate=false_positives / max(voxel_count, 1),
            false_positive_rate=false_positives / max(len(probabilities) - expected_active, 1e-300),
            true_positive_rate=true_positives / max(expected_active, 1e-300),
        )


def _sort_descending(probabilities: Floats) -> Floats:
    return np.sort(probabilities[probabilities > 0])[::-1].astype(float)


def _select_most_probable(probabilities: Floats, ranked: Floats, count: int) -> Mask:
    """Select at most `count` of the most probable voxels, without splitting ties."""
    return probabilities > (ranked[count] if count < len(ranked) else 0)


def threshold_by_fdr(probabilities: Floats, rate: float) -> Mask:
    """Select the largest set with an expected false discovery rate ≤ `rate` (Newton 2004)."""
    ranked = _sort_descending(probabilities)
    is_within_rate = np.cumsum(1 - ranked) <= rate * np.arange(1, len(ranked) + 1)
    return _select_most_probable(probabilities, ranked, int(is_within_rate.sum()))


def threshold_by_fpr(probabilities: Floats, rate: float) -> Mask:
    """Select the largest set with an expected false positive rate ≤ `rate`."""
    ranked = _sort_descending(probabilities)
    max_false_positives = rate * (len(probabilities) - ranked.sum())
    return _select_most_probable(
        probabilities, ranked, int(np.sum(np.cumsum(1 - ranked) <= max_false_positives))
    )


def threshold_by_tpr(probabilities: Floats, rate: float) -> Mask:
    """Select the smallest set with an expected true positive rate ≥ `rate`."""
    if not len(ranked := _sort_descending(probabilities)):
        return np.zeros(len(probabilities), bool)
    cumulative = np.cumsum(ranked)
    return probabilities >= ranked[np.searchsorted(cumulative, rate * cumulative[-1])]


def _compute_step_up_ratios(sorted_p_values: Floats) -> Floats:
    count = len(sorted_p_values)
    return sorted_p_values * count / np.arange(1, count + 1)


def threshold_by_benjamini_hochberg(p_values: Floats, rate: float) -> Mask:
    """Select the discoveries of the step-up procedure (Benjamini and Hochberg 1995)."""
    ranked = np.sort(p_values)
    return p_values <= ranked[_compute_step_up_ratios(ranked) <= rate].max(initial=-1)


def compute_global_p_value(z_scores: Floats) -> float:
    """Return the p value of the hypothesis that no mean of `z_scores` is positive (Simes 1986).

    It needs only standard normal marginals, and holds under positive dependence of any range
    (Sarkar 1998), such as noise that shifts a whole map.
    """
    return float(_compute_step_up_ratios(scipy.special.ndtr(np.sort(-z_scores))).min())


def estimate_local_fdr(p_values: Floats) -> Floats:
    """Return the reciprocal of Grenander's decreasing density of `p_values` (Strimmer 2008).

    Its mean over the Benjamini-Hochberg discoveries at any rate is at most that rate.
    """
    order, local_fdr = np.argsort(p_values), np.empty(len(p_values))
    spacings = len(p_values) * np.diff(p_values[order], prepend=0)
    local_fdr[order] = scipy.optimize.isotonic_regression(spacings).x
    return np.minimum(local_fdr, 1)


_THRESHOLD_FUNCTIONS: dict[str, Callable[[Floats, float], Mask]] = {
    "probability": np.greater,
    FALSE_DISCOVERY_RATE: threshold_by_fdr,
    "false positive rate": threshold_by_fpr,
    "true positive rate": threshold_by_tpr,
    BENJAMINI_HOCHBERG: threshold_by_benjamini_hochberg,
}


@dataclass(frozen=True)
class Threshold:
    """A threshold on probability, or on the false discovery, false or true positive rate."""

    kind: str = "probability"
    level: float = 0.5

    def __post_init__(self) -> None:
        if self.kind not in _THRESHOLD_FUNCTIONS:
            raise InputError(
                f"threshold type: expected one of {', '.join(_THRESHOLD_FUNCTIONS)}; found "
                f"{self.kind}"
            )
        if not 0 < self.level < 1:
            raise InputError(f"expected a {self.kind} between 0 and 1, found {self.level:g}")

    def __str__(self) -> str:
        return f"{self.kind} {self.level:g}"

    def select_voxels(self, values: Floats) -> Mask:
        """Threshold posterior probabilities of activation, or p values for Benjamini-Hochberg."""
        return _THRESHOLD_FUNCTIONS[self.kind](values, self.level)


@dataclass(frozen=True, eq=False)
class Discoveries:
    """A suprathreshold mask, and the probabilities from which its error rates follow."""

    mask: Mask
    probabilities: Floats
    is_benjamini_hochberg: bool = False


@dataclass(frozen=True, eq=False)
class VoxelTests:
    """Each voxel's posterior probability of an effect and its p value, and the map's p value."""

    probabilities: Floats
    p_values: Floats
    global_p_value: float

    def combine_sides(self, other: Self, is_first_side: Mask) -> VoxelTests:
        """Return two-sided tests, in which a discovery of the wrong sign is false."""
        return VoxelTests(
            np.where(is_first_side, self.probabilities, other.probabilities),
            np.minimum(2 * np.where(is_first_side, self.p_values, other.p_values), 1),
            min(2 * self.global_p_value, 2 * other.global_p_value, 1),
        )

    def _apply_benjamini_hochberg(self, mask: Mask) -> Discoveries:
        probabilities = np.where(mask, 1 - estimate_local_fdr(self.p_values), self.probabilities)
        return Discoveries(mask, probabilities, is_benjamini_hochberg=True)

    def find_discoveries(self, threshold: Threshold) -> Discoveries:
        """Apply `threshold`.

        A false discovery rate selects nothing unless `global_p_value` is within it, which bounds
        the rate in a null map. Otherwise it selects by posterior probability, or by
        Benjamini-Hochberg if that selects more, as when effects are too weak to form a class.
        """
        if threshold.kind == BENJAMINI_HOCHBERG:
            return self._apply_benjamini_hochberg(threshold.select_voxels(self.p_values))
        mask = threshold.select_voxels(self.probabilities)
        if threshold.kind == FALSE_DISCOVERY_RATE:
            mask &= self.probabilities >= _MIN_DISCOVERY_PROBABILITY
            mask &= self.global_p_value <= threshold.level
            step_up_mask = threshold_by_benjamini_hochberg(self.p_values, threshold.level)
            if step_up_mask.sum() > mask.sum():
                return self._apply_benjamini_hochberg(step_up_mask)
        return Discoveries(mask, self.probabilities)
