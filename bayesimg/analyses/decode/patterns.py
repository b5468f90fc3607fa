"""The priors of multivariate Bayes: sets of spatial patterns with sparse weights."""

from typing import Any

import numpy as np
from scipy import sparse

from bayesimg.arrays import Floats
from bayesimg.errors import InputError

PRIORS = ("sparse", "smooth", "singular", "support")
_KERNEL_SD_MM = 4.0
_KERNEL_RADIUS = 4.0  # in SDs
_MAX_NEIGHBOURS = 256
_MIN_RELATIVE_EIGENVALUE = 0.25  # relative to the trace per volume


def _build_gaussian_patterns(positions: Floats) -> Any:
    from scipy.spatial import KDTree

    voxel_count = len(positions)
    distance, neighbour = KDTree(positions).query(
        positions,
        range(1, min(_MAX_NEIGHBOURS, voxel_count) + 1),
        distance_upper_bound=_KERNEL_RADIUS * _KERNEL_SD_MM,
    )
    is_in_range = np.isfinite(distance)
    weights = np.exp(-((distance[is_in_range] / _KERNEL_SD_MM) ** 2) / 2)
    column_offsets = np.r_[0, np.cumsum(is_in_range.sum(axis=1))]
    return sparse.csc_array(
        (weights, neighbour[is_in_range], column_offsets), (voxel_count, voxel_count)
    )


def _compute_singular_patterns(series: Floats) -> Floats:
    """Return the leading right singular vectors, each divided by its singular value."""
    is_wide = series.shape[1] > len(series)
    eigenvalues, vectors = np.linalg.eigh(series @ series.T if is_wide else series.T @ series)
    indices = np.flatnonzero(
        eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues.sum() / len(series)
    )[::-1]
    eigenvalues, vectors = eigenvalues[indices], vectors[:, indices]
    return series.T @ (vectors / eigenvalues) if is_wide else vectors / np.sqrt(eigenvalues)


class PatternBuilder:
    """Builds a prior's patterns for voxels at `positions`, [voxel, axis] in millimetres."""

    def __init__(self, prior: str, positions: Floats) -> None:
        if prior not in PRIORS:
            raise InputError(f"`prior`: expected one of {', '.join(PRIORS)}; found {prior}")
        self.prior = prior
        self._fixed_patterns = (
            _build_gaussian_patterns(positions)
            if prior == "smooth"
            else sparse.eye_array(len(positions)).tocsc()
        )

    def build_patterns(self, series: Floats) -> Any:
        """Return [voxel, pattern], dense or sparse, for [volume, voxel] without its confounds."""
        if self.prior == "singular":
            return _compute_singular_patterns(series)
        return series.T if self.prior == "support" else self._fixed_patterns
