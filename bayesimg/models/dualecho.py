"""Dual-echo task ASL: a joint model of flow, BOLD and static signal (Woolrich et al. 2006).

An echo is (static + blood) exp(-TE R2*), and each of the three is linear in the task regressors.
The series is the first echo's volumes, followed by the second's.
"""

from dataclasses import dataclass
from math import exp

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Mask
from bayesimg.engine.forward_model.model import (
    VAGUE_PRIOR_SD,
    Argument,
    Model,
    Parameter,
    PerVolume,
    PerVoxel,
    Term,
    amplitude,
)
from bayesimg.engine.methods.result import VoxelwiseFit
from bayesimg.errors import InputError
from bayesimg.models.linear import compute_regressor_signal
from bayesimg.stats.design import check_design

MAX_REGRESSORS = 6
_MAX_ECHO_TIME = 0.2


@dataclass(frozen=True, eq=False)
class Experiment:
    """The design of a dual-echo ASL run.

    Attributes
    ----------
    echo_times
        The two echo times in seconds, in increasing order.
    labelled
        True for label volumes and False for controls, [volume].
    task
        Task regressors, [volume, regressor].
    drift
        Drift regressors, [volume, regressor].
    """

    echo_times: tuple[float, float]
    labelled: ArrayLike
    task: Floats
    drift: Floats

    def __post_init__(self) -> None:
        if not 0 < self.echo_times[0] < self.echo_times[1] <= _MAX_ECHO_TIME:
            raise InputError(
                f"expected two increasing echo times of up to {_MAX_ECHO_TIME:g} s, found "
                f"{self.echo_times[0]:g} and {self.echo_times[1]:g} s"
            )
        if not 1 <= self.task.shape[1] <= MAX_REGRESSORS:
            raise InputError(
                f"expected 1 to {MAX_REGRESSORS} task regressors, found {self.task.shape[1]}"
            )
        check_design(
            np.column_stack([np.ones(len(self.task)), self.task]), "with a constant, the task"
        )
        if len(self.task) < self.design.shape[1] + 10:
            raise InputError(
                f"{len(self.task)} volumes are too few for {self.task.shape[1]} task regressor(s): "
                f"expected at least {self.design.shape[1] + 10}"
            )

    @property
    def static_regressors(self) -> Floats:
        """A constant and the task, as [volume, regressor]."""
        return np.column_stack([np.ones(len(self.task)), self.task])

    @property
    def label_regressors(self) -> Floats:
        """`static_regressors`, times -1 in label volumes and 0 in control volumes."""
        return self.static_regressors * -np.asarray(self.labelled, float)[:, None]

    @property
    def design(self) -> Floats:
        """The design matrix of a single echo."""
        return np.column_stack([self.static_regressors, self.label_regressors, self.drift])


@dataclass(frozen=True, eq=False)
class EchoWhitening:
    """Replaces the second echo by `gain` times it plus `cross_gain` times the first.

    Its noise then has the variance of the first and is independent of it, as the engine assumes.
    """

    gain: Floats
    cross_gain: Floats

    @classmethod
    def from_residuals(cls, series: Floats, experiment: Experiment) -> EchoWhitening:
        """Estimate the echoes' noise covariance from the residuals of `series` [volume, voxel]."""
        basis = np.linalg.qr(experiment.design)[0]
        moments = np.empty((3, series.shape[1]))
        with np.errstate(all="ignore"):
            for start in range(0, series.shape[1], 4096):
                echoes = np.split(series[:, start : start + 4096].astype(float), 2)
                a, b = (np.diff(echo - basis @ (basis.T @ echo), axis=0) for echo in echoes)
                moments[:, start : start + 4096] = [
                    np.sum(x, axis=0) for x in (a * a, a * b, b * b)
                ]
            first_variance, covariance, second_variance = moments
            conditional_variance = np.maximum(
                second_variance - covariance**2 / first_variance, 1e-6 * second_variance
            )
            gain = np.sqrt(first_variance / conditional_variance)
            return cls(gain, -gain * covariance / first_variance)

    def whiten(self, series: Floats) -> Floats:
        """Return `series` with its second echo whitened."""
        first, second = np.split(series, 2)
        gain, cross_gain = (x.astype(series.dtype) for x in (self.gain, self.cross_gain))
        return np.vstack([first, gain * second + cross_gain * first])

    def unwhiten(self, series: Floats, valid_mask: Mask) -> Floats:
        """Invert `whiten`, for a series of the voxels in `valid_mask`."""
        first, second = np.split(series, 2)
        return np.vstack(
            [first, (second - self.cross_gain[valid_mask] * first) / self.gain[valid_mask]]
        )

    def correct_log_evidence(self, fit: VoxelwiseFit) -> VoxelwiseFit:
        """Add the log Jacobian of the whitening, so that the evidence is that of the raw data."""
        fit.posterior.log_evidence[:] += (
            fit.problem.volume_count / 2 * np.log(self.gain[fit.valid_mask])
        )
        return fit


