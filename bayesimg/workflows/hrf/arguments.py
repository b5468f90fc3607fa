"""The arguments of `run_hrf`."""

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


@dataclass(frozen=True, kw_only=True)
class HrfArguments(ConditionArguments, MultiRunArguments, SurfaceArguments):
    """The runs, their events and the response model."""

    data: tuple[ImageSource, ...] = describe("A 4D image for each run.")
    events: tuple[FilePath, ...] = describe("A BIDS events.tsv for each run.")
    mask: ImageSource | None = describe("Fit where it is above 0. [default: all]", None)
    model: Literal["parametric", "constrained", "smooth", "balloon"] = describe(
        "The response model.", "constrained"
    )
    parcels: ImageSource | None = describe(
        "Labels above 0 within which the prior's scale is pooled. [default: per voxel]", None
    )
    merge: bool = describe("Merge all events into one condition, named all.", False)
    scale: Scale = describe(SCALE_DESCRIPTION, "none")

    def __post_init__(self) -> None:
        for name, paths in (("events", self.events), ("confounds", self.confounds)):
            if paths and len(paths) != len(self.data):
                raise InputError(
                    f"`{name}`: expected a file for each of the {len(self.data)} run(s), found "
                    f"{len(paths)}"
                )
