"""Tissue classes, partial volumes and bias fields from structural images."""

from bayesimg.analyses.segment.pipeline import Segmentation, Settings, segment

__all__ = ["Segmentation", "Settings", "segment"]
