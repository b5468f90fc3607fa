"""The result of a voxelwise fit, accessed by parameter name and returned as images."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.engine.forward_model.model import Model, Parameter
from bayesimg.engine.forward_model.problem import (
    InferenceProblem,
    gather_inputs,
    gather_prior_means,
)
from bayesimg.engine.posterior import Posterior, build_status_map
from bayesimg.geometry.voxels import Voxels

if TYPE_CHECKING:
    from bayesimg.engine.methods.spatial import SmoothnessEstimate

_ALL_VOXELS = slice(None)


@dataclass(frozen=True, eq=False)
class VoxelwiseFit:
    """A model's posterior over an image. Maps are 0 in unfitted voxels, and NaN in failed ones.

    `posterior` has a column for each of `voxels`, which are the `requested_voxels` with valid data.
    """

    problem: InferenceProblem
    requested_voxels: Voxels
    voxels: Voxels
    posterior: Posterior
    smoothness: Mapping[str, SmoothnessEstimate] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        """The model, with its priors in the data's units."""
        return self.problem.model

    @property
    def parameters(self) -> list[Parameter]:
        """All of the model's parameters, followed by the AR coefficient if there is one."""
        return [
            *self.model.parameters,
            *self.problem.free_parameters[len(self.model.free_parameters) :],
        ]

    @property
    def valid_mask(self) -> Mask:
        """Which of the requested voxels had valid data."""
        return self.requested_voxels.gather(self.voxels.mask)

    def to_image(self, values: NDArray[Any]) -> Floats:
        """Convert [voxel] or [volume, voxel] values to a float32 image."""
        return self.voxels.scatter(values.astype(np.float32, copy=False))

    def _get_parameter_index(self, name: str) -> int | None:
        names = [*(p.name for p in self.problem.free_parameters), *self.model.recorded]
        return names.index(name) if name in names or self.model[name].sd > 0 else None

    def get_moments(self, name: str) -> tuple[Floats, Floats]:
        """Return the posterior mean and variance of a parameter or recorded value, as [voxel]."""
        if (row := self._get_parameter_index(name)) is None:
            value = self.voxels.gather(self.model[name].mean).astype(float)
            return value, np.zeros_like(value)
        return self.posterior.mean[row], self.posterior.variance[row]

    def mean(self, name: str) -> Floats:
        """Return the posterior mean of the parameter `name`.

        Returns
        -------
        ndarray
            A float32 map with the spatial shape of the data, in the parameter's units.
        """
        return self.to_image(self.get_moments(name)[0])

    def sd(self, name: str) -> Floats:
        """Return the posterior standard deviation of the parameter `name`.

        Returns
        -------
        ndarray
            A float32 map with the spatial shape of the data, in the parameter's units.
        """
        return self.to_image(np.sqrt(self.get_moments(name)[1]))

    def get_log_evidence_map(self) -> Floats:
        """Return the map of log evidence. For variational Bayes it is the free energy."""
        return self.to_image(self.posterior.log_evidence)

    def get_status_map(self) -> Integers:
        """Return the map of `Status` codes."""
        return build_status_map(self.requested_voxels, self.voxels, self.posterior.status)

    def get_joint_gaussian(self) -> tuple[Floats, Floats]:
        """Return the mean and covariance of `parameters`, on their unconstrained scales."""
        parameters = self.parameters
        free = [p for p, parameter in enumerate(parameters) if parameter.sd > 0]
        mean = gather_prior_means(parameters, self.voxels)
        mean[free] = self.posterior.fitted_mean
        covariance = np.zeros((len(mean), *mean.shape), np.float32)
        covariance[np.ix_(free, free)] = self.posterior.fitted_covariance
        return mean, covariance

    def predict_signal(self, columns: Integers | slice = _ALL_VOXELS) -> Floats:
        """Return the signal at the posterior mean, as [volume, voxel], for the given `columns`."""
        inputs = gather_inputs(self.model, self.voxels)[:, columns]
        signal = self.problem.evaluate_jacobian(inputs, self.posterior.fitted_mean[:, columns])[0]
        return signal.astype(np.float32)[self.problem.measurement_indices]

    @property
    def has_evidence(self) -> bool:
        """Whether the method estimates the evidence. MCMC does not."""
        return bool(np.isfinite(self.posterior.log_evidence).any())

    @property
    def autoregressive(self) -> bool:
        """Whether the noise was AR(1)."""
        return self.problem.autoregressive
