"""Mixed-effects analysis of each connection's group mean and covariates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy

from bayesimg.analyses.dcm.study import DcmStudy, build_group_design
from bayesimg.analyses.group import Study as GroupStudy
from bayesimg.analyses.group import fit_group
from bayesimg.arrays import Floats


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """Mixed effects, as [effect, connection]. The first effect is the mean."""

    names: list[str]
    estimate: Floats
    standard_error: Floats
    z: Floats
    dof: int

    @property
    def margin_of_error(self) -> Floats:
        """The half-widths of the 95% intervals, without correction for multiple tests."""
        return float(scipy.special.stdtrit(self.dof, 0.975)) * self.standard_error

    @property
    def p(self) -> Floats:
        """The two-sided p-values."""
        return 2 * scipy.special.ndtr(-np.abs(self.z))

    @property
    def corrected_p(self) -> Floats:
        """The p-values after Bonferroni correction for the number of connections."""
        return np.minimum(self.p * self.z.shape[1], 1.0)


def estimate_group_effects(
    study: DcmStudy, covariates: Mapping[str, Floats] | None = None
) -> GroupEffects:
    """Regress the subjects' connections on covariates, given for every subject.

    In unknown units, an effect on a drive may be one of scanner gain, and an effect on its ratio
    to the noise may be one of noise. So both are tested, and the less significant is returned (an
    intersection-union test: Berger 1982).
    """
    means, variances = study.compute_group_inputs()
    connection_count, drives = means.shape[1], np.flatnonzero(study.ambiguous_drives)
    noise = study.relative_noise[:, None]
    means = np.hstack([means, means[:, drives] / noise])
    variances = np.hstack([variances, variances[:, drives] / noise**2])
    is_valid = np.isfinite(means[:, 0])
    valid_covariates = {
        name: np.asarray(values, float)[is_valid] for name, values in (covariates or {}).items()
    }
    design = build_group_design(valid_covariates, int(is_valid.sum()))
    means = means[is_valid]
    variances = variances[is_valid]
    # A variance of 0 would mark the subject as missing.
    variances = np.maximum(variances, 1e-6 * variances.mean(axis=0) + 1e-12)
    fit = fit_group(GroupStudy.of(means, variances, design))
    statistics = np.array([fit.cope, np.sqrt(fit.varcope), fit.z], float)
    result, relative = np.split(statistics, [connection_count], axis=2)
    absolute = result[..., drives]
    selected = np.where(np.abs(relative[2]) < np.abs(absolute[2]), relative, absolute)
    # Effects of opposite sign are evidence for neither direction.
    selected[::2] *= relative[2] * absolute[2] > 0
    result[..., drives] = selected
    names, dof = ["mean", *valid_covariates], len(design) - design.shape[1]
    return GroupEffects(names, result[0], result[1], result[2], dof)
