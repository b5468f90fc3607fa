"""The stopping rule of the optimiser of large models."""

import numpy as np
import pytest

from bayesimg.engine.variational_laplace.inner_search import maximise_by_inner_searches
from bayesimg.engine.variational_laplace.optimiser import QuadraticApproximation

PARAMETER_COUNT = 100


def linearise(location):
    return QuadraticApproximation(
        location, -location @ location / 2, -location, np.eye(PARAMETER_COUNT)
    )


@pytest.mark.parametrize(
    ("peak", "max_valid", "slope", "expected"),
    [
        pytest.param(1 / 32, 1, 2.0, 1 / 32, id="highest free energy"),
        pytest.param(1 / 2, 1, 2.0, 1 / 16, id="first stationary iterate"),
        pytest.param(1 / 32, 1 / 50, 2.0, 1 / 64, id="first valid iterate"),
        pytest.param(1 / 32, 1, 0.1, 1 / 1024, id="mode, after a small loss"),
    ],
)
def test_search_stops_when_free_energy_falls(peak, max_valid, slope, expected):
    result, _, converged = maximise_by_inner_searches(
        lambda quadratic, *_: quadratic.gradient / 2,
        linearise,
        linearise(np.ones(PARAMETER_COUNT)),
        tolerance=1e-4,
        max_iterations=50,
        update_hyperparameters=lambda quadratic, _: quadratic,
        compute_free_energy=lambda quadratic: -slope * abs(np.log2(quadratic.location[0] / peak)),
        is_valid=lambda location: location[0] <= max_valid,
    )
    assert converged and result.location == pytest.approx(expected)
