"""Test a gradient table against the signal, before any fit. Series are [volume, voxel]."""

from itertools import combinations_with_replacement

import numpy as np

from bayesimg.analyses.gradient_tables.gradients import Gradients
from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import find_valid_voxels
from bayesimg.logs import get_logger

log = get_logger(__name__)

MIN_VOXELS, MAX_SAMPLE_VOXELS = 10, 5000
# b-values that differ by less than this fraction belong to one shell.
SHELL_TOLERANCE = 0.1
# In mm²/s. Fixed tissue stays above the first, and nothing that attenuates is below the second.
WARNING_DIFFUSIVITY, MIN_DIFFUSIVITY = 1e-4, 2e-5
# A third above that of free water at body temperature.
MAX_MEAN_DIFFUSIVITY = 4e-3
# Another assignment of b-values must leave residuals this many times smaller.
MIN_RESIDUAL_RATIO, MIN_RESIDUAL_DOF = 3.0, 5
# No volume is brighter than those of the lowest b-value by more than noise and drift explain.
MAX_AMPLIFICATION = 1.5
# The test of directions needs this many in a shell, and this many components above the noise.
MIN_DIRECTIONS, COMPONENT_COUNT = 15, 3
MIN_COMPONENT_TO_MEDIAN_VARIANCE = 3.0
MIN_VOXELS_PER_DIRECTION = 4
# The adjusted R² is near 1 under the correct order of directions, and near 0 under a random one.
MIN_SMOOTHNESS, WARNING_SMOOTHNESS = 0.2, 0.6
_ORDER_ADVICE = "check that the table belongs to this series, and lists its volumes in their order"


def _assign_shells(b_values: Floats) -> Integers:
    """Return each volume's shell index, in order of increasing b."""
    distinct_values, indices = np.unique(b_values, return_inverse=True)
    starts_shell = np.diff(distinct_values) > SHELL_TOLERANCE * distinct_values[1:]
    return np.r_[0, np.cumsum(starts_shell)][indices]


def _compute_residuals(design: Floats, values: Floats) -> tuple[Floats, int]:
    coefficients, _, rank, _ = np.linalg.lstsq(design, values)
    return values - design @ coefficients, len(values) - int(rank)


def _check_shell_order(log_means: Floats, gradients: Gradients, shells: Integers) -> None:
    """Reject b-values that explain the volumes' mean signal far worse than a permutation does."""
    ranked_shells = np.empty_like(shells)
    ranked_shells[np.argsort(-log_means, kind="stable")] = np.sort(shells)
    indicators = np.eye(shells.max() + 1)
    # The tensor's terms allow for a mask in which most fibres are parallel.
    anisotropy = gradients.build_tensor_design()[:, 1:] / gradients.values.max()
    residuals, dof = _compute_residuals(np.hstack([indicators[shells], anisotropy]), log_means)
    ranked_residuals, ranked_dof = _compute_residuals(indicators[ranked_shells], log_means)
    mismatches = np.flatnonzero(ranked_shells != shells)
    is_amplified = log_means.max() - np.median(log_means[shells == 0]) > np.log(MAX_AMPLIFICATION)
    is_explained_worse = dof >= MIN_RESIDUAL_DOF and (
        residuals @ residuals / dof
        > MIN_RESIDUAL_RATIO**2 * (ranked_residuals @ ranked_residuals) / ranked_dof
    )
    if len(mismatches) and (is_amplified or is_explained_worse):
        index = mismatches[log_means[mismatches].argmax()]
        raise InputError(
            f"the b-values do not match the order of the volumes: volume {index} (counting from 0) "
            f"has b = {gradients.values[index]:g} but the signal of b = "
            f"{gradients.values[shells == ranked_shells[index]].mean():.0f}, and "
            f"{len(mismatches) - 1} more disagree; {_ORDER_ADVICE}"
        )


