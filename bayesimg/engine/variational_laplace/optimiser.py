"""Gauss-Newton with a Laplace posterior, for one model with many parameters.

`methods.gauss_newton` instead fits many small models in SIMD lanes. This module needs no numba.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats

_MIN_TRUST_RADIUS = 1e-7
# Where no step improves the fit, a predicted improvement below this is numerical error.
_STALLED_TOLERANCE = 0.01


@dataclass(frozen=True, eq=False)
class QuadraticApproximation:
    """A log joint density at `location`, its gradient, and its Gauss-Newton precision.

    At the mode this is the Laplace posterior. A subclass may add what its model computed there.
    """

    location: Floats
    log_density: float
    gradient: Floats
    precision: Floats

    @property
    def covariance(self) -> Floats:
        """The inverse of the precision."""
        return np.linalg.inv(self.precision)

    def compute_convergence_error(self, step: Floats) -> float:
        """Return the size of the Gauss-Newton `step`: by default, its predicted gain in nats."""
        return float(self.gradient @ step) / 2


def _solve_trust_region_step(gradient: Floats, curvature: Floats, trust_radius: float) -> Floats:
    """Return the optimal step within `trust_radius`, by Newton's method on the damping."""
    values, vectors = np.linalg.eigh(curvature)
    projected, damping = vectors.T @ gradient, max(0.0, 0.05 - values[0])
    for _ in range(20):
        step = projected / (values + damping)
        if not (length := np.sqrt(step @ step)) > 1.05 * trust_radius:
            break
        damping += (length / trust_radius - 1) * length**2 / np.sum(step**2 / (values + damping))
    return vectors @ step


def _update_secant_correction(
    correction: Floats, step: Floats, change: Floats, curvature: Floats
) -> Floats:
    """Update the secant `correction` to the Gauss-Newton Hessian from a `change` of gradient.

    Without it, fits with large residuals converge slowly (Dennis et al. 1981).
    """
    expected = change - curvature @ step
    if (step_curvature := change @ step) <= 0:
        return np.zeros_like(correction)
    correction = correction * min(
        1.0, abs(float(step @ expected / (step @ correction @ step + 1e-300)))
    )
    error, direction = expected - correction @ step, change / step_curvature
    outer = np.outer(error, direction)
    return correction + outer + outer.T - (error @ step) * np.outer(direction, direction)


def maximise_log_density[Quadratic: QuadraticApproximation](
    linearise: Callable[[Floats], Quadratic | None],
    initial: Quadratic,
    *,
    tolerance: float,
    max_iterations: int,
    trust_radius: float = 0.5,
    step_length: float | None = None,
    update_hyperparameters: Callable[[Quadratic, float], Quadratic] = lambda quadratic, _: (
        quadratic
    ),
) -> tuple[Quadratic, int, bool]:
    """Return the approximation at the mode, the number of steps, and whether they converged.

    Parameters
    ----------
    linearise : callable
        Approximates the log density at a location, or returns None where it is not finite, which
        shortens the step. The trust region is a sphere, so parameters should be in prior SDs.
    initial : QuadraticApproximation
        The result of `linearise` at the initial values.
    tolerance : float
        The result of `compute_convergence_error` below which the search has converged.
    max_iterations : int
        The maximum number of calls of `linearise`.
    trust_radius : float
        The maximum length of the first step.
    step_length : float, optional
        Without a trust region, take this multiple of every Gauss-Newton step. It suits an
        approximate gradient, as of a noisy image, whose steps need not raise the log density.
    update_hyperparameters : callable, optional
        Called after each accepted step, with the convergence error before it. It may
        change the density, such as its noise level, and returns the new approximation there.
    """
    current, iteration_count = initial, 0
    correction, use_correction = np.zeros_like(current.precision), False
    while True:
        gradient, precision = current.gradient, current.precision
        step = np.linalg.solve(precision, gradient)
        error = current.compute_convergence_error(step)
        has_stalled = trust_radius <= _MIN_TRUST_RADIUS
        converged = error < (max(_STALLED_TOLERANCE, tolerance) if has_stalled else tolerance)
        if converged or has_stalled or iteration_count == max_iterations:
            return current, iteration_count, converged
        iteration_count += 1
        if step_length:
            step *= step_length
        else:
            curvature = precision + use_correction * correction
            step = _solve_trust_region_step(gradient, curvature, trust_radius)
        length = float(np.linalg.norm(step))
        if (trial := linearise(current.location + step)) is None:
            trust_radius, step_length = length / 4, None
            continue
        if step_length:
            current = update_hyperparameters(trial, error)
            continue
        gain = trial.log_density - current.log_density
        uncorrected = step @ (gradient - precision @ step / 2)
        corrected = uncorrected - step @ correction @ step / 2
        ratio = gain / (corrected if use_correction else uncorrected)
        use_correction = bool(abs(gain - corrected) < abs(gain - uncorrected))
        if ratio > 0.7:
            trust_radius = max(trust_radius, 2 * length)
        elif not ratio > 0.25:
            trust_radius = length / 3
        if gain > 0:
            change = gradient - trial.gradient
            correction = _update_secant_correction(correction, step, change, trial.precision)
            current = update_hyperparameters(trial, error)
