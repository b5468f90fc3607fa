import numpy as np
import pytest
from helpers import ROOT, compute_buxton_signal, compute_coverage
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from bayesimg.analyses.fit import Options, Status, fit
from bayesimg.errors import InputError
from bayesimg.models import PerVolume, aslrest
from bayesimg.models.aslrest import AslComponents, AslPhysiology, AslTiming
from bayesimg.models.custom import load_definition
from bayesimg.models.exponentials import build_exponential_model
from bayesimg.models.linear import build_linear_model, build_polynomial_model

TIMES = np.repeat(np.linspace(0.3, 3.6, 12), 3)


@given(st.floats(0, 4), st.floats(0.1, 2), st.floats(0.5, 2), st.booleans())
def test_tissue_signal_matches_buxton_model(time, arrival, bolus, pulsed):
    actual = aslrest.compute_tissue_signal(
        time, 0.0, arrival, bolus, float(pulsed), 1.3, 1.65, 0.01 / 0.9, 1.0
    )
    assert actual == pytest.approx(
        compute_buxton_signal(time, arrival, bolus, not pulsed), abs=1e-12
    )


@pytest.mark.parametrize("pulsed", [0.0, 1.0])
@pytest.mark.parametrize("time", [0.5, 1.0, 1.9, 3.5])
def test_dispersed_signals_match_numerical_convolution(pulsed, time):
    kernel = stats.gamma(1 + np.exp(-0.3), scale=np.exp(-2.0))

    def compute_arterial_input(t):
        return (
            2 * np.exp(-(t if pulsed else 0.7) / 1.65) * (kernel.cdf(t - 0.7) - kernel.cdf(t - 1.9))
        )

    expected_tissue = integrate.quad(
        lambda t: compute_arterial_input(t) * np.exp(-(time - t) / 1.3), 0, time, points=[0.7, 1.9]
    )[0]
    assert aslrest.compute_dispersed_tissue(
        time, 0, 0.7, 1.2, pulsed, 1.3, 1.65, 0, 1, 2.0, -0.3
    ) == pytest.approx(expected_tissue, abs=1e-7)
    assert aslrest.compute_dispersed_arterial(
        time, 0, 0.7, 1.2, pulsed, 1.65, 2.0, -0.3
    ) == pytest.approx(compute_arterial_input(time), abs=1e-7)


def build_asl_model(continuous=True, **components):
    return aslrest.build_aslrest_model(
        AslTiming(TIMES, np.full(36, 1.0), continuous),
        AslPhysiology(arrival=0.9, arrival_sd=0.15),
        AslComponents(**components),
    )


def load_t1_recovery_model():
    path = ROOT / "share/models/t1_recovery.py"
    return load_definition(path.read_text(), str(path)).build_model(ti=PerVolume(TIMES))


MODELS = {
    "continuous": build_asl_model(),
    "pulsed, with bolus and T1s": build_asl_model(False, inferred=["arrival", "bolus", "t1"]),
    "dispersed": build_asl_model(
        dispersion=True, artery=True, inferred=["arrival", "dispersion"]
    ).with_prior("fblood", prior="gaussian"),
    "grey and white": build_asl_model(white=True, fractions=(0.6, 0.3), inferred=[]),
    "exp": build_exponential_model(TIMES).with_prior("r1", sd=0.4),
    "poly": build_polynomial_model(36, 0),
    "linear": build_linear_model(np.column_stack([np.sin(TIMES), np.cos(TIMES)])),
    "custom": load_t1_recovery_model(),
}


def compute_reference_signal(model, values):
    """Evaluate the model's functions without compilation."""

    def resolve_argument(binding, volume):
        if isinstance(binding, PerVolume):
            return float(binding.values[volume])
        return (
            values[binding]
            if isinstance(binding, str)
            else float(getattr(binding, "values", binding))
        )

    def evaluate_term(term, volume):
        shape = term.function(
            **{name: resolve_argument(binding, volume) for name, binding in term.arguments.items()}
        )
        return shape * values.get(term.amplitude, 1.0)

    return [sum(evaluate_term(term, volume) for term in model.terms) for volume in range(36)]


@pytest.mark.parametrize("name", MODELS)
def test_model_intervals_cover_parameters_drawn_from_prior(name, rng):
    model = MODELS[name]
    for parameter in model.parameters:
        if parameter.linear:
            model = model.with_prior(parameter.name, mean=50.0, sd=10.0, relative=False)

    def draw_from_prior(p):
        return float(
            p.mean * rng.lognormal(0, p.sd) if p.transform == "log" else rng.normal(p.mean, p.sd)
        )

    truths = [{p.name: draw_from_prior(p) for p in model.parameters} for _ in range(500)]
    signal = np.array([compute_reference_signal(model, truth) for truth in truths])
    data = rng.normal(signal, 4)
    result = fit(data, model, Options("importance"))
    assert np.mean(result.get_status_map() == Status.FITTED) > 0.9
    assert model.free_parameters
    for parameter in model.free_parameters:
        truth = [entry[parameter.name] for entry in truths]
        coverage = compute_coverage(result.mean(parameter.name), result.sd(parameter.name), truth)
        assert 0.91 < coverage < 0.985, parameter.name
    default_fit = fit(data, model)
    assert np.median(np.std(default_fit.predict_signal().T - signal, axis=1)) < 2


def test_high_degree_polynomial_on_long_series_matches_least_squares(rng):
    x = np.arange(1.0, 301)
    data = rng.normal(1e4 + 20 * np.sin(x / 40), 1, (5, 300))
    result = fit(data, build_polynomial_model(300, 6))
    expected = [np.polynomial.Polynomial.fit(x, series, 6)(x) for series in data]
    np.testing.assert_allclose(result.predict_signal().T, expected, atol=0.02)
    assert np.all(result.get_status_map() == Status.FITTED)


def test_linear_model_error_names_collinear_regressors():
    with pytest.raises(InputError, match="not independent: a, c"):
        build_linear_model(
            np.column_stack([np.ones(5), np.arange(5), np.full(5, 2)]), ["a", "b", "c"]
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def signal(:", "line 1: SyntaxError"),
        ("x = 1\ny = z", "line 2: NameError"),
        ("PARAMETERS = []", r"must define a function signal\(\)"),
        ("def signal(x): return x", "must define PARAMETERS"),
        (
            "from bayesimg.models import *\nPARAMETERS = [Parameter('x', -1, 1, transform='log')]",
            "outside the range",
        ),
    ],
)
def test_invalid_model_file_raises_input_error(source, message):
    with pytest.raises(InputError, match=message):
        load_definition(source, "mine.py")
