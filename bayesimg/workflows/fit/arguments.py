"""The arguments of `run_fit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import FilePath, ImageSource, describe
from bayesimg.workflows.mcmc_arguments import McmcArguments, describe_sweep_count, describe_thinning

MODEL_NAMES = ("aslrest", "dualecho", "exp", "linear", "poly")
MethodName = Literal["vb", "spatialvb", "laplace", "grid", "importance", "mcmc"]


def normalise_option_name(name: str) -> str:
    """Return the key of a model option: letter case is ignored, and a hyphen is an underscore."""
    return name.lower().replace("-", "_")


@dataclass(frozen=True, kw_only=True)
class FitArguments(McmcArguments):
    """The series, the model with its priors, and the inference method."""

    data: ImageSource = describe("The series to fit.")
    mask: ImageSource | None = describe("Fit where it is above 0. [default: all voxels]", None)
    model: str | None = describe(f"One of {', '.join(MODEL_NAMES)}.", None, metavar="NAME")
    loadmodels: FilePath | None = describe(
        "A user-defined model, whose name is the file's stem.", None, metavar="FILE.py"
    )
    model_options: Mapping[str, Any] | None = describe(
        "The model's inputs and priors, by fabber's option names.", None
    )
    method: MethodName | None = describe("The inference method. [default: vb]", None)
    noise: Literal["white", "ar", "ar1", "rician"] | None = describe(
        "The noise model. [default: selected from the residuals; for dualecho, ar]", None
    )
    prior_noise_stddev: float | None = describe(
        "Prior noise SD, for series too short to estimate it.", None, metavar="SD"
    )
    param_spatial_priors: str | None = describe(
        "One of N, M, A or I for each parameter; + repeats the last.", None, metavar="LETTERS"
    )
    spatial_dims: int = describe(
        "Axes that spatial priors couple; 2 keeps slices independent.", 3, minimum=1, maximum=3
    )
    max_iterations: int | None = describe(
        "Iteration limit; fits stop when they converge.", None, minimum=1, maximum=10**6
    )
    points: int | None = describe(
        "Initial number of grid points per axis, or of importance samples.", None
    )
    continue_from_mvn: ImageSource | None = describe("Initialise from an earlier finalMVN.", None)
    continue_from_params: FilePath | None = describe(
        "Its parameter names. [default: paramnames.txt beside it]", None
    )
    save_model_fit: bool = describe("Also write modelfit.", False)
    save_residuals: bool = describe("Also write residuals.", False)
    save_var: bool = describe("Also write var_NAME.", False)
    error_components: bool = describe(
        "Also write the file from which regional means get their SDs.", False
    )
    quantile: tuple[float, ...] = describe(
        "Also write this posterior quantile, in quantiles_NAME. Repeatable.", (), metavar="P"
    )
    save_draws: bool = describe("Also write draws_NAME, a volume for each posterior draw.", False)
    njumps: int = describe_sweep_count(2500)
    sampleevery: int = describe_thinning(5)

    def __post_init__(self) -> None:
        for level in self.quantile:
            if not 0 < level < 1:
                raise InputError(
                    f"`quantile`: expected a probability within (0, 1), found {level:g}"
                )
        if self.continue_from_params and self.continue_from_mvn is None:
            raise InputError("`continue_from_params` needs `continue_from_mvn`")
