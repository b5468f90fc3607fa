"""Family-wise error rates of permutation tests, on maps whose effect is removed at random."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from bayesimg.analyses.permute import PermutationPlan, PermutationSettings, permute
from bayesimg.arrays import Floats
from bayesimg.geometry.voxels import Voxels
from bayesimg.stats.design import Contrasts
from bayesimg.stats.permutation.spatial import VOLUME_TFCE, VOXELWISE, SpatialStatistic
from validation.scores import Row

# The observed maximum is the largest of this many in exactly 5% of null studies.
_PERMUTATION_COUNT = 20
_STATISTICS = {
    "voxel": VOXELWISE,
    "cluster extent": SpatialStatistic("clustere", 2.5),
    "cluster mass": SpatialStatistic("clusterm", 2.5),
    "TFCE": VOLUME_TFCE,
}


def estimate_familywise_errors(
    rng: Generator, voxels: Voxels, draw_maps: Callable[[], Floats], study_count: int
) -> Iterator[Row]:
    """Test [subject, voxel] maps with random signs, and in random groups with a confound."""
    p_values = defaultdict(list)
    for _ in range(study_count):
        maps = draw_maps()
        ones, group = np.ones(len(maps)), rng.permutation(len(maps)) % 2
        confound = group + rng.normal(size=len(maps))
        studies = {
            "random signs": (maps * rng.choice([-1, 1], (len(maps), 1)), ones[:, None]),
            "random groups, a confound": (
                maps + np.outer(confound, maps.std(axis=0)),
                np.c_[group, confound, ones],
            ),
        }
        settings = PermutationSettings(
            count=_PERMUTATION_COUNT,
            t_statistics=[*_STATISTICS.values()],
            seed=int(rng.integers(2**32)),
        )
        for data, (values, design) in studies.items():
            contrast = Contrasts.from_weights(np.eye(design.shape[1])[0])
            (result,) = permute(values, voxels, PermutationPlan(design, contrast, settings), 1)[1]
            for title, statistic in _STATISTICS.items():
                p_values[title, data].append(result.corrected[statistic.name].corrected_p.min())
    for (title, data), values in sorted(p_values.items()):
        yield Row(f"FWE by {title}", data, false=np.mean(np.less_equal(values, 0.05)), claimed=0.05)


def validate_permute(rng: Generator) -> Iterator[Row]:
    """Use 16 subjects' smooth, heavy-tailed maps."""
    voxels = Voxels(np.ones((14, 14, 10), bool))

    def draw_maps() -> Floats:
        noise = rng.standard_t(4, (*voxels.mask.shape, 16))
        return voxels.gather_series(ndimage.gaussian_filter(noise, (1, 1, 1, 0)))

    return estimate_familywise_errors(rng, voxels, draw_maps, 1000)
