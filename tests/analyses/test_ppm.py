from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import load_image, load_provenance, save_image
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from bayesimg.analyses.glm import glm
from bayesimg.analyses.ppm import Effect, compare_samples, ppm
from bayesimg.analyses.ppm.factors import compute_log_bayes_factor
from bayesimg.engine.mixtures.deconvolution import estimate_offset_sd
from bayesimg.geometry.voxels import Voxels
from bayesimg.stats.thresholds import ExpectedErrorRates, Threshold, estimate_local_fdr

FDR = Threshold("false discovery rate", 0.05)
SINGLE_VOXEL = Voxels(np.ones(1, bool))


def simulate_noise(rng, sigma, shape=(30, 30, 20)):
    field = ndimage.gaussian_filter(rng.normal(size=shape), sigma, mode="wrap")
    return field / field.std()


def test_probabilities_match_student_t_and_log_odds_are_finite():
    mean, sd, dof = np.array([[-3, 0.5, 4, 1e4], [1, 2, 0.5, 1], [3, 10, 40, np.inf]])
    t, effect = stats.t(dof, mean, sd), Effect.of(mean, sd, dof)
    above, below = ppm(effect, 1, interval=(-1, 1)), ppm(effect, 1, below=True)
    np.testing.assert_allclose(above.probability, t.sf(1), rtol=1e-8)
    np.testing.assert_allclose(below.probability, t.cdf(1), rtol=1e-8)
    np.testing.assert_allclose(above.interval, t.cdf(1) - t.cdf(-1), rtol=1e-8)
    np.testing.assert_allclose(above.log_odds[:3], (t.logsf(1) - t.logcdf(1))[:3], rtol=1e-8)
    assert 4e7 < above.log_odds[3] < np.inf and above.log_bayes_factor is None


@given(st.floats(-30, 30), st.floats(0.05, 30), st.sampled_from([2, 5, 20, 300, 1e5]))
def test_prior_sd_bayes_factor_matches_quadrature(mean, prior_sd, dof):
    x = np.linspace(-1, 1, 8001) * (abs(mean) + 10 * prior_sd)
    joint = stats.t.logpdf(mean - x, dof) + stats.norm.logpdf(x, 0, prior_sd)
    expected = np.logaddexp.reduce(joint) + np.log(x[1] - x[0]) - stats.t.logpdf(mean, dof)
    actual = compute_log_bayes_factor(Effect.of([mean], 1, dof), prior_sd)
    assert actual[0] == pytest.approx(expected, abs=0.005, rel=1e-3)


def test_several_rows_match_multivariate_densities():
    mean, covariance = np.array([1.5, -2]), np.array([[0.6, 0.3], [0.3, 0.8]])
    normal, prior = stats.multivariate_normal, np.array([[4, -1], [-1, 2.0]])
    flat = Effect(SINGLE_VOXEL, mean[:, None], covariance[..., None], np.array([np.inf]))
    expected = normal.logpdf(mean, cov=covariance + 9 * np.eye(2)) - normal.logpdf(
        mean, cov=covariance
    )
    assert ppm(flat, prior_sd=3).log_odds[0] == pytest.approx(expected, abs=1e-3)
    fitted = replace(flat, dof=np.array([7.0]), prior="fitted", prior_covariance=prior)
    expected = normal.logpdf([0, 0], cov=prior) - stats.multivariate_t.logpdf(
        [0, 0], mean, covariance, 7
    )
    assert ppm(fitted).log_bayes_factor[0] == pytest.approx(expected)
    posterior_covariance = np.linalg.inv(np.linalg.inv(covariance) + np.linalg.inv(prior))
    centre = posterior_covariance @ np.linalg.solve(covariance, mean)
    posterior = Effect(
        SINGLE_VOXEL, centre[:, None], posterior_covariance[..., None], flat.dof, "voxelwise", prior
    )
    assert posterior.divide_out_prior().compute_exceedance_z(0) == pytest.approx(
        flat.compute_exceedance_z(0)
    )


@pytest.mark.parametrize("sigma", [0, 1.5])
def test_null_data_exceed_a_probability_threshold_but_not_the_fdr(rng, sigma):
    results = [ppm(Effect.of(simulate_noise(rng, sigma), 1)) for _ in range(5)]
    assert sum(result.select_voxels(FDR).any() for result in results) <= 1
    selected = results[0].select_voxels(Threshold("probability", 0.95))
    assert selected.mean() == pytest.approx(0.05, abs=0.015)
    assert (
        ExpectedErrorRates.from_probabilities(
            results[0].true_probability, selected
        ).false_discovery_rate
        == 1
    )


