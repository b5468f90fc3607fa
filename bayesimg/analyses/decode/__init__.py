"""Multivariate Bayes: decode a variable from a region's voxels (Friston et al. 2008)."""

from bayesimg.analyses.decode.multiclass import (
    MulticlassResult,
    build_class_experiments,
    decode_classes,
)
from bayesimg.analyses.decode.patterns import PRIORS
from bayesimg.analyses.decode.pipeline import DecodingResult, decode
from bayesimg.analyses.decode.runs import Experiment

__all__ = [
    "PRIORS",
    "DecodingResult",
    "Experiment",
    "MulticlassResult",
    "build_class_experiments",
    "decode",
    "decode_classes",
]
