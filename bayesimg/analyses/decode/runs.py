"""Split an experiment into runs, each with its own confounds removed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.engine.variational_laplace.spectral_noise import compute_orthonormal_basis
from bayesimg.errors import InputError

_SINGLE_RUN_FOLDS = 4
# Within a fold of a single run, confound components below this are not removed.
_MIN_SINGULAR_VALUE = 0.1
_MIN_RESIDUAL_DOF = 8


@dataclass(frozen=True, eq=False)
class RunSegment:
    """Volumes with an orthonormal `basis` of their confounds. NaN in `target` skips a volume."""

    volume_indices: Integers
    target: Floats
    basis: Floats

    @cached_property
    def has_target(self) -> Mask:
        """Whether each volume has a target."""
        return np.isfinite(self.target)

    @property
    def dof(self) -> int:
        """The residual degrees of freedom of the volumes that have a target."""
        return int(self.has_target.sum()) - (self.basis.shape[1] if self.has_target.all() else 1)

    def remove_confounds(self, series: Floats) -> Floats:
        """Select this segment's rows of the experiment's series, and regress out the confounds."""
        rows = series[self.volume_indices].astype(float)
        return rows - self.basis @ (self.basis.T @ rows)

    def select_target_rows(self, adjusted: Floats) -> Floats:
        """Select the volumes with a target. Removing confounds afterwards would remove signal."""
        return (
            adjusted
            if self.has_target.all()
            else adjusted[self.has_target] - adjusted[self.has_target].mean(axis=0)
        )

    @cached_property
    def adjusted_target(self) -> Floats:
        """The target at every volume, less its confounds, and 0 in skipped volumes."""
        centred = np.nan_to_num(self.target - self.target[self.has_target].mean())
        return centred - self.basis @ (self.basis.T @ centred) if self.has_target.all() else centred

    @property
    def is_informative(self) -> bool:
        """Whether the target varies here, beyond the confounds."""
        has_enough_dof = len(self.volume_indices) - self.basis.shape[1] >= _MIN_RESIDUAL_DOF
        return has_enough_dof and bool(
            np.abs(self.adjusted_target).max() > 1e-6 * np.nanmax(np.abs(self.target))
        )


@dataclass(frozen=True, eq=False)
class Experiment:
    """The runs, and the segments to hold out in turn: those runs, or quarters of a single one."""

    target: Floats
    runs: list[RunSegment]
    test_segments: list[RunSegment]

    @classmethod
    def of(
        cls, target: ArrayLike, confounds: ArrayLike | None = None, runs: ArrayLike | None = None
    ) -> Experiment:
        """Build an experiment. Every run gets an intercept and its own confound coefficients.

        Parameters
        ----------
        target : array of shape (volume,)
            The variable to decode. NaN skips a volume.
        confounds : array of shape (volume, confound), optional
            Regressors of no interest.
        runs : array of shape (volume,), optional
            The label of each volume's run.
        """
        values = np.asarray(target, float)
        volume_count = len(values)
        labels = np.zeros(volume_count) if runs is None else np.asarray(runs)
        confound_matrix = (
            np.empty((volume_count, 0)) if confounds is None else np.asarray(confounds, float)
        )
        if not (values.ndim == 1 and labels.shape == values.shape == confound_matrix.shape[:1]):
            raise InputError(
                f"expected a target, confounds and a run for each volume; found the shapes "
                f"{values.shape}, {confound_matrix.shape} and {labels.shape}"
            )
        if np.isinf(values).any() or not np.isfinite(confound_matrix).all():
            raise InputError(
                f"expected a finite target and confounds, found {np.isinf(values).sum()} infinite "
                f"target value(s) and {np.sum(~np.isfinite(confound_matrix))} non-finite confound "
                "value(s)"
            )
        regressors, segments = np.column_stack([np.ones(volume_count), confound_matrix]), []
        for label in dict.fromkeys(labels.tolist()):
            indices = np.flatnonzero(labels == label)
            if np.isfinite(values[indices]).any():
                segments.append(
                    RunSegment(
                        indices, values[indices], compute_orthonormal_basis(regressors[indices])
                    )
                )
        test_segments = _split_run(segments[0]) if len(segments) == 1 else segments
        if sum(segment.is_informative for segment in test_segments) < 2:
            raise InputError(
                "the target must vary, beyond the confounds, within two or more runs or quarters "
                f"of a single run, each of at least {_MIN_RESIDUAL_DOF} residual degrees of freedom"
            )
        return cls(values, segments, test_segments)

    @cached_property
    def classes(self) -> Integers:
        """Each volume's class: ±1 in the top and bottom quarters of the target's range, else 0."""
        minimum, maximum = np.nanmin(self.target), np.nanmax(self.target)
        fraction = (self.target - minimum) / (maximum - minimum)
        return (fraction > 0.75).astype(int) - (fraction < 0.25)


def _split_run(run: RunSegment) -> list[RunSegment]:
    segments = []
    for rows in np.array_split(np.arange(len(run.volume_indices)), _SINGLE_RUN_FOLDS):
        if np.isfinite(run.target[rows]).any():
            vectors, singular_values, _ = np.linalg.svd(run.basis[rows], full_matrices=False)
            basis = compute_orthonormal_basis(
                np.column_stack(
                    [np.ones(len(rows)), vectors[:, singular_values > _MIN_SINGULAR_VALUE]]
                )
            )
            segments.append(RunSegment(run.volume_indices[rows], run.target[rows], basis))
    return segments
