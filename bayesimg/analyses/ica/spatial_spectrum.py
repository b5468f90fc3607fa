"""The expected eigenvalues of temporally white noise, which may be spatially smooth."""

from dataclasses import dataclass

import numpy as np

from bayesimg.arrays import Floats

_FREQUENCIES = np.pi * (np.arange(24) + 0.5) / 24
_LAGS = np.arange(1, 24)
_MAX_BIN = 24


@dataclass(frozen=True, eq=False)
class SpatialSpectrum:
    """The noise's spatial correlation matrix, as binned `eigenvalues` and each bin's fraction."""

    voxel_count: float
    eigenvalues: Floats
    fractions: Floats

    @classmethod
    def from_correlations(
        cls, voxel_count: float, correlations: Floats | tuple[float, ...] = ()
    ) -> SpatialSpectrum:
        """Assume a Gaussian autocorrelation, with these neighbour `correlations` by axis."""
        power = np.ones(1)
        for correlation in np.clip(correlations, 0, 0.99):
            axis_power = 1 + 2 * np.cos(np.outer(_FREQUENCIES, _LAGS)) @ correlation ** (_LAGS**2)
            power = np.outer(power, np.maximum(axis_power, 1e-9)).ravel()
        bins = np.minimum(3 * np.log(power.max() / power), _MAX_BIN).astype(int)
        counts = np.bincount(bins)
        is_occupied = counts > 0
        eigenvalues = np.bincount(bins, power / power.mean())[is_occupied] / counts[is_occupied]
        return cls(voxel_count, eigenvalues, counts[is_occupied] / len(power))

    @property
    def redundancy(self) -> float:
        """The number of voxels that count as one independent sample of a covariance."""
        return float(self.fractions @ self.eigenvalues**2)

    def compute_eigenvalues(self, dimension_count: int) -> Floats:
        """Return the expected eigenvalues of a temporal covariance, in descending order.

        This is the law of Marchenko and Pastur (1967) for correlated samples. With u = -1/g, g
        being its Stieltjes transform, an eigenvalue is z = u + sum(w d u / (u - c d)). The law is
        traced along the curve of u on which z is real.
        """
        aspect_ratio = dimension_count / self.voxel_count
        poles = aspect_ratio * self.eigenvalues
        masses = aspect_ratio * self.fractions * self.eigenvalues**2
        half_width = np.sqrt(masses.sum())
        low, high = poles.min() - half_width, poles.max() + half_width
        # The smallest eigenvalues of smooth noise cluster near zero, so the grid is denser there.
        log_spacing = np.geomspace(1e-6, 1, 60)
        real = np.sort(np.r_[np.linspace(low, high, 240), low * log_spacing, high * log_spacing])
        squared_distances = (real[:, None] - poles) ** 2
        # Newton's method on the reciprocal of sum(mass / (distance² + Im(u)²)) = 1 is monotonic.
        imaginary_squared = np.maximum((masses - squared_distances).max(axis=1), 1e-30)
        for _ in range(8):
            inverse = 1 / (squared_distances + imaginary_squared[:, None])
            total = inverse @ masses
            imaginary_squared = np.maximum(
                imaginary_squared + (total - 1) * total / (inverse**2 @ masses), 1e-30
            )
        u = (real + 1j * np.sqrt(imaginary_squared))[:, None]
        z = (u[:, 0] + (u / (u - poles)) @ (self.fractions * self.eigenvalues)).real
        phase = np.angle(1 - poles / u) @ self.fractions / aspect_ratio
        upper_tail = (np.angle(u[:, 0]) + phase + z * (1 / u[:, 0]).imag) / np.pi
        is_in_support = imaginary_squared > 1e-29
        indices = np.flatnonzero(
            is_in_support | np.roll(is_in_support, 1) | np.roll(is_in_support, -1)
        )[::-1]
        # Near its upper edge an eigenvalue is linear in this power of the upper tail probability.
        quantiles = ((np.arange(dimension_count) + 0.5) / dimension_count) ** (2 / 3)
        fractions = np.maximum.accumulate(np.maximum(upper_tail[indices], 0)) ** (2 / 3)
        return np.maximum(np.interp(quantiles, fractions, z[indices]), 1e-12)