@pytest.mark.parametrize("level", [0, 1.5])
def test_fdr_and_expected_false_voxels_are_calibrated(rng, level):
    truth = (simulate_noise(rng, 2) > 1.2) * rng.gamma(16, 0.25, (30, 30, 20))
    sd = rng.uniform(0.7, 1.3, truth.shape)
    result = ppm(Effect.of(truth + sd * simulate_noise(rng, 0.7), sd), level)
    is_active, selected = result.effect.voxels.gather(truth > level), result.select_voxels(FDR)
    assert 0.01 < 1 - is_active[selected].mean() < 0.07 and selected[is_active].mean() > 0.7
    selected_by_probability = result.select_voxels(Threshold("probability", 0.8))
    # Effects just over the level are counted as false.
    excess = (
        ExpectedErrorRates.from_probabilities(
            result.true_probability, selected_by_probability
        ).false_voxels
        / (selected_by_probability & ~is_active).sum()
    )
    assert 0.9 < excess < (1.7 if level else 1.1)


@pytest.mark.parametrize(("noise_sd", "dof"), [(1.3, 1e6), (1, 6)])
def test_empirical_null_controls_fdr_under_misspecified_noise(rng, noise_sd, dof):
    shape = 36, 36, 24
    is_active, field = simulate_noise(rng, 3, shape) > 1.5, simulate_noise(rng, 0.7, shape)
    errors = noise_sd * stats.t.ppf(stats.norm.cdf(field), dof)
    effect = Effect.of(6 * is_active + errors, 1)
    fitted, fixed = ppm(effect), ppm(effect, fit_null=False)
    false_discovery_rates = [
        np.mean(~effect.voxels.gather(is_active)[r.select_voxels(FDR)]) for r in (fitted, fixed)
    ]
    assert 0.01 < false_discovery_rates[0] < 0.08 and false_discovery_rates[1] > 0.15
    assert (
        fitted.empirical_null.sd == pytest.approx(errors.std(), rel=0.05)
        and fixed.empirical_null is None
    )
    np.testing.assert_array_equal(fitted.log_odds, fixed.log_odds)
    assert not ppm(Effect.of(errors, 1)).select_voxels(FDR).any()


def test_empirical_null_is_bounded_and_ignores_widespread_effects(rng):
    assert ppm(Effect.of(0.7 * simulate_noise(rng, 0.7), 1)).empirical_null.sd == 1
    for truth in (
        2 * simulate_noise(rng, 2.5),
        3 * (simulate_noise(rng, 2.5) > 0),
        rng.gamma(3, size=(30, 30, 20)),
    ):
        assert ppm(Effect.of(truth + simulate_noise(rng, 0.7), 1)).empirical_null is None


def test_mixed_sign_effects_do_not_widen_the_empirical_null(rng):
    truth = rng.normal(0, 1.5, (30, 30, 20)) * (simulate_noise(rng, 4) > 0)
    assert ppm(Effect.of(truth + simulate_noise(rng, 0), 1)).empirical_null.sd < 1.06


def test_glm_input_defaults_to_the_theoretical_null(shell, rng):
    task = np.arange(40) // 4 % 2
    save_image(
        "bold", 100 + rng.normal(0, 0.3, (14, 14, 8, 1)) * task + rng.normal(size=(14, 14, 8, 40))
    )
    np.savetxt("design.txt", task)
    shell.assert_succeeds("bayesimg-glm --in=bold --pd=design.txt --rn=glm")
    assert "Null distribution: theoretical\n" in shell.assert_succeeds("bayesimg-ppm --in=glm -o a")
    shell.assert_succeeds("bayesimg-ppm --in=glm --fitted-null -o b")
    assert (
        load_provenance("a", "ppm")["null"] is None
        and load_provenance("b", "ppm")["null"]["widening"] > 1.1
    )


def test_empirical_null_applies_to_multirow_contrasts(rng):
    voxels = Voxels(np.ones((24, 24, 16), bool))
    unit = np.eye(2)[..., None] * np.ones(len(voxels))
    effect = Effect(
        voxels, rng.normal(0, 1.3, (2, len(voxels))), unit, np.full(len(voxels), np.inf)
    )
    assert ppm(effect, prior_sd=1, fit_null=False).select_voxels(FDR).sum() > 50
    assert not ppm(effect, prior_sd=1).select_voxels(FDR).any()


