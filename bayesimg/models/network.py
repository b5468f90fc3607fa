"""The bilinear dynamic causal model of fMRI (Friston et al. 2003): parameters, priors and signal.

With inputs u and M = A + Σ u B, activity follows dz/dt = E z + C u / 16. E is M between regions,
and -exp(M) / 2 on the diagonal. Rows are targets and columns are sources.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.errors import InputError
from bayesimg.models import balloon
from bayesimg.models.network_integration import MAX_CELL_COUNT, integrate_network
from bayesimg.models.stimulus import Condition

MAX_REGIONS = 32
MAX_INPUTS = 32
DRIVING_INPUT_SCALE = 1 / 16
_MAX_PRESCAN_SECONDS = 120.0  # earlier events have no effect on the first scan
# The maximum integration step, relative to the shortest time constant.
_MAX_RELATIVE_STEP = 0.8
# Parameters that need more steps are physiologically implausible, and are not integrated.
_MAX_STEPS_PER_SECOND = 100


class NetworkParameters(NamedTuple):
    """Named views of a flat parameter vector. Any further axes come last."""

    A: Floats  # [target, source]
    B: Floats  # [input, target, source]
    C: Floats  # [target, input]
    transit: Floats  # [region]; this and the following fields are log scale factors
    decay: Floats
    epsilon: Floats


@dataclass(frozen=True, eq=False)
class Network:
    """Regions, inputs and a Gaussian prior on all parameters. Absent ones have zero variance."""

    regions: tuple[str, ...]
    inputs: tuple[str, ...]
    prior_mean: Floats
    prior_covariance: Floats  # of the free parameters
    free_indices: Integers

    @classmethod
    def from_masks(
        cls, regions: tuple[str, ...], inputs: tuple[str, ...], a: Mask, b: Mask, c: Mask
    ) -> Network:
        """Assign the default priors to masks with the shapes of A, B and C."""
        n, m = len(regions), len(inputs)
        if not (0 < n <= MAX_REGIONS and 0 < m <= MAX_INPUTS):
            raise InputError(
                f"expected 1 to {MAX_REGIONS} regions and 1 to {MAX_INPUTS} inputs, found {n} "
                f"and {m}"
            )
        expected_shapes = ((n, n), (m, n, n), (n, m))
        actual_shapes = tuple(map(np.shape, (a, b, c)))
        if actual_shapes != expected_shapes:
            raise InputError(
                f"expected masks of the shapes {expected_shapes}, found {actual_shapes}"
            )
        diagonal = np.eye(n, dtype=bool)
        between = np.not_equal(a, 0) & ~diagonal
        variance = np.concatenate(
            [
                np.ravel(between | diagonal) / 64,
                np.ravel(b) != 0,
                np.ravel(c) != 0,
                np.full(n + 2, 1 / 256),
            ]
        )
        mean = np.zeros_like(variance)
        mean[: n * n] = between.ravel() / 128
        free_indices = np.flatnonzero(variance)
        return cls(regions, inputs, mean, np.diag(variance[free_indices]), free_indices)

    def unpack_parameters(self, parameter_vector: Floats) -> NetworkParameters:
        """Split `parameter_vector` [parameter, ...] into named views."""
        n, m, extra_shape = len(self.regions), len(self.inputs), parameter_vector.shape[1:]
        coupling_end, drive_end = (m + 1) * n * n, (m + 1) * n * n + n * m
        coupling = parameter_vector[:coupling_end].reshape(m + 1, n, n, *extra_shape)
        drive = parameter_vector[coupling_end:drive_end].reshape(n, m, *extra_shape)
        return NetworkParameters(
            coupling[0],
            coupling[1:],
            drive,
            parameter_vector[drive_end:-2],
            parameter_vector[-2],
            parameter_vector[-1],
        )

    def expand_free_parameters(self, values: Floats, fixed_values: Floats | float) -> Floats:
        """Return the full parameter vector, with `values` for the free parameters."""
        vector = np.full(len(self.prior_mean), fixed_values, float)
        vector[self.free_indices] = values
        return vector

    @cached_property
    def connections(self) -> list[tuple[str, str, str | None]]:
        """The source, target and modulator of each free parameter in A, B and C."""
        regions, inputs = self.regions, self.inputs
        candidates = [(s, t, by) for by in (None, *inputs) for t in regions for s in regions]
        candidates += [(source, target, None) for target in regions for source in inputs]
        return [candidates[k] for k in self.free_indices if k < len(candidates)]

    @cached_property
    def parameter_names(self) -> list[str]:
        """The names of the free parameters, in the syntax of a model file."""
        connection_names = [
            f"{s} -> {t}" + (f" by {by}" if by else "") for s, t, by in self.connections
        ]
        other_names = [*(f"transit {region}" for region in self.regions), "decay", "epsilon"]
        other_indices = self.free_indices[len(connection_names) :] - len(self.prior_mean)
        return connection_names + [other_names[k] for k in other_indices]

    @cached_property
    def parameter_fields(self) -> list[str]:
        """The field of `NetworkParameters` to which each free parameter belongs."""
        sizes = [field.size for field in self.unpack_parameters(self.prior_mean)]
        return np.repeat(NetworkParameters._fields, sizes)[self.free_indices].tolist()


@dataclass(frozen=True, eq=False)
class Stimulus:
    """Piecewise constant inputs: `levels` [interval, input] between `edges`, in seconds.

    The network is at rest before the first edge, and the last level continues indefinitely.
    """

    edges: Floats
    levels: Floats

    @classmethod
    def from_bins(cls, values: Floats, step: float) -> Stimulus:
        """Build from `values` [bin, input], in bins of `step` seconds from time 0."""
        changes = np.flatnonzero(np.r_[True, np.diff(values, axis=0).any(axis=1)])
        return cls(changes * step, np.asarray(values, float)[changes])

    @classmethod
    def from_conditions(cls, conditions: Sequence[Condition], impulse_duration: float) -> Stimulus:
        """Build from exact event times. An impulse lasts `impulse_duration` seconds."""
        times: list[Floats] = [np.zeros(1)]
        jumps = [np.zeros((1, len(conditions)))]
        for indicator, events in zip(np.eye(len(conditions)), conditions, strict=True):
            is_block = events.durations > 0
            heights = np.where(is_block, events.amplitudes, events.amplitudes / impulse_duration)
            times += [
                events.onsets,
                events.onsets + np.where(is_block, events.durations, impulse_duration),
            ]
            jumps += [np.outer(heights, indicator), np.outer(-heights, indicator)]
        clipped_times = np.maximum(np.concatenate(times), -_MAX_PRESCAN_SECONDS).round(9)
        edges, edge_indices = np.unique(clipped_times, return_inverse=True)
        changes = np.zeros((len(edges), len(conditions)))
        np.add.at(changes, edge_indices, np.concatenate(jumps))
        return cls(edges, changes.cumsum(axis=0))

    def subtract_mean(self, end_time: float) -> Stimulus:
        """Subtract each input's mean up to `end_time`."""
        durations = np.diff(np.minimum(np.r_[self.edges, end_time], end_time))
        return Stimulus(self.edges, self.levels - durations @ self.levels / durations.sum())


