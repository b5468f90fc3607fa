"""Fit a group study, block by block."""

import functools
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.group.block import (
    MIXED_MODES,
    GroupSettings,
    RunMode,
    compute_within_variances,
    fit_block,
)
from bayesimg.analyses.group.design_checks import check_study
from bayesimg.analyses.group.study import Study
from bayesimg.arrays import Floats, Integers
from bayesimg.engine.linear.outliers import compute_expected_weights
from bayesimg.engine.posterior import Status
from bayesimg.errors import InputError
from bayesimg.parallel.runner import Jobs, Runner, concatenate_blocks
from bayesimg.stats.design import Contrasts

# A negligible first-level variance, relative to the variance of a voxel's effects.
_NEGLIGIBLE_VARIANCE = 1e-8


@dataclass(frozen=True, eq=False)
class GroupFit:
    """A fitted study. Voxels run along each array's last axis.

    A contrast's maps are 0 where it is not estimable from the observed subjects.
    """

    study: Study
    contrasts: Contrasts
    settings: GroupSettings
    status: Integers
    count: Floats  # the number of observed subjects
    scatter: Floats  # the sample variance of their effects
    effects: Floats  # [regressor]
    between: Floats  # [variance group]; in `ols`, the one residual variance
    cope: Floats  # [contrast]: the centre, squared scale and dof of its posterior, as a t
    varcope: Floats
    dof: Floats
    z: Floats
    f: Floats  # [F test]
    f_dof: Floats
    f_z: Floats
    z_lower: Floats | None = None  # [contrast]: flame1's z at the estimated dof, and at 1000
    z_upper: Floats | None = None
    f_z_lower: Floats | None = None  # [F test]: the same
    f_z_upper: Floats | None = None
    outlier: Floats | None = None  # [subject]: the outlier probability
    outlier_excess: Floats | None = None  # [variance group]: an outlier's excess variance
    is_estimable: Floats | None = None  # [regressor]: 0 where its value in `effects` is arbitrary

    @property
    def t(self) -> Floats:
        """Each contrast's t statistic."""
        return self.cope / np.sqrt(np.where(self.varcope == 0, 1, self.varcope))

    def select_voxels(self, voxels: Integers) -> GroupFit:
        """Return the fit at the indices `voxels`."""
        arrays: dict[str, Any] = {
            name: value[..., voxels]
            for name, value in vars(self).items()
            if isinstance(value, np.ndarray)
        }
        return replace(self, study=self.study.select_subset(voxels=voxels), **arrays)

    def compute_residuals(self, subject: int) -> Floats:
        """Return a subject's residuals, which are 0 where it is missing."""
        subject_study = self.study.select_subset(slice(subject, subject + 1))
        fitted = np.einsum(
            "p...,p...->...", subject_study.build_design()[0].astype(np.float32), self.effects
        )
        is_valid = subject_study.find_observed()[0] & (self.status != Status.LEFT_OUT)
        return np.where(is_valid, subject_study.copes[0], fitted) - fitted

    def compute_weights(self, subject: int) -> Floats:
        """Return the inverse of a subject's total variance, which is 0 where it is missing."""
        subject_study, mode = (
            self.study.select_subset(slice(subject, subject + 1)),
            self.settings.mode,
        )
        group = self.settings.get_group_labels(subject_study)[0]
        variances = (
            compute_within_variances(subject_study, mode)[0] - (mode == "ols") + self.between[group]
        )
        variances[self.status == Status.LEFT_OUT] = np.inf
        if self.outlier is None or self.outlier_excess is None:
            return 1 / variances
        return compute_expected_weights(
            variances, self.outlier[subject], self.outlier_excess[group]
        )


def resolve_settings(mode: RunMode | None, *, outliers: bool, variances: bool) -> GroupSettings:
    """Apply the default mode, and reject a mode that the inputs do not support."""
    mode = mode or ("flame12" if variances else "ols")
    if mode not in get_args(RunMode):
        raise InputError(f"expected a mode among {', '.join(get_args(RunMode))}; found {mode}")
    if mode != "ols" and not variances:
        raise InputError(f"the mode {mode} needs first-level variances (`varcope`); ols does not")
    if outliers and mode == "fe":
        raise InputError("outlier inference needs a mode among ols, flame1, flame12; found fe")
    if outliers and mode == "ols":
        # As in flameo, this is flame1 with first-level variances of 0.
        return GroupSettings("flame1", outliers, uses_variances=False)
    return GroupSettings(mode, outliers, uses_variances=mode != "ols")


def _replace_variances(study: Study) -> Study:
    """Return the study with negligible first-level variances."""
    is_observed = study.find_observed()
    copes = np.ma.masked_array(np.where(is_observed, study.copes, 0), ~is_observed)
    variances = _NEGLIGIBLE_VARIANCE * copes.var(axis=0, dtype=float).filled(0)
    return replace(study, variances=is_observed * variances.astype(study.copes.dtype))


def fit_group(
    study: Study,
    contrasts: Contrasts | ArrayLike | None = None,
    mode: RunMode | None = None,
    *,
    outliers: bool = False,
    jobs: Jobs = None,
) -> GroupFit:
    """Fit y ~ N(Xβ, first-level variance + between-subject variance) in every voxel.

    Parameters
    ----------
    study
        The data and design, from `Study.of`.
    contrasts
        [contrast, regressor] weights. The default is one contrast for each regressor.
    mode
        "fe", "ols", "flame1" or "flame12". The default is "flame12", the exact posterior, or
        "ols" for a study without variances.
    outliers
        Whether to model outliers by a second Gaussian (Woolrich 2008).
    jobs
        The thread count.

    Returns
    -------
    GroupFit
        `cope`, `varcope` and `z` are [contrast, voxel]; `between` is [variance group, voxel].
    """
    settings = resolve_settings(mode, outliers=outliers, variances=study.variances is not None)
    if not isinstance(contrasts, Contrasts):
        contrasts = Contrasts.from_weights(
            np.eye(study.design.shape[1]) if contrasts is None else contrasts
        )
    check_study(study.mark_voxelwise_support(), contrasts, min_dof=settings.mode != "fe")
    return fit_checked_study(study, contrasts, settings, jobs)


def fit_checked_study(
    study: Study, contrasts: Contrasts, settings: GroupSettings, jobs: Jobs
) -> GroupFit:
    """Fit a study that has passed `check_study`. It may have no voxels."""
    study = replace(study, dofs=study.dofs if settings.uses_dofs else None).mark_voxelwise_support()
    if settings.mode in MIXED_MODES and not settings.uses_variances:
        study = _replace_variances(study)
    task = functools.partial(fit_block, contrasts=contrasts, settings=settings)
    if not (blocks := study.split_into_blocks()):
        # One voxel in which every subject is missing gives the result's arrays their shapes.
        missing = np.full((len(study.design), 1), np.nan)
        (arrays,) = Runner(1).map(task, [Study(missing, None, None, study.design, study.groups)])
        return GroupFit(study, contrasts, settings, **arrays).select_voxels(np.arange(0))
    results = Runner.from_jobs(jobs).map_blocks(
        task, blocks, lambda block: study.select_subset(voxels=block), "fitting"
    )
    return GroupFit(study, contrasts, settings, **concatenate_blocks(blocks, results))
