"""A GLM fitted jointly with independent components of structured noise (Makni et al. 2008).

The GLM's residuals give each component's map, and the part of its time course that is orthogonal
to the design. The remaining part leaks a multiple of the map into the estimated effect, from which
it is estimated.
"""

from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import ArrayLike

from bayesimg.analyses.ica.components import IndependentComponents, Settings, estimate_components
from bayesimg.analyses.ica.noise import (
    BLOCK_SIZE,
    IcaNoiseModel,
    multiply_blockwise,
    shrink_estimates,
)
from bayesimg.analyses.ica.order import OrderEvidence
from bayesimg.analyses.ica.pipeline import gather_float32
from bayesimg.analyses.ica.reduction import PreparedRun, check_volume_count, prepare_run, reduce_run
from bayesimg.analyses.ica.thresholding import fit_map_mixture
from bayesimg.arrays import Floats, Mask
from bayesimg.engine.mixtures.activation import NULL
from bayesimg.engine.mixtures.mixture import GaussianComponent, Mixture
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import Voxels
from bayesimg.numerics.dct import build_dct_basis, get_dct_frequencies
from bayesimg.numerics.tail_probabilities import t_to_z
from bayesimg.parallel.runner import Jobs, Runner, split_into_blocks
from bayesimg.stats.design import Contrasts, check_design, find_independent_columns

_LEAKAGE_ITERATIONS = 4
# In voxels.
_SMOOTHING_SD = 1.5
# The number of DCT coefficients over which a time course's power is averaged.
_BAND_WIDTH = 15


@dataclass(frozen=True, eq=False)
class JointEffect:
    """One contrast in each voxel, with the components removed, in the data's units."""

    mean: Floats
    variance: Floats
    z: Floats
    plain_z: Floats  # of the same GLM without components
    correlations: Floats  # [component]: of its whitened time course with the contrast's


@dataclass(frozen=True, eq=False)
class JointFit:
    """The effects, and any components. Their time courses are those of the GLM's residuals."""

    voxels: Domain
    mean: Floats
    noise: IcaNoiseModel
    effects: list[JointEffect]
    components: IndependentComponents | None
    design_correlations: Floats  # [component]: the multiple correlation, corrected for chance
    is_response: Mask  # [component]: above `task_correlation`, so retained in the effects


def _denoise_map(z: Floats) -> tuple[Floats, Floats]:
    """Return a map's posterior mean and variance, given unit noise and a prior estimated from it.

    The prior is nonparametric (Kiefer and Wolfowitz 1956), and centred on the map's median.
    """
    z = z - np.median(z)
    bins = np.round(np.clip(z, -12, 12) * 10).astype(int) + 120
    bin_centres, levels = np.arange(-120, 121) / 10, np.arange(-24, 25) / 2
    initial_weights = np.exp(-np.abs(levels)) + 10 * (levels == 0)
    prior = Mixture(
        [GaussianComponent(level, 1.0, is_fixed=True) for level in levels],
        initial_weights / initial_weights.sum(),
    )
    responsibilities = prior.run_em(
        bin_centres, np.bincount(bins, minlength=241) + 0.0, 1e-5
    ).compute_posterior(bin_centres)
    means = levels @ responsibilities
    is_in_range = np.abs(z) < 10
    mean = np.where(is_in_range, np.interp(z, bin_centres, means), z)
    return mean, np.where(is_in_range, (levels**2 @ responsibilities - means**2)[bins], 1)


