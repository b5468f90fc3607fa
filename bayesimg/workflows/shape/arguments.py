"""The arguments of `run_shape_train`, `run_shape_fit` and `run_shape_group`."""

from dataclasses import dataclass
from pathlib import Path

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import (
    CommonArguments,
    FilePath,
    ImageSource,
    ResultSource,
    describe,
)

_LABEL_TEXT = "The label values of the structure. [default: all but 0]"


@dataclass(frozen=True, kw_only=True)
class ShapeTrainArguments(CommonArguments):
    """The training images and their labels."""

    images: tuple[ImageSource, ...] = describe("A directory of images, or a list of images.")
    labels: tuple[ImageSource, ...] = describe(
        "A directory of label images with the same names, or a list in the same order."
    )
    label: tuple[str, ...] = describe(_LABEL_TEXT, (), metavar="N,N,...")
    model_name: str = describe("The stem of the .npz file and prefix of other outputs.", "model")

    def __post_init__(self) -> None:
        if Path(name := f"{self.model_name}.npz").name != name:
            raise InputError(
                f"`model_name`: expected a name without path separators, found {self.model_name}"
            )


@dataclass(frozen=True, kw_only=True)
class ShapeFitArguments(CommonArguments):
    """A trained model, and the image to segment."""

    model: ResultSource = describe("The model's .npz file, or the result of training.")
    image: ImageSource = describe("The image to segment.")
    init: FilePath | None = describe(
        "FLIRT matrix from the image to the mean training image. [default: align the centres]",
        None,
        metavar="MATRIX",
    )


@dataclass(frozen=True, kw_only=True)
class ShapeGroupArguments(CommonArguments):
    """The subjects' shapes and covariates, and the contrasts to test."""

    table: FilePath = describe("The subjects' names and covariates.")
    fits: tuple[ResultSource, ...] = describe(
        "A directory of fits named by subject, or a list with a fit for each row of `table`.", ()
    )
    labels: tuple[ImageSource, ...] = describe("Or label images, in either of those forms.", ())
    label: tuple[str, ...] = describe(_LABEL_TEXT, (), metavar="N,N,...")
    covariates: str | None = describe(
        "The columns to use. [default: all but identifiers]", None, metavar="A,B,..."
    )
    contrast: tuple[str, ...] = describe(
        "Such as 'patient - control' or 'age'; may be repeated.", (), metavar="SUM"
    )
    at: tuple[str, ...] = describe(
        "Write the mean shape at these covariate values; may be repeated.",
        (),
        metavar="NAME=VALUE,...",
    )

    def __post_init__(self) -> None:
        if bool(self.fits) == bool(self.labels) or (self.label and self.fits):
            raise InputError(
                "expected either `fits` or `labels`; `label` is valid only with `labels`"
            )
