"""Bounds, vector inputs, derived maps, quantiles and draws of user-defined models."""

import math
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from helpers import ROOT
from scipy import special, stats

import bayesimg
from bayesimg.analyses.fit import Options, fit
from bayesimg.errors import AnalysisWarning, InputError
from bayesimg.models import Model, Parameter, PerVolume, Term

MODEL = """
from bayesimg.models import amplitude

PARAMETERS = [amplitude("a"), amplitude("b")]
DERIVED = {"difference": lambda a, b: a - b}

def signal(g_x, g_y, g_z, a, b):
    return a * g_x + b * (g_x + g_y - 2 * g_z)
"""
LEVELS, VOLUME_COUNT = (0.9, 0.1), 30


@pytest.fixture
def linear_problem(shell, rng):
    Path("model.py").write_text(MODEL)
    vectors = rng.normal([[3], [0], [0]], 1, (3, VOLUME_COUNT))
    design = np.column_stack([vectors[0], np.array([1, 1, -2]) @ vectors])
    series = rng.normal(design @ [5, 2], 1, (4, 4, 2, VOLUME_COUNT)).astype("f4")
    np.savetxt("vectors.txt", vectors.T)
    return nib.Nifti1Image(series, np.eye(4)), vectors, design


def fit_model(image, vectors, **options):
    options = {"noise": "white", "model_options": {"g": vectors}} | options
    return bayesimg.run_fit(image, loadmodels="model.py", **options).maps


@pytest.mark.parametrize("method", ["vb", "mcmc"])
def test_summaries_match_the_student_t_posterior(linear_problem, method):
    image, vectors, design = linear_problem
    source = vectors if method == "vb" else "vectors.txt"
    maps = fit_model(image, source, method=method, quantile=LEVELS, save_draws=True)
    rows = {name: maps[name].get_fdata().reshape(32, -1).T for name in maps}
    estimates, squares, *_ = np.linalg.lstsq(design, image.get_fdata().reshape(32, -1).T)
    dof, covariance = VOLUME_COUNT - 2, np.linalg.inv(design.T @ design)
    for name, weights in (("a", np.array([1, 0])), ("difference", np.array([1, -1]))):
        scale = np.sqrt(weights @ covariance @ weights * squares / dof)
        exact = stats.t(dof, weights @ estimates, scale)
        errors = (rows[f"quantiles_{name}"] - exact.ppf(np.array(LEVELS)[:, None])) / scale
        assert np.abs(errors.mean(axis=1)).max() < 0.07 and np.abs(errors).max() < 0.45
        assert np.abs((rows[f"mean_{name}"] - exact.mean()) / scale).max() < 0.3
        assert np.mean(rows[f"std_{name}"] / exact.std()) == pytest.approx(1, abs=0.03)
    assert len(rows["draws_a"]) == 500
    np.testing.assert_allclose(rows["draws_difference"], rows["draws_a"] - rows["draws_b"], 1e-5)


def test_invalid_requests_are_rejected(linear_problem):
    image, vectors, _ = linear_problem
    with pytest.raises(InputError, match="gives no draws"):
        fit_model(image, vectors, method="grid", quantile=0.5)
    with pytest.raises(InputError, match="found 95"):
        fit_model(image, vectors, quantile=95)
    np.savetxt("short.txt", vectors[:, 1:])
    with pytest.raises(InputError, match="expected 3 by 30 values"):
        fit_model(image, "short.txt")
    for derived in ('{"A": abs}', '{"c": lambda c: c}', '{"c": lambda a: max(a, 0)}', "[]"):
        Path("model.py").write_text(f"{MODEL}\nDERIVED = {derived}")
        with pytest.raises(InputError, match="DERIVED"):
            fit_model(image, vectors)
    Path("model.py").write_text(MODEL + 'DERIVED = {"c": lambda a: (-a) ** 0.5}')
    with pytest.warns(AnalysisWarning, match="c is not finite for some draws in 32 voxel"):
        fit_model(image, vectors)


def compute_decay(time, rate):
    return math.exp(-time * rate)


@pytest.mark.parametrize("method", ["grid", "mcmc", "vb"])
def test_bounded_posterior_matches_quadrature(method, rng):
    times, (low, high), noise_sd = np.linspace(0.05, 1, 12), (2.0, 5.0), 0.03
    series = rng.normal(np.exp(-3.2 * times), noise_sd, (4, 4, 1, 12)).astype("f4")
    term = Term(compute_decay, {"time": PerVolume(times), "rate": "rate"})
    model = Model([Parameter("rate", 3.0, 1.0, bounds=(low, high))], [term])
    result = fit(series, model, Options(method))
    logits = np.linspace(-8, 8, 2001)
    rates = low + (high - low) * special.expit(logits)
    squares = ((series.reshape(16, 1, 12) - np.exp(-np.outer(rates, times))) ** 2).sum(axis=2)
    weights = special.softmax(-6 * np.log(squares) - (logits - np.log(1 / 2)) ** 2 / 2, axis=1)
    means = weights @ rates
    sds = np.sqrt(weights @ rates**2 - means**2)
    assert np.abs((result.mean("rate").ravel() - means) / sds).max() < 0.25
    assert np.mean(result.sd("rate").ravel() / sds) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "options",
    [{"bounds": (0, np.inf)}, {"bounds": (2, 3)}, {"bounds": (0, 2), "transform": "log"}],
)
def test_invalid_bounds_are_rejected(options):
    with pytest.raises(InputError, match=r"rate: .*(bounds|outside the range)"):
        Parameter("rate", 1.0, 1.0, **options)


def test_ivim_intervals_cover_the_truth_and_ppm_knows_the_bounds(rng):
    shape, bvals = (8, 8, 4, 1), np.array([0, 10, 20, 40, 60, 100, 150, 200, 400, 600, 800, 1000])
    # The truth is drawn from the model's priors, under which the intervals are exact.
    f, d, d_star = (
        low
        + (high - low) * special.expit(rng.normal(np.log((mean - low) / (high - mean)), 1, shape))
        for mean, low, high in ((0.08, 0, 1), (0.001, 0, 0.004), (0.02, 0.004, 0.2))
    )
    signal = 1000 * (f * np.exp(-bvals * d_star) + (1 - f) * np.exp(-bvals * d))
    result = bayesimg.run_fit(
        nib.Nifti1Image(rng.normal(signal, 10).astype("f4"), np.eye(4)),
        loadmodels=ROOT / "share/models/ivim.py",
        model_options={"bvals": bvals},
        method="mcmc",
        noise="white",
        quantile=(0.025, 0.975),
    )
    for name, truth in {"f": f, "d": d, "d_star": d_star, "flow": f * d_star}.items():
        low, high = np.split(result.maps[f"quantiles_{name}"].get_fdata(), 2, axis=3)
        assert 0.9 < np.mean((low < truth) & (truth < high)) < 0.99
    ppm = bayesimg.run_ppm(result, parameter="d", effect=0.001, probability=0.95).maps["ppm"]
    assert np.mean((ppm.get_fdata() > 0.5) == (d[..., 0] > 0.001)) > 0.9
