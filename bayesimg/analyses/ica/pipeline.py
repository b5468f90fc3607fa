"""The order and the independent components of runs, from arrays or from loaders."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.ica.components import IndependentComponents, Settings, estimate_components
from bayesimg.analyses.ica.noise import IcaNoiseModel
from bayesimg.analyses.ica.order import OrderEvidence
from bayesimg.analyses.ica.reduction import (
    RunLoader,
    check_volume_count,
    prepare_run,
    reduce_group,
    reduce_run,
)
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import Voxels
from bayesimg.parallel.runner import Jobs, Runner

# The group PCA retains as many components as the longest run has volumes, within this range.
_MIGP_SIZE_RANGE = (100, 500)


def gather_float32(data: ArrayLike, voxels: Domain) -> Floats:
    """Copy [x, y, z, volume] into a float32 array, [volume, voxel]."""
    return voxels.gather_series(data).astype(np.float32, copy=False)


def estimate_order(
    data: ArrayLike, mask: ArrayLike | None = None, *, jobs: Jobs = None
) -> IcaNoiseModel:
    """Estimate a run's noise model, and the evidence for each number of components.

    Parameters
    ----------
    data : array_like, shape (x, y, z, volume)
    mask : array_like, shape (x, y, z), optional
        Voxels are analysed where it is positive.
    jobs : int, optional
        The number of threads.

    Returns
    -------
    IcaNoiseModel
        `order.best()` is the number of components, and `order.posterior` its posterior.
    """
    voxels = Voxels.from_mask(data, mask, (1.0, 1.0, 1.0))
    check_volume_count(np.shape(data)[-1], 0, "the data")
    return prepare_run(
        gather_float32(data, voxels), voxels, Runner.from_jobs(jobs), refine_order=True
    ).noise


def decompose_runs(
    runs: Sequence[RunLoader],
    labels: Sequence[str],
    lengths: Sequence[int],
    voxels: Domain,
    settings: Settings,
    runner: Runner,
) -> IndependentComponents:
    """Estimate the components of runs that are loaded one at a time. `lengths` is in volumes."""

    def select_order(order: OrderEvidence) -> int:
        if not (count := settings.select_component_count(order)):
            raise InputError(
                "no component exceeds the noise level: check the data and the mask, or set the "
                "number of components with `dim`"
            )
        return count

    if len(runs) == 1:
        run = prepare_run(
            runs[0](), voxels, runner, normalise=settings.normalise, refine_order=True
        )
        subspace = reduce_run(run, select_order, runner)
        del run
    else:
        default_size = max(int(np.clip(max(lengths), *_MIGP_SIZE_RANGE)), 2 * settings.components)
        migp_size = min(settings.migp_size or default_size, sum(lengths))
        subspace = reduce_group(
            runs, labels, voxels, select_order, migp_size, runner, normalise=settings.normalise
        )
    return estimate_components(subspace, settings, runner)


def decompose(
    *runs: ArrayLike,
    mask: ArrayLike | None = None,
    settings: Settings | None = None,
    jobs: Jobs = None,
) -> IndependentComponents:
    """Estimate the spatially independent components of one or more runs.

    Parameters
    ----------
    *runs : array_like, shape (x, y, z, volume)
        Several runs are concatenated in time.
    mask : array_like, shape (x, y, z), optional
        Voxels are analysed where it is positive.
    settings : Settings, optional
    jobs : int, optional
        The number of threads.

    Returns
    -------
    IndependentComponents
        Its maps are [component, voxel]; `subspace.voxels.scatter` turns one into a volume.
    """
    settings, lengths = settings or Settings(), [np.shape(run)[-1] for run in runs]
    voxels = Voxels.from_mask(runs[0], mask, (1.0, 1.0, 1.0))
    labels = [f"run {index + 1}" for index in range(len(runs))]
    for label, volume_count in zip(labels, lengths, strict=True):
        check_volume_count(volume_count, settings.components * (len(runs) == 1), label)
    loaders = [functools.partial(gather_float32, run, voxels) for run in runs]
    return decompose_runs(loaders, labels, lengths, voxels, settings, Runner.from_jobs(jobs))