@dataclass(frozen=True, eq=False)
class _ResidualVariance:
    """Each voxel's noise variance, and the tilt of its spectrum against the run's."""

    variance: Floats
    dof: int
    tilt: Floats  # the slope of log power against `tilt_shape`
    tilt_variance: float
    tilt_shape: Floats  # [residual]

    @classmethod
    def from_run(cls, run: PreparedRun, signal_count: int, runner: Runner) -> _ResidualVariance:
        residual_filters = run.noise.get_residual_filters(signal_count)
        volume_count = len(run.series)
        axes = np.sqrt(run.noise.spectrum.power)[:, None] * (
            build_dct_basis(volume_count) @ residual_filters
        )
        tilt_shape, eigenvectors = np.linalg.eigh(
            (axes.T * _compute_tilt_shape(volume_count)) @ axes
        )
        filters = (residual_filters @ eigenvectors).T.astype(np.float32)
        centred = tilt_shape - tilt_shape.mean()
        weights = np.array([np.ones(len(centred)) / len(centred), centred / (centred @ centred)])
        variance, slope = np.hstack(
            runner.map(
                lambda block: weights @ (filters @ run.series[:, block]) ** 2,
                split_into_blocks(len(run.voxels), BLOCK_SIZE),
            )
        )
        error_variance = 2 / float(centred @ centred)
        tilt, shrinkage_weight = shrink_estimates(slope / variance, error_variance)
        return cls(variance, len(centred), tilt, shrinkage_weight * error_variance, tilt_shape)

    def estimate_variance(self, time_course: Floats) -> tuple[Floats, float]:
        """Return the variance along a whitened unit vector, and its degrees of freedom.

        `time_course` is given as DCT coefficients.
        """
        offset = (
            float(time_course**2 @ _compute_tilt_shape(len(time_course))) - self.tilt_shape.mean()
        )
        dof = 1 / (1 / self.dof + offset**2 * self.tilt_variance / 2)
        excess = offset * self.tilt - self.tilt**2 * self.tilt_shape.var() / 2
        return self.variance * np.exp(excess), float(dof)


def _compute_tilt_shape(volume_count: int) -> Floats:
    """Return the shape by which voxels' log spectra differ: that of AR(1) noise of 0.4."""
    return -np.log(1.16 - 0.8 * np.cos(get_dct_frequencies(volume_count)))


