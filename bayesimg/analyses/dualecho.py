"""Fit flow, BOLD and static magnetisation together to dual-echo ASL."""

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.asl.screening import check_sign
from bayesimg.analyses.fit import Options, VoxelNoiseModel, VoxelwiseFit
from bayesimg.analyses.missing import exclude_missing_data
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.methods.inference import fit_model
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels, find_valid_voxels
from bayesimg.models.dualecho import EchoWhitening, Experiment, build_dualecho_model
from bayesimg.parallel.runner import Jobs, Runner

__all__ = ["Experiment", "fit_echoes"]

MIN_SIGN_VOXELS = 10


def _validate_echoes(series: Floats, experiment: Experiment) -> None:
    """Reject swapped echoes or labels, and set zero-filled voxels of `series` to NaN."""
    for echo, label in zip(np.split(series, 2), ("the first echo", "the second echo"), strict=True):
        exclude_missing_data(echo, label)
    first, second = np.split(series[:, find_valid_voxels(series)], 2)
    if second.sum(dtype=float) > first.sum(dtype=float):
        raise InputError(
            f"the mean intensity of `data2` ({second.mean(dtype=float):.4g}) exceeds that of "
            f"`data` ({first.mean(dtype=float):.4g}), which must be the shorter echo: the two "
            "appear to be swapped"
        )
    if first.shape[1] > MIN_SIGN_VOXELS:
        is_label = np.asarray(experiment.labelled, bool)
        check_sign((first[~is_label].mean(axis=0) - first[is_label].mean(axis=0))[None], margin=5.0)


def build_whitened_model(
    series: Floats, voxels: Voxels, experiment: Experiment
) -> tuple[Model, EchoWhitening]:
    """Validate the echoes, and return the model of their whitened series with that transform.

    `series` is [volume, voxel], with all volumes of the first echo before those of the second.
    Its zero-filled voxels are set to NaN.
    """
    _validate_echoes(series, experiment)
    whitening = EchoWhitening.from_residuals(series, experiment)
    gains = voxels.scatter(whitening.gain), voxels.scatter(whitening.cross_gain)
    return build_dualecho_model(experiment, *gains), whitening


def fit_echoes(
    first: ArrayLike,
    second: ArrayLike,
    experiment: Experiment,
    options: Options | None = None,
    *,
    mask: ArrayLike | None = None,
    jobs: Jobs = None,
) -> VoxelwiseFit:
    """Fit the model dualecho to both echoes in each voxel.

    Parameters
    ----------
    first, second : array [..., volume]
        The shorter and the longer echo, with one to three spatial axes.
    experiment
        The echo times in seconds, the label volumes, and the task and drift regressors.
    options
        The inference method and noise model. By default, variational Bayes with AR(1) noise.
    mask : array [...]
        Positive where to fit.
    jobs
        The number of threads.

    Returns
    -------
    VoxelwiseFit
        The posterior, whose `mean(name)` and `sd(name)` are images.
    """
    if np.shape(first) != np.shape(second) or np.shape(first)[-1:] != (len(experiment.task),):
        raise InputError(
            f"expected two echoes of one shape with {len(experiment.task)} volumes, found "
            f"{np.shape(first)} and {np.shape(second)}"
        )
    voxels = Voxels.from_mask(first, mask, (1.0, 1.0, 1.0))
    series = np.vstack([voxels.gather_series(first), voxels.gather_series(second)])
    model, whitening = build_whitened_model(series, voxels, experiment)
    options = options or Options(noise=VoxelNoiseModel(autoregressive=True))
    return whitening.correct_log_evidence(
        fit_model(model, whitening.whiten(series), voxels, options, Runner.from_jobs(jobs))
    )
