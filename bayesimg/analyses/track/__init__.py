"""Probabilistic tractography. The entry point is `track`."""

from bayesimg.analyses.track.field import FibreField
from bayesimg.analyses.track.job import Masks, Settings
from bayesimg.analyses.track.pipeline import Tracts, track
from bayesimg.analyses.track.spaces import Registration
from bayesimg.analyses.track.surfaces import SurfaceMask
from bayesimg.geometry.transforms import Warp

__all__ = [
    "FibreField",
    "Masks",
    "Registration",
    "Settings",
    "SurfaceMask",
    "Tracts",
    "Warp",
    "track",
]