def _check_diffusivity(log_means: Floats, b_values: Floats, shells: Integers) -> None:
    """Reject b-values under which the attenuation implies an impossible diffusivity."""
    shell_b, shell_signal = (
        np.bincount(shells, values) / np.bincount(shells) for values in (b_values, log_means)
    )
    if len(shell_b) < 2:
        return
    # Perfusion raises the estimate at low b, and the noise floor lowers it at high b.
    diffusivities = (shell_signal[0] - shell_signal[1:]) / (shell_b[1:] - shell_b[0])
    if diffusivities[-1] > MAX_MEAN_DIFFUSIVITY:
        raise InputError(
            f"the b-values, up to {b_values.max():g}, imply a diffusivity of "
            f"{diffusivities[-1]:.2g} mm²/s, where free water has 0.003: expected b in s/mm²"
        )
    message = (
        f"the b-values, up to {b_values.max():g}, imply a diffusivity of {diffusivities.max():.2g} "
        f"mm²/s, where a living brain has about 0.0008: expected b in s/mm²; {_ORDER_ADVICE}"
    )
    if diffusivities.max() < MIN_DIFFUSIVITY:
        raise InputError(message)
    if diffusivities.max() < WARNING_DIFFUSIVITY:
        log.warning(message)


def _measure_smoothness(components: Floats, directions: Floats, degree: int) -> float:
    """Return the adjusted R² of unit-norm `components` on spherical harmonics up to `degree`."""
    products = combinations_with_replacement(directions.T, degree)
    design = np.transpose([np.prod(factors, axis=0) for factors in products])
    residuals, dof = _compute_residuals(design, components)
    return 1 - float(np.sum(residuals**2, axis=0).mean()) * (len(design) - 1) / dof if dof else 1.0


def _check_direction_order(series: Floats, directions: Floats) -> None:
    """Reject directions over which one shell's leading principal components are not smooth."""
    if len(series) < MIN_DIRECTIONS or series.shape[1] < MIN_VOXELS_PER_DIRECTION * len(series):
        return
    # Removing each volume's regression on the voxel means removes drift and parallel fibres.
    deviations = _compute_residuals(series.mean(axis=0)[:, None], series.T)[0].T
    variances, components = np.linalg.eigh(deviations @ deviations.T)
    if variances[-COMPONENT_COUNT] < MIN_COMPONENT_TO_MEDIAN_VARIANCE * np.median(variances):
        return
    leading = components[:, -COMPONENT_COUNT:]
    # Tensors give degree 2, and crossings degree 4, which needs more directions to test.
    degrees = (2, 4) if len(series) >= 2 * MIN_DIRECTIONS else (2,)
    smoothness = max(_measure_smoothness(leading, directions, degree) for degree in degrees)
    evidence = (
        "match the order of the volumes: the signal varies strongly from volume to volume, but the "
        f"listed directions explain only {max(smoothness, 0):.0%} of that; {_ORDER_ADVICE}"
    )
    if smoothness < MIN_SMOOTHNESS:
        raise InputError(f"the b-vectors do not {evidence}")
    if smoothness < WARNING_SMOOTHNESS:
        log.warning("the b-vectors may not %s", evidence)


def check_gradient_table(series: Floats, gradients: Gradients) -> None:
    """Raise `InputError` if the signal contradicts the table's order or its units."""
    columns = np.flatnonzero(find_valid_voxels(series))
    sample = series[:, columns[:: len(columns) // MAX_SAMPLE_VOXELS + 1]].astype(float)
    if len(columns) < MIN_VOXELS or not np.all((means := sample.mean(axis=1)) > 0):
        return
    shells = _assign_shells(gradients.values)
    _check_shell_order(np.log(means), gradients, shells)
    _check_diffusivity(np.log(means), gradients.values, shells)
    for shell in np.unique(shells[gradients.values > 0]):
        _check_direction_order(sample[shells == shell], gradients.vectors[shells == shell])
