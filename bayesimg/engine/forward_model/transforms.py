"""Transforms between a parameter's unconstrained scale and its constrained units."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers
from bayesimg.numerics.compiler import kernel, subroutine
from bayesimg.numerics.elementary import exp, log
from bayesimg.numerics.lanes import lane_range

# One of `TRANSFORMS`, or "logit(LOW, HIGH)". As text, its bounds pass through provenance files.
type Transform = str
TRANSFORMS = "identity", "log", "softplus", "logit"
_IDENTITY, _LOG, _SOFTPLUS, _LOGIT = range(4)


def format_bounded_transform(low: float, high: float) -> Transform:
    """Return the logit of the position between `low` and `high`."""
    return f"logit({float(low)!r}, {float(high)!r})"


def parse_transform(transform: Transform) -> tuple[str, float, float]:
    """Return its name and the bounds of a logit, which are otherwise 0 and 1."""
    if match := re.fullmatch(r"logit\((-?\d[-+.e\d]*), (-?\d[-+.e\d]*)\)", str(transform)):
        return "logit", float(match[1]), float(match[2])
    return transform, 0.0, 1.0


def encode_transforms(transforms: Sequence[Transform]) -> tuple[Integers, Floats]:
    """Return the index in `TRANSFORMS` of each, and its bounds, [transform, 2]."""
    parsed = list(map(parse_transform, transforms))
    indices = np.array([TRANSFORMS.index(name) for name, *_ in parsed], np.int64)
    return indices, np.array([bounds for _, *bounds in parsed], float).reshape(-1, 2)


@subroutine
def transform_lanes(
    transform_index: int,
    bounds: Floats,
    unconstrained: Floats,
    constrained: Floats,
    derivative: Floats,
) -> None:
    """Set `constrained` and its `derivative`. `transform_index` indexes `TRANSFORMS`."""
    if transform_index == _IDENTITY:
        for lane in lane_range(len(unconstrained)):
            constrained[lane], derivative[lane] = unconstrained[lane], 1.0
    elif transform_index == _LOG:
        for lane in lane_range(len(unconstrained)):
            constrained[lane] = derivative[lane] = exp(unconstrained[lane])
    else:
        low, span = bounds[0], bounds[1] - bounds[0]
        for lane in lane_range(len(unconstrained)):
            x = unconstrained[lane]
            tail = exp(-math.fabs(x))
            logistic = (1.0 if x > 0.0 else tail) / (1.0 + tail)
            softplus = max(x, 0.0) + (tail if tail < 1e-8 else log(1.0 + tail))
            constrained[lane] = softplus if transform_index == _SOFTPLUS else low + span * logistic
            derivative[lane] = (
                logistic if transform_index == _SOFTPLUS else span * logistic / (1.0 + exp(x))
            )


@kernel
def _apply_transform(
    index: int, bounds: Floats, unconstrained: Floats, constrained: Floats, derivative: Floats
) -> None:
    transform_lanes(index, bounds, unconstrained, constrained, derivative)


def to_constrained(transform: Transform, unconstrained: ArrayLike) -> tuple[Floats, Floats]:
    """Return the values in the parameter's units, and the transform's derivative at each."""
    values = np.array(unconstrained, dtype=float, order="C")
    constrained, derivative = values.copy(), np.ones_like(values)
    if transform != "identity":
        (index,), (bounds,) = encode_transforms([transform])
        _apply_transform(
            int(index), bounds, values.ravel(), constrained.ravel(), derivative.ravel()
        )
    return constrained, derivative


def to_unconstrained(transform: Transform, constrained: ArrayLike) -> Floats:
    """Invert a transform. Values outside its range give non-finite results."""
    x = np.asarray(constrained, dtype=float)
    name, low, high = parse_transform(transform)
    with np.errstate(all="ignore"):
        unconstrained: Floats = {
            "identity": lambda: x,
            "log": lambda: np.log(x),
            "softplus": lambda: x + np.log(-np.expm1(-x)),
            "logit": lambda: np.log((x - low) / (high - x)),
        }[name]()  # type: ignore[no-untyped-call]
    return unconstrained


def transform_moments(
    transform: Transform, mean: Floats, variance: Floats
) -> tuple[Floats, Floats]:
    """Return the constrained mean and variance of a Gaussian on the unconstrained scale."""
    if transform == "identity":
        return mean, variance
    if transform == "log":
        constrained_mean = np.exp(mean + variance / 2)
        return constrained_mean, constrained_mean**2 * np.expm1(variance)
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    weights /= weights.sum()
    values, _ = to_constrained(transform, mean + nodes[:, None] * np.sqrt(variance))
    constrained_mean = weights @ values
    return constrained_mean, weights @ (values - constrained_mean) ** 2
