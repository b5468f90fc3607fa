"""Convert a prior that is stated in a parameter's units to its transformed scale."""

import math
from typing import Any

import numpy as np

from bayesimg.engine.forward_model.model import Parameter
from bayesimg.engine.forward_model.transforms import Transform, to_constrained, to_unconstrained
from bayesimg.logs import get_logger

log = get_logger(__name__)

# The widest prior on a log or logit scale that is derived rather than requested.
MAX_DERIVED_SD = 3.0
# This is flat over every fraction that float32 can hold, and a grid can still resolve it.
MAX_LOGIT_SD = 100.0


def _convert_sd_as_fabber(transform: Transform, sd: float) -> float | None:
    """Return the SD on the transformed scale that fabber derives from `sd`, if it is positive."""
    if transform == "log":
        return math.sqrt(2 * math.log(sd)) if sd > 1 else None
    if transform == "softplus":
        return float(to_unconstrained(transform, math.log(2) + sd))
    return min(sd, MAX_LOGIT_SD) if transform == "logit" else sd


def resolve_transformed_prior(
    parameter: Parameter,
    changes: dict[str, Any],
    precision: float | None,
    scale: float,
    *,
    is_built_in: bool,
) -> None:
    """Add to `changes` the prior's mean, and its SD on the transformed scale."""
    transform = changes.get("transform", parameter.transform)
    mean = changes.get("mean", parameter.mean)
    if (
        "mean" not in changes
        and transform != parameter.transform
        and not np.isfinite(to_unconstrained(transform, mean)).any()
    ):
        mean = changes["mean"] = 0.5 if transform == "logit" else scale
    if precision is not None:
        natural_sd = precision**-0.5
        # A transform that a user's model declares has no counterpart in fabber.
        follows_fabber = is_built_in or "transform" in changes
    elif transform != parameter.transform and parameter.sd > 0:
        old_centre = to_unconstrained(parameter.transform, np.nanmedian(np.asarray(parameter.mean)))
        natural_sd = parameter.sd * float(to_constrained(parameter.transform, old_centre)[1])
        # An amplitude's default SD scales with the data, and fabber's rule depends on units.
        follows_fabber = is_built_in and not parameter.linear
    else:
        return
    if follows_fabber and (sd := _convert_sd_as_fabber(transform, natural_sd)):
        changes["sd"] = sd
        return
    if follows_fabber:
        log.info(
            "the prior SD of %s is converted by the derivative of the log at its mean: fabber's "
            "variance, log(1/precision), would not be positive",
            parameter.name,
        )
    centres = np.ravel(to_unconstrained(transform, mean))
    centre = np.median(centres[np.isfinite(centres)]) if np.isfinite(centres).any() else 0.0
    sd = natural_sd / float(to_constrained(transform, centre)[1])
    changes["sd"] = min(sd, MAX_DERIVED_SD) if transform.startswith("log") else sd
