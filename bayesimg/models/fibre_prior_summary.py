"""Describe the priors of ball and sticks, for the provenance file."""

from typing import Any

from bayesimg.arrays import Floats
from bayesimg.models.ball_and_sticks import (
    BallAndSticksVariant,
    create_default_prior,
    has_multiple_shells,
)
from bayesimg.models.fibre_prior import (
    MAX_DIFFUSIVITY,
    MIN_VOLUME_FRACTION,
    TissuePrior,
)
from bayesimg.stats.exponential_family import ExponentialFamily


def _describe_family(family: ExponentialFamily) -> dict[str, Any]:
    mean, sd = family.compute_mean_and_sd(family.nodes)
    return {"mean": mean, "sd": sd, "coefficients": family.coefficients.tolist()}


def _describe_fibre_prior(prior: TissuePrior) -> dict[str, Any]:
    mean, sd = prior.fibres.compute_mean_and_sd(prior.fibres.nodes[:, 1:].sum(axis=1))
    return {
        "type": f"absent, or from {MIN_VOLUME_FRACTION}: a beta sum with Dirichlet shares",
        "count_probabilities": dict(enumerate(prior.compute_count_probabilities().tolist())),
        "sum_mean": mean,
        "sum_sd": sd,
        "alignment_weight": prior.alignment_weight,
        "coefficients": prior.fibres.coefficients.tolist(),
        "source": "estimated from the data",
    }


def describe_priors(
    variant: BallAndSticksVariant, gradients: Floats, estimate: TissuePrior | None
) -> dict[str, dict[str, Any]]:
    """Describe the priors, for the provenance file. `estimate` is None if none was estimated."""
    descriptions = {
        "S0": "vague",
        "d": f"uniform in the apparent diffusivity, up to {MAX_DIFFUSIVITY}",
        "directions": "uniform",
    }
    for compartment in variant.compartment_indices:
        ard_prior = f"ARD of weight {variant.ard_weight:g}: absent, or from {MIN_VOLUME_FRACTION}"
        descriptions[f"f{compartment}"] = ard_prior if compartment in variant.ard else "uniform"
    priors: dict[str, dict[str, Any]] = {
        name: {"type": description, "source": "the model"}
        for name, description in descriptions.items()
    }
    if estimate:
        for fibre in range(1, variant.fibres + 1):
            del priors[f"f{fibre}"]
        priors["fibres"] = _describe_fibre_prior(estimate) | {"ard_weight": variant.ard_weight}
        family = estimate.apparent_diffusivity
        priors["d"] = _describe_family(family) | {
            "type": f"log-quartic in the apparent diffusivity, up to {MAX_DIFFUSIVITY}",
            "source": "estimated from the data",
        }
    if variant.model > 1:
        cv_prior = (estimate or create_default_prior(gradients, variant)).diffusivity_cv
        is_estimated = estimate and has_multiple_shells(gradients)
        priors["d_std / d"] = _describe_family(cv_prior) | {
            "type": "a truncated Gaussian over (x + 0.1)",
            "source": "estimated from the data" if is_estimated else "the model",
        }
    if variant.model == 3:
        priors["R"] = {
            "type": "gaussian",
            "mean": variant.ratio[0],
            "sd": variant.ratio[1],
            "source": "`Rmean`, `Rstd`",
        }
    return priors
