"""Diffusion data that contradict their gradient table, or that are zero-filled."""

import numpy as np
import pytest
from helpers import compute_diffusion_signal, create_gradient_table, draw_unit_vectors

from bayesimg.analyses.fibres import Gradients, Settings, fibres
from bayesimg.analyses.gradient_tables.consistency import check_gradient_table
from bayesimg.analyses.missing import find_zero_filled_voxels
from bayesimg.engine.methods.mcmc import McmcSchedule
from bayesimg.errors import InputError
from bayesimg.models.ball_and_sticks import BallAndSticksVariant

B_VALUES, VECTORS = create_gradient_table(60)
VOXEL_COUNT = 400


def simulate_series(rng, axes, diffusivity=1.2e-3, noise_sd=30):
    """Return magnitudes [volume, voxel] for fibres [voxel, fibre, xyz]."""
    fractions = np.full(axes.shape[:2], 0.6 / axes.shape[1])
    signal = 1000 * compute_diffusion_signal(B_VALUES, VECTORS, fractions, axes, diffusivity, 0.2).T
    return np.hypot(rng.normal(signal, noise_sd), rng.normal(0 * signal, noise_sd))


@pytest.fixture
def series(rng):
    return simulate_series(rng, draw_unit_vectors(rng, VOXEL_COUNT, 1))


@pytest.mark.parametrize(
    ("b_values", "vectors", "message"),
    [
        (B_VALUES[::-1], VECTORS[::-1], "b-values do not match the order"),
        (np.sort(B_VALUES), VECTORS, "b-values do not match the order"),
        (B_VALUES, np.r_[VECTORS[:4], np.roll(VECTORS[4:], 1, axis=0)], "b-vectors do not match"),
        (B_VALUES / 10, VECTORS, "expected b in s/mm²"),
        (B_VALUES * 100, VECTORS, "expected b in s/mm²"),
    ],
)
def test_table_that_contradicts_the_signal_is_rejected(series, b_values, vectors, message):
    with pytest.raises(InputError, match=message):
        fibres(series.T, Gradients.of(b_values, vectors))


@pytest.mark.parametrize("noise_sd", [1, 30, 150])
@pytest.mark.parametrize("tissue", ["parallel", "orthogonal", "water", "fixed", "dropout"])
def test_correct_table_is_accepted(rng, caplog, tissue, noise_sd):
    axes = {
        "parallel": np.tile(np.eye(3)[:1], (VOXEL_COUNT, 1, 1)),
        "orthogonal": np.linalg.qr(rng.normal(size=(VOXEL_COUNT, 3, 3)))[0],
    }.get(tissue, draw_unit_vectors(rng, VOXEL_COUNT, 1))
    diffusivity = {"water": 3e-3, "fixed": 3e-4}.get(tissue, 1.2e-3)
    series = simulate_series(rng, axes, diffusivity, noise_sd)
    series[10] *= 0.4 if tissue == "dropout" else 1
    check_gradient_table(series, Gradients.of(B_VALUES, VECTORS))
    assert not caplog.records


def test_zero_filled_voxels_are_excluded_and_volumes_rejected(rng):
    data = simulate_series(rng, draw_unit_vectors(rng, 20, 1), 7e-4, 10).T
    data[:3, 20:25] = 0
    gradients = Gradients.of(B_VALUES, VECTORS)
    settings = Settings(
        BallAndSticksVariant(fibres=1, model=1, ard=()), schedule=McmcSchedule(10, 10, 1)
    )
    status = fibres(data, gradients, settings).get_status_map()
    assert np.flatnonzero(status == 4).tolist() == [0, 1, 2]
    data[:, 7] = 0
    with pytest.raises(InputError, match=r"volume\(s\) 7 "):
        fibres(data, gradients, settings)


@pytest.mark.parametrize("is_rounded", [False, True])
def test_clipped_noise_is_not_zero_filling(rng, is_rounded):
    series = np.maximum(rng.normal(1000 * np.exp(-3e-3 * B_VALUES)[:, None], 20, (64, 1000)), 0)
    assert not find_zero_filled_voxels(series.round() if is_rounded else series).any()


def test_zeros_among_integer_differences_are_not_zero_filling(rng):
    series = rng.normal(100, 35, (48, 20_000)).round()
    assert not find_zero_filled_voxels(series).any()