def test_empirical_null_is_reported_and_can_be_disabled(shell, rng):
    save_image("mean", 1.3 * rng.normal(size=(24, 24, 16)))
    save_image("sd", np.ones((24, 24, 16)))
    assert "times the theoretical SD" in shell.assert_succeeds(
        "bayesimg-ppm --mean=mean --sd=sd -o a"
    )
    assert load_provenance("a", "ppm")["null"] == {
        "widening": pytest.approx(1.3, abs=0.04),
        "dof": None,
    }
    shell.assert_succeeds("bayesimg-ppm --mean=mean --sd=sd --stated-null -o b")
    assert load_provenance("b", "ppm")["null"] is None and load_image("b/thresh").any()
    assert not load_image("a/thresh").any()


def test_brain_wide_noise_keeps_the_false_discovery_rate(rng):
    is_active = simulate_noise(rng, 2, (16, 16, 12)) > 1.5
    false_fractions = []
    for offset in stats.norm.ppf((np.arange(20) + 0.5) / 20, scale=0.5):
        z = 4 * is_active + offset + 0.75**0.5 * simulate_noise(rng, 0.7, is_active.shape)
        result = ppm(Effect.of(z, 1), fit_null=False)
        selected = result.select_voxels(FDR)
        assert selected.sum() >= np.sum(
            stats.false_discovery_control(stats.norm.sf(z), axis=None) <= 0.05
        )
        false_fractions.append(np.mean(~result.effect.voxels.gather(is_active)[selected]))
    assert 0.02 < np.mean(false_fractions) < 0.07


def test_map_shifted_by_brain_wide_noise_has_no_discoveries(rng):
    z = 1 + 0.6 * simulate_noise(rng, 1) + 0.2 * simulate_noise(rng, 4)
    assert not ppm(Effect.of(z, 1), fit_null=False).true_probability.any()


def test_offset_sd_matches_sign_flips(rng):
    residuals = rng.normal(size=(12, 1)) + rng.normal(size=(12, 300)) * rng.uniform(1, 3, 300)
    z = rng.choice([-1, 1], (4000, 12)) @ residuals / np.linalg.norm(residuals, axis=0)
    assert estimate_offset_sd(residuals) == pytest.approx(z.mean(axis=1).std(), rel=0.05)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40), st.floats(0.01, 0.9))
def test_benjamini_hochberg_matches_scipy_and_bounds_the_mean_local_fdr(p_values, rate):
    p_values, adjusted = np.array(p_values), stats.false_discovery_control(p_values)
    selected = Threshold("Benjamini-Hochberg rate", rate).select_voxels(p_values)
    assert (selected == (adjusted <= rate))[np.abs(adjusted - rate) > 1e-9].all()
    assert estimate_local_fdr(p_values)[selected].sum() <= rate * selected.sum() + 1e-9


def test_two_sided_test_finds_both_signs(shell, rng):
    truth = 4.0 * np.trunc(simulate_noise(rng, 2) / 1.5).clip(-1, 1)
    save_image("mean", truth + simulate_noise(rng, 0))
    save_image("sd", np.ones(truth.shape))
    line, t = "bayesimg-ppm --mean=mean --sd=sd --dof=200 --two-sided", np.abs(load_image("mean"))
    shell.assert_succeeds(f"{line} --bh=0.05 -o bh")
    expected = stats.false_discovery_control(2 * stats.t.sf(t, 200), axis=None) <= 0.05
    np.testing.assert_array_equal(load_image("bh/thresh").ravel() != 0, expected)
    shell.assert_succeeds(f"{line} --effect=0.5 -o out")
    np.testing.assert_allclose(load_image("out/ppm"), stats.t.cdf(t - 0.5, 200), atol=1e-5)
    signs = np.sign(load_image("out/thresh"))
    assert np.mean((signs != np.sign(truth))[signs != 0]) < 0.06
    assert np.mean(signs[truth > 0]) > 0.8 and np.mean(signs[truth < 0]) < -0.8
    peaks = np.loadtxt("out/clusters.tsv", skiprows=1, usecols=3)
    assert peaks.min() == pytest.approx(load_image("mean").min(), abs=0.01)
    shell.assert_fails(f"{line} --below -o other", "--two-sided")


