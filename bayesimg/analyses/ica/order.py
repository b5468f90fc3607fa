"""The evidence for each number of components, from a covariance's eigenvalues."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from bayesimg.analyses.ica.spatial_spectrum import SpatialSpectrum
from bayesimg.arrays import Floats
from bayesimg.engine.mixtures.mixture import normalise_log_joint

CRITERIA = ("lap", "bic", "aic", "mdl")
# These combine the orders that the criteria prefer.
SUMMARIES = {"mean": statistics.mean, "median": statistics.median}
# The equivalent white noise has at least two samples for each dimension.
_MAX_ASPECT_RATIO = 0.5


def _estimate_snr(ratios: Floats, aspect_ratio: Floats | float) -> Floats:
    """Return the signal-to-noise ratios that give these eigenvalues, or the detection limit.

    `aspect_ratio` a is dimensions over samples. A ratio s gives (1 + s)(1 + a / s) (Paul 2007).
    """
    excess = np.maximum(ratios - 1 - aspect_ratio, 2 * np.sqrt(aspect_ratio))
    return (excess + np.sqrt(np.maximum(excess**2 - 4 * aspect_ratio, 0))) / 2


def compute_log_evidences(
    eigenvalues: Floats, sample_count: float, max_order: int
) -> dict[str, Floats]:
    """Return the log evidence of probabilistic PCA of orders 0 to `max_order`, by criterion.

    "lap" and "bic" are from Minka (2000), "aic" and "mdl" from Wax and Kailath (1985).
    """
    dimension_count, orders = len(eigenvalues), np.arange(max_order + 1)
    leading = eigenvalues[:max_order]

    def accumulate_terms(terms: Floats) -> Floats:
        return np.r_[0, np.cumsum(terms)]

    def compute_log_gaps(gaps: Floats) -> Floats:
        return np.log(np.maximum(gaps, 1e-12))

    noise_variance = np.cumsum(eigenvalues[::-1])[::-1][: max_order + 1] / (
        dimension_count - orders
    )
    log_likelihood = (
        -sample_count
        / 2
        * (accumulate_terms(np.log(leading)) + (dimension_count - orders) * np.log(noise_variance))
    )
    log_likelihood -= log_likelihood[0]
    angle_count = dimension_count * orders - orders * (orders + 1) / 2
    half_dimensions = (dimension_count - orders[:-1]) / 2
    log_stiefel_prior = accumulate_terms(
        np.array([math.lgamma(h) for h in half_dimensions]) - half_dimensions * math.log(math.pi)
    )
    # [order, component]: each variance at its mode once the axes are integrated out. Minka's
    # joint mode, the eigenvalue itself, is too high near the detection limit (Hoyle 2008).
    ratios = leading / noise_variance[:, None]
    aspect_ratio = ((dimension_count - orders) / sample_count)[:, None]
    variances = 1 + _estimate_snr(ratios, aspect_ratio)
    shrinkage = np.log(ratios / variances) + 1 - ratios / variances
    log_noise_curvature = (dimension_count - orders)[:, None] * np.log(
        (1 - 1 / variances) / noise_variance[:, None]
    )
    log_pair_curvature = accumulate_terms(
        np.triu(compute_log_gaps(leading[:, None] - eigenvalues), 1).sum(axis=1)
    )
    log_pair_curvature += accumulate_terms(
        np.tril(compute_log_gaps(1 / leading[:, None] - 1 / leading), -1).sum(axis=1)
    )
    mode_terms = (
        np.tril(sample_count * shrinkage - log_noise_curvature, -1).sum(axis=1) - log_pair_curvature
    )
    parameter_count = angle_count + orders
    laplace = (
        log_stiefel_prior
        - orders * math.log(2)
        + (parameter_count * math.log(math.tau / sample_count) + mode_terms) / 2
    )
    # Below the detection limit there is no mode, and close eigenvalues would inflate the evidence.
    # A component there gains no likelihood, but has the penalty for its variance.
    is_undetectable = (ratios <= (1 + np.sqrt(aspect_ratio)) ** 2).diagonal(-1)
    max_increment = np.where(is_undetectable, math.log(math.tau / sample_count) / 2, np.inf)
    return {
        "lap": accumulate_terms(np.minimum(np.diff(log_likelihood + laplace), max_increment)),
        "bic": log_likelihood - parameter_count / 2 * math.log(sample_count),
        "aic": log_likelihood - parameter_count,
        "mdl": log_likelihood - (parameter_count + 1) / 2 * math.log(sample_count),
    }


@dataclass(frozen=True, eq=False)
class OrderEvidence:
    """An eigenspectrum, and the evidence that it gives for each model order.

    `eigenvalues` are of data whitened in time. `expected` are those of noise alone, at the same
    ranks. `adjusted` are those of the same signal in `sample_count` voxels of white noise.
    """

    eigenvalues: Floats
    expected: Floats
    adjusted: Floats
    sample_count: float
    log_evidence: dict[str, Floats]

    @classmethod
    def from_signal_count(
        cls, eigenvalues: Floats, spatial_spectrum: SpatialSpectrum, signal_count: int
    ) -> OrderEvidence:
        """Score every order, fitting the noise to all but the first `signal_count` eigenvalues."""
        dimension_count = len(eigenvalues)
        noise_eigenvalues = spatial_spectrum.compute_eigenvalues(dimension_count - signal_count)
        # Filters and rounding distort the lower half, which is uninformative about the upper edge.
        upper_count = max(
            round(
                min(
                    dimension_count - signal_count,
                    spatial_spectrum.voxel_count / spatial_spectrum.redundancy,
                )
                / 2
            ),
            2,
        )
        ranks = slice(upper_count // 8, upper_count)
        x, y = np.log(noise_eigenvalues[ranks]), np.log(eigenvalues[signal_count:][ranks])
        # Non-stationary noise has a wider eigenspectrum than the model's.
        exponent = max(float((x - x.mean()) @ y / (len(x) * x.var() + 1e-300)), 1.0)
        expected = np.exp(y.mean() + exponent * (np.log(noise_eigenvalues) - x.mean()))
        effective_count = spatial_spectrum.voxel_count / spatial_spectrum.redundancy / exponent**2
        sample_count = max(effective_count, dimension_count / _MAX_ASPECT_RATIO)
        white_eigenvalues = SpatialSpectrum.from_correlations(sample_count).compute_eigenvalues(
            dimension_count - signal_count
        )
        expected, white_eigenvalues = (
            np.r_[np.full(signal_count, row[0]), row] for row in (expected, white_eigenvalues)
        )
        ratios = np.where(
            np.arange(dimension_count) < signal_count + upper_count, eigenvalues / expected, 1
        )
        # With fewer effective samples, the eigenvalues deviate more from their expectation.
        adjusted = np.sort(ratios ** math.sqrt(effective_count / sample_count) * white_eigenvalues)[
            ::-1
        ]
        max_order = min(
            get_max_order(min(dimension_count, int(spatial_spectrum.voxel_count))),
            signal_count + upper_count,
        )
        return cls(
            eigenvalues,
            expected,
            adjusted,
            sample_count,
            compute_log_evidences(adjusted, sample_count, max_order),
        )

    @classmethod
    def from_eigenvalues(
        cls, eigenvalues: Floats, spatial_spectrum: SpatialSpectrum
    ) -> OrderEvidence:
        """Refit the noise eigenspectrum until the selected order is a fixed point.

        This starts at the maximum order, since signal that is fitted as noise widens the noise
        eigenspectrum and goes undetected.
        """
        signal_count = get_max_order(min(len(eigenvalues), int(spatial_spectrum.voxel_count)))
        visited = set()
        while signal_count not in visited:
            visited.add(signal_count)
            order = cls.from_signal_count(eigenvalues, spatial_spectrum, signal_count)
            signal_count = order.best()
        return order

    def best(self, criterion: str = "lap") -> int:
        """Return the order that a criterion prefers, or a summary of all of them, rounded down."""
        if criterion in SUMMARIES:
            return int(SUMMARIES[criterion]([self.best(name) for name in CRITERIA]))
        return int(self.log_evidence[criterion].argmax())

    @property
    def posterior(self) -> Floats:
        """The probability of each order from 0, under Laplace's evidence and a flat prior."""
        return normalise_log_joint(self.log_evidence["lap"][:, None])[0][:, 0]

    def count_ard_components(self) -> int:
        """Count the components that ARD on their time courses retains.

        Variational PCA with estimated prior variances has a closed form (Nakajima et al. 2015): a
        component is retained if its optimal free energy is below that of its absence.
        """
        aspect_ratio = len(self.adjusted) / self.sample_count
        snr = _estimate_snr(self.adjusted, aspect_ratio)
        is_retained = np.log1p(snr) + aspect_ratio * np.log1p(snr / aspect_ratio) < snr
        return min(int(is_retained.sum()), get_max_order(len(self.adjusted)))


def get_max_order(dimension_count: int) -> int:
    """Return the highest order that leaves enough eigenvalues to estimate the noise."""
    return max(min(2 * dimension_count // 3, dimension_count - 4), 0)
