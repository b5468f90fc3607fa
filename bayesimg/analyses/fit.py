"""Fit any voxelwise model to an array."""

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses import missing
from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.forward_model.noise import VoxelNoiseModel
from bayesimg.engine.methods.inference import Options, fit_model
from bayesimg.engine.methods.noise_selection import select_noise_model
from bayesimg.engine.methods.prior_mismatch import flag_prior_mismatch
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.engine.posterior import Status
from bayesimg.geometry.voxels import Voxels, find_valid_voxels
from bayesimg.parallel.runner import Jobs, Runner

__all__ = ["Options", "Status", "VoxelNoiseModel", "VoxelwiseFit", "fit"]


@np.errstate(all="ignore")
def exclude_zero_filled_voxels(
    model: Model, series: Floats, voxels: Voxels, noise: VoxelNoiseModel, label: str = "the data"
) -> None:
    """Set to NaN the voxels of `series` that hold isolated zeros where the model predicts signal.

    A volume that is zero-filled throughout raises `InputError`.
    """
    if model.requires_mcmc:  # there is no fast pilot fit to predict the signal
        missing.exclude_missing_data(series, label)
        return
    candidates = missing.find_zero_filled_voxels(series)
    is_empty = missing.find_empty_volumes(series)
    if not (candidates.any() or is_empty.any()) or is_empty.all():
        return
    missing.reject_empty_volumes(np.isnan(series).all(axis=1), label)
    if is_empty.any():
        candidates = find_valid_voxels(series)
    for parameter in model.free_parameters:
        if parameter.prior == "spatial":
            model = model.with_prior(parameter.name, prior="gaussian")
    options = Options(noise=VoxelNoiseModel(sd=noise.sd))
    pilot = fit_model(
        model, series[:, candidates], voxels.select_subset(candidates), options, Runner(1)
    )
    columns = np.flatnonzero(candidates)[pilot.valid_mask]
    peaks = np.abs(series[:, columns]).max(axis=0)
    is_missing = (series[:, columns] == 0) & (
        np.abs(pilot.predict_signal()) > missing.MIN_FRACTION_OF_MAXIMUM * peaks
    )
    missing.reject_empty_volumes(is_empty & (is_missing.mean(axis=1) > 0.5), label)
    if not is_empty.any():
        missing.exclude_voxels(series, columns[is_missing.any(axis=0)], label)


def fit(
    data: ArrayLike,
    model: Model,
    options: Options | None = None,
    *,
    mask: ArrayLike | None = None,
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0),
    jobs: Jobs = None,
) -> VoxelwiseFit:
    """Return the posterior of a model's parameters in each voxel.

    Parameters
    ----------
    data : array [..., volume]
        The series, with one to three spatial axes.
    model
        The forward model and its priors.
    options
        The inference method and noise model. Without it, the residuals may select AR(1) noise, or
        Rician noise by MCMC, which is far slower and gives no evidence; a warning is then logged.
        With any value, even `Options()`, both are kept and the warning only names better ones.
        A model with derived values or log priors defaults to MCMC with white noise.
    mask : array [...]
        Positive where to fit.
    spacing
        The voxel size along each axis, which weights spatial priors.
    jobs
        The number of threads, which has no effect on the result.

    Returns
    -------
    VoxelwiseFit
        The posterior, whose `mean(name)` and `sd(name)` are images.

    Raises
    ------
    InputError
        If the input is invalid.
    """
    voxels = Voxels.from_mask(data, mask, spacing)
    series, has_options = voxels.gather_series(data), options is not None
    options = options or Options("mcmc" if model.requires_mcmc else "vb")
    exclude_zero_filled_voxels(model, series, voxels, options.noise)
    options = select_noise_model(
        model, series, voxels, options, user_set_noise=has_options, user_set_method=has_options
    )
    result = fit_model(model, series, voxels, options, Runner.from_jobs(jobs))
    flag_prior_mismatch(result, series)
    return result
