"""Threshold component maps with Gaussian-gamma mixture models."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.activation import NULL, ActivationMixture, fit_activation_mixture
from bayesimg.engine.mixtures.neighbourhood import NoiseCorrelation
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.logs import get_logger
from bayesimg.parallel.runner import Jobs, Runner

log = get_logger(__name__)


@dataclass(frozen=True, eq=False)
class ThresholdedMaps:
    """Maps on which the null is standard normal, and the probability that a voxel is not null."""

    z: Floats  # [component, voxel]
    probability: Floats
    # In the units of the input maps; None where no mixture fits.
    mixtures: list[ActivationMixture | None]

    def apply_threshold(self, probability: float) -> Floats:
        """Return the maps, with 0 where the probability of not being null is lower."""
        return np.where(self.probability >= probability, self.z, 0)


def fit_map_mixture(values: Floats, voxels: Domain) -> ActivationMixture:
    """Fit the mixture to a map, allowing for the smoothness of its noise."""
    low, median, high = np.quantile(values[:: len(values) // 5000 + 1], (0.16, 0.5, 0.84))
    z = (values - median) / max((high - low) / 2, 1e-30)
    noise = NoiseCorrelation.from_null_voxels(voxels, z, np.abs(z) < 4)
    return fit_activation_mixture(values, correlation_volume=noise.compute_correlation_volume(2))


def threshold_maps(maps: Floats, voxels: Domain, jobs: Jobs = None) -> ThresholdedMaps:
    """Fit a Gaussian null and two gamma tails to each map.

    Parameters
    ----------
    maps : ndarray, shape (component, voxel)
        A map that admits no mixture, such as a constant one, gets a warning and is set to 0.
    voxels : Domain
        The positions of the columns, from which the noise's smoothness is estimated.
    jobs : int, optional
        The number of threads.

    Returns
    -------
    ThresholdedMaps
    """
    z, probability = np.zeros((2, *maps.shape), np.float32)
    errors: dict[int, str] = {}

    def fit_component(index: int) -> ActivationMixture | None:
        values = maps[index].astype(float)
        try:
            if not (np.isfinite(values).all() and np.ptp(values)):
                raise InputError(
                    f"expected finite, non-constant map values, found the range {values.min():.3g} "
                    f"to {values.max():.3g}"
                )
            mixture = fit_map_mixture(values, voxels)
        except InputError as error:
            errors[index] = f"component {index + 1}: {error}"
            return None
        z[index] = (values - mixture.null.mean) / mixture.null.sd
        probability[index] = 1 - mixture.compute_posterior(values)[NULL]
        return mixture

    mixtures = Runner.from_jobs(jobs).map(fit_component, range(len(maps)), "mixtures")
    if errors and len(errors) == len(maps):
        raise InputError(errors[0])
    for _, message in sorted(errors.items()):
        log.warning("%s; its map is set to 0", message)
    return ThresholdedMaps(z, probability, mixtures)
