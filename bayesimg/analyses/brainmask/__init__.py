"""Brain extraction: template registration, then a posterior on the brain's surface."""

from bayesimg.analyses.brainmask.pipeline import BrainExtraction, extract_brain
from bayesimg.analyses.brainmask.search import BrainExtractionError
from bayesimg.analyses.brainmask.template import BrainTemplate

__all__ = ["BrainExtraction", "BrainExtractionError", "BrainTemplate", "extract_brain"]