def test_thresholded_mean_is_rejected(shell, rng):
    z, sd = 1.5 * rng.normal(size=(16, 16, 16)), rng.lognormal(0, 0.5, (16, 16, 16))
    save_image("sd", sd)
    for mean in (z * sd * (z > 2.3), z * sd * (np.abs(z) > 2.3), np.where(z > 1, z, np.nan)):
        save_image("mean", mean)
        shell.assert_fails("bayesimg-ppm --mean=mean --sd=sd -o out", "unthresholded")
    save_image("mean", (60 + 5 * z) * (np.arange(16) < 8))
    shell.assert_succeeds("bayesimg-ppm --mean=mean --sd=sd -o out")
    save_image("mean", z * sd * (z > 2.3)), save_image("sd", sd * (z > 2.3))
    shell.assert_fails("bayesimg-ppm --mean=mean --sd=sd -o other", "unthresholded")


def test_fdr_threshold_excludes_improbable_voxels(rng):
    is_active = simulate_noise(rng, 2) > 1
    result = ppm(Effect.of(12 * is_active + simulate_noise(rng, 0), 1), 2)
    assert (result.effect.voxels.scatter(result.select_voxels(FDR)) == is_active).all()


def test_spatial_prior_gains_a_null_class_without_further_shrinkage(rng):
    def compute_maps(mean, level):
        effect = replace(Effect.of(mean, 1), prior="fitted", prior_covariance=np.eye(1))
        return ppm(effect, level)

    assert not compute_maps(simulate_noise(rng, 1), 0.5).select_voxels(FDR).any()
    strong = compute_maps(8 * (simulate_noise(rng, 2) > 1) + simulate_noise(rng, 1), 7)
    np.testing.assert_allclose(strong.true_probability, strong.probability, atol=0.01)


@given(st.integers(2, 400), st.integers(2, 30), st.floats(0.01, 100), st.floats(-6, 6))
def test_two_sample_posterior_matches_quadrature(count_a, count_b, ratio, distance):
    rng = np.random.default_rng(count_a)
    a, b = rng.normal(0, 1, count_a), rng.normal(1, ratio, count_b)
    narrow, wide = sorted(
        (stats.t(len(x) - 1, 0, stats.sem(x)) for x in (a, b)), key=lambda t: t.ppf(0.9)
    )
    gap = distance * np.hypot(stats.sem(a), stats.sem(b))
    expected = wide.sf(gap - narrow.ppf((np.arange(4000) + 0.5) / 4000)).mean()
    difference = compare_samples(a, b)
    assert difference.above(b.mean() - a.mean() + gap) == pytest.approx(expected, abs=2e-4)
    assert difference.below(difference.compute_interval()[0]) == pytest.approx(0.025)


def test_samples_are_read_from_text_or_files(shell):
    a, b = [4.1, 5.2, 4.8, -4.4], [6, 5.1, 6.6, 5.9]
    Path("b.csv").write_bytes(
        "\ufeffSecond visit\r\nscore\r\n6\r\n5.1\r\n6.6\r\n\r\n5.9\r\n".encode()
    )
    line = "bayesimg-ppm -a '4.1, 5.2, 4.8, -4.4' -b b.csv --effect=0.5"
    assert f"{compare_samples(a, b).above(0.5):.6g}" in shell.assert_succeeds(line)
    shell.assert_succeeds(f"{line} --paired --interval=-1,1 -o out")
    expected = stats.ttest_rel(np.subtract(b, 0.5), a, alternative="less").pvalue
    assert load_provenance("out", "ppm")["probability"] == pytest.approx(expected)
    shell.assert_fails("bayesimg-ppm -a '1,5 2,5' -b 1,2", "decimals with a point")
    Path("gap.csv").write_text("subject,score\ns1,n/a\ns2,1\ns3,2\n")
    assert "A: 2 numbers, mean 1.5" in shell.assert_succeeds("bayesimg-ppm -a gap.csv -b 1,2")
    shell.assert_fails("bayesimg-ppm -a 1,1 -b 1,2", "variance is undefined")
    shell.assert_fails("bayesimg-ppm -a 1 -b 1,2", "at least 2")
    shell.assert_fails("bayesimg-ppm -a 1,2,3 -b 1,2 --paired", "equal length")
    shell.assert_fails("bayesimg-ppm -a 1,2 -b 1,2 --fdr=0.1", "--fdr cannot be combined")


