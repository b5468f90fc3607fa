"""The arguments of `run_segment`."""

import os
from dataclasses import dataclass

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import CommonArguments, FilePath, ImageSource, describe


@dataclass(frozen=True, kw_only=True)
class SegmentArguments(CommonArguments):
    """The options of fast."""

    images: tuple[ImageSource, ...] = describe("The channels, of a head or brain, on one grid.")
    prefix: str | None = describe("Starts the name of each output, before an underscore.", None)
    class_: int = describe("Number of classes.", 3, minimum=2, maximum=16)
    type: int | None = describe(
        "Contrast: 1 T1, 2 T2, 3 PD. [default: inferred from anatomy]", None, minimum=1, maximum=3
    )
    nobias: bool = describe("Do not estimate a bias field.", False)
    lowpass: float = describe(
        "Smoothness of the bias field, in mm.", 20.0, metavar="MM", minimum=1, maximum=1000
    )
    hyper: float = describe("MRF weight, for labels and fractions.", 0.1, minimum=0, maximum=10)
    prior_maps: tuple[ImageSource, ...] = describe(
        "Initialise from these maps, one for each class.", ()
    )
    prior_matrix: FilePath | None = describe(
        "Initialise from the prior maps, or else the template's, moved onto the images by this "
        "FLIRT matrix.",
        None,
    )
    prior: bool = describe(
        "Use priors in every iteration: by default the template's, registered to the brain.", False
    )
    manualseg: FilePath | None = describe("Initialise from these class means.", None)
    exclude: ImageSource | None = describe(
        "Exclude these voxels, such as lesions.", None, metavar="MASK"
    )
    outliers: bool = describe("Add a class for voxels that no tissue explains.", False)
    whole_head: bool = describe(
        "Classify every voxel of a head, without extracting the brain.", False
    )
    segments: bool = describe("Output a mask of each class.", False)
    probabilities: bool = describe("Output each class's probability.", False)
    bias: bool = describe("Output the bias field.", False)
    restore: bool = describe("Output the bias-corrected image.", False)
    nopve: bool = describe("Do not output partial-volume fractions.", False)

    def __post_init__(self) -> None:
        if self.prefix and os.sep in self.prefix:
            raise InputError(f"`prefix`: expected a name without a directory, found {self.prefix}")
        if self.has_template_priors and (self.class_ != 3 or self.whole_head):
            actual = "`whole_head`" if self.whole_head else f"`class_` {self.class_}"
            raise InputError(
                f"the template's priors are for the 3 tissues of a brain, found {actual}: pass "
                "`prior_maps`, one for each class"
            )

    @property
    def has_template_priors(self) -> bool:
        """Whether priors are requested without maps."""
        return (self.prior or self.prior_matrix is not None) and not self.prior_maps

    @property
    def file_prefix(self) -> str:
        """`prefix` with its underscore, or "" without one."""
        return f"{self.prefix}_" if self.prefix else ""
