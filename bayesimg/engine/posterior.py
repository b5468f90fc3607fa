"""The posterior and the status codes that every voxelwise method returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from bayesimg.arrays import Arrays, Floats, Integers
from bayesimg.geometry.domain import Domain


class Status(IntEnum):
    """The codes of a status map."""

    OUTSIDE = 0
    FITTED = 1
    UNCONVERGED = 2  # the values are those of the last iteration
    FAILED = 3  # the values are NaN
    LEFT_OUT = 4  # the data were constant or not finite, and the values are 0
    PRIOR_MISMATCH = 5  # the model grossly misfits the data, and a parameter is at its prior


def build_status_map(
    requested_voxels: Domain, fitted_voxels: Domain, status_codes: Integers
) -> Integers:
    """Return the image of `status_codes`, marking requested but unfitted voxels as excluded."""
    image = fitted_voxels.scatter(status_codes)
    image[requested_voxels.mask & ~fitted_voxels.mask] = Status.LEFT_OUT
    return image


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior of the free parameters. Voxels are the last axis of each array."""

    fitted_mean: Floats  # [parameter], on the unconstrained scale
    fitted_covariance: Floats  # [parameter, parameter], likewise
    mean: Floats  # [parameter, then recorded value], in their own units
    variance: Floats
    noise_precision: Floats
    noise_precision_variance: Floats
    log_evidence: Floats  # for variational Bayes, the free energy; for MCMC, NaN
    status: Integers
    diagnostics: Mapping[str, Floats] = field(default_factory=dict)
    draws: Floats | None = None  # [draw, parameter], in their own units, if MCMC kept them

    def _get_arrays(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "diagnostics" and v is not None}

    def to_arrays(self) -> Arrays:
        """Return all arrays by name."""
        return self._get_arrays() | {f"diagnostics/{k}": v for k, v in self.diagnostics.items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Posterior:
        """Invert `to_arrays`."""
        fields = {name: array for name, array in arrays.items() if "/" not in name}
        diagnostics = {
            name.partition("/")[2]: array for name, array in arrays.items() if "/" in name
        }
        return cls(**fields, diagnostics=diagnostics)

    @classmethod
    def concatenate(cls, posteriors: Sequence[Posterior]) -> Posterior:
        """Concatenate the posteriors of blocks along the voxel axis."""
        arrays = [posterior.to_arrays() for posterior in posteriors]
        return cls.from_arrays(
            {k: np.concatenate([f[k] for f in arrays], axis=-1) for k in arrays[0]}
        )

    def take(self, voxels: Integers | slice) -> Posterior:
        """Return the posterior of the selected `voxels`."""
        arrays = {name: array[..., voxels] for name, array in self._get_arrays().items()}
        diagnostics = {name: array[voxels] for name, array in self.diagnostics.items()}
        return Posterior(**arrays, diagnostics=diagnostics)

    def update_voxels(self, voxels: Integers | slice, replacement: Posterior) -> None:
        """Overwrite the selected `voxels` with `replacement`, in place."""
        new = {**replacement._get_arrays(), **replacement.diagnostics}
        for name, array in {**self._get_arrays(), **self.diagnostics}.items():
            array[..., voxels] = new[name]

    def mark_failures(self) -> None:
        """Mark voxels with non-finite or overflowing moments as failed, and set them to NaN."""
        limit = float(np.finfo(np.float32).max)
        is_valid = (np.abs(self.mean) < limit) & (self.variance >= 0) & (self.variance < limit**2)
        failed = ~(is_valid.all(axis=0) & np.isfinite(self.noise_precision))
        for array in self._get_arrays().values():
            array[..., failed] = Status.FAILED if array is self.status else np.nan
