"""The arguments of `run_glm`."""

from dataclasses import dataclass
from typing import Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import FilePath, ImageSource, SurfaceArguments, describe
from bayesimg.workflows.fmri_arguments import (
    SCALE_DESCRIPTION,
    ConditionArguments,
    MultiRunArguments,
    Scale,
)

type BasisName = Literal[
    "canonical", "derivative", "dispersion", "gamma", "fourier", "fir", "constrained"
]
type PriorName = Literal["flat", "shrinkage", "spatial", "laplacian", "adaptive"]

_DEFAULT_CONSTRAINED_ORDER = 3


@dataclass(frozen=True, kw_only=True)
class GlmArguments(ConditionArguments, MultiRunArguments, SurfaceArguments):
    """The runs, their design and contrasts, the prior and the noise model."""

    data: tuple[ImageSource, ...] = describe("A 4D image for each run.")
    mask: ImageSource | None = describe(
        "Fit where it is above 0. [default: everywhere; under any `prior` but flat, the head]", None
    )
    thr: float | None = describe("Fit where the mean is above this threshold.", None)
    fwhm: float = describe(
        "Smooth within the mask, by a Gaussian of this full width at half maximum.",
        0.0,
        metavar="MM",
        minimum=0,
        maximum=100,
    )
    design: tuple[FilePath, ...] = describe(
        "Each run's design matrix: design.mat, or a table with named columns.", ()
    )
    events: tuple[FilePath, ...] = describe("Or each run's BIDS events.tsv, to build it from.", ())
    scale: Scale | None = describe(
        f"{SCALE_DESCRIPTION} [default: percent with `events`, or else none]", None
    )
    modulator: tuple[str, ...] = describe(
        "Add the parametric modulation CONDITION_x_COLUMN, by this column of `events`.",
        (),
        metavar="COLUMN",
    )
    basis: BasisName | None = describe(
        "The HRF basis; dispersion adds both derivatives. [default: canonical]", None
    )
    basis_order: int | None = describe(
        "Gamma or constrained functions (3), Fourier pairs (4), or FIR bins (of one TR).",
        None,
        minimum=1,
        maximum=200,
    )
    basis_window: float | None = describe(
        "The duration of the gamma, fourier and fir bases. [default: 32]",
        None,
        metavar="S",
        minimum=1,
        maximum=200,
    )
    stack: bool = describe(
        "The volumes are subjects' contrast images; the default design is their mean.", False
    )
    con: FilePath | None = describe("t contrasts: design.con.", None)
    fcon: FilePath | None = describe("F tests: design.fts.", None)
    contrast: tuple[str, ...] = describe(
        "Or a t contrast by name, as 'face - house'. [default: each regressor]",
        (),
        metavar="[TITLE=]SUM",
    )
    f_contrast: tuple[str, ...] = describe("An F test by name.", (), metavar="SUM;SUM...")
    prior: PriorName | None = describe(
        "On the effects: spatial penalises curvature, laplacian gradients, and adaptive gradients "
        "away from edges. All but flat give log_evidence. [default: flat]",
        None,
    )
    prior_sd: float | None = describe(
        "Fix the shrinkage prior's SD, in the effects' units (see `scale`). [default: estimated]",
        None,
    )
    ar_order: int | None = describe(
        "The order of the AR model for prewhitening. [default: selected from the data]",
        None,
        metavar="P",
        minimum=0,
        maximum=20,
    )
    noest: bool = describe("Assume white noise, as `ar_order=0` does.", False)
    residuals: bool | None = describe("Output res4d. [default: with `design`]", None)

    def __post_init__(self) -> None:
        has_window = self.basis in ("gamma", "fourier", "fir")
        is_temporal = self.events or self.high_pass or self.ar_order or len(self.data) > 1
        conflicts = {
            "expected `design` or `events`, found neither": not (
                self.design or self.events or self.stack
            ),
            "pass either `design` or `events`, not both": self.design and self.events,
            "`basis`, `modulator` and `slice_time_ref` need `events`": not self.events
            and (self.basis or self.modulator or self.slice_time_ref is not None),
            "`condition_column` needs `events`": self.condition_column and not self.events,
            "`stack` has no baseline for `scale=percent`": self.stack and self.scale == "percent",
            "`basis_order` and `basis_window` need `basis=gamma`, fourier or fir": not has_window
            and (self.basis_window or (self.basis_order and self.basis != "constrained")),
            "`confound_columns` needs `confounds`": self.confound_columns and not self.confounds,
            "`fcon` needs `con`": self.fcon and not self.con,
            "pass either `con`, or `contrast` and `f_contrast`": self.con
            and (self.contrast or self.f_contrast),
            "pass either `noest` or `ar_order`, not both": self.noest and self.ar_order,
            "`stack` takes one image, and no `events`, `high_pass` or `ar_order`": self.stack
            and is_temporal,
        }
        for message, has_conflict in conflicts.items():
            if has_conflict:
                raise InputError(message)
        for name in ("design", "events", "confounds"):
            if len(paths := getattr(self, name)) not in (0, len(self.data)):
                raise InputError(
                    f"expected `{name}` once for each of the {len(self.data)} run(s) of `data`, "
                    f"found it {len(paths)} time(s)"
                )

    @property
    def constrained_order(self) -> int | None:
        """The number of functions in the constrained basis, or None for another basis."""
        is_constrained = self.basis == "constrained"
        return self.basis_order or _DEFAULT_CONSTRAINED_ORDER if is_constrained else None

    @property
    def is_percent(self) -> bool:
        """Whether the runs are scaled to percent signal change."""
        return self.scale == "percent" if self.scale else bool(self.events)
