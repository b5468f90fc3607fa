"""Optimisation of a model whose Jacobian is expensive, by a search between linearisations.

Gauss-Newton takes short steps along a curved ridge. Each inner search follows the ridge on the
exact density, with cheap derivatives and the last Gauss-Newton precision as its preconditioner.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import scipy

from bayesimg.arrays import Floats
from bayesimg.engine.variational_laplace.optimiser import QuadraticApproximation

# With the centre, the finite differences fill eight SIMD lanes.
_MAX_DIRECTIONS = 7
_FINITE_DIFFERENCE_STEP = 1e-6  # in posterior SDs
_MAX_INNER_ITERATIONS, _RELATIVE_GRADIENT_TOLERANCE = 12, 0.02
_INVALID_COST = 1e10
_MAX_QUASI_NEWTON_ITERATIONS, _HISTORY_LENGTH, _RELATIVE_RMS_GRADIENT_TOLERANCE = 30, 30, 0.1
# A Bayes factor of 20, "strong" in Kass and Raftery (1995).
_MAX_FREE_ENERGY_LOSS = 3.0
_MAX_STATIONARY_STEP = 0.1  # the root mean square of the Gauss-Newton step, in posterior SDs


def _maximise_in_span(
    compute_log_densities: Callable[[Floats], Floats],
    quadratic: QuadraticApproximation,
    directions: Floats,
    gain: float,
) -> Floats:
    """Return the best step in the span of `directions`, by BFGS from the Gauss-Newton precision."""
    values, vectors = np.linalg.eigh(directions @ quadratic.precision @ directions.T)
    is_independent = values > 1e-12 * values.max()
    basis = (vectors[:, is_independent] / np.sqrt(values[is_independent])).T @ directions
    points = quadratic.location + np.pad(_FINITE_DIFFERENCE_STEP * basis, [(1, 0), (0, 0)])

    def compute_cost(coordinates: Floats) -> tuple[float, Floats]:
        costs = quadratic.log_density - compute_log_densities(points + coordinates @ basis)
        if not np.isfinite(costs).all():
            return _INVALID_COST, np.zeros(len(basis))
        return costs[0], (costs[1:] - costs[0]) / _FINITE_DIFFERENCE_STEP

    tolerance = _RELATIVE_GRADIENT_TOLERANCE * min(gain, 10) ** 0.5
    options = {"maxiter": _MAX_INNER_ITERATIONS, "gtol": tolerance}
    result = scipy.optimize.minimize(
        compute_cost, np.zeros(len(basis)), method="BFGS", jac=True, options=options
    )
    return result.x @ basis


class SubspaceSearch:
    """Sequential subspace optimisation (Narkiss and Zibulevsky 2005), by finite differences.

    `compute_log_densities` takes [point, parameter].
    """

    def __init__(self, compute_log_densities: Callable[[Floats], Floats]) -> None:
        self._compute_log_densities = compute_log_densities
        self._history: list[Floats] = []

    def find_step(self, quadratic: QuadraticApproximation, factor: Floats, gain: float) -> Floats:
        """Return the best step in the span of the Gauss-Newton step and the recent steps."""
        newton_step = scipy.linalg.cho_solve((factor, True), quadratic.gradient)
        directions = [newton_step, *self._history][:_MAX_DIRECTIONS]
        step = _maximise_in_span(self._compute_log_densities, quadratic, np.array(directions), gain)
        self._history = [step, *directions]
        return step


def find_quasi_newton_step(
    compute_gradient: Callable[[Floats], tuple[float, Floats]],
    quadratic: QuadraticApproximation,
    factor: Floats,
    gain: float,
) -> Floats:
    """Return a step by L-BFGS. `compute_gradient` returns the log density and its gradient."""
    solve = partial(scipy.linalg.blas.dtrsv, np.asfortranarray(factor), lower=1)

    def compute_cost(coordinates: Floats) -> tuple[float, Floats]:
        log_density, gradient = compute_gradient(quadratic.location + solve(coordinates, trans=1))
        if not (cost := quadratic.log_density - log_density) < _INVALID_COST:
            return _INVALID_COST, np.zeros(len(factor))
        return cost, -solve(gradient)

    options = {
        "maxiter": _MAX_QUASI_NEWTON_ITERATIONS,
        "maxcor": _HISTORY_LENGTH,
        "gtol": _RELATIVE_RMS_GRADIENT_TOLERANCE * (min(gain, 10) / len(factor)) ** 0.5,
    }
    result = scipy.optimize.minimize(
        compute_cost, np.zeros(len(factor)), method="L-BFGS-B", jac=True, options=options
    )
    return solve(result.x, trans=1)


def maximise_by_inner_searches[Quadratic: QuadraticApproximation](
    find_step: Callable[[Quadratic, Floats, float], Floats],
    linearise: Callable[[Floats], Quadratic | None],
    initial: Quadratic,
    *,
    tolerance: float,
    max_iterations: int,
    update_hyperparameters: Callable[[Quadratic, float], Quadratic],
    compute_free_energy: Callable[[Quadratic], float],
    is_valid: Callable[[Floats], bool],
) -> tuple[Quadratic, int, bool]:
    """Return an approximation, the number of steps, and whether they converged.

    With many weakly determined parameters, the density can keep rising towards a narrow mode that
    fits the noise and holds little probability. The free energy then falls, and the search returns
    the nearly stationary iterate at which it was highest, of those whose location `is_valid`.

    `find_step` takes an approximation, the lower Cholesky factor of its precision, and its
    predicted gain. The rest is as for `maximise_log_density`.
    """
    current, best, best_free_energy = initial, initial, -np.inf
    for iteration in range(max_iterations):
        factor = np.linalg.cholesky(current.precision)
        newton_step = scipy.linalg.cho_solve((factor, True), current.gradient)
        gain = current.compute_convergence_error(newton_step)
        free_energy = compute_free_energy(current)
        if free_energy < best_free_energy - _MAX_FREE_ENERGY_LOSS:
            return best, iteration, True
        if gain < tolerance:
            return current, iteration, True
        is_stationary = 2 * gain / len(factor) < _MAX_STATIONARY_STEP**2
        if is_stationary and free_energy > best_free_energy and is_valid(current.location):
            best, best_free_energy = current, free_energy
        trial = linearise(current.location + find_step(current, factor, gain))
        if trial is None or not trial.log_density > current.log_density:
            return current, iteration + 1, False
        current = update_hyperparameters(trial, gain)
    return current, max_iterations, False
