"""Fit several models to several subjects, and average each subject's posterior over the models."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from bayesimg.analyses.dcm.fit import DcmFit, Session, Settings, compute_data_scale, fit_dcm
from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.models.network import Network
from bayesimg.parallel.runner import Jobs, Runner
from bayesimg.stats.evidence import average_models, compute_model_probabilities
from bayesimg.stats.model_reduction import GaussianLikelihood

DcmTask = tuple[Network, Session, Settings]


def _get_posterior_moments(fit: DcmFit) -> tuple[Floats, Floats]:
    return fit.posterior.mean, fit.sd**2


def _compute_unshrunken_moments(fit: DcmFit, subject_count: int) -> tuple[Floats, Floats]:
    """Return estimates and sampling variances under a zero-mean prior of 1/N of the precision.

    With the full prior in each of N subjects, an effect on one connection biases those that are
    correlated with it, and the bias does not vanish as N grows.
    """
    network = fit.network
    likelihood = GaussianLikelihood.from_posterior(
        fit.posterior.mean,
        fit.laplace_covariance,
        network.prior_mean[network.free_indices],
        network.prior_covariance,
    )
    mean, covariance, _ = likelihood.apply_prior(
        np.zeros(len(network.free_indices)), subject_count * network.prior_covariance
    )
    return mean, np.maximum(np.diag(covariance @ likelihood.precision @ covariance), 0)


@dataclass(frozen=True, eq=False)
class DcmStudy:
    """Fits by subject and model."""

    fits: list[list[DcmFit]]

    @cached_property
    def free_energy(self) -> Floats:
        """[subject, model]. It is NaN for a fit that is unstable or unconverged."""
        return np.array(
            [
                [fit.posterior.free_energy if fit.status == "fitted" else np.nan for fit in row]
                for row in self.fits
            ]
        )

    @property
    def is_complete(self) -> Mask:
        """Whether each subject has a valid fit of every model."""
        return np.isfinite(self.free_energy.sum(axis=1))

    @property
    def is_usable(self) -> Mask:
        """Whether each subject has any valid fit, and so a row in `averages`."""
        return np.isfinite(self.free_energy).sum(axis=1) > 0

    @cached_property
    def connections(self) -> dict[str, str]:
        """The name of each connection that any model has, and whether it is in A, B or C."""
        networks = [fit.network for row in self.fits for fit in row]
        kinds = {
            name: kind
            for network in networks
            for name, kind in zip(network.parameter_names, network.parameter_fields, strict=True)
        }
        return {name: kind for kind in "ABC" for name in kinds if kinds[name] == kind}

    @property
    def ambiguous_drives(self) -> Mask:
        """The connections that scale with a subject's gain: all of C, unless units are known."""
        is_percent = all(row[0].percent for row in self.fits)
        return np.array([kind == "C" and not is_percent for kind in self.connections.values()])

    @cached_property
    def relative_noise(self) -> Floats:
        """Each subject's residual SD in its series' units, over the median subject's."""
        sds = [min(fit.posterior.residuals.std() / fit.scale for fit in row) for row in self.fits]
        return np.array(sds) / np.median(sds)

    @cached_property
    def is_maximal(self) -> Mask:
        """Whether each model is nested in no other."""
        names = [set(fit.network.parameter_names) for fit in self.fits[0]]
        return np.array([not any(parameters < other for other in names) for parameters in names])

    def _average_over_models(
        self, get_moments: Callable[[DcmFit], tuple[Floats, Floats]], model_mask: Mask
    ) -> Floats:
        scale = np.median([row[0].scale for row in self.fits])

        def align_moments(fit: DcmFit) -> Floats:
            # With subject-specific scales, a stronger response would appear as a weaker drive.
            factors = np.where(
                np.array(fit.network.parameter_fields) == "C", scale / fit.scale, 1.0
            )
            mean, variance = get_moments(fit)
            by_name = dict(
                zip(
                    fit.network.parameter_names,
                    np.c_[mean * factors, variance * factors**2],
                    strict=True,
                )
            )
            return np.array([by_name.get(name, np.zeros(2)) for name in self.connections]).T

        averages = np.full((2, len(self.fits), len(self.connections)), np.nan)
        for subject, evidence in enumerate(self.free_energy):
            if len(valid_indices := np.flatnonzero(np.isfinite(evidence) & model_mask)):
                weights = compute_model_probabilities(evidence[valid_indices])[:, None]
                stacked = np.array(
                    [align_moments(self.fits[subject][index]) for index in valid_indices]
                )
                averages[:, subject] = average_models(weights, stacked[:, 0], stacked[:, 1])
        return averages

    @cached_property
    def averages(self) -> Floats:
        """Posterior means and variances over the valid fits: [2, usable subject, connection].

        A connection that a model lacks counts as 0 there. Drives are on one common scale.
        """
        return self._average_over_models(_get_posterior_moments, np.ones(len(self.fits[0]), bool))[
            :, self.is_usable
        ]

    def compute_group_inputs(self) -> Floats:
        """Return estimates and sampling variances, [2, subject, connection]; NaN if none is valid.

        The prior counts once among all subjects. A model that is nested in another is excluded,
        since it would zero every effect that is too weak to detect in a single subject.
        """
        return self._average_over_models(
            partial(_compute_unshrunken_moments, subject_count=len(self.fits)), self.is_maximal
        )


def build_group_design(covariates: Mapping[str, Floats], subject_count: int) -> Floats:
    """Return a design of a constant and the centred covariates, which must be estimable."""
    centred = [values - values.sum() / max(subject_count, 1) for values in covariates.values()]
    design = np.column_stack([np.ones(subject_count), *centred])
    column_scales = np.maximum(np.abs(design).max(axis=0, initial=0), 1e-300)
    if (
        subject_count < design.shape[1] + 2
        or np.linalg.matrix_rank(design / column_scales) < design.shape[1]
    ):
        raise InputError(
            f"cannot estimate the effects {', '.join(['mean', *covariates])} from {subject_count} "
            f"subject(s): expected at least {design.shape[1] + 2} subjects, and no effect that is "
            "constant or collinear with the others"
        )
    return design


def _get_evidence_inputs(task: DcmTask) -> dict[str, Floats]:
    _, session, settings = task
    centred, noise = session.series - session.series.mean(axis=0), settings.noise
    return {
        "series": centred * compute_data_scale(session, settings),
        "confounds": session.confounds,
        "noise priors": np.array([] if isinstance(noise, str) else [noise.mean, noise.variance]),
    }


def find_evidence_mismatch(first: DcmTask, second: DcmTask) -> str | None:
    """Return the name of an input that makes the two free energies incomparable, if any."""
    expected = _get_evidence_inputs(first)
    for name, actual in _get_evidence_inputs(second).items():
        if expected[name].shape != actual.shape or not np.allclose(
            expected[name], actual, atol=1e-6
        ):
            return name
    return None


def fit_study(tasks: Sequence[Sequence[DcmTask]], jobs: Jobs = None) -> DcmStudy:
    """Fit several models to several subjects, in parallel.

    Parameters
    ----------
    tasks : sequence of sequences of (Network, Session, Settings)
        The arguments of `fit_dcm`, by subject and then by model. A subject's tasks must share their
        session and settings.
    jobs : int, optional
        The number of threads.

    Returns
    -------
    DcmStudy
    """
    all_tasks = [task for row in tasks for task in row]
    fits = iter(Runner.from_jobs(jobs).map(lambda task: fit_dcm(*task), all_tasks, "models"))
    return DcmStudy([[next(fits) for _ in row] for row in tasks])
