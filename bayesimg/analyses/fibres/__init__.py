"""Crossing fibres from diffusion MRI. The entry point is `fibres`."""

from bayesimg.analyses.fibres.initialisation import build_fibre_model
from bayesimg.analyses.fibres.pipeline import FibrePosterior, Settings, fibres
from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.engine.methods.mcmc import McmcSchedule
from bayesimg.models.ball_and_sticks import BallAndSticksVariant
from bayesimg.models.fibre_prior import TissuePrior

__all__ = [
    "BallAndSticksVariant",
    "FibrePosterior",
    "Gradients",
    "McmcSchedule",
    "Settings",
    "TissuePrior",
    "build_fibre_model",
    "fibres",
]
