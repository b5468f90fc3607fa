"""Family-wise corrected p values, from the permutation distribution of a map's maximum score."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bayesimg.arrays import Arrays, Floats
from bayesimg.geometry.domain import Domain
from bayesimg.parallel.runner import Runner
from bayesimg.stats.permutation.schemes import Permutations
from bayesimg.stats.permutation.spatial import (
    ClusterGraph,
    Connectivity,
    MapScorer,
    SpatialStatistic,
)

# The permutations in one task. It is fixed, so that results do not depend on the worker count.
_BATCH_SIZE = 32


class MapStatistic(Protocol):
    """A test statistic of every element of a domain. It must be picklable."""

    @property
    def f_dofs(self) -> tuple[float, float] | None:
        """The degrees of freedom of an F statistic, or None for a signed statistic."""

    def compute_maps(self, permutations: Permutations) -> Floats:
        """Return the statistic as float32 [permutation, element]."""


@dataclass(frozen=True, eq=False)
class PermutationTest:
    """One hypothesis, and the spatial statistics by which it is tested."""

    statistic: MapStatistic
    permutations: Permutations
    spatial_statistics: Sequence[SpatialStatistic]
    two_sided: bool = False


@dataclass(frozen=True, eq=False)
class CorrectedScores:
    """One spatial statistic's observed scores [element], and their p values."""

    scores: Floats
    null_maxima: Floats  # [permutation]; the first is the observed maximum
    corrected_p: Floats
    uncorrected_p: Floats | None


def _lower_by_rounding_error(scores: Floats) -> Floats:
    """Return the lowest values that are tied with `scores`."""
    return scores - 1e-5 * (np.abs(scores) + 1)


def compute_fwe_p_values(scores: Floats, null_maxima: Floats) -> Floats:
    """Return the fraction of `null_maxima` that are at least as large as each score."""
    ranks = np.searchsorted(np.sort(null_maxima), _lower_by_rounding_error(scores))
    return (len(null_maxima) - ranks) / len(null_maxima)


@dataclass(frozen=True, eq=False)
class _TestContext:
    """The part of a test that all of its tasks share."""

    statistic: MapStatistic
    spatial_statistics: Sequence[SpatialStatistic]
    two_sided: bool
    graphs: Mapping[Connectivity, ClusterGraph]

    def create_scorers(self) -> dict[str, MapScorer]:
        return {
            each.name: MapScorer(
                each,
                self.graphs.get(each.connectivity),
                two_sided=self.two_sided,
                f_dofs=self.statistic.f_dofs,
            )
            for each in self.spatial_statistics
        }

    def score_observed_map(self, permutations: Permutations) -> Arrays:
        # BLAS would round a single row differently from a batch, which could break a tie.
        values = self.statistic.compute_maps(permutations.select_range(slice(2)))[0]
        return {name: each.compute_map(values) for name, each in self.create_scorers().items()}


def _score_batch(
    batch: tuple[int, Permutations], contexts: list[_TestContext], count_thresholds: list[Arrays]
) -> Arrays:
    """Return each map's maximum scores, and how often each element reaches `count_thresholds`."""
    test_index, permutations = batch
    maps, result = contexts[test_index].statistic.compute_maps(permutations), {}
    for name, scorer in contexts[test_index].create_scorers().items():
        if (thresholds := count_thresholds[test_index].get(name)) is None:
            result[name] = np.array([scorer.compute_maximum(values) for values in maps])
            continue
        result[name] = np.empty(len(maps))
        result[f"{name}_counts"] = counts = np.zeros(maps.shape[1], np.uint8)
        for index, scores in enumerate(map(scorer.compute_map, maps)):
            result[name][index] = scores.max()
            counts += scores >= thresholds
    return result


def run_permutation_tests(
    tests: Sequence[PermutationTest], domain: Domain, runner: Runner, *, uncorrected: bool = False
) -> list[dict[str, CorrectedScores]]:
    """Correct each test over `domain` (Nichols and Holmes 2002), in one `runner.map_blocks`.

    Each test's result is keyed by the names of its spatial statistics. With `uncorrected`, those
    that are not clusterwise also get each element's own p value.
    """
    connectivities = {
        each.connectivity
        for test in tests
        for each in test.spatial_statistics
        if each.name != "vox"
    }
    graphs = {each: ClusterGraph.from_domain(domain, each) for each in connectivities}
    contexts = [_TestContext(t.statistic, t.spatial_statistics, t.two_sided, graphs) for t in tests]
    observed = runner.map(
        lambda k: contexts[k].score_observed_map(tests[k].permutations), range(len(tests))
    )
    count_thresholds: list[Arrays] = [
        {
            each.name: _lower_by_rounding_error(scores[each.name])
            for each in test.spatial_statistics
            if uncorrected and not each.is_clusterwise
        }
        for test, scores in zip(tests, observed, strict=True)
    ]
    batches = [
        (test_index, slice(start, start + _BATCH_SIZE))
        for test_index, test in enumerate(tests)
        for start in range(1, len(test.permutations), _BATCH_SIZE)
    ]
    results = runner.map_blocks(
        functools.partial(_score_batch, contexts=contexts, count_thresholds=count_thresholds),
        batches,
        lambda batch: (batch[0], tests[batch[0]].permutations.select_range(batch[1])),
        "permuting",
    )
    # The identity contributes the observed scores.
    maxima = [{name: [float(each.max())] for name, each in maps.items()} for maps in observed]
    counts = [{name: np.ones(len(domain)) for name in names} for names in count_thresholds]
    for (test_index, _), result in zip(batches, results, strict=True):
        for name, values in maxima[test_index].items():
            values.extend(result[name])
        for name, total in counts[test_index].items():
            np.add(total, result[f"{name}_counts"], out=total)
    return [
        {
            name: CorrectedScores(
                scores,
                np.array(maxima[k][name]),
                compute_fwe_p_values(scores, np.array(maxima[k][name])),
                counts[k][name] / len(test.permutations) if name in counts[k] else None,
            )
            for name, scores in observed[k].items()
        }
        for k, test in enumerate(tests)
    ]
