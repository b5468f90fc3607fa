"""A sum of decaying exponentials."""

from math import exp

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.engine.forward_model.model import Model, Parameter, PerVolume, Term, amplitude
from bayesimg.errors import InputError

MAX_COMPONENTS = 5


def compute_decay_signal(time: float, rate: float) -> float:
    """Return the signal per unit of amplitude."""
    return exp(-rate * time)


def build_exponential_model(times: ArrayLike, component_count: int = 1) -> Model:
    """Build amp1 exp(-r1 t) + amp2 exp(-r2 t) + ..., with priors in order of increasing rate."""
    if not 1 <= component_count <= MAX_COMPONENTS:
        raise InputError(f"expected 1 to {MAX_COMPONENTS} exponentials, found {component_count}")
    intervals = np.diff(np.unique(times))
    if not len(intervals):
        raise InputError(
            "times: expected two or more distinct values for an exponential decay, found "
            f"{np.unique(times).size}"
        )
    # The prior means span the range of rates that the sampling can resolve.
    min_rate, max_rate = 0.5 / intervals.sum(), 1 / intervals.min()
    rates = np.geomspace(min_rate, max_rate, 2 * component_count + 1)[1::2]
    time = PerVolume(times)
    parameters, terms = [], []
    for number, rate in enumerate(rates, 1):
        amplitude_name, rate_name = f"amp{number}", f"r{number}"
        parameters += [amplitude(amplitude_name), Parameter(rate_name, rate, 1.5, "1/time", "log")]
        terms.append(Term(compute_decay_signal, {"time": time, "rate": rate_name}, amplitude_name))
    return Model(parameters, terms)