def test_missing_sample_values_are_excluded_with_their_pairs(shell):
    Path("a.txt").write_text("NA\n4.1\n5.2\n4.8\n4.4\n")
    Path("b.csv").write_text("scan_id,score\n11,9\n12,6\n13,\n14,6.6\n15,5.9\n")
    assert "position 3" in shell.assert_succeeds("bayesimg-ppm -a a.txt -b b.csv --paired -o out")
    expected = stats.ttest_rel([6, 6.6, 5.9], [4.1, 4.8, 4.4], alternative="less").pvalue
    assert load_provenance("out", "ppm")["probability"] == pytest.approx(expected)
    assert "A: 2 numbers, mean 2," in shell.assert_succeeds("bayesimg-ppm -a 1,,3,nan -b 1,2")
    shell.assert_fails("bayesimg-ppm -a 4.1,0,4.8,4.4 -b 1,2 --strict", "value 2 is 0", "missing")
    Path("a.txt").write_text("1\n\n3\n4\n")
    Path("b.txt").write_text("2\n3\n\n7\n")
    shell.assert_fails("bayesimg-ppm -a a.txt -b b.txt --paired", "pairs are ambiguous")


def test_images_give_maps_clusters_and_a_report(shell):
    line = shell.assert_succeeds("bayesimg simulate ppm -o sim --voxel-size=7").partition("with: ")[
        2
    ]
    shell.assert_succeeds(f"{line} --interval=-1%,1% --global-mean=500 --prior-sd=30 --report")
    mean, mask = load_image("sim/mean"), load_image("sim/sd") > 0
    posterior = stats.norm(mean[mask], 10)
    np.testing.assert_allclose(load_image("out/ppm")[mask], posterior.sf(10), atol=1e-6)
    expected = posterior.cdf(5) - posterior.cdf(-5)
    np.testing.assert_allclose(load_image("out/prob_interval")[mask], expected, atol=1e-6)
    expected = stats.norm.logpdf(mean, 0, 10) - stats.norm.logpdf(mean, 0, np.hypot(10, 30))
    np.testing.assert_allclose(load_image("out/log_bf01")[mask], expected[mask], atol=1e-3)
    selected = load_image("out/thresh") != 0
    assert (load_image("sim/truth/effect")[selected] > 10).mean() > 0.9 and not load_image(
        "out/ppm"
    )[~mask].any()
    sizes = np.loadtxt("out/clusters.tsv", skiprows=1, usecols=1)
    assert sizes.sum() == selected.sum() == load_provenance("out", "ppm")["passed"]["voxels"]
    assert "largest clusters" in Path("out/bayesimg-ppm.html").read_text()
    moments = "bayesimg-ppm --mean=sim/mean -o other"
    shell.assert_fails(f"{moments} --sd=sim/sd --effect=2%", "--global-mean")
    shell.assert_fails(f"{moments} --variance=sim/sd", "suggests standard deviations")
    shell.assert_fails(f"{moments} --sd=./sim/mean.nii.gz", "same file")
    shell.assert_fails(f"{line} --interval=2,1 --overwrite", "lower bound first")
    shell.assert_fails("bayesimg-ppm --mean=sim/sd --sd=sim/mean -o other", "below 0")
    shell.assert_fails(f"{line} --in=sim --overwrite", "one input")
    shell.assert_fails("bayesimg-ppm --in=sim -o other", "no finished run")


