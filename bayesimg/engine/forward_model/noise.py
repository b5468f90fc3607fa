"""Noise models of unknown precision: white Gaussian, AR(1) Gaussian, and Rician."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.forward_model.model import Parameter
from bayesimg.errors import InputError

# With a zero initial state, the AR(1) prewhitening filter has a unit determinant. Its coefficient
# is then one more parameter of a regression with white noise, which every method can fit.
AR_COEFFICIENT = Parameter("noise_ar1", 0.0, 0.5)
# Rician noise has no conjugate prior, so its precision is sampled.
RICIAN_PRECISION = Parameter("noise_precision", 1.0, 1.0, transform="log", spans=0.2)


@dataclass(frozen=True, eq=False)
class VoxelNoiseModel:
    """The noise in one voxel's series, with a gamma prior on its precision.

    `sd` is a prior estimate with `dof` degrees of freedom; if it is None, the prior is nearly
    scale-free. `weights` are the volumes' relative precisions. `rician` is for magnitude images,
    and requires MCMC. `relative_sd_floor`, a fraction of the data scale, keeps the SDs of an exact
    fit above rounding error. `ar_coefficient_prior` applies to `autoregressive` noise.
    `covariance`, [volume, volume], is the noise covariance up to each voxel's scale. It replaces
    `weights`, and MCMC does not support it.
    """

    autoregressive: bool = False
    sd: float | None = None
    dof: float = 1.0
    weights: Floats | None = None
    rician: bool = False
    relative_sd_floor: float = 1e-7
    ar_coefficient_prior: Parameter = AR_COEFFICIENT
    covariance: Floats | None = None

    def __post_init__(self) -> None:
        if self.sd is not None and not (0 < self.sd < np.inf and self.dof > 0):
            raise InputError(
                "noise prior: expected a finite SD > 0 and degrees of freedom > 0, found "
                f"{self.sd} and {self.dof}"
            )
        if self.rician and self.autoregressive:
            raise InputError("noise model: expected Rician or autoregressive noise, found both")
        if self.covariance is not None and (
            self.rician or self.autoregressive or self.weights is not None
        ):
            raise InputError(
                "noise model: `covariance` cannot be combined with `rician`, `autoregressive` or "
                "`weights`"
            )
        if self.weights is not None and not np.all(self.weights > 0):
            raise InputError(
                f"volume weights: expected values > 0, found a minimum of {np.min(self.weights):g}"
            )

    def compute_gamma_prior(self, data_scale: float) -> tuple[float, float]:
        """Return the shape and rate of the gamma prior on the noise precision."""
        if self.sd is None:
            return 1e-6, (self.relative_sd_floor * data_scale) ** 2
        return self.dof / 2, self.dof / 2 * self.sd**2
