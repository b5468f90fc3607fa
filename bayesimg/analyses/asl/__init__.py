"""Perfusion from arterial spin labelling. `perfusion` is the entry."""

from bayesimg.analyses.asl.acquisition import Acquisition
from bayesimg.analyses.asl.calibration import Calibration, Reference
from bayesimg.analyses.asl.pipeline import Perfusion, perfusion
from bayesimg.analyses.asl.settings import Settings
from bayesimg.models.aslrest import AslPhysiology

__all__ = [
    "Acquisition",
    "AslPhysiology",
    "Calibration",
    "Perfusion",
    "Reference",
    "Settings",
    "perfusion",
]