def test_glm_input_accepts_new_contrasts_and_needs_a_prior_for_bayes_factors(shell, rng):
    design, effects = rng.normal(size=(40, 2)), np.zeros((8, 8, 8, 2))
    effects[:3, ..., 0] = 4
    save_image("bold", 200 + effects @ design.T + rng.normal(0, 3, (8, 8, 8, 40)))
    np.savetxt("design.mat", design - design.mean(axis=0))
    np.savetxt("design.con", [[1, 0], [1, -1]])
    glm = "bayesimg-glm --in=bold --pd=design.mat --con=design.con --jobs=1"
    shell.assert_succeeds(f"{glm} --rn=flat")
    shell.assert_succeeds("bayesimg-ppm --in=flat --contrast=2 -o a")
    np.testing.assert_allclose(
        load_image("a/ppm"), stats.norm.cdf(load_image("flat/zstat2")), atol=1e-5
    )
    shell.assert_succeeds("bayesimg-ppm --in=flat '--contrast=1 -1' --effect=1% -o b")
    assert load_provenance("b", "ppm")["question"]["effect"] == pytest.approx(2, abs=0.02)
    np.testing.assert_allclose(load_image("b/effect"), load_image("flat/cope2"), atol=1e-5)
    assert not list(Path("b").glob("log_bf*"))
    shell.assert_fails("bayesimg-ppm --in=flat '--contrast=1;2' -o c", "flat prior")
    shell.assert_fails("bayesimg-ppm --in=flat --contrast=cat -o c", "'cat'")
    shell.assert_fails("bayesimg-ppm --in=flat -o c", "expected --contrast")
    shell.assert_fails("bayesimg-ppm --in=flat --contrast=1 -o flat --overwrite", "is an input")

    shell.assert_succeeds(f"{glm} --rn=shrunk --prior=shrinkage")
    shell.assert_succeeds("bayesimg-ppm --in=shrunk '--contrast=1;2' -o c")
    assert load_image("c/log_bf10")[:3].min() > 3 > 1 > np.median(load_image("c/log_bf10")[3:])
    assert load_image("c/thresh")[:3].all() and np.mean(load_image("c/thresh")[3:] != 0) < 0.06
    shell.assert_fails(
        "bayesimg-ppm --in=shrunk --contrast=1 --prior-sd=1 -o d", "has an informative prior"
    )
    copies = "--mean=shrunk/cope1 --variance=shrunk/varcope1"
    shell.assert_fails(f"bayesimg-ppm {copies} --prior-sd=1 -o d", "has an informative prior")


def test_numeric_condition_name_is_distinguished_from_contrast_number(shell, rng):
    save_image("bold", rng.normal(100, 1, (4, 4, 4, 40)))
    Path("e.tsv").write_text("onset,duration,trial_type\n5,5,0\n25,5,1\n45,5,10\n")
    shell.assert_succeeds("bayesimg-glm --in=bold --events=e.tsv --tr=2 -o glm")
    shell.assert_fails("bayesimg-ppm --in=glm --contrast=1 -o a", "cope1 for the number, or cope2")
    for requested, number in (("cope2", 2), ("0", 1), ("10", 3), ("3", 3)):
        shell.assert_succeeds(f"bayesimg-ppm --in=glm --contrast={requested} -o a --overwrite")
        np.testing.assert_allclose(
            load_image("a/effect"), load_image(f"glm/cope{number}"), atol=1e-5
        )


def test_group_input_matches_the_t_test_with_or_without_provenance(shell, rng):
    copes = rng.normal(1, 2, (5, 5, 5, 9))
    save_image("copes", copes)
    save_image("mask", np.ones((5, 5, 5)))
    for name, rows in {"design.mat": 9, "design.con": 1, "design.grp": 9}.items():
        np.savetxt(name, np.ones(rows))
    flags = "--dm=design.mat --tc=design.con --cs=design.grp --runmode=ols"
    shell.assert_succeeds(f"bayesimg-group --cope=copes --mask=mask {flags} --ld=group")
    expected = stats.ttest_1samp(copes, 0.5, axis=3, alternative="less").pvalue
    for out in "ab":
        shell.assert_succeeds(f"bayesimg-ppm --in=group --effect=0.5 -o {out}")
        np.testing.assert_allclose(load_image(f"{out}/ppm"), expected, atol=1e-5)
        Path("group/bayesimg-group.json").unlink(missing_ok=True)


def test_fitted_parameter_has_a_student_t_posterior(shell, rng):
    series = rng.normal(5, 1, (5, 5, 5, 8))
    save_image("data", series)
    shell.assert_succeeds("bayesimg-fit --data=data --model=poly --degree=0 --output=fit")
    shell.assert_succeeds("bayesimg-ppm --in=fit --parameter=C0 --effect=4.5 --below -o out")
    expected = stats.ttest_1samp(series, 4.5, axis=3, alternative="greater").pvalue
    np.testing.assert_allclose(load_image("out/ppm"), expected, atol=2e-3)
    shell.assert_fails("bayesimg-ppm --in=fit --parameter=c1 -o other", "'c1'", "c0")
    shell.assert_fails("bayesimg-ppm --in=fit --contrast=1 -o other", "give --parameter")