class NetworkForwardModel:
    """Predicts BOLD at `times`, [region, scan], from a network's free parameters.

    With `exact` the nonlinear equations are integrated. Otherwise they are expanded about rest, to
    first order in the states and in the inputs, and only the BOLD equation stays nonlinear.
    """

    def __init__(
        self, network: Network, stimulus: Stimulus, times: Floats, echo_time: float, *, exact: bool
    ) -> None:
        self.network, self.echo_time, self.exact = network, echo_time, exact
        start_time = stimulus.edges[0]
        samples, self._sample_indices = np.unique(
            np.maximum(times, start_time).round(9), return_inverse=True
        )
        ends = np.union1d(stimulus.edges[stimulus.edges < samples[-1]].round(9), samples)
        self._segment_durations = np.diff(ends, prepend=ends[0])
        self._output_indices = np.full(len(ends), -1)
        self._output_indices[np.searchsorted(ends, samples)] = np.arange(len(samples))
        level_indices = (
            np.searchsorted(stimulus.edges, ends - self._segment_durations / 2, "right") - 1
        )
        self._inputs = np.ascontiguousarray(stimulus.levels[np.maximum(level_indices, 0)], float)
        self._unique_inputs, self._unique_input_indices = np.unique(
            self._inputs, axis=0, return_inverse=True
        )

    def _compute_coupling(self, parameters: NetworkParameters) -> Floats:
        """Return E under each distinct level of the inputs."""
        modulations = np.tensordot(self._unique_inputs, parameters.B, 1)
        coupling = parameters.A + modulations
        modulation, baseline = np.einsum("lii->li", modulations), np.diag(parameters.A)
        inhibition = (
            np.exp(baseline + modulation) if self.exact else np.exp(baseline) * (1 + modulation)
        )
        np.einsum("lii->li", coupling)[:] = -inhibition / 2
        return coupling

    def _unpack_free_parameters(self, free_parameters: Floats) -> NetworkParameters:
        return self.network.unpack_parameters(
            self.network.expand_free_parameters(free_parameters, self.network.prior_mean)
        )

    def compute_growth_rate(self, free_parameters: Floats) -> float:
        """Return the growth rate of activity, per second, under the time-averaged coupling.

        It is negative for a stable network.
        """
        time_fractions = (
            np.bincount(self._unique_input_indices.ravel(), self._segment_durations)
            / self._segment_durations.sum()
        )
        coupling = np.tensordot(
            time_fractions, self._compute_coupling(self._unpack_free_parameters(free_parameters)), 1
        )
        return float(np.linalg.eigvals(coupling).real.max())

    def _compute_step_counts(self, free_parameters: Floats) -> Floats:
        parameters = self._unpack_free_parameters(free_parameters)
        neural_rates = np.abs(self._compute_coupling(parameters)).sum(axis=2).max(axis=1)
        # High flow increases the outflow rate of the nonlinear model.
        outflow_rate = (1 + self.exact) / (balloon.GRUBB_EXPONENT * balloon.TRANSIT_TIME)
        max_rates = np.maximum(
            neural_rates, outflow_rate * np.exp(-parameters.transit.min(initial=-0.25))
        )
        segment_rates = max_rates[self._unique_input_indices.ravel()]
        return np.floor(self._segment_durations * segment_rates / _MAX_RELATIVE_STEP) + 1

    def _is_integrable(self, step_counts: Floats) -> bool:
        max_count = _MAX_STEPS_PER_SECOND * self._segment_durations.sum() + len(step_counts)
        return bool(step_counts.sum() < max_count)

    def __call__(self, points: Floats) -> Floats:
        """Map [point, free parameter] to BOLD [region, scan, point]. Point 0 sets the steps."""
        network, region_count = self.network, len(self.network.regions)
        out = np.full((*self._sample_indices.shape, len(points)), np.nan)
        step_counts = self._compute_step_counts(points[0])
        if not self._is_integrable(step_counts):
            return out
        rows, batch_size = np.arange(region_count), MAX_CELL_COUNT // region_count // 8 * 8
        sources = (rows + rows[:, None]) % region_count
        for start in range(0, len(points), batch_size):
            batch = points[start : start + batch_size]
            flat = np.repeat(network.prior_mean[:, None], -(-len(batch) // 8) * 8, axis=1)
            flat[network.free_indices, : len(batch)] = batch.T
            parameters = network.unpack_parameters(flat)
            terms = np.zeros((len(parameters.B) + 1, region_count + 1, *parameters.transit.shape))
            terms[0, :-1] = parameters.A[rows, sources]
            terms[1:, :-1] = parameters.B[:, rows, sources]
            terms[1:, -1] = DRIVING_INPUT_SCALE * parameters.C.swapaxes(0, 1)
            states = integrate_network(
                terms,
                balloon.SIGNAL_DECAY_RATE * np.exp(parameters.decay),
                balloon.TRANSIT_TIME * np.exp(parameters.transit),
                self._inputs,
                self._segment_durations,
                step_counts.astype(np.int64),
                self._output_indices,
                exact=self.exact,
            )
            volume, deoxy = states[:, self._sample_indices, rows[:, None], : len(batch)]
            epsilon: Any = np.exp(parameters.epsilon[: len(batch)])
            out[..., start : start + batch_size] = balloon.compute_bold_signal(
                volume, deoxy, epsilon, self.echo_time
            )
        return out
