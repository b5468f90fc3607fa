"""The nuisance model and the result type that the HRF and receptive field analyses share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.engine.posterior import Status, build_status_map
from bayesimg.engine.timeseries.nuisance import NuisanceModel
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import find_valid_voxels
from bayesimg.models.drift import build_cosine_drift
from bayesimg.parallel.runner import Runner, split_into_blocks

# Odds of 20 to 1.
STRONG_LOG_BAYES_FACTOR = 3.0


class PosteriorEstimate(NamedTuple):
    """A posterior mean and SD, as [voxel] or [time, voxel]."""

    mean: Floats
    sd: Floats

    @classmethod
    def from_moments(cls, mean: Floats, variance: Floats) -> PosteriorEstimate:
        """Convert moments that have the voxels along their first axis."""
        return cls(mean.T.astype(np.float32, "C"), np.sqrt(variance).T.astype(np.float32, "C"))


@dataclass(frozen=True, eq=False)
class TimeSeriesMaps:
    """Results with a column for each of `voxels`: those of `requested` that had valid data.

    As maps they are 0 where nothing was fitted, and NaN where the fit failed.
    """

    requested: Domain
    voxels: Domain
    estimates: Mapping[str, PosteriorEstimate]
    values: Mapping[str, Floats]
    status_codes: Integers

    def __post_init__(self) -> None:
        arrays = [*self.values.values(), *(x for pair in self.estimates.values() for x in pair)]
        for array in arrays:
            self.status_codes[~np.isfinite(np.atleast_2d(array)).all(axis=0)] = Status.FAILED
        for array in arrays:
            array[..., self.status_codes == Status.FAILED] = np.nan

    def mean(self, name: str) -> Floats:
        """Return the map of an estimate's posterior mean."""
        return self.voxels.scatter(self.estimates[name].mean)

    def sd(self, name: str) -> Floats:
        """Return the map of an estimate's posterior standard deviation."""
        return self.voxels.scatter(self.estimates[name].sd)

    def get_map(self, name: str) -> Floats:
        """Return the map of one of `values`, such as the log evidence."""
        return self.voxels.scatter(self.values[name])

    def get_status_map(self) -> Integers:
        """Return the map of `Status` codes."""
        return build_status_map(self.requested, self.voxels, self.status_codes)


def build_nuisance_regressors(
    volume_count: int, tr: float, high_pass: float, confounds: ArrayLike | None
) -> Floats:
    """Return the drift and the confounds, as [volume, regressor]."""
    if not 0.01 <= tr <= 30:
        raise InputError(f"`tr`: expected 0.01 to 30 seconds, found {tr:g}")
    matrix = np.empty((volume_count, 0)) if confounds is None else np.asarray(confounds, float)
    if len(matrix) != volume_count or not np.isfinite(matrix).all():
        raise InputError(
            f"`confounds`: expected finite values for {volume_count} volumes, found shape "
            f"{matrix.shape}"
        )
    return np.column_stack([build_cosine_drift(volume_count, tr, high_pass), matrix])


def select_valid_voxels(series: Floats) -> tuple[Floats, Mask]:
    """Return the columns of [volume, voxel] that are finite and vary, and their mask."""
    if not (is_valid := find_valid_voxels(series)).any():
        raise InputError("no voxel can be fitted: all are outside the mask, constant or not finite")
    return series if is_valid.all() else series[:, is_valid], is_valid


def compute_null_evidence(series: Floats, nuisance_model: NuisanceModel, runner: Runner) -> Floats:
    """Return each voxel's log evidence for the nuisance model alone."""
    blocks = runner.map(
        lambda block_slice: nuisance_model.compute_null_log_evidence(
            nuisance_model.remove_regressors(series[:, block_slice].T)
        ),
        split_into_blocks(series.shape[1], 512),
    )
    return np.concatenate(blocks)