def test_log_transformed_parameter_has_a_lognormal_posterior():
    effect = replace(Effect.of([0.3], 0.8), transform="log")
    assert ppm(effect, 2).probability[0] == pytest.approx(
        stats.lognorm.sf(2, 0.8, scale=np.exp(0.3))
    )
    assert ppm(effect, 0).probability[0] == ppm(effect, -1).probability[0] == 1


def test_perfusion_is_calibrated_by_default(shell):
    line = shell.assert_succeeds("bayesimg simulate asl -o sim --voxel-size=12").partition(
        "with: "
    )[2]
    shell.assert_succeeds(f"{line} --jobs=1")
    shell.assert_succeeds("bayesimg-ppm --in=out --effect=30 --probability=0.9 -o ppm")
    fitted = load_image("ppm/status") == 1
    mean, variance = (
        load_image(f"out/native_space/perfusion{x}_calib")[fitted] for x in ("", "_var")
    )
    expected = stats.norm.sf(30, mean, np.sqrt(variance))
    np.testing.assert_allclose(load_image("ppm/ppm")[fitted], expected, atol=1e-5)
    assert "calibrated" in shell.assert_succeeds(
        "bayesimg-ppm --in=out --parameter=perfusion -o raw"
    )


def test_relaxed_prior_gives_the_bayes_factors_of_the_estimated_prior(rng):
    blocks = np.arange(80) // 5 % 2
    data = rng.normal(size=(2000, 80)) + 3 * (np.arange(2000) < 10)[:, None] * blocks
    estimated = glm(data, blocks, prior="shrinkage", ar_order=0)
    fixed = glm(
        data,
        blocks,
        prior="shrinkage",
        prior_sd=estimated.prior_parameters["ev1"]["sd"],
        ar_order=0,
    )
    actual, expected = (ppm(Effect.of_contrast(fit.posterior, [1])) for fit in (estimated, fixed))
    assert actual.log_bayes_factor == pytest.approx(expected.log_bayes_factor, abs=1e-6)


def test_very_narrow_prior_is_divided_out(rng):
    blocks = np.arange(80) // 5 % 2
    data = rng.normal(size=(500, 80)) + 2 * (np.arange(500) < 50)[:, None] * blocks
    fit = glm(data, blocks, prior="shrinkage", prior_sd=0.002, ar_order=0)
    selected = ppm(Effect.of_contrast(fit.posterior, [1])).select_voxels(FDR)
    assert selected[:50].all() and selected[50:].sum() < 10


def test_broken_provenance_link_is_rejected(shell, rng):
    Path("group").mkdir()
    save_image("group/cope1", rng.normal(size=(6, 6, 6)))
    save_image("group/varcope1", np.ones((6, 6, 6)))
    Path("group/dof").write_text("19\n")
    Path("group/bayesimg-group.json").symlink_to("absent")
    shell.assert_fails("bayesimg-ppm --in=group -o out", "broken symbolic link")


def test_pending_run_and_foreign_status_map_are_not_used(shell, rng):
    copes = rng.normal(0, 1, (12, 12, 12, 10))
    save_image("cope", copes)
    save_image("half", np.indices(copes.shape[:3])[0] < 6)
    np.savetxt("design", np.ones(10))
    np.savetxt("contrast", [1])
    shell.assert_succeeds("bayesimg-group --cope=cope --dm=design --tc=contrast --ld=group")
    shell.assert_succeeds("bayesimg-mixture --sdf=group/zstat1 --mask=half --ld=group --overwrite")
    shell.assert_succeeds("bayesimg-ppm --in=group -o out")
    expected = stats.ttest_1samp(copes, 0, axis=-1, alternative="less").pvalue
    np.testing.assert_allclose(load_image("out/ppm"), expected, atol=1e-4)
    Path("group/bayesimg-group.pending").mkdir()
    shell.assert_fails("bayesimg-ppm --in=group -o other", "bayesimg report group")


def test_zero_filled_means_are_missing(shell, rng):
    mean = rng.normal(size=(10, 10, 10))
    mean[5:] = 0
    save_image("mean", mean)
    save_image("sd", np.ones(mean.shape))
    shell.assert_succeeds("bayesimg-ppm --mean=mean --sd=sd --effect=1 --below -o out")
    expected = np.where(mean == 0, 0, stats.norm.cdf(1 - mean))
    np.testing.assert_allclose(load_image("out/ppm"), expected, atol=1e-5)
