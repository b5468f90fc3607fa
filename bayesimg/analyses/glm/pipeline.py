"""Fit the linear model to runs, and return the posterior of their effects."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.glm.design import Design, build_joint_design
from bayesimg.analyses.glm.error_components import ResidualSample
from bayesimg.analyses.glm.filtering import add_high_pass_cosines, restrict_to_pass_band
from bayesimg.analyses.glm.posterior import EffectsPosterior
from bayesimg.analyses.glm.priors import (
    PRIORS,
    EffectsEstimate,
    fit_flat_prior,
    fit_shrinkage_prior,
)
from bayesimg.analyses.scaling import MIN_BASELINE_SNR, compute_run_gains
from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.engine.linear.autoregression import AutoregressiveNoise
from bayesimg.engine.linear.regression import (
    MAX_AR_ORDER,
    RegressionFit,
    fit_prewhitened_regression,
)
from bayesimg.engine.linear.shrinkage import MultiRunRegression
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import compact_columns, find_valid_voxels, resolve_domain
from bayesimg.logs import get_logger
from bayesimg.parallel.runner import Jobs, Runner
from bayesimg.stats.design import find_independent_columns

log = get_logger(__name__)

# The background's mean relative to the 98th percentile, and its SD relative to the head's.
_MAX_BACKGROUND_MEAN_RATIO, _MAX_BACKGROUND_SD_RATIO = 0.1, 0.75


@dataclass(frozen=True)
class GlmSettings:
    """The prior and the noise model.

    Attributes
    ----------
    prior
        One of "flat", "shrinkage", "spatial", "laplacian" and "adaptive".
    prior_sd
        The SD of the shrinkage prior, in the effects' units. By default it is estimated.
    ar_order
        The order of the AR noise. By default it is selected from the data.
    keep_residuals
        Whether to return the residuals of every run, and not only the last.
    tied
        The number of consecutive regressors that share an estimated shrinkage SD.
    """

    prior: str = "flat"
    prior_sd: float | None = None
    ar_order: int | None = None
    seed: int = 0
    keep_residuals: bool = False
    tied: int = 1

    def __post_init__(self) -> None:
        if self.prior not in PRIORS:
            raise InputError(f"`prior`: expected one of {', '.join(PRIORS)}; found {self.prior}")
        if self.prior_sd is not None and self.prior != "shrinkage":
            raise InputError(f"`prior_sd` needs `prior=shrinkage`, found {self.prior}")
        if self.prior_sd is not None and not 1e-30 < self.prior_sd < 1e30:
            raise InputError(
                f"`prior_sd`: expected a finite value above 0, found {self.prior_sd:g}"
            )
        if not 0 <= (self.ar_order or 0) <= MAX_AR_ORDER:
            raise InputError(f"`ar_order`: expected 0 to {MAX_AR_ORDER}, found {self.ar_order}")


@dataclass(frozen=True, eq=False)
class FunctionalRun:
    """One run and its design. Fitting overwrites `series`, which is float32 [volume, voxel]."""

    series: Floats
    voxels: Domain
    design: Design

    def exclude_background(self) -> FunctionalRun:
        """Exclude voxels outside the head, whose tiny effects would narrow an estimated prior."""
        means = self.series.mean(axis=0, dtype=float)
        if not (is_finite := np.isfinite(means)).any():
            return self
        is_background = is_finite & (
            means < _MAX_BACKGROUND_MEAN_RATIO * np.quantile(means[is_finite], 0.98)
        )
        is_head = is_finite & ~is_background
        if not (is_background.any() and is_head.any()):
            return self
        noise_sd = self._estimate_median_sd(is_head)
        has_baseline = np.median(means[is_head]) > MIN_BASELINE_SNR * noise_sd
        if (
            has_baseline
            and self._estimate_median_sd(is_background) < _MAX_BACKGROUND_SD_RATIO * noise_sd
        ):
            return FunctionalRun(
                compact_columns(self.series, ~is_background),
                self.voxels.select_subset(~is_background),
                self.design,
            )
        return self

    def _estimate_median_sd(self, is_selected: Mask) -> float:
        sample = np.flatnonzero(is_selected)[:: is_selected.sum() // 1000 + 1]
        return float(np.median(self.series[:, sample].std(axis=0, dtype=float)))


@dataclass(frozen=True, eq=False)
class GlmFit:
    """A fitted model. Its arrays have a column for each of the posterior's voxels."""

    posterior: EffectsPosterior
    requested: Domain
    status_codes: Integers
    log_evidence: Floats | None
    prior_parameters: dict[str, dict[str, float]]  # the parameters of each regressor's prior
    runs: list[RegressionFit]
    gains: list[float]  # the factor applied to each run's data
    residuals: list[Floats]  # whitened, of each run's flat-prior fit, or only of the last run's
    residual_samples: list[ResidualSample]  # of each run, under the flat prior

    @property
    def noise_variance(self) -> Floats:
        """The noise variance, averaged over runs."""
        return np.mean([run.noise_variance for run in self.runs], axis=0)

    @property
    def autocorrelations(self) -> Floats:
        """The noise autocorrelations, [lag, voxel] for lags 0 to the order, averaged over runs."""
        max_lag = max(len(run.partial_correlations) for run in self.runs)
        per_run = [
            AutoregressiveNoise(run.partial_correlations).compute_autocorrelations(max_lag)
            for run in self.runs
        ]
        return np.vstack([np.ones(len(self.status_codes)), np.mean(per_run, axis=0)])

    def compute_time_course(self, voxel_index: int) -> tuple[Floats, Floats]:
        """Return a voxel's data in the last run, less the nuisance, and its fitted signal."""
        run, residuals = self.runs[-1], self.residuals[-1][:, [voxel_index]]
        noise = AutoregressiveNoise(run.partial_correlations[:, [voxel_index]]).unwhiten(residuals)[
            :, 0
        ]
        basis = run.design.effect_basis
        fitted = (
            run.design.loadings[:, self.posterior.estimated_indices]
            @ self.posterior.mean[:, voxel_index]
        )
        return basis @ run.coefficients[:, voxel_index] + noise, basis @ fitted


