"""The voxelwise posterior distribution of an effect."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.analyses.glm.posterior import EffectsPosterior
from bayesimg.arrays import Floats, Mask
from bayesimg.engine.forward_model.transforms import Transform, to_unconstrained
from bayesimg.engine.mixtures.deconvolution import DEFAULT_OFFSET_SD
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.geometry.voxels import resolve_domain
from bayesimg.numerics.tail_probabilities import f_to_z, t_to_z
from bayesimg.parallel.runner import Jobs

# A lower bound on the data's fraction of the posterior precision. It is needed because
# a prior that is estimated from a nearly null map is far narrower than the noise.
_MIN_DATA_PRECISION_FRACTION = 1e-9


@dataclass(frozen=True, eq=False)
class Effect:
    """A univariate or multivariate Student's t in each voxel. With infinite `dof` it is Gaussian.

    A "voxelwise" prior is a zero-mean Gaussian, independent between voxels. A "fitted" prior is any
    other with such a marginal. An "unknown" prior can be neither divided out nor replaced.
    """

    voxels: Domain
    mean: Floats  # [row, voxel], on the transformed scale
    covariance: Floats  # [row, row, voxel]: the t's squared scale
    dof: Floats  # [voxel]
    prior: Literal["flat", "voxelwise", "fitted", "unknown"] = "flat"
    prior_covariance: Floats | None = None  # [row, row]
    transform: Transform = "identity"
    unrelaxed: Effect | None = None  # the same data under a voxelwise prior
    has_estimated_noise: bool = False  # from residuals
    offset_sd: float = DEFAULT_OFFSET_SD  # of the brain-wide noise, as a fraction of the noise's SD

    @classmethod
    def of(
        cls,
        mean: ArrayLike,
        sd: ArrayLike,
        dof: ArrayLike = np.inf,
        mask: ArrayLike | Domain | None = None,
        spacing: tuple[float, ...] = (1.0, 1.0, 1.0),
    ) -> Effect:
        """Create a flat-prior posterior from images of up to three axes.

        Parameters
        ----------
        mean, sd
            The posterior mean and SD, in the effect's units. With `dof`, `sd` is the standard
            error.
        dof
            The degrees of freedom: a number or an image.
        mask
            The voxels to include.
        spacing
            The voxel size in millimetres.
        """
        voxels = resolve_domain(np.asarray(mean)[..., None], mask, spacing)
        centre, scale, degrees_of_freedom = (
            voxels.gather(image).astype(float) for image in (mean, sd, dof)
        )
        return cls(
            voxels,
            centre[None],
            (scale * np.abs(scale))[None, None],
            degrees_of_freedom,
            has_estimated_noise=bool(np.isfinite(degrees_of_freedom[degrees_of_freedom > 0]).any()),
        )

    @classmethod
    def of_contrast(
        cls, posterior: EffectsPosterior, weights: ArrayLike, jobs: Jobs = None
    ) -> Effect:
        """Create the posterior of a contrast of a linear model.

        Parameters
        ----------
        posterior
            The `posterior` of a GLM fit.
        weights
            [regressor], or [row, regressor] for a joint test.
        jobs
            The thread count.
        """
        mean, covariance = posterior.contrast(weights, jobs)
        dof = np.full(len(posterior.voxels), posterior.compute_contrast_dof(weights))
        effect = cls(posterior.voxels, mean, covariance, dof, has_estimated_noise=True)
        if (prior := posterior.compute_prior_covariance(weights)) is None:
            return effect
        if unrelaxed := posterior.compute_unrelaxed_posterior():
            effect = replace(effect, unrelaxed=cls.of_contrast(unrelaxed, weights, jobs))
        voxelwise = posterior.is_voxelwise
        return replace(effect, prior="voxelwise" if voxelwise else "fitted", prior_covariance=prior)

    def select_voxels(self, is_selected: Mask) -> Effect:
        """Return the effect in the voxels of the mask `is_selected`."""
        return replace(
            self,
            voxels=self.voxels.select_subset(is_selected),
            mean=self.mean[:, is_selected],
            covariance=self.covariance[..., is_selected],
            dof=self.dof[is_selected],
            unrelaxed=self.unrelaxed.select_voxels(is_selected) if self.unrelaxed else None,
        )

    def select_valid_voxels(self) -> Effect:
        """Exclude the voxels that lack a finite mean, or a positive variance and dof."""
        variances = np.diagonal(self.covariance).T
        is_valid = np.isfinite(self.mean) & (variances > 0) & (variances < np.inf)
        is_selected = is_valid.all(axis=0) & (self.dof > 0)
        if not is_selected.any():
            raise InputError(
                "expected a voxel with a finite mean, and an SD and degrees of freedom above 0; "
                f"found none among {is_selected.size} voxel(s)"
            )
        return self.select_voxels(is_selected)

    def select_first_row(self) -> Effect:
        """Return the marginal distribution of the first row."""
        prior = None if self.prior_covariance is None else self.prior_covariance[:1, :1]
        return replace(
            self,
            mean=self.mean[:1],
            covariance=self.covariance[:1, :1],
            prior_covariance=prior,
            unrelaxed=self.unrelaxed.select_first_row() if self.unrelaxed else None,
        )

    def compute_principal_moments(self, prior_covariance: Floats) -> tuple[Floats, Floats]:
        """Return means and variances, [row, voxel], along independent axes of unit prior SD."""
        whitening = np.linalg.inv(np.linalg.cholesky(prior_covariance))
        variances, axes = np.linalg.eigh(whitening @ self.covariance.T @ whitening.T)
        return np.einsum("vrk,rv->kv", axes, whitening @ self.mean), variances.T

    def divide_out_prior(self) -> Effect:
        """Return each voxel's likelihood if the prior is voxelwise, or else the posterior."""
        if self.unrelaxed:
            return self.unrelaxed.divide_out_prior()
        if self.prior != "voxelwise" or self.prior_covariance is None:
            return self
        means, variances = self.compute_principal_moments(self.prior_covariance)
        data_fraction = np.maximum(1 - variances, _MIN_DATA_PRECISION_FRACTION)
        # A single row keeps its units. For several, only the Mahalanobis distance is used.
        unit = np.sqrt(self.prior_covariance[0, 0])
        covariance = np.eye(len(means))[..., None] * unit**2 * variances / data_fraction
        return Effect(self.voxels, unit * means / data_fraction, covariance, self.dof)

    def compute_squared_mahalanobis(self) -> Floats:
        """Return the square of the mean's Mahalanobis distance from 0."""
        weighted = np.linalg.solve(self.covariance.T, self.mean.T[..., None])[..., 0]
        return np.einsum("vr,rv->v", weighted, self.mean)

    def compute_exceedance_z(self, level: float) -> Floats:
        """Return Φ⁻¹ of the probability of exceeding `level`; for several rows, their F's z."""
        if (row_count := len(self.mean)) > 1:
            return f_to_z(self.compute_squared_mahalanobis() / row_count, row_count, self.dof)
        transformed_level = float(to_unconstrained(self.transform, level))
        if np.isnan(transformed_level):  # outside the parameter's range
            transformed_level = np.copysign(np.inf, level)
        t = (self.mean[0] - transformed_level) / np.sqrt(self.covariance[0, 0])
        return t_to_z(np.clip(t, -1e15, 1e15), self.dof)