def compute_echo_signal(
    level: float, second: float, gain: float, leak: float, te1: float, te2: float, r2star: float,
    x1: float, x2: float, x3: float, x4: float, x5: float, x6: float,
    r1: float, r2: float, r3: float, r4: float, r5: float, r6: float,
) -> float:  # fmt: skip
    """Return the signal of magnetisation `level`, where each x changes R2* by its r."""
    rate = r2star + x1 * r1 + x2 * r2 + x3 * r3 + x4 * r4 + x5 * r5 + x6 * r6
    first_echo = exp(-te1 * rate)
    return level * (gain * exp(-te2 * rate) + leak * first_echo if second > 0.0 else first_echo)


def build_dualecho_model(experiment: Experiment, gain: ArrayLike, cross_gain: ArrayLike) -> Model:
    """Build the model of a whitened series, given the images of its `EchoWhitening`.

    `flow` is control minus label. Like `static`, it is extrapolated to an echo time of 0.
    """
    task, volume_count = experiment.task, len(experiment.task)
    numbers = range(1, task.shape[1] + 1)
    shared: dict[str, Argument] = {
        "second": PerVolume(np.repeat([0.0, 1.0], volume_count)),
        "gain": PerVoxel(gain),
        "leak": PerVoxel(cross_gain),
        "te1": experiment.echo_times[0],
        "te2": experiment.echo_times[1],
        "r2star": "r2star",
    }
    shared |= {f"{kind}{k + 1}": 0.0 for kind in "xr" for k in range(MAX_REGRESSORS)}
    parameters: list[Parameter] = []
    amplitudes: list[tuple[str, Floats]] = []
    for kind, regressors in (
        ("flow", experiment.label_regressors),
        ("static", experiment.static_regressors),
    ):
        names = [kind, *(f"d{kind}{k}" for k in numbers)]
        scales = np.abs(experiment.static_regressors).max(axis=0)
        parameters += [
            amplitude(name, VAGUE_PRIOR_SD / scale)
            for name, scale in zip(names, scales, strict=True)
        ]
        amplitudes += zip(names, regressors.T, strict=True)
    parameters.append(Parameter("r2star", 25.0, 100.0, "1/s"))
    for k, column in enumerate(task.T, 1):
        shared |= {f"x{k}": PerVolume(np.tile(column, 2)), f"r{k}": f"dr2star{k}"}
        parameters.append(Parameter(f"dr2star{k}", 0.0, 10 / np.abs(column).max(), "1/s"))
    terms = [
        Term(compute_echo_signal, shared | {"level": PerVolume(np.tile(x, 2))}, name)
        for name, x in amplitudes
    ]
    for k, column in enumerate(np.kron(np.eye(2), experiment.drift).T, 1):
        parameters.append(amplitude(f"drift{k}"))
        terms.append(Term(compute_regressor_signal, {"value": PerVolume(column)}, f"drift{k}"))
    return Model(parameters, terms)
