"""The Shannon surprise of a stimulus sequence, for an observer with exponential forgetting."""

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.errors import InputError


def compute_surprise(stimuli: ArrayLike, half_life: float) -> Floats:
    """Return -log2 of each stimulus's probability, given the preceding ones.

    Each stimulus type has a prior count of 1. Observed counts halve every `half_life` events.
    """
    if not half_life > 0:
        raise InputError(f"expected a half-life above 0, found {half_life}")
    stimulus_types, sequence = np.unique(stimuli, return_inverse=True)
    if len(stimulus_types) < 2:
        raise InputError(
            f"surprise requires two or more stimulus types, found {len(stimulus_types)}"
        )
    counts, surprise = np.zeros(len(stimulus_types)), np.empty(len(sequence))
    for event, type_index in enumerate(sequence):
        surprise[event] = np.log2((counts.sum() + len(stimulus_types)) / (counts[type_index] + 1))
        counts *= 0.5 ** (1 / half_life)
        counts[type_index] += 1
    return surprise
