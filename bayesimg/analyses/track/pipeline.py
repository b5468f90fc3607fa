"""Run the blocks of seeds, and merge their results."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy
from numpy.typing import ArrayLike, NDArray

from bayesimg.analyses.track.blocks import (
    create_matrix_sums,
    retrace_streamlines,
    subsample_streamlines,
    track_block,
)
from bayesimg.analyses.track.connectome import Connectome, create_edge_sums
from bayesimg.analyses.track.field import FibreField
from bayesimg.analyses.track.job import Masks, Settings, TrackingJob
from bayesimg.analyses.track.masks import MaskSource
from bayesimg.analyses.track.spaces import Registration, build_image, get_stored_points
from bayesimg.arrays import Arrays, Floats, Integers
from bayesimg.geometry.grid import Grid
from bayesimg.parallel.runner import Jobs, Runner, split_into_blocks

_POINTS_PER_CHUNK = 2**21


@dataclass(frozen=True, eq=False)
class Tracts:
    """Counts of the retained streamlines. Images are in seed space.

    Attributes
    ----------
    paths : ndarray
        The number of streamlines through each voxel, [x, y, z].
    distances : ndarray
        The sum of their distances from the seed in mm, [x, y, z].
    seeds, kept : ndarray
        The seeds' voxel indices, [seed, xyz], and retained streamline counts, [seed].
    counts, summed_lengths : dict of sparse array
        Counts, and summed lengths in mm, under those of "targets", "network", "matrix1", "matrix2"
        and "matrix3" that were requested.
    streamlines : list of ndarray
        The saved streamlines in world coordinates, each [point, xyz].
    connectome : Connectome or None
        The matrices of a parcellation.
    """

    space: Grid
    paths: Floats
    distances: Floats
    seeds: Integers
    kept: Integers
    counts: dict[str, Any]
    summed_lengths: dict[str, Any]
    streamlines: list[Floats]
    connectome: Connectome | None = None

    def scatter_to_seeds(self, values: ArrayLike) -> NDArray[Any]:
        """Return an image of one value per seed, summed where seed masks overlap."""
        values = np.asarray(values)
        image = np.zeros(self.space.shape, np.promote_types(values.dtype, np.int32), order="F")
        np.add.at(image, tuple(self.seeds.T), values)
        return image

    def classify_seeds(self, *, weighted: bool = False) -> Integers:
        """Return an image of each seed's most frequent target, from 1, or 0 for none.

        If `weighted`, each streamline is weighted by its distance to the target.
        """
        voxels, rows = np.unique(self.seeds, axis=0, return_inverse=True)
        entries = (self.summed_lengths if weighted else self.counts)["targets"].tocoo()
        shape = len(voxels), entries.shape[1]
        counts = scipy.sparse.csr_array((entries.data, (rows[entries.row], entries.col)), shape)
        image = np.zeros(self.space.shape, np.int32)
        image[tuple(voxels.T)] = (counts.argmax(axis=1) + 1) * (counts.sum(axis=1) > 0)
        return image


def merge_blocks(job: TrackingJob, blocks: Iterable[Arrays], runner: Runner) -> Tracts:
    """Sum the results of `track_block`. The sums are of integers, so order has no effect."""
    space, step_length = job.space, job.settings.steplength
    paths, steps = np.zeros((2, space.size))
    retained_counts, sums = np.zeros(len(job.seeds), np.int64), create_matrix_sums(job)
    sample: Integers = np.zeros(0, np.int64)
    edge_sums = create_edge_sums(len(job.labels)) if len(job.labels) else None
    for block in blocks:
        if edge_sums:
            edge_sums.add(block["edges"])
        paths[block["visits"][0]] += block["visits"][1]
        steps[block["visits"][0]] += block["visits"][2]
        retained_counts[block["kept"][0]] = block["kept"][1]
        sample = subsample_streamlines(job, np.concatenate([sample, block["sample"]]))
        for name, total in sums.items():
            total.add(block[name])
    sample = np.sort(sample)
    id_chunks = [
        sample[chunk]
        for chunk in split_into_blocks(len(sample), _POINTS_PER_CHUNK // job.settings.nsteps)
    ]
    names = job.get_matrix_shapes()
    return Tracts(
        space,
        build_image(space, paths),
        build_image(space, steps * step_length),
        get_stored_points(space, job.seeds),
        retained_counts,
        {name: sums.pop(name).to_sparse() for name in names},
        {
            name: sums.pop(f"{name}_steps").to_sparse() * step_length
            for name in names
            if job.settings.lengths
        },
        [
            line
            for lines in runner.map(functools.partial(retrace_streamlines, job), id_chunks)
            for line in lines
        ],
        Connectome.from_sums(job.labels, edge_sums, job.settings.nsamples, step_length)
        if edge_sums
        else None,
    )


def _run_blocks(job: TrackingJob, blocks: list[range], runner: Runner) -> Iterator[Arrays]:
    return runner.map_blocks(
        functools.partial(track_block, job), blocks, lambda seeds: seeds, "tracking"
    )


def track_all_seeds(job: TrackingJob, runner: Runner) -> Tracts:
    """Track from every seed."""
    return merge_blocks(job, _run_blocks(job, job.split_seeds(), runner), runner)


def track_each_seed(job: TrackingJob, runner: Runner) -> Iterator[Tracts]:
    """Yield a separate result for each seed voxel."""
    blocks = [range(seed, seed + 1) for seed in range(len(job.seeds))]
    for seed, block in zip(blocks, _run_blocks(job, blocks, runner), strict=True):
        tracts = merge_blocks(job, [block], runner)
        yield replace(tracts, seeds=tracts.seeds[seed], kept=tracts.kept[seed])


def track(
    field: FibreField,
    seeds: Sequence[MaskSource],
    settings: Settings | None = None,
    masks: Masks | None = None,
    *,
    registration: Registration | None = None,
    jobs: Jobs = None,
) -> Tracts:
    """Trace streamlines through fibre samples from every voxel of the seed masks.

    Parameters
    ----------
    field : FibreField
        The posterior fibre samples.
    seeds : sequence of array_like
        Seed masks, each [x, y, z] and positive inside, or a `SurfaceMask`.
    settings : Settings, optional
        The tracking rules.
    masks : Masks, optional
        Waypoint, exclusion, termination and target masks, and a parcellation.
    registration : Registration, optional
        The grid of the seeds and masks, with its transform, if it is not the samples' grid.
    jobs : int, optional
        The thread count.

    Returns
    -------
    Tracts
        The density map, counts and matrices. Invalid input raises `InputError`.
    """
    job = TrackingJob.from_masks(
        field, seeds, settings or Settings(), masks or Masks(), registration
    )
    return track_all_seeds(job, Runner.from_jobs(jobs))
