import numpy as np
import pytest
from scipy.integrate import solve_ivp

from bayesimg.models import balloon


def compute_published_derivatives(time, states):
    """Friston's equations as published, without the log transform of the states."""
    s, f, v, q = states
    outflow = v ** (1 / 0.32)
    return [
        0.5 * (time < 2) - 0.64 * s - 0.32 * (f - 1),
        s,
        (f - outflow) / 2,
        (f * (1 - 0.6 ** (1 / f)) / 0.4 - outflow * q / v) / 2,
    ]


def test_log_states_match_published_equations():
    def compute_log_derivatives(time, states):
        return balloon.compute_state_derivatives(0.5 * (time < 2), *states, 0.64, 0.32, 2.0)

    settings = {"t_span": (0, 30), "t_eval": np.arange(30), "rtol": 1e-9, "atol": 1e-11}
    _, _, v, q = solve_ivp(compute_published_derivatives, y0=[0, 1, 1, 1], **settings).y
    _, _, log_v, log_q = solve_ivp(compute_log_derivatives, y0=np.zeros(4), **settings).y
    k1, k2, k3 = 4.3 * 40.3 * 0.4 * 0.03, 1.4 * 25 * 0.4 * 0.03, 1 - 1.4
    expected = 4 * (k1 * (1 - q) + k2 * (1 - q / v) + k3 * (1 - v))
    assert balloon.compute_bold_signal(log_v, log_q, 1.4, 0.03) == pytest.approx(expected, abs=1e-5)
    assert expected.argmax() in (4, 5, 6)
