"""The fit of a kinetic model without spatial priors."""

from dataclasses import replace

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Model
from bayesimg.engine.methods.inference import Options, fit_model
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.geometry.voxels import Voxels
from bayesimg.parallel.runner import Runner

# Importance samples for up to two nonlinear parameters; each further one doubles them.
_BASE_SAMPLE_COUNT = 64


def fit_voxelwise(
    model: Model, differences: Floats, voxels: Voxels, options: Options, runner: Runner
) -> VoxelwiseFit:
    """Return each voxel's posterior mode, with its posterior mean squared error as the variance.

    The curvature at the mode underestimates the error, because the signal has kinks in the arrival
    times. The posterior mean is a worse map: a late arrival with a high flow fits weak data, and
    that tail raises regional means of flow by up to a tenth.
    """
    fit = fit_model(model, differences, voxels, replace(options, method="vb"), runner)
    nonlinear_count = sum(not parameter.is_marginalisable for parameter in model.free_parameters)
    if not nonlinear_count:
        return fit
    sample_count = _BASE_SAMPLE_COUNT << max(nonlinear_count - 2, 0)
    options = replace(options, method="importance", points=sample_count)
    exact, mode = fit_model(model, differences, voxels, options, runner).posterior, fit.posterior
    offset = exact.fitted_mean - mode.fitted_mean
    posterior = replace(
        mode,
        variance=exact.variance + (exact.mean - mode.mean) ** 2,
        fitted_covariance=exact.fitted_covariance + offset * offset[:, None],
        status=np.maximum(mode.status, exact.status),
    )
    posterior.mark_failures()
    return replace(fit, posterior=posterior)
