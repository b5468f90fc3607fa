"""The events of an experiment, and their integrals over time bins."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError

# An impulse this soon after a time counts as simultaneous, to absorb rounding error.
_TIME_TOLERANCE = 1e-6


def check_condition_names(names: Iterable[str], label: str) -> None:
    """Reject condition names that differ only in case, whitespace or trailing punctuation."""
    first_spellings: dict[str, str] = {}
    for name in sorted(set(names)):
        if (
            other := first_spellings.setdefault("".join(name.casefold().split()).strip(".,;"), name)
        ) != name:
            raise InputError(
                f"{label}: {other!r} and {name!r} may be one condition: use identical or clearly "
                "distinct names"
            )


@dataclass(frozen=True, eq=False)
class Condition:
    """The events of one condition, with onsets and durations in seconds.

    An event of duration 0 is an impulse, with the area of one second at its amplitude.
    """

    name: str
    onsets: Floats
    durations: Floats
    amplitudes: Floats

    def _integrate_stimulus(self, times: Floats) -> Floats:
        """Integrate the stimulus up to each time."""

        def sum_weights_until(starts: Floats, weights: Floats) -> Floats:
            order = np.argsort(starts)
            totals = np.concatenate([[0.0], np.cumsum(weights[order])])
            return totals[np.searchsorted(starts[order], times + _TIME_TOLERANCE)]

        is_block = self.durations > 0
        edges = np.concatenate([self.onsets[is_block], (self.onsets + self.durations)[is_block]])
        jumps = np.concatenate([self.amplitudes[is_block], -self.amplitudes[is_block]])
        blocks = times * sum_weights_until(edges, jumps) - sum_weights_until(edges, jumps * edges)
        return blocks + sum_weights_until(self.onsets[~is_block], self.amplitudes[~is_block])

    def extend_short_events(self, min_duration: float) -> Condition:
        """Extend shorter events to `min_duration` seconds, preserving their centres and areas."""
        durations = np.maximum(self.durations, min_duration)
        areas = self.amplitudes * np.where(self.durations > 0, self.durations, 1)
        onsets = self.onsets - (durations - self.durations) / 2
        return Condition(self.name, onsets, durations, areas / durations)

    def average_in_bins(self, step: float, bin_count: int, start: float = 0.0) -> Floats:
        """Return the mean stimulus in `bin_count` consecutive bins of `step` seconds."""
        edges = start + step * np.arange(bin_count + 1) - 2 * _TIME_TOLERANCE
        return np.diff(self._integrate_stimulus(edges)) / step

    def build_lag_matrix(self, times: Floats, step: float, lag_count: int) -> Floats:
        """Return the stimulus integral in bins of `step` seconds before each time: [time, lag].

        Its product with a response, sampled at the centres of those bins, is their convolution.
        """
        return -np.diff(self._integrate_stimulus(times[:, None] - step * np.arange(lag_count + 1)))
