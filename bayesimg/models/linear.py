"""A weighted sum of regressors, and the polynomial as a special case."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.engine.forward_model.model import VAGUE_PRIOR_SD, Model, PerVolume, Term, amplitude
from bayesimg.errors import InputError

MAX_DEGREE = 6


def compute_regressor_signal(value: float) -> float:
    """Return the signal per unit of a coefficient."""
    return value


def build_linear_model(design: ArrayLike, names: Sequence[str] | None = None) -> Model:
    """Build the model of a design matrix [volume, regressor]."""
    columns = np.asarray(design, dtype=float).T
    names = names or [f"Parameter_{number}" for number in range(1, len(columns) + 1)]
    if columns.ndim != 2 or not np.isfinite(columns).all():
        raise InputError(
            "design: expected a finite 2D matrix of volumes by regressors, found shape "
            f"{columns.T.shape} with {np.count_nonzero(~np.isfinite(columns))} non-finite values"
        )
    rms = np.sqrt(np.mean(columns**2, axis=1))
    _, singular_values, right_vectors = np.linalg.svd(
        columns.T / np.where(rms > 0, rms, 1), full_matrices=False
    )
    if len(singular_values) < len(columns) or singular_values[-1] <= 1e-6 * singular_values[0]:
        involved = [
            name
            for name, weight in zip(names, right_vectors[-1], strict=True)
            if abs(weight) > 1e-3
        ]
        raise InputError(
            "design: expected full column rank, found columns that are all zero or "
            f"not independent: {', '.join(involved)}"
        )
    # Nearly collinear columns have large coefficients, for which the prior must still be vague.
    variances = columns.shape[1] * (right_vectors**2).T @ singular_values**-2.0
    prior_sds = VAGUE_PRIOR_SD * np.sqrt(variances) / rms
    return Model(
        [amplitude(name, float(sd)) for name, sd in zip(names, prior_sds, strict=True)],
        [
            Term(compute_regressor_signal, {"value": PerVolume(column)}, name)
            for name, column in zip(names, columns, strict=True)
        ],
    )


def build_polynomial_model(volume_count: int, degree: int) -> Model:
    """Build c0 + c1 x + c2 x² + ..., where x is the one-based volume index."""
    if not 0 <= degree <= MAX_DEGREE:
        raise InputError(f"polynomial degree: expected 0 to {MAX_DEGREE}, found {degree}")
    powers = np.vander(np.arange(1.0, volume_count + 1), degree + 1, increasing=True)
    return build_linear_model(powers, [f"c{power}" for power in range(degree + 1)])
