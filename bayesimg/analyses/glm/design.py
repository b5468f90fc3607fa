"""Design matrices of the linear model, from arrays or from events."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats
from bayesimg.engine.linear.regression import OrthonormalDesign
from bayesimg.errors import InputError
from bayesimg.logs import get_logger
from bayesimg.models.hrf_basis import HrfBasis
from bayesimg.models.stimulus import Condition, check_condition_names
from bayesimg.stats.design import find_independent_columns

log = get_logger(__name__)

MAX_REGRESSORS = 1000


@dataclass(frozen=True, eq=False)
class Design:
    """A run's regressors, as [volume, regressor]. The nuisance always has a flat prior."""

    names: tuple[str, ...]
    effects: Floats
    nuisance: Floats

    @classmethod
    def from_matrices(
        cls,
        effects: ArrayLike,
        names: Sequence[str] = (),
        nuisance: ArrayLike | None = None,
        *,
        constant: bool = True,
    ) -> Design:
        """Validate the matrices. `constant` adds an intercept, unless the effects span one."""
        effect_matrix = np.asarray(effects, float).reshape(len(np.asarray(effects)), -1)
        nuisance_matrix = (
            np.empty((len(effect_matrix), 0)) if nuisance is None else np.asarray(nuisance, float)
        )
        if len(nuisance_matrix) != len(effect_matrix):
            raise InputError(
                f"expected {len(effect_matrix)} rows of `nuisance`, found {len(nuisance_matrix)}"
            )
        if not (np.isfinite(effect_matrix).all() and np.isfinite(nuisance_matrix).all()):
            raise InputError(
                f"expected a finite design, found {np.sum(~np.isfinite(effect_matrix))} non-finite "
                f"value(s) in `effects` and {np.sum(~np.isfinite(nuisance_matrix))} in `nuisance`"
            )
        if not 0 < effect_matrix.shape[1] <= MAX_REGRESSORS:
            raise InputError(
                f"expected 1 to {MAX_REGRESSORS} regressors, found {effect_matrix.shape[1]}"
            )
        nuisance_matrix, ones = (
            np.column_stack([effect_matrix[:, :0], nuisance_matrix]),
            np.ones((len(effect_matrix), 1)),
        )
        if constant and effect_matrix.shape[1] in find_independent_columns(
            np.hstack([effect_matrix, ones])
        ):
            nuisance_matrix = np.hstack([ones, nuisance_matrix])
        elif constant:
            # Demean the confounds, or their means would bias the effects' intercept.
            nuisance_matrix = nuisance_matrix - nuisance_matrix.mean(axis=0)
            nuisance_matrix = nuisance_matrix[:, np.ptp(nuisance_matrix, axis=0) > 0]
        return cls(
            tuple(names or (f"ev{k + 1}" for k in range(effect_matrix.shape[1]))),
            effect_matrix,
            nuisance_matrix,
        )

    @cached_property
    def orthonormal(self) -> OrthonormalDesign:
        """The orthonormalised design."""
        return OrthonormalDesign.from_regressors(self.effects, self.nuisance)


def event_designs(
    runs: Sequence[Sequence[Condition]],
    times: Sequence[Floats],
    nuisances: Sequence[Floats],
    basis: HrfBasis,
) -> list[Design]:
    """Build each run's design by convolving its events with a basis.

    Parameters
    ----------
    runs
        Each run's conditions. A run need not have them all.
    times
        Each run's sampling times in seconds, of shape (volume,).
    nuisances
        Each run's nuisance regressors, of shape (volume, regressor). An intercept is added.
    basis
        The HRF basis.

    Returns
    -------
    list of Design
        A regressor is named CONDITION, or CONDITION_FUNCTION for any but the canonical response.
    """
    condition_names = sorted({condition.name for run in runs for condition in run})
    check_condition_names(condition_names, "the runs' events")
    for name in condition_names:
        # pandas writes an integer column that has a missing value as floats.
        if (match := re.fullmatch(r"(-?\d+)\.0+", name)) and match[1] in condition_names:
            raise InputError(
                f"the runs' events: {match[1]!r} and {name!r} may be one condition: use one "
                "spelling, or distinct names"
            )
    suffixes = ["" if name == "canonical" else f"_{name}" for name in basis.names]
    names = [condition + suffix for condition in condition_names for suffix in suffixes]
    if len(names) > MAX_REGRESSORS:
        raise InputError(
            f"{len(condition_names)} conditions give {len(names)} regressors, expected at most "
            f"{MAX_REGRESSORS}"
        )
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"expected unique regressor names, found the duplicate {duplicates[0]}: rename that "
            "condition"
        )
    designs = []
    for run, run_times, nuisance in zip(runs, times, nuisances, strict=True):
        effects = np.zeros((len(run_times), len(condition_names), len(suffixes)))
        for condition in run:
            effects[:, condition_names.index(condition.name)] = basis.build_regressors(
                condition, run_times
            )
        # Remove the rounding error that the convolution leaves long after a block.
        effects[np.abs(effects) < 1e-9 * np.abs(effects).max(axis=(0, 2), keepdims=True)] = 0
        with_constant = np.column_stack([np.ones(len(run_times)), nuisance])
        designs.append(Design.from_matrices(effects, names, with_constant, constant=False))
    return designs


def build_joint_design(designs: Sequence[Design]) -> Floats:
    """Return [row, regressor], whose rows span the contrasts that the runs can estimate."""
    if len({design.names for design in designs}) != 1:
        raise InputError(
            "expected the same regressors, by name, in the design of every run; found "
            f"{sorted({design.names for design in designs})}"
        )
    joint = np.vstack([design.orthonormal.loadings for design in designs])
    if not joint.any():
        raise InputError(
            "no effect can be estimated: each regressor is empty, or a combination of the "
            "constant, the drift and the confounds"
        )
    return joint


def warn_about_filtered_effects(designs: Sequence[Design]) -> None:
    """Warn of effects that the nuisance regressors mostly explain, as with very long blocks."""
    remaining = np.sum(build_joint_design(designs) ** 2, axis=0)
    total = sum(len(design.effects) * design.effects.var(axis=0) for design in designs)
    if len(indices := np.flatnonzero((remaining < 0.2 * total) & (remaining > 0))):
        log.warning(
            "drift and confounds explain over 80%% of the variance of %s; slow designs need a "
            "longer `high_pass`",
            ", ".join(designs[0].names[index] for index in indices),
        )