def _regress_on_maps(effect: Floats, maps: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Return the weighted regression coefficients of `effect` on the maps, and their covariance."""
    regressors = np.vstack([maps, np.ones(len(effect), maps.dtype)])
    weighted = regressors * weights.astype(maps.dtype)
    # A unit prior regularises the coefficient of a nearly empty map.
    covariance = np.linalg.inv(weighted @ regressors.T + np.eye(len(regressors)))
    return (covariance @ (weighted @ effect))[:-1], covariance[:-1, :-1]


def _estimate_leakage(
    effect: Floats, noise_variance: Floats, maps: Floats, map_variances: Floats, voxels: Domain
) -> tuple[Floats, Floats, Floats]:
    """Regress `effect` on the maps' posterior means.

    Returns the coefficients in all voxels, those in inactive voxels, and the latter's covariance
    under spatially independent noise.
    """
    leakage, covariance = _regress_on_maps(effect, maps, 1 / noise_variance)
    unmasked_leakage = leakage
    for _ in range(_LEAKAGE_ITERATIONS):
        variance = noise_variance + leakage**2 @ map_variances
        z = (effect - leakage @ maps) / np.sqrt(variance)
        # Smoothing detects a weak response that single voxels miss.
        smoothed = voxels.smooth_maps(z[None], _SMOOTHING_SD)[0].astype(float)
        null_probabilities = [
            fit_map_mixture(x, voxels).compute_posterior(x)[NULL] for x in (z, smoothed)
        ]
        weights = np.prod(null_probabilities, axis=0) / variance
        leakage, covariance = _regress_on_maps(effect, maps, weights)
    return unmasked_leakage, leakage, covariance


def _estimate_global_variance(
    components: IndependentComponents, whitening: Floats, time_course: Floats
) -> tuple[Floats, float]:
    """Return each voxel's variance from the global signal along `time_course`, and its dof.

    The maps' medians are confounded with a response in every voxel, so they remain in the effect.
    Their time course is then noise, with its power estimated at the frequencies of `time_course`.
    """
    medians = np.median(components.z, axis=1) * np.linalg.norm(components.unmixing, axis=1)
    power = (whitening @ components.time_courses @ medians) ** 2
    weights = scipy.ndimage.uniform_filter1d(time_course**2, _BAND_WIDTH)
    # The regression has removed the projection onto `time_course` itself.
    variance = (weights @ power) / (weights @ (1 - time_course**2))
    dof = max(weights.sum() ** 2 / (weights @ weights) - 1, 1)
    return components.subspace.noise_sd**2 * variance, float(dof)


def _build_task_basis(whitened: Floats, constant: Floats) -> Floats:
    """Return an orthonormal basis [axis, frequency] of a whitened design less its constant."""
    centred = whitened - np.outer(constant, constant @ whitened) / (constant @ constant)
    return scipy.linalg.orth(centred / np.linalg.norm(whitened, axis=0).clip(1e-300), 1e-6).T


def add_constant_regressor(
    design: Floats, contrasts: Contrasts, label: str
) -> tuple[Floats, Floats]:
    """Return the checked design and contrast weights, with a constant unless it spans one."""
    check_design(design, label)
    contrasts.check_against_design(design)
    augmented = np.column_stack([design, np.ones(len(design))])
    if len(find_independent_columns(augmented)) == augmented.shape[1]:
        return augmented, np.pad(contrasts.weights, [(0, 0), (0, 1)])
    # This design models the baseline, which centring removes from the data.
    baseline = np.linalg.lstsq(design, augmented[:, -1])[0]
    for name, row in zip(contrasts.names, contrasts.weights, strict=True):
        if abs(row @ baseline) > 1e-4 * np.abs(row).max() * np.abs(baseline).max():
            raise InputError(
                f"{label} spans a constant, and contrast {name} depends on that baseline: remove "
                "the constant from the design, or give contrasts that cancel it"
            )
    return design, contrasts.weights


def fit_joint_series(
    series: Floats,
    voxels: Domain,
    design: Floats,
    weights: Floats,
    settings: Settings,
    runner: Runner,
) -> JointFit:
    """Fit [volume, voxel], which is overwritten, given the results of `add_constant_regressor`."""
    run = prepare_run(series, voxels, runner, normalise=settings.normalise, design=design)

    def select_order(order: OrderEvidence) -> int:
        if settings.components > 0:
            return settings.components
        return min(order.count_ard_components(), -settings.components or len(series))

    component_count, components = select_order(run.noise.order), None
    maps, map_variances = np.zeros((2, component_count, len(run.voxels)), np.float32)
    residual_norms: Floats = np.zeros(component_count)
    if component_count:
        components = estimate_components(reduce_run(run, select_order, runner), settings, runner)
        sd, unmixing = components.subspace.noise_sd, components.unmixing
        for index, (mean, map_variance) in enumerate(runner.imap(_denoise_map, list(components.z))):
            maps[index], map_variances[index] = mean * sd, map_variance * sd**2
        residual_norms = np.linalg.norm(np.linalg.inv(unmixing), axis=0) * np.linalg.norm(
            unmixing, axis=1
        )

    whitening = build_dct_basis(len(design)) / np.sqrt(run.noise.spectrum.power)[:, None]
    whitened = whitening @ design
    residual, plain = (
        _ResidualVariance.from_run(run, signal_count, runner)
        for signal_count in (component_count, 0)
    )

    def project_data(estimators: Floats) -> Floats:
        fitted = estimators @ whitened @ run.effects
        return fitted + multiply_blockwise(estimators @ whitening, run.series, runner)

    # All voxels count, since a response correlates most with the task in active voxels. All
    # regressors count, since a response shared by conditions correlates weakly with each.
    task_basis = _build_task_basis(whitened, whitening.sum(axis=1))
    task_power = np.zeros(component_count)
    for effect, axis in zip(project_data(task_basis), task_basis, strict=True):
        precision = 1 / residual.estimate_variance(axis)[0]
        task_power += _regress_on_maps(effect, maps, precision)[0] ** 2
    task_power = np.maximum(task_power - (len(task_basis) - 1) * residual_norms**2 / plain.dof, 0)
    design_correlations = np.sqrt(task_power / (task_power + residual_norms**2))
    is_response = design_correlations > settings.task_correlation

    estimators = weights @ np.linalg.pinv(whitened)
    estimates = project_data(estimators)

    def estimate_effect(index: int) -> JointEffect:
        estimator_norm = np.linalg.norm(estimators[index])
        effect, time_course = estimates[index] / estimator_norm, estimators[index] / estimator_norm
        noise_variance, dof = residual.estimate_variance(time_course)
        unmasked_leakage, leakage, covariance = (
            _estimate_leakage(effect, noise_variance, maps, map_variances, run.voxels)
            if component_count
            else (residual_norms, residual_norms, np.zeros((0, 0)))
        )
        leakage = leakage * ~is_response
        cleaned, variance = effect - leakage @ maps, noise_variance + leakage**2 @ map_variances
        # A response's trial-to-trial variability adds to its effect's variance, as in a GLM.
        variance += residual_norms[is_response] ** 2 @ maps[is_response] ** 2 / plain.dof
        if components:
            # The leakage's own error matters where few independent voxels are inactive.
            covariance = (covariance * np.outer(~is_response, ~is_response)).astype(np.float32)
            redundancy = run.noise.spatial_spectrum.redundancy
            variance += redundancy * np.einsum("kv,kv->v", covariance @ maps, maps)
            global_variance, global_dof = _estimate_global_variance(
                components, whitening, time_course
            )
            variance += global_variance
            # Satterthwaite's degrees of freedom: the global signal is one series, in one band.
            fraction = float(np.median(global_variance / variance))
            dof = 1 / ((1 - fraction) ** 2 / dof + fraction**2 / global_dof)
        plain_noise, plain_dof = plain.estimate_variance(time_course)
        return JointEffect(
            cleaned * estimator_norm * run.scale,
            variance * (estimator_norm * run.scale) ** 2,
            t_to_z(cleaned / np.sqrt(variance), dof),
            t_to_z(effect / np.sqrt(plain_noise), plain_dof),
            unmasked_leakage / np.hypot(unmasked_leakage, residual_norms),
        )

    effects = runner.map(estimate_effect, range(len(weights)), "contrasts")
    return JointFit(
        run.voxels, run.mean, run.noise, effects, components, design_correlations, is_response
    )


def fit_joint(
    data: ArrayLike,
    design: ArrayLike,
    contrasts: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    settings: Settings | None = None,
    jobs: Jobs = None,
) -> JointFit:
    """Fit a GLM jointly with independent components of structured noise.

    Parameters
    ----------
    data : array_like, shape (x, y, z, volume)
    design : array_like, shape (volume, regressor)
        A constant is added.
    contrasts : array_like, shape (contrast, regressor), optional
        The default is one contrast for each regressor.
    mask : array_like, shape (x, y, z), optional
        Voxels are analysed where it is positive.
    settings : Settings, optional
    jobs : int, optional
        The number of threads.

    Returns
    -------
    JointFit
        Its `effects` have a value for each of its `voxels`, in the data's units.
    """
    settings, voxels = settings or Settings(), Voxels.from_mask(data, mask, (1.0, 1.0, 1.0))
    matrix = np.asarray(design, float).reshape(len(np.asarray(design)), -1)
    volume_count = np.shape(data)[-1]
    if len(matrix) != volume_count:
        raise InputError(
            f"the design has {len(matrix)} rows, but the data have {volume_count} volumes"
        )
    requested = Contrasts.from_weights(np.eye(matrix.shape[1]) if contrasts is None else contrasts)
    matrix, weights = add_constant_regressor(matrix, requested, "the design")
    check_volume_count(volume_count, settings.components, "the data", matrix.shape[1])
    return fit_joint_series(
        gather_float32(data, voxels), voxels, matrix, weights, settings, Runner.from_jobs(jobs)
    )
