"""Posterior probabilities of effects: in maps, and between two samples."""

from bayesimg.analyses.ppm.effect import Effect
from bayesimg.analyses.ppm.maps import ProbabilityMaps, ppm
from bayesimg.analyses.ppm.samples import MeanDifference, compare_samples

__all__ = ["Effect", "MeanDifference", "ProbabilityMaps", "compare_samples", "ppm"]
