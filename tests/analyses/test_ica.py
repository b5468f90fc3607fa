"""Independent components, group ICA and the joint model, on arrays."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg, optimize, stats

from bayesimg.analyses.ica import Settings, decompose, fit_joint, threshold_maps
from bayesimg.analyses.ica.rotation import (
    CONTRASTS,
    Rotation,
    maximise_negentropy,
    orthogonalise_matrix,
)
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.parallel.runner import Runner
from bayesimg.simulation.ica_sources import simulate_ica_run

SHAPE = (20, 20, 12)


def draw_sparse_maps(rng, count=5, signs=(1,)):
    return 2.0 * (rng.random((*SHAPE, count)) < 0.05) * rng.choice(signs, (*SHAPE, count))


def simulate_mixture(rng, maps, volumes=60):
    time_courses = rng.normal(size=(volumes, maps.shape[-1]))
    return 100 + maps @ time_courses.T + rng.normal(size=(*SHAPE, volumes)), time_courses


def match_maps(truth, result):
    """Pair the rows, and return the matched indices in `result` and their correlations."""
    correlations = np.corrcoef(truth, result)[: len(truth), len(truth) :]
    rows, columns = optimize.linear_sum_assignment(np.abs(correlations), maximize=True)
    return columns, correlations[rows, columns]


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_negentropy_gradient_matches_finite_differences(rng, contrast):
    whitened = rng.gamma(2, size=(3, 20000))
    whitened = ((whitened - 2) / np.sqrt(2)).astype(np.float32)
    start, generator = orthogonalise_matrix(rng.normal(size=(3, 3))), np.zeros((3, 3))
    generator[0, 2], generator[2, 0] = 0.01, -0.01
    previous, current, following = (
        Rotation.from_matrix(linalg.expm(k * generator) @ start, whitened, contrast, Runner(1))
        for k in (-1, 0, 1)
    )
    assert current.gradient[0, 2] == pytest.approx(
        (following.negentropy - previous.negentropy) / 0.02, rel=0.01, abs=2e-5
    )
    for nonlinearity, gaussian_mean, _ in CONTRASTS[contrast]:
        points, weights = np.polynomial.hermite_e.hermegauss(101)
        assert nonlinearity(points[None])[0][0] @ weights / weights.sum() == pytest.approx(
            gaussian_mean, abs=1e-6
        )


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_ica_recovers_maps_and_time_courses(rng, contrast):
    maps = draw_sparse_maps(rng)
    data, time_courses = simulate_mixture(rng, maps)
    result = decompose(data, settings=Settings(contrast=contrast))
    order, correlations = match_maps(result.subspace.voxels.gather_series(maps), result.z)
    assert len(result.maps) == 5 and correlations.min() > 0.9
    assert np.diag(np.corrcoef(time_courses.T, result.time_courses.T[order]), 5).min() > 0.99
    np.testing.assert_allclose(result.time_courses.std(axis=0), 1, rtol=1e-6)
    assert (np.diff(result.variance_fractions) <= 0).all()


@pytest.mark.parametrize("contrast", CONTRASTS)
def test_rotation_escapes_saddle_point(rng, contrast):
    half = 2.0 * (rng.random((2, 2000)) < 0.05) + 0.1 * rng.normal(size=(2, 2000))
    whitened = stats.zscore(np.hstack([half, half[::-1]]), axis=1).astype(np.float32)
    rotation, _, converged = maximise_negentropy(
        whitened, [[1, 1], [1, -1]], contrast, 5e-5, 100, Runner(1)
    )
    assert converged.all() and np.abs(rotation).max(axis=1).min() > 0.99


def test_default_contrast_separates_symmetric_sources(rng):
    maps = draw_sparse_maps(rng, signs=(-1, 1))
    result = decompose(simulate_mixture(rng, maps)[0])
    assert np.abs(match_maps(result.subspace.voxels.gather_series(maps), result.z)[1]).min() > 0.9


def test_overlapping_sources_have_no_crosstalk(rng):
    maps = np.zeros((*SHAPE, 2))
    maps[:4, :10, :, 0] = maps[:4, 5:15, :, 1] = 2
    result = decompose(simulate_mixture(rng, maps)[0])
    truth = result.subspace.voxels.gather_series(maps)
    order, correlations = match_maps(truth, result.z)
    # They correlate by 0.44. Uncorrelated maps of them reach 0.93, with copies of z = -3.
    assert correlations.min() > 0.955
    for z, expected, other in zip(result.z[order], truth, truth[::-1], strict=True):
        assert abs(z[(expected == 0) & (other > 0)].mean()) < 0.5


def test_null_z_is_standard_normal_and_threshold_detects_sources():
    run = simulate_ica_run(
        np.random.default_rng(1), 6, volume_count=120, network_count=4, task_amplitude=0
    )
    result = decompose(run.series, mask=run.head.mask)
    voxels = result.subspace.voxels
    truth = voxels.gather_series(run.maps)[:5]
    order, is_null = match_maps(truth, result.z)[0], ~truth.any(axis=0)
    np.testing.assert_allclose(result.z[:, is_null].std(axis=1), 1, atol=0.06)
    is_active = threshold_maps(result.z, voxels).apply_threshold(0.5)[order] > 0
    assert is_active[truth > 0.5].mean() > 0.95 and np.mean(truth[is_active] == 0) < 0.1


@given(st.floats(-25, 25), st.integers(1, 3))
@settings(max_examples=4)
def test_ica_is_invariant_to_units_and_thread_count(power, jobs):
    rng = np.random.default_rng(0)
    data = simulate_mixture(rng, draw_sparse_maps(rng, 3), 30)[0]
    first = decompose(data, jobs=1)
    np.testing.assert_array_equal(decompose(data, jobs=jobs).z, first.z)
    np.testing.assert_allclose(decompose(data * 10**power).z, first.z, atol=0.01)


def test_stability_is_higher_for_sources_than_noise(rng):
    maps = draw_sparse_maps(rng, 3)
    result = decompose(simulate_mixture(rng, maps)[0], settings=Settings(components=15, restarts=4))
    source_indices = match_maps(result.subspace.voxels.gather_series(maps), result.z)[0]
    assert (
        result.stability[source_indices].min() > 0.99
        and np.delete(result.stability, source_indices).mean() < 0.9
    )


def test_nonconvergence_and_zero_order_are_reported(rng, caplog):
    result = decompose(
        simulate_mixture(rng, draw_sparse_maps(rng))[0], settings=Settings(max_iterations=2)
    )
    assert not result.converged.all() and "did not converge in 2 iterations" in caplog.text
    with pytest.raises(InputError, match="no component exceeds"):
        decompose(rng.normal(size=(*SHAPE, 40)))


def test_group_ica_recovers_weak_sources_and_matches_exact_pca(rng):
    maps = 0.3 * draw_sparse_maps(rng)
    runs, time_courses = zip(*(simulate_mixture(rng, maps, 40 + k) for k in range(12)), strict=True)
    runs[5][0, 0, 0], runs[7][1, 0, 0, 3] = 7, np.inf
    result = decompose(*runs)
    exact = decompose(*runs, settings=Settings(components=5, migp_size=600))
    voxels = result.subspace.voxels
    assert len(voxels) == np.prod(SHAPE) - 2 and len(result.maps) == 5
    order, correlations = match_maps(voxels.gather_series(maps), result.z)
    assert correlations.min() > 0.9 and match_maps(exact.z, result.z)[1].min() > 0.99
    expected = np.vstack([part - part.mean(axis=0) for part in time_courses])
    assert np.diag(np.corrcoef(expected.T, result.time_courses.T[order]), 5).min() > 0.98
    assert result.z[:, ~voxels.gather_series(maps).any(axis=0)].std() == pytest.approx(1, abs=0.06)


def test_group_of_noise_runs_has_no_components(rng):
    with pytest.raises(InputError, match="no component exceeds"):
        decompose(*rng.normal(size=(8, *SHAPE, 40)))


def test_group_memory_is_independent_of_run_count(rng):
    run = simulate_mixture(rng, draw_sparse_maps(rng), 100)[0].astype(np.float32)

    def measure_peak_memory(count):
        tracemalloc.start()
        decompose(*[run] * count, settings=Settings(components=5), jobs=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(8) < 1.1 * measure_peak_memory(3)


@pytest.fixture(scope="module")
def task_run():
    return simulate_ica_run(np.random.default_rng(2), 6, volume_count=160, network_count=5)


def test_joint_model_removes_task_correlated_artefact(task_run):
    joint = fit_joint(task_run.series, task_run.time_courses[:, -1], mask=task_run.head.mask)
    effect, truth = joint.effects[0], joint.voxels.gather(task_run.maps[..., -1])
    false_positive_rate, plain_false_positive_rate = (
        np.mean(z[truth == 0] > 2.326) for z in (effect.z, effect.plain_z)
    )
    power, plain_power = (np.mean(z[truth > 0.2] > 2.326) for z in (effect.z, effect.plain_z))
    assert len(joint.components.maps) == 6 and not joint.is_response.any()
    assert false_positive_rate < 0.016 < plain_false_positive_rate / 2 and power >= plain_power
    is_covered = np.abs(effect.mean - 10 * truth) < 1.96 * np.sqrt(effect.variance)
    assert is_covered.mean() == pytest.approx(0.95, abs=0.015)


def test_joint_model_retains_weak_response_within_network(rng):
    maps = np.zeros((*SHAPE, 2))
    maps[2:14, 4:12, 2:10, 0], maps[2:8, 4:12, 2:10, 1] = 1, 0.2
    data, time_courses = simulate_mixture(rng, maps, 100)
    effect = fit_joint(data, time_courses[:, 1]).effects[0]
    active = Voxels(np.ones(SHAPE, bool)).gather(maps[..., 1]) > 0
    assert effect.mean[active].mean() == pytest.approx(0.2, rel=0.15)


def test_joint_model_without_components_matches_gls(rng):
    volumes = 120
    design = np.column_stack([np.sin(np.arange(volumes) / 4), rng.normal(size=volumes)])
    covariance = linalg.toeplitz(0.4 ** np.arange(volumes))
    noise = rng.normal(size=(*SHAPE, volumes)) @ linalg.cholesky(covariance)
    data = 50 + 3 * noise + design @ [0.5, 0.2]
    joint = fit_joint(data, design, [1, -1])
    full_design = np.column_stack([design, np.ones(volumes)])
    weighted = np.linalg.solve(covariance, full_design)
    posterior_covariance, contrast = np.linalg.inv(full_design.T @ weighted), np.array([1, -1, 0])
    expected = contrast @ posterior_covariance @ weighted.T @ joint.voxels.gather_series(data)
    effect, variance = joint.effects[0], 9 * contrast @ posterior_covariance @ contrast
    assert joint.components is None
    assert np.std(effect.mean - expected) < 0.1 * np.sqrt(variance)
    assert effect.variance.mean() == pytest.approx(variance, rel=0.06)


def test_joint_z_is_calibrated_under_varying_autocorrelation(rng):
    volumes, rho = 200, rng.choice([0.0, 0.5], SHAPE)
    data = rng.normal(size=(*SHAPE, volumes))
    for t in range(1, volumes):
        data[..., t] += rho * data[..., t - 1]
    joint = fit_joint(data, np.sin(np.arange(volumes) * np.pi / 10))
    z, is_autocorrelated = joint.effects[0].z, Voxels(np.ones(SHAPE, bool)).gather(rho) > 0
    # One spectrum for all voxels would give 1.2 and 0.7.
    assert (
        z[is_autocorrelated].std() == pytest.approx(1, abs=0.08)
        and 0.85 < z[~is_autocorrelated].std() < 1.02
    )
    assert stats.kstest(z, "norm").statistic < 0.03


def test_joint_model_retains_mismodelled_response():
    run = simulate_ica_run(
        np.random.default_rng(3), 7, volume_count=160, network_count=2, task_amplitude=2
    )
    delayed_regressor = np.roll(run.time_courses[:, -1], 1)
    joint = fit_joint(run.series, delayed_regressor, mask=run.head.mask)
    effect, truth = joint.effects[0], joint.voxels.gather(run.maps[..., -1])
    assert joint.is_response.sum() == 1 and np.mean(effect.z[truth > 1] > 3.1) > 0.99


def test_joint_model_retains_shared_response_and_removes_artefact(rng):
    design = np.column_stack([np.arange(144) // 6 % 12 == 2 * k for k in range(6)]) * 1.0
    maps = np.zeros((*SHAPE, 2))
    maps[2:8, 4:12, 2:10, 0] = maps[10:14, 4:12, 2:10, 1] = 1
    time_courses = np.array([2 * design.sum(axis=1), 1.2 * design[:, 0]])
    time_courses += rng.normal(size=(2, 144))
    data = 100 + maps @ time_courses + rng.normal(size=(*SHAPE, 144))
    joint = fit_joint(data, design, np.eye(6)[0])
    response, artefact = (joint.voxels.gather(maps[..., k]) > 0 for k in (0, 1))
    assert np.abs(joint.effects[0].correlations).max() < 0.6 and joint.is_response.sum() == 1
    assert joint.effects[0].mean[response].mean() == pytest.approx(2, abs=0.7)
    assert abs(joint.effects[0].mean[artefact].mean()) < 0.3
