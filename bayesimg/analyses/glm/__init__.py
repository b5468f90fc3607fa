"""The first-level linear model of fMRI, with AR noise and flat, shrinkage or spatial priors."""

from bayesimg.analyses.glm.contrasts import compute_contrast_statistics
from bayesimg.analyses.glm.design import Design, event_designs
from bayesimg.analyses.glm.pipeline import FunctionalRun, GlmFit, GlmSettings, fit_runs, glm
from bayesimg.analyses.glm.posterior import EffectsPosterior

__all__ = [
    "Design",
    "EffectsPosterior",
    "FunctionalRun",
    "GlmFit",
    "GlmSettings",
    "compute_contrast_statistics",
    "event_designs",
    "fit_runs",
    "glm",
]
