"""The arguments of `run_fibres`."""

from dataclasses import dataclass

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import FilePath, ImageSource, describe
from bayesimg.workflows.mcmc_arguments import McmcArguments, describe_sweep_count, describe_thinning

# The arguments that are required without a subject's directory.
INPUT_NAMES = ("data", "mask", "bvals", "bvecs")
XFIBRES_DEFAULTS = {"nfibres": 1, "model": 1, "njumps": 5000, "sampleevery": 1}
BEDPOSTX_DEFAULTS = {"nfibres": 3, "model": 2, "njumps": 1250, "sampleevery": 25}
_DEFAULT_NOTES = {
    name: f" [default: {value}; {BEDPOSTX_DEFAULTS[name]} for a subject's directory]"
    for name, value in XFIBRES_DEFAULTS.items()
}


@dataclass(frozen=True, kw_only=True)
class FibresArguments(McmcArguments):
    """The diffusion series, its gradient table, and the model, under xfibres's names."""

    data: ImageSource | None = describe("The diffusion series.", None)
    mask: ImageSource | None = describe("Fit where it is above 0.", None)
    bvals: FilePath | None = describe("b-values, in s/mm².", None)
    bvecs: FilePath | None = describe("Gradient directions, as 3xN or Nx3.", None)
    subject_directory: FilePath | None = describe(
        "Holds the inputs that are not given, and selects bedpostx's defaults and outputs.", None
    )
    nfibres: int | None = describe(
        "Maximum number of fibres in a voxel, up to 3." + _DEFAULT_NOTES["nfibres"],
        None,
        minimum=1,
        maximum=3,
    )
    model: int | None = describe(
        "1 one diffusivity, 2 gamma-distributed ones, 3 zeppelins." + _DEFAULT_NOTES["model"],
        None,
        minimum=1,
        maximum=3,
    )
    fudge: float = describe("ARD weight; a higher one gives fewer fibres.", 1.0, metavar="W")
    noard: bool = describe("Apply ARD to no fibre.", False)
    allard: bool = describe("Apply ARD to the first fibre too.", False)
    f0: bool = describe("Add an unattenuated signal fraction.", False)
    ardf0: bool = describe("Add that fraction, with ARD.", False)
    rician: bool = describe("Model the noise as Rician.", False)
    Rmean: float = describe("Model 3: prior mean of radial over axial diffusivity.", 0.13)
    Rstd: float = describe("Model 3: prior SD of that ratio.", 0.03)
    gradnonlin: ImageSource | None = describe("Gradient deviations, as 9 volumes.", None)
    njumps: int | None = describe_sweep_count(None, _DEFAULT_NOTES["njumps"])
    sampleevery: int | None = describe_thinning(None, _DEFAULT_NOTES["sampleevery"])

    def __post_init__(self) -> None:
        if self.noard and self.allard:
            raise InputError("expected either `noard` or `allard`, found both")

    def get_value_or_default(self, name: str) -> int:
        """Return `nfibres`, `model`, `njumps` or `sampleevery`, or else its default."""
        defaults = BEDPOSTX_DEFAULTS if self.subject_directory else XFIBRES_DEFAULTS
        return getattr(self, name) or defaults[name]