@dataclass(frozen=True, eq=False)
class _FittedRun:
    design: Design
    requested: Domain
    voxels: Domain
    means: Floats
    fit: RegressionFit
    residual_sample: ResidualSample | None


def _fit_run(
    run: FunctionalRun, settings: GlmSettings, runner: Runner
) -> tuple[_FittedRun, Floats]:
    series, design = run.series, run.design
    if len(series) != len(design.effects):
        raise InputError(
            f"the design has {len(design.effects)} rows, but the data have {len(series)} volumes"
        )
    if not (is_valid := find_valid_voxels(series)).any():
        raise InputError(
            f"no voxel can be fitted: all {is_valid.size} voxel(s) are constant or not finite"
        )
    series, voxels = compact_columns(series, is_valid), run.voxels.select_subset(is_valid)
    means = series.mean(axis=0, dtype=float)
    if settings.ar_order != 0:
        design = add_high_pass_cosines(restrict_to_pass_band(design, series), series)
    is_proper = settings.prior != "flat"
    fit = fit_prewhitened_regression(
        series, design.orthonormal, voxels, settings.ar_order, runner, for_evidence=is_proper
    )
    sample = None if is_proper else ResidualSample.from_fit(fit, series)
    return _FittedRun(design, run.voxels, voxels, means, fit, sample), series


def _intersect_domains(domains: list[Domain]) -> Domain:
    """Return the elements that are in every domain, with the geometry of the first."""
    return replace(domains[0], mask=reduce(np.logical_and, (domain.mask for domain in domains)))


def _compute_global_mean(means: Floats) -> float:
    """Average the voxels' means, excluding any dark background."""
    return float(means[means >= means.mean() / 8].mean() if means.min() >= 0 else means.mean())


def _estimate_gains(runs: list[_FittedRun], common_masks: list[Mask]) -> tuple[list[float], float]:
    """Return factors that give runs one global mean, if they have baselines, and that mean."""
    global_means = np.array(
        [
            _compute_global_mean(run.means[is_common])
            for run, is_common in zip(runs, common_masks, strict=True)
        ]
    )
    noise_sds = np.sqrt([np.median(run.fit.noise_variance) for run in runs])
    return compute_run_gains(global_means, noise_sds).tolist(), float(global_means.mean())


def _select_estimable_regressors(
    joint_design: Floats, names: tuple[str, ...], prior: str
) -> Integers:
    """Return the indices of the regressors that are identifiable under `prior`."""
    independent = find_independent_columns(joint_design)
    if dependent_names := [name for k, name in enumerate(names) if k not in independent]:
        log.warning(
            "the design cannot estimate %s: empty, or a combination of other regressors",
            ", ".join(dependent_names),
        )
    return np.array(independent) if prior == "flat" else np.flatnonzero(joint_design.any(axis=0))


