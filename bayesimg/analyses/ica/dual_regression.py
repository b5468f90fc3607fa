"""Dual regression: a run's own time courses and maps for group maps (Beckmann et al. 2009)."""

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import find_valid_voxels

# The smallest eigenvalue of the regressors' correlation matrix that float32 data can resolve.
_MIN_EIGENVALUE = 1e-8


def _compute_pseudoinverse(regressors: Floats, label: str) -> Floats:
    """Return the least-squares weights for centred [regressor, observation], in that shape."""
    centred = regressors - regressors.mean(axis=1, keepdims=True, dtype=float)
    gram = centred @ centred.T
    norms = np.sqrt(np.diag(gram)).clip(1e-150)
    rank = np.sum(np.linalg.eigvalsh(gram / np.outer(norms, norms)) > _MIN_EIGENVALUE)
    if rank < len(gram):
        raise InputError(
            f"dual regression: expected {len(gram)} linearly independent {label}, found a rank of "
            f"{rank}"
        )
    return np.linalg.solve(gram, centred).astype(np.float32)


def fit_dual_regression(series: Floats, group_maps: Floats) -> tuple[Floats, Floats]:
    """Regress a run on group maps, and then on the resulting time courses.

    Parameters
    ----------
    series : ndarray, shape (volume, voxel)
        It needs more volumes than there are components. Constant and non-finite voxels are omitted.
    group_maps : ndarray, shape (component, voxel)

    Returns
    -------
    time_courses : ndarray, shape (volume, component)
        In the data's units per unit of the group map.
    maps : ndarray, shape (component, voxel)
        In the data's units per SD of the time course, and 0 in omitted voxels.
    """
    is_valid = find_valid_voxels(series)
    centred = series[:, is_valid].astype(np.float32, copy=False)
    centred -= centred.mean(axis=0, dtype=float).astype(np.float32)
    time_courses = centred @ _compute_pseudoinverse(group_maps[:, is_valid], "group maps").T
    weights = _compute_pseudoinverse(time_courses.T, f"time courses in {len(series)} volumes")
    maps = np.zeros(group_maps.shape, np.float32)
    maps[:, is_valid] = time_courses.std(axis=0, ddof=1)[:, None] * (weights @ centred)
    return time_courses, maps
