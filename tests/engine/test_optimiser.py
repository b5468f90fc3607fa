"""The Gauss-Newton driver for one large model, against SciPy's least squares."""

import numpy as np
import pytest
from scipy.optimize import least_squares

from bayesimg.engine.variational_laplace.optimiser import (
    QuadraticApproximation,
    maximise_log_density,
)

TIMES = np.linspace(0, 3, 30)


def compute_residuals(location):
    """Return the whitened residuals of an exponential decay, then those of a unit prior."""
    signal = np.exp(location[0] - location[1] * TIMES)
    return np.r_[10 * (signal - 3 * np.exp(-TIMES) - 0.1 * np.cos(9 * TIMES)), location]


def linearise(location):
    if location[0] > 1.3:
        return None
    residuals = compute_residuals(location)
    jacobian = np.transpose(
        [compute_residuals(location + 1e-20j * e).imag / 1e-20 for e in np.eye(2)]
    )
    return QuadraticApproximation(
        location, -residuals @ residuals / 2, -residuals @ jacobian, jacobian.T @ jacobian
    )


@pytest.mark.parametrize("initial", [[0.0, 0.0], [-2.0, 2.0], [1.0, 0.9]])
@pytest.mark.parametrize("step_length", [None, 1.0, 1.5])
def test_mode_and_covariance_match_least_squares(initial, step_length):
    expected = least_squares(compute_residuals, initial)
    mode, _, converged = maximise_log_density(
        linearise,
        linearise(np.array(initial)),
        tolerance=1e-9,
        max_iterations=99,
        step_length=step_length,
    )
    assert converged
    np.testing.assert_allclose(mode.location, expected.x, atol=1e-4)
    np.testing.assert_allclose(mode.covariance, np.linalg.inv(expected.jac.T @ expected.jac), 1e-3)


def test_iteration_limit_is_reported_as_unconverged():
    _, iteration_count, converged = maximise_log_density(
        linearise, linearise(np.zeros(2)), tolerance=1e-9, max_iterations=1
    )
    assert (iteration_count, converged) == (1, False)