def fit_runs(
    scans: Iterable[FunctionalRun], settings: GlmSettings | None = None, jobs: Jobs = None
) -> GlmFit:
    """Fit effects that all runs share. Each run has its own nuisance regressors and noise.

    Parameters
    ----------
    scans : iterable of FunctionalRun
        They are consumed one at a time, so a generator that reads them saves memory.
    settings
        The prior and the noise model.
    jobs
        The number of threads.

    Returns
    -------
    GlmFit
        For the voxels that are valid in every run.
    """
    settings, runner = settings or GlmSettings(), Runner.from_jobs(jobs)
    fitted_runs = []
    residuals: list[Floats] = []
    for run in scans:
        fitted_run, series = _fit_run(run, settings, runner)
        fitted_runs.append(fitted_run)
        residuals = [*(residuals if settings.keep_residuals else []), series]
    joint_design = build_joint_design([fitted_run.design for fitted_run in fitted_runs])
    names = fitted_runs[0].design.names
    voxels = _intersect_domains([fitted_run.voxels for fitted_run in fitted_runs])
    if not len(voxels):
        raise InputError(
            "no voxel can be fitted in all runs: the intersection of the valid voxels of the "
            f"{len(fitted_runs)} run(s) is empty"
        )
    common_masks = [fitted_run.voxels.gather(voxels.mask) for fitted_run in fitted_runs]
    gains, global_mean = _estimate_gains(fitted_runs, common_masks)
    fits = [
        fitted_run.fit.select_voxels(is_common, gain)
        for fitted_run, is_common, gain in zip(fitted_runs, common_masks, gains, strict=True)
    ]
    for index in range(-len(residuals), 0):
        residuals[index] = compact_columns(residuals[index], common_masks[index])
        residuals[index] *= gains[index]

    regression = MultiRunRegression(
        fits, _select_estimable_regressors(joint_design, names, settings.prior)
    )
    estimate: EffectsEstimate
    if settings.prior == "flat":
        estimate = fit_flat_prior(regression, runner)
    elif settings.prior == "shrinkage":
        estimate = fit_shrinkage_prior(regression, voxels, settings.prior_sd, settings.tied, runner)
    else:
        # Imported late, since its compiled solvers are slow to load.
        from bayesimg.analyses.glm.spatial import fit_spatial_prior

        estimate = fit_spatial_prior(
            regression, voxels, residuals[-1], settings.prior, settings.seed, runner
        )
    posterior = EffectsPosterior(
        names=names,
        voxels=voxels,
        prior=settings.prior,
        degrees_of_freedom=regression.degrees_of_freedom,
        global_mean=global_mean,
        design=joint_design,
        estimated_indices=regression.effect_indices,
        mean=estimate.mean,
        covariance=estimate.covariance,
        prior_variance=estimate.prior_variance,
    )
    prior_parameters = {
        names[effect]: {key: float(values[k]) for key, values in estimate.prior_parameters.items()}
        for k, effect in enumerate(regression.effect_indices)
    }
    requested = _intersect_domains([fitted_run.requested for fitted_run in fitted_runs])
    status_codes = np.full(len(voxels), estimate.status, np.uint8)
    return GlmFit(
        posterior,
        requested,
        status_codes,
        estimate.log_evidence,
        prior_parameters,
        fits,
        gains,
        residuals,
        [
            fitted_run.residual_sample.select_voxels(is_common)
            for fitted_run, is_common in zip(fitted_runs, common_masks, strict=True)
            if fitted_run.residual_sample
        ],
    )


def glm(
    data: ArrayLike,
    design: Design | ArrayLike,
    mask: ArrayLike | Domain | None = None,
    *,
    spacing: tuple[float, ...] = (1.0, 1.0, 1.0),
    prior: str = "flat",
    prior_sd: float | None = None,
    ar_order: int | None = None,
    seed: int = 0,
    jobs: Jobs = None,
) -> GlmFit:
    """Fit a linear model with autoregressive noise to one run.

    Parameters
    ----------
    data : array of shape (x, y, z, volume), or (vertex, volume) on a mesh
        The run. It is not scaled, so the effects are in its units.
    design : Design or array of shape (volume, regressor)
        An intercept is added to an array.
    mask : array of shape (x, y, z) or Domain, optional
        Without it, every prior but "flat" excludes the background around the head.
    spacing
        The voxel size in millimetres.
    prior, prior_sd, ar_order, seed
        As in `GlmSettings`.
    jobs
        The number of threads.

    Returns
    -------
    GlmFit
        Its `posterior.contrast(weights)` gives the mean and covariance of any contrast.
    """
    settings = GlmSettings(prior, prior_sd, ar_order, seed)
    voxels = resolve_domain(data, mask, spacing)
    series = voxels.gather_series(data).astype(np.float32, copy=False)
    run = FunctionalRun(
        series, voxels, design if isinstance(design, Design) else Design.from_matrices(design)
    )
    if mask is None and prior != "flat":
        run = run.exclude_background()
    return fit_runs([run], settings, jobs)
