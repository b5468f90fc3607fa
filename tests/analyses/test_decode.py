import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from bayesimg.analyses.decode import PRIORS, Experiment, decode
from bayesimg.engine.linear import greedy_search
from bayesimg.models.drift import build_cosine_drift
from bayesimg.simulation.patterns import (
    make_two_blob_pattern,
    simulate_block_contrast,
    simulate_pattern_run,
)

SHAPE = (4, 4, 3)
POSITIONS = 3.0 * np.argwhere(np.ones(SHAPE))


def simulate_experiment(rng, pattern, run_count=3, volume_count=60):
    targets = [simulate_block_contrast(rng, volume_count) for _ in range(run_count)]
    series = np.concatenate([simulate_pattern_run(rng, target, pattern, 0.6) for target in targets])
    drift, labels = (
        np.tile(build_cosine_drift(volume_count, 2), (run_count, 1)),
        np.repeat(range(run_count), volume_count),
    )
    return series.reshape(run_count * volume_count, -1), Experiment.of(
        np.concatenate(targets), drift, labels
    )


@given(st.integers(1, 70), st.lists(st.booleans(), min_size=4, max_size=4))
def test_likelihood_and_derivatives_match_dense_formulas(weight_count, active):
    rng = np.random.default_rng(weight_count)
    design, target, log_variances = (
        rng.normal(size=(20, weight_count)),
        rng.normal(size=20),
        rng.normal(size=4),
    )
    regression, components = greedy_search._NestedSubsetRegression(design, target, 20), [np.eye(20)]
    for size in (weight_count, (weight_count + 1) // 2, (weight_count + 3) // 4):
        regression.add_component(size)
        components.append(
            20 * design[:, :size] @ design[:, :size].T / np.sum(design[:, :size] ** 2)
        )
    components = (
        np.array(components) * (np.exp(log_variances) * active * np.mean(target**2))[:, None, None]
    )
    covariance = components.sum(axis=0) + np.exp(-2) * np.mean(target**2) * np.eye(20)
    fractions, weighted_target = (
        np.linalg.solve(covariance, components),
        np.linalg.solve(covariance, target),
    )
    score = regression.evaluate_likelihood(log_variances, np.array(active))
    assert score.log_likelihood == pytest.approx(
        stats.multivariate_normal(cov=covariance).logpdf(target)
    )
    np.testing.assert_allclose(
        2 * score.gradient,
        components @ weighted_target @ weighted_target - np.einsum("kii->k", fractions),
        atol=1e-8,
    )
    np.testing.assert_allclose(
        2 * score.information, np.einsum("aij,bji->ab", fractions, fractions), atol=1e-8
    )


def test_greedy_search_recovers_sparse_weights_and_posterior(rng):
    design, truth = rng.standard_normal((80, 64)), np.zeros(64)
    truth[[5, 17, 40]] = 1, -1, 1
    fit = greedy_search.run_greedy_search(design, design @ truth + rng.standard_normal(80), 80)
    assert set(np.argsort(-np.abs(fit.mean))[:3]) == {5, 17, 40}
    assert max(fit.log_evidence) > fit.log_evidence[0] + 10 > fit.null_log_evidence
    covariance = np.linalg.inv(
        design.T @ design / fit.noise_variance + np.diag(1 / fit.prior_variance)
    )
    np.testing.assert_allclose(
        fit.compute_contrast_variance(np.eye(64)), np.diag(covariance), rtol=1e-6
    )


@pytest.mark.parametrize("prior", PRIORS)
def test_every_prior_decodes_pattern_in_any_units(rng, prior):
    pattern = 3 * make_two_blob_pattern(SHAPE)
    series, experiment = simulate_experiment(rng, pattern)
    result = decode(series, experiment, POSITIONS, prior)
    assert result.is_decodable() and result.validation.accuracy > 0.85
    assert np.corrcoef(result.weights, pattern.ravel())[0, 1] > 0.5
    rescaled = decode(1e3 * series + 1e4, experiment, POSITIONS, prior)
    assert rescaled.log_bayes_factor == pytest.approx(result.log_bayes_factor, abs=1e-4)
    np.testing.assert_allclose(rescaled.probability, result.probability, atol=1e-4)


@pytest.mark.parametrize(("run_count", "volume_count"), [(1, 160), (2, 80)])
def test_noise_inflates_evidence_but_is_not_decodable(rng, run_count, volume_count):
    results = [
        decode(*simulate_experiment(rng, np.zeros(SHAPE), run_count, volume_count), POSITIONS)
        for _ in range(40)
    ]
    assert sum(result.log_bayes_factor > 3 for result in results) > 20
    assert sum(result.is_decodable() for result in results) <= 2
    assert np.std([result.validation.z for result in results]) < 1.25
    assert np.mean([result.validation.accuracy for result in results]) == pytest.approx(
        0.5, abs=0.04
    )


def read_result(directory):
    return json.loads(Path(directory, "decode.json").read_text())


@pytest.fixture
def example_command(shell):
    return shell.assert_succeeds("bayesimg simulate decode -o sim --voxel-size=5").split("with: ")[
        1
    ]


def test_example_compares_priors_and_regions(shell, example_command):
    truth = nib.load("sim/truth/pattern.nii.gz")
    nib.save(
        nib.Nifti1Image((np.abs(truth.get_fdata()) < 0.01).astype("u1"), truth.affine), "out.nii"
    )
    shell.assert_succeeds(f"{example_command} --mask=empty=out.nii --report")
    result = read_result("sim/out")
    assert [(m["region"], m["decodable"]) for m in result["models"]] == [("roi", True)] * 2 + [
        ("empty", False)
    ] * 2
    assert result["log_bayes_factor"] == max(m["log_bayes_factor"] for m in result["models"])
    weights = nib.load("sim/out/weights.nii.gz").get_fdata()
    assert np.corrcoef(weights.ravel(), truth.get_fdata().ravel())[0, 1] > 0.5


def test_labels_and_events_decode_separate_runs(shell, rng):
    labels, flags = np.tile(np.repeat(["Face", "rest", "house", "cat"], 8), 2), ""
    Path("labels.csv").write_text("label\n" + "\n".join(np.roll(labels, 2)))
    Path("events.tsv").write_text(
        "onset duration trial_type\n0 16 face\n32 16 house\n64 16 face\n96 16 house"
    )
    for k in range(3):
        target = np.roll(1.0 * (labels == "Face") - (labels == "house"), 2)
        run = np.moveaxis(
            simulate_pattern_run(rng, target, 2 * make_two_blob_pattern(SHAPE)), 0, -1
        )
        nib.save(nib.Nifti1Image(run, np.eye(4)), f"run{k}.nii")
        flags += f" --in=run{k}"
    command = f"bayesimg-decode {flags} --tr=2 --classes=house,face"
    shell.assert_succeeds(f"{command} {'--target=labels.csv ' * 3} -o labels")
    shell.assert_succeeds(f"{command} {'--events=events.tsv ' * 3} -o events")
    for directory in ("labels", "events"):
        assert (
            read_result(directory)["accuracy"] > 0.85
            and len(read_result(directory)["accuracy_by_run"]) == 3
        )
        assert nib.load(f"{directory}/weights.nii.gz").get_fdata()[1, 1, 1] < 0
    headerless_rows = [f"{label} {run}" for run in range(3) for label in np.roll(labels, 2)]
    Path("bare.txt").write_text("\n".join(headerless_rows))
    shell.assert_succeeds(f"{command} --target=bare.txt -o bare")
    assert read_result("bare") == read_result("labels")
    Path("bare.txt").write_text("\n".join(headerless_rows[1:]))
    shell.assert_fails(f"{command} --target=bare.txt -o out", "191 rows", "192 volumes")
    shell.assert_fails(f"{command},face {'--target=labels.csv ' * 3} -o out", "different names")
    shell.assert_fails(f"{command} --target=labels.csv -o out", "64 rows", "192 volumes")


def test_invalid_input_is_named_in_error(shell, example_command):
    command = "bayesimg-decode --in=sim/bold -o out"
    np.savetxt("flat.txt", np.ones(400))
    shell.assert_fails(f"{command} --target=flat.txt", "target must vary")
    shell.assert_fails(
        f"{command} --target=sim/target.tsv --confounds=sim/target.tsv", "target must vary"
    )
    shell.assert_fails(f"{command} --target=sim/target.tsv --prior=compact", "--prior", "compact")
    shell.assert_fails(f"{command} --in=sim/bold.nii.gz --target=sim/target.tsv", "given twice")
    shell.assert_fails(command, "--target")
