"""The observed series of a network: its BOLD signal, in unknown units and with an unknown lag."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.models.network_derivatives import DifferentiableNetwork

_FINITE_DIFFERENCE_STEP = 1e-7


def delay_series(series: Floats, shift: Floats) -> Floats:
    """Delay `series` [..., scan, column] by `shift` scans, a scalar or one for each column.

    The interpolation is quadratic between neighbouring scans, and linear at either end.
    """
    differences = np.diff(series, axis=-2)
    forward_weight, backward_weight = shift * (shift - 1) / 2, shift * (shift + 1) / 2
    delayed = series.copy()
    delayed[..., :-1, :] += forward_weight * differences
    delayed[..., 1:, :] -= backward_weight * differences
    delayed[..., 0, :] -= backward_weight * differences[..., 0, :]
    delayed[..., -1, :] += forward_weight * differences[..., -1, :]
    return delayed


def _transpose_delay(weights: Floats, shift: Floats) -> Floats:
    """Apply the transpose of `delay_series` to `weights` [region, scan]."""
    forward_weight, backward_weight = shift * (shift - 1) / 2, shift * (shift + 1) / 2
    differences = forward_weight * weights[:, :-1] - backward_weight * weights[:, 1:]
    differences[:, 0] -= backward_weight * weights[:, 0]
    differences[:, -1] += forward_weight * weights[:, -1]
    return weights - np.diff(differences, prepend=0, append=0)


@dataclass(frozen=True, eq=False)
class ObservationModel:
    """Appends up to two parameters to the free parameters of `signal`, in this order.

    With `has_units`: the log of the percent signal change per unit of the data. The driving inputs
    remain in the data's units, so it only sets the response's saturation. Fixing it would bias the
    modulations of a strong response.

    With `tr`: the delay of all responses, in seconds. Fixing it at 0 would turn a timing error into
    a bias of the connections.
    """

    signal: DifferentiableNetwork
    has_units: bool
    tr: float | None

    @cached_property
    def _is_drive(self) -> Mask:
        return np.equal(self.signal.network.parameter_fields, "C")

    def _convert_to_percent(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the network's parameters for a signal in percent, and the percent per unit."""
        count = len(self._is_drive)
        percent = np.exp(points[:, count]) if self.has_units else np.ones(len(points))
        return points[:, :count] * np.where(self._is_drive, percent[:, None], 1.0), percent

    def predict_series(self, points: Floats) -> Floats:
        """Map [point, parameter] to series [region, scan, point]."""
        parameters, percent = self._convert_to_percent(points)
        series = self.signal(parameters) / percent
        return series if self.tr is None else delay_series(series, points[:, -1] / self.tr)

    def compute_jacobian(self, point: Floats) -> tuple[Floats, Floats]:
        """Return the series at `point`, and their float32 derivatives [region, scan, parameter].

        Those for connections are forward sensitivities, and the rest finite differences.
        """
        network = self.signal.network
        count, region_count = len(network.connections), len(network.regions)
        # A transit time affects only its own region, so one perturbation serves them all.
        transit_indices = np.flatnonzero(np.equal(network.parameter_fields, "transit"))
        other_indices = np.arange(count + len(transit_indices), len(point))
        points = np.tile(point, (2 + len(other_indices), 1))
        points[1, transit_indices] += _FINITE_DIFFERENCE_STEP
        points[range(2, len(points)), other_indices] += _FINITE_DIFFERENCE_STEP
        series = self.predict_series(points)
        differences = (series[..., 1:] - series[..., :1]) / _FINITE_DIFFERENCE_STEP
        jacobian = np.zeros((*series.shape[:2], len(point)), np.float32)
        jacobian[..., other_indices] = differences[..., 1:]
        regions = network.free_indices[transit_indices] - len(network.prior_mean) + region_count + 2
        jacobian[regions, :, transit_indices] = differences[regions, :, 0]
        if not (count and np.isfinite(series).all()):
            return series[..., 0], jacobian

        (parameters,), (percent,) = self._convert_to_percent(point[None])
        scales = np.where(self._is_drive[:count], 1, 1 / percent).astype(np.float32)
        shift = np.array([0 if self.tr is None else point[-1] / self.tr], np.float32)
        # One region at a time stays in the processor's cache.
        for region, columns in enumerate(self.signal.differentiate_connections(parameters)):
            jacobian[region, :, :count] = delay_series(scales * columns, shift)
        return series[..., 0], jacobian

    def predict_with_pullback(self, point: Floats) -> tuple[Floats, Callable[[Floats], Floats]]:
        """Return the series at `point`, and a map from their gradients to those of `point`."""
        (parameters,), (percent,) = self._convert_to_percent(point[None])
        signal, pull_back_signal = self.signal.predict_with_pullback(parameters)
        signal, shift = signal / percent, np.array([0 if self.tr is None else point[-1] / self.tr])
        # A central difference of any width is exact, since the interpolation is quadratic.
        earlier, series, later = (delay_series(signal.T, shift + k).T for k in (-1, 0, 1))

        def pull_back(weights: Floats) -> Floats:
            gradient = pull_back_signal(_transpose_delay(weights, shift) / percent)
            extra = []
            if self.has_units:
                extra.append(gradient @ (parameters * self._is_drive) - np.vdot(weights, series))
            if self.tr is not None:
                extra.append(np.vdot(weights, later - earlier) / (2 * self.tr))
            return np.r_[gradient * np.where(self._is_drive, percent, 1), extra]

        return series, pull_back
