"""Analytic derivatives of the BOLD signal of a network that is expanded about rest."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from bayesimg.arrays import Floats, Integers
from bayesimg.models import balloon
from bayesimg.models.network import DRIVING_INPUT_SCALE, NetworkForwardModel, NetworkParameters
from bayesimg.models.network_adjoint import LinearSystem, Trajectory
from bayesimg.models.network_integration import compute_linearised_derivatives
from bayesimg.models.network_sensitivity import integrate_sensitivities

_COMPLEX_STEP = 1e-10


def _build_haemodynamic_matrices(log_decay: Any, log_transit: Any) -> Any:
    """Return `LinearSystem.haemodynamics`. The arguments may be complex."""
    activity, signal, flow, volume, deoxy = np.eye(1 + balloon.STATE_COUNT)[..., None]
    rates = compute_linearised_derivatives(
        *(activity, signal, flow, volume, deoxy),
        balloon.SIGNAL_DECAY_RATE * np.exp(log_decay),
        balloon.AUTOREGULATION_RATE,
        balloon.TRANSIT_TIME * np.exp(log_transit),
    )
    return np.array(np.broadcast_arrays(*rates))


class DifferentiableNetwork(NetworkForwardModel):
    """A forward model with the derivatives of its integration scheme, unless it is `exact`."""

    @cached_property
    def _connection_entries(self) -> tuple[Integers, Integers, Integers]:
        """Each free connection's input, target and source in the matrix [E, C u / 16].

        The inputs are numbered from 1, and 0 stands for A.
        """
        network = self.network
        masks = network.unpack_parameters(
            network.expand_free_parameters(np.ones(len(network.free_indices)), 0.0)
        )
        coupling = np.nonzero(np.concatenate([masks.A[None], masks.B]))
        targets, inputs = np.nonzero(masks.C)
        drive = 1 + inputs, targets, np.full_like(targets, len(network.regions))
        return tuple(np.hstack([coupling, drive]))

    def _build_system(self, parameters: NetworkParameters) -> tuple[LinearSystem, Floats]:
        """Return the system, and the derivatives [level, connection] of `_connection_entries`."""
        system = LinearSystem(
            self._compute_coupling(parameters),
            DRIVING_INPUT_SCALE * self._unique_inputs @ parameters.C.T,
            _build_haemodynamic_matrices(parameters.decay, parameters.transit),
        )
        inputs, targets, sources = self._connection_entries
        derivatives = np.insert(self._unique_inputs, 0, 1, axis=1)[:, inputs]
        derivatives[:, sources == len(self.network.regions)] *= DRIVING_INPUT_SCALE
        regions = targets[is_self := targets == sources]
        derivatives[:, is_self] *= np.where(
            inputs[is_self],
            -np.exp(parameters.A[regions, regions]) / 2,
            system.coupling[:, regions, regions],
        )
        return system, derivatives

    def _differentiate_bold(self, volume: Any, deoxy: Any, log_epsilon: Any) -> Floats:
        """Return the derivatives of BOLD with respect to each argument, on a new last axis."""
        steps = 1j * _COMPLEX_STEP * np.eye(3)
        signal: Any = balloon.compute_bold_signal(
            volume[..., None] + steps[0],
            deoxy[..., None] + steps[1],
            np.exp(log_epsilon + steps[2]),
            self.echo_time,
        )
        return signal.imag / _COMPLEX_STEP

    def differentiate_connections(self, free_parameters: Floats) -> Floats:
        """Return the derivatives of BOLD as [region, scan, connection], in float32."""
        parameters, n = self._unpack_free_parameters(free_parameters), len(self.network.regions)
        system, derivatives = self._build_system(parameters)
        _, targets, sources = self._connection_entries
        # The connections into each target fill the first slots of its row.
        slots = np.cumsum(targets[:, None] == range(n), axis=0)[range(len(targets)), targets] - 1
        source_indices = np.zeros((n, slots.max() + 1), int)
        entry_derivatives = np.zeros((len(derivatives), *source_indices.shape))
        source_indices[targets, slots], entry_derivatives[:, targets, slots] = sources, derivatives
        segments = zip(
            self._unique_input_indices.ravel().tolist(),
            self._segment_durations.round(9).tolist(),
            self._compute_step_counts(free_parameters).astype(int).tolist(),
            strict=True,
        )
        results = integrate_sensitivities(system, source_indices, entry_derivatives, segments)
        columns = np.ravel_multi_index((targets, slots), source_indices.shape)
        out = np.empty((*self._sample_indices.shape, len(columns)), np.float32)
        for index, (states, sensitivities) in zip(self._output_indices, results, strict=True):
            if index >= 0:
                regions, scans = np.nonzero(self._sample_indices == index)
                volume, deoxy = states[regions, 2:].T
                gradients = self._differentiate_bold(volume, deoxy, parameters.epsilon)
                rows = gradients[:, None, :2].astype(np.float32) @ sensitivities[regions, 2:]
                out[regions, scans] = rows[:, 0].take(columns, axis=1)
        return out

    def predict_with_pullback(
        self, free_parameters: Floats
    ) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return BOLD [region, scan], and a map from its gradients to those of the parameters."""
        step_counts = self._compute_step_counts(free_parameters)
        if not self._is_integrable(step_counts):
            return np.full(self._sample_indices.shape, np.nan), lambda _: np.nan * free_parameters
        parameters, counts = self._unpack_free_parameters(free_parameters), step_counts.astype(int)
        system, derivatives = self._build_system(parameters)
        trajectory = Trajectory(
            system,
            np.repeat(self._unique_input_indices, counts),
            np.repeat(self._segment_durations / counts, counts),
        )
        sample_steps = counts.cumsum()[self._output_indices >= 0][self._sample_indices]
        regions = np.arange(len(sample_steps))[:, None]
        volume, deoxy = (trajectory.states[sample_steps, row, regions] for row in (3, 4))

        def pull_back(weights: Floats) -> Floats:
            terms = weights[..., None] * self._differentiate_bold(volume, deoxy, parameters.epsilon)
            state_gradient = np.zeros(trajectory.states.shape)
            indices: Any = sample_steps[..., None], [3, 4], regions[..., None]
            np.add.at(state_gradient, indices, terms[..., :2])
            coupling, drive, haemodynamics = trajectory.backpropagate_gradient(state_gradient)
            _, targets, sources = self._connection_entries
            entries = np.dstack([coupling, drive])[:, targets, sources]
            transit, decay = (
                _build_haemodynamic_matrices(
                    parameters.decay + steps[1], parameters.transit + steps[0]
                ).imag
                * (haemodynamics / _COMPLEX_STEP)
                for steps in 1j * _COMPLEX_STEP * np.eye(2)
            )
            others = np.r_[transit.sum(axis=(0, 1)), decay.sum(), terms[..., 2].sum()]
            other_indices = self.network.free_indices[len(targets) :] - len(self.network.prior_mean)
            return np.r_[np.sum(entries * derivatives, axis=0), others[other_indices]]

        epsilon: Any = np.exp(parameters.epsilon)
        signal: Any = balloon.compute_bold_signal(volume, deoxy, epsilon, self.echo_time)
        return signal, pull_back
