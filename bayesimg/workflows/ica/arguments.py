"""The arguments of `run_ica`, which are melodic's long options in lower case."""

from dataclasses import dataclass
from typing import Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import FilePath, ImageSource, SurfaceArguments, describe

type OrderCriterion = Literal["lap", "bic", "aic", "mdl", "mean", "median"]

OUTPUT_GROUPS = ("stats", "orig", "unmix", "white", "pca")


@dataclass(frozen=True, kw_only=True)
class IcaArguments(SurfaceArguments):
    """The runs, the mask, the model order, the optimiser and the optional outputs."""

    data: tuple[ImageSource, ...] = describe(
        "A run, comma-separated runs, or a text file that lists runs. Repeatable.",
        (),
        metavar="IMAGES",
    )
    mask: ImageSource | None = describe(
        "Voxels to analyse. [default: the brain in the mean image]", None
    )
    nomask: bool = describe("Analyse every voxel that varies.", False)
    nobet: bool = describe("Mask by a threshold on the mean image.", False)
    bgthreshold: float | None = describe(
        "The threshold of `nobet` in the mean image's range: a fraction, or from 1 a percentage. "
        "[default: 1]",
        None,
        minimum=0,
    )
    remendslices: bool = describe("Exclude the first and last slice.", False)
    dummy: int = describe("Dummy volumes to discard at the start of each run.", 0, minimum=0)
    dim: int = describe("The number of components; 0 estimates it, and -N estimates up to N.", 0)
    dimest: OrderCriterion = describe("The criterion for estimating the model order.", "lap")
    vn: bool = describe("Turn OFF the voxelwise variance normalisation.", False)
    nl: Literal["both", "pow3", "pow4", "tanh", "gauss"] = describe(
        "The nonlinearity that measures non-Gaussianity; both is pow3 and tanh.", "both"
    )
    epsilon: float = describe(
        "Convergence tolerance on 1 - the cosine of each map's rotation.", 5e-5, minimum=1e-9
    )
    maxit: int = describe("Maximum iterations; the command then exits with 3.", 2000, minimum=1)
    init_ica: ImageSource | None = describe(
        "Initial maps, or a text matrix of initial time courses.", None, metavar="FILE"
    )
    stability: int = describe(
        "Random restarts that measure each component's stability.", 0, minimum=0, maximum=1000
    )
    migpn: int | None = describe(
        "Components retained by the incremental group PCA (MIGP). [default: a run's volumes]",
        None,
        minimum=10,
        maximum=10_000,
    )
    disablemigp: bool = describe("Use exact group PCA; memory grows with the runs.", False)
    mmthresh: tuple[float, ...] = describe(
        "Thresholds on the probability that a voxel is not null.", (0.5,), minimum=0, maximum=1
    )
    no_mm: bool = describe("Fit no mixture models.", False)
    ics: ImageSource | None = describe("Only fit mixture models, to these maps.", None)
    mix: FilePath | None = describe("The time courses of `ics`.", None)
    dr: bool = describe("Estimate each run's own time courses and maps by dual regression.", False)
    design: FilePath | None = describe("Regressors to fit jointly with the components.", None)
    con: FilePath | None = describe(
        "The contrasts of `design`. [default: one for each regressor]", None
    )
    task_correlation: float = describe(
        "A component that correlates more with `design` is a response, not an artefact.",
        0.6,
        metavar="R",
        minimum=0,
        maximum=1,
    )
    tr: float | None = describe(
        "Repetition time, for the report's axes. [default: from the sidecar or the header]",
        None,
        metavar="SECONDS",
        minimum=0,
    )
    ostats: bool = describe("Also write each component's thresholded map and mixture model.", False)
    oorig: bool = describe("Also write the maps before their conversion to z.", False)
    ounmix: bool = describe("Also write the unmixing matrix.", False)
    owhite: bool = describe("Also write the whitening matrices.", False)
    opca: bool = describe("Also write the principal components and the whitening matrices.", False)
    oall: bool = describe("Write all five groups of optional outputs.", False)

    def __post_init__(self) -> None:
        has_maps, threshold = self.ics is not None, self.bgthreshold or 0
        for is_invalid, message in (
            (not (self.data or has_maps), "expected an input image as `data`"),
            (self.mask is not None and self.nomask, "pass either `mask` or `nomask`, not both"),
            (self.mix and not has_maps, "`mix` requires the spatial maps, `ics`"),
            (self.dr and not self.data, "`dr` needs the runs, `data`"),
            (self.dr and self.design, "pass either `dr` or `design`, not both"),
            (self.con and not self.design, "`con` needs `design`"),
            (has_maps and self.no_mm, "`ics` only fits mixture models, which `no_mm` disables"),
            (has_maps and self.design, "pass either `ics` or `design`, not both"),
            (self.migpn and self.disablemigp, "pass either `migpn` or `disablemigp`, not both"),
            (threshold >= 100, f"`bgthreshold`: expected less than 100, found {threshold:g}"),
            (self.epsilon >= 1, f"`epsilon`: expected less than 1, found {self.epsilon:g}"),
        ):
            if is_invalid:
                raise InputError(message)

    @property
    def output_groups(self) -> set[str]:
        """The members of `OUTPUT_GROUPS` to write."""
        implied = {"white": self.opca, "stats": self.ics is not None}
        return {
            group
            for group in OUTPUT_GROUPS
            if self.oall or getattr(self, f"o{group}") or implied.get(group)
        }
