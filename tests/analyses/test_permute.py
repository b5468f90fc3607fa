"""Permutation tests, against SciPy, nilearn and brute force."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from meshes import create_sphere
from scipy import ndimage, stats

from bayesimg.analyses.permute import PermutationPlan, PermutationSettings, permute
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.stats.design import Contrasts
from bayesimg.stats.permutation.schemes import draw_permutations
from bayesimg.stats.permutation.spatial import (
    VOLUME_TFCE,
    VOXELWISE,
    ClusterGraph,
    MapScorer,
    SpatialStatistic,
)

ALL_STATISTICS = (
    VOXELWISE,
    SpatialStatistic("clustere", 1.5),
    SpatialStatistic("clusterm", 1.5),
    VOLUME_TFCE,
)


def run_tests(values, design, weights, *, domain=None, blocks=None, f_tests=(), jobs=1, **settings):
    contrasts = Contrasts.from_weights(weights, f_tests=f_tests)
    plan = PermutationPlan(design, contrasts, PermutationSettings(**settings), blocks)
    return permute(values, domain or Voxels(np.ones(values.shape[1], bool)), plan, jobs)[1]


def compute_max_p_values(null_maps, observed):
    return (null_maps.max(axis=1)[:, None] >= observed - 1e-9).mean(axis=0)


def integrate_tfce(values, label_clusters, height_power=2.0, extent_power=0.5, extents=None):
    """Label the map anew at each of its values."""
    total, heights = np.zeros(len(values)), np.unique(np.r_[0, values[values > 0]].astype(float))
    for low, high in itertools.pairwise(heights):
        labels = label_clusters(values >= high)
        integral = (high ** (height_power + 1) - low ** (height_power + 1)) / (height_power + 1)
        total += (labels > 0) * np.bincount(labels, extents)[labels] ** extent_power * integral
    return total


@given(st.integers(0, 2**32), st.sampled_from([6, 26]), st.sampled_from([1, 6]))
def test_spatial_statistics_match_scipy_labelling(seed, connectivity, decimal_count):
    rng = np.random.default_rng(seed)
    voxels = Voxels(rng.random((6, 5, 4)) < rng.uniform(0.3, 1))
    values = rng.normal(size=len(voxels)).round(decimal_count).astype(np.float32)
    structure = ndimage.generate_binary_structure(3, 1 if connectivity == 6 else 3)

    def label_clusters(mask):
        return voxels.gather(ndimage.label(voxels.scatter(mask), structure)[0])

    powers = {"height_power": rng.uniform(0, 3), "extent_power": rng.uniform(0, 2)}
    expected = {"tfce": 0, "clustere": 0, "clusterm": 0}
    for side in (values, -values):
        labels = label_clusters(side > 0.5)
        expected["tfce"] += integrate_tfce(side, label_clusters, **powers)
        expected["clustere"] += (labels > 0) * np.bincount(labels)[labels]
        expected["clusterm"] += (labels > 0) * np.bincount(labels, side)[labels]
    graph = ClusterGraph.from_domain(voxels, connectivity)
    for name, scores in expected.items():
        statistic = SpatialStatistic(name, 0.5 * (name != "tfce"), **powers)
        scorer = MapScorer(statistic, graph, two_sided=True)
        np.testing.assert_allclose(scorer.compute_map(values), scores, 1e-9, 1e-9)
        assert scorer.compute_maximum(values) == pytest.approx(scores.max())


def test_tfce_on_a_mesh_converts_f_to_z(rng):
    sphere = create_sphere(2)
    values = rng.normal(size=(9, len(sphere))) + sphere.vertices[:, 0] / 50
    design = np.repeat(np.eye(3), 3, axis=0)
    settings = {"count": 2, "t_statistics": (), "f_statistics": [VOLUME_TFCE]}
    weights = [[1, -1, 0], [0, 1, -1]]
    (result,) = run_tests(values, design, weights, domain=sphere, f_tests=[[0, 1]], **settings)
    anova = stats.f_oneway(*values.reshape(3, 3, -1))
    extents = sphere.vertex_areas / sphere.vertex_areas.mean()
    expected = integrate_tfce(stats.norm.isf(anova.pvalue), sphere.label_clusters, extents=extents)
    assert result.statistic == pytest.approx(anova.statistic)
    assert result.corrected["tfce"].scores == pytest.approx(expected, rel=1e-3, abs=1e-6)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=2, max_size=6))
def test_enumeration_lists_each_distinct_permutation_once(rows):
    labels, blocks = np.array(rows).T
    orders = np.array([*itertools.permutations(range(len(rows)))])
    expected = {tuple(labels[order]) for order in orders if (blocks[order] == blocks).all()}
    sources = draw_permutations(0, labels[:, None], blocks, 0).source_rows
    assert sorted(tuple(labels[np.argsort(row)]) for row in sources) == sorted(expected)
    assert sources[0].tolist() == [*range(len(rows))] and (blocks[sources] == blocks).all()


@pytest.mark.parametrize("two_sided", [False, True])
def test_exhaustive_sign_flips_match_scipy(rng, two_sided):
    values = rng.normal(size=(8, 6)) + np.linspace(-1, 30, 6)
    (result,) = run_tests(values, np.ones((8, 1)), [1], two_sided=two_sided, uncorrected=True)
    signs = 1 - 2 * np.indices((2,) * 8).reshape(8, -1, 1)
    t = stats.ttest_1samp(signs * values[:, None], 0).statistic
    assert result.statistic == pytest.approx(t[0])
    t, scores = np.abs(t) if two_sided else t, result.corrected["vox"]
    assert scores.corrected_p == pytest.approx(compute_max_p_values(t, t[0]))
    assert scores.uncorrected_p == pytest.approx((t >= t[0]).mean(axis=0))


@pytest.mark.parametrize("paired", [False, True])
def test_exhaustive_permutations_match_scipy(rng, paired):
    first, second = 1e3 + rng.exponential(1, (2, 5, 7)) + np.array([1.5, 0])[:, None, None]
    subjects = np.tile(np.eye(5), (2, 1)) if paired else np.ones(10)
    design = np.c_[np.repeat([1, -1], 5), subjects]
    blocks = np.arange(10) % 5 if paired else None
    (result,) = run_tests(np.r_[first, second], design, np.eye(design.shape[1])[0], blocks=blocks)
    test = stats.ttest_rel if paired else stats.ttest_ind
    null = stats.permutation_test(
        (first, second),
        lambda a, b, axis: test(a, b, axis=axis).statistic,
        permutation_type="samples" if paired else "independent",
    )
    assert len(result.hypothesis.permutations) == (32 if paired else math.comb(10, 5))
    expected = compute_max_p_values(null.null_distribution, null.statistic)
    assert result.corrected["vox"].corrected_p == pytest.approx(expected)


def test_whole_blocks_are_permuted_as_their_means(rng):
    values, design = rng.normal(size=(8, 4)), np.repeat(np.eye(2), 4, axis=0)
    rows = rng.permutation(16) // 2
    (repeated,) = run_tests(values[rows], design[rows], [1, -1], blocks=rows, whole_blocks=True)
    expected = run_tests(values, design, [1, -1])[0].corrected["vox"].corrected_p
    assert repeated.corrected["vox"].corrected_p == pytest.approx(expected)


def test_nuisance_and_variance_smoothing_match_refitted_models(rng):
    voxels = Voxels(rng.random((6, 5, 4)) < 0.8, (2.0, 2.0, 4.0))
    design = np.c_[rng.normal(size=(12, 2)) @ [[1, 0.7], [0, 40]], np.ones(12)]
    values = rng.normal(size=(12, len(voxels))) * rng.uniform(1, 3, len(voxels)) + design[:, 1:2]
    settings = {"count": 40, "variance_sd": 4.0, "demean": True}
    (result,) = run_tests(values, design[:, :2], [-2, 0], domain=voxels, **settings)
    nuisance_fit = design[:, 1:] @ np.linalg.lstsq(design[:, 1:], values)[0]

    def smooth(each):
        image = voxels.scatter(each)
        return voxels.gather(
            ndimage.gaussian_filter(image, (2, 2, 1), mode="constant", truncate=2.5)
        )

    expected = []
    for rows in result.hypothesis.permutations.source_rows:
        effects, sums, *_ = np.linalg.lstsq(design, nuisance_fit + (values - nuisance_fit)[rows])
        variances = smooth(sums / 9) / smooth(np.ones(len(voxels)))
        expected.append(-effects[0] / np.sqrt(variances * np.linalg.inv(design.T @ design)[0, 0]))
    assert result.statistic == pytest.approx(expected[0], rel=1e-5)
    assert result.corrected["vox"].null_maxima == pytest.approx(np.max(expected, axis=1), rel=1e-4)


def test_demeaned_design_gets_an_intercept(rng):
    ages, values = rng.normal(60, 5, 12), rng.normal(50, 1, (12, 3))
    (result,) = run_tests(values, (ages - ages.mean()).round(1)[:, None], [1], count=2)
    fit = stats.linregress((ages - ages.mean()).round(1), values.T, axis=-1)
    assert result.statistic == pytest.approx(fit.slope / fit.stderr)


def test_design_without_an_intercept_is_rejected_unless_signs_are_flipped(rng):
    design, values = np.c_[np.arange(12) % 2, rng.normal(60, 5, 12)], rng.normal(size=(12, 3))
    with pytest.raises(InputError, match="model the mean or are all demeaned"):
        run_tests(values, design, [1, 0], count=2)
    (result,) = run_tests(values, design[:, :1], [1], count=2, flip_signs=True)
    assert np.sign(result.statistic) == pytest.approx(np.sign(values[1::2].mean(axis=0)))


def test_covariate_test_matches_nilearn(rng):
    from nilearn.mass_univariate import permuted_ols

    design = np.c_[rng.normal(size=(30, 2)), np.ones(30)]
    values = rng.normal(size=(30, 12)) + design[:, :2] @ [np.linspace(-1, 1, 12), np.full(12, 3)]
    (result,) = run_tests(values, design, [1, 0, 0], count=4000, two_sided=True)
    expected = permuted_ols(design[:, :1], values, design[:, 1:2], n_perm=4000, random_state=0)
    assert result.statistic == pytest.approx(expected["t"][0])
    p_values = 10 ** -expected["logp_max_t"][0]
    assert result.corrected["vox"].corrected_p == pytest.approx(p_values, abs=0.035)


def test_results_do_not_depend_on_jobs(rng):
    voxels, values = Voxels(np.ones((8, 7, 6), bool)), rng.normal(size=(12, 336))
    settings = {"count": 100, "t_statistics": ALL_STATISTICS, "uncorrected": True}
    serial, threaded = (
        run_tests(values, np.ones((12, 1)), [1], domain=voxels, jobs=jobs, **settings)[0].corrected
        for jobs in (1, 3)
    )
    for name, scores in serial.items():
        np.testing.assert_equal(vars(scores), vars(threaded[name]))


def test_corrected_p_values_are_uniform_on_null_studies(rng):
    voxels, min_p_values = Voxels(np.ones((6, 6, 4), bool)), []
    for _ in range(80):
        design = np.c_[np.ones(14), np.arange(14) % 2, rng.normal(size=14)]
        noise = ndimage.gaussian_filter(rng.standard_t(5, (6, 6, 4, 14)), (1, 1, 1, 0))
        values = voxels.gather_series(noise + design[:, 2])
        settings = {"count": 20, "t_statistics": ALL_STATISTICS}
        results = run_tests(values, design, np.eye(3)[:2], domain=voxels, **settings)
        min_p_values.append([s.corrected_p.min() for r in results for s in r.corrected.values()])
    assert np.mean(np.less_equal(min_p_values, 0.3), axis=0) == pytest.approx(0.3, abs=0.15)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"blocks": np.arange(8) // 4}, "admits no permutation.*constant within each block"),
        ({"blocks": np.arange(8)}, "admits no permutation"),
        ({"blocks": np.arange(8) % 4, "whole_blocks": True}, "the same in every block"),
        ({"blocks": np.arange(8) // 3, "whole_blocks": True}, "sizes from 2 to 3"),
        ({"blocks": np.arange(7)}, "expected 8 rows"),
    ],
)
def test_blocks_without_permutations_are_rejected(rng, settings, message):
    design = np.c_[np.repeat(np.eye(2), 4, axis=0), rng.normal(size=8)]
    with pytest.raises(InputError, match=message):
        run_tests(rng.normal(size=(8, 3)), design, [1, -1, 0], **settings)
