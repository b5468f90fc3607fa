"""The arguments of `run_regions`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import (
    CommonArguments,
    FilePath,
    ImageSource,
    ResultSource,
    describe,
)

type RegionsInput = ImageSource | ResultSource


@dataclass(frozen=True, kw_only=True)
class RegionsArguments(CommonArguments):
    """The maps, the atlas, and the transforms between them."""

    inputs: tuple[RegionsInput, ...] = describe(
        "Output directories, maps or 4D series; or earlier tables of regions, to be joined."
    )
    atlas: ImageSource = describe("A label image, or the packaged atlas.", "cerebra")
    atlas_volume: int | None = describe(
        "Which of the atlas's parcellations to use, from 1, if it has several.", None, minimum=1
    )
    label_names: FilePath | None = describe(
        "A table with the columns index and name. [default: the .tsv file beside the atlas]", None
    )
    transform: tuple[ImageSource, ...] = describe(
        "A FLIRT matrix or a warp field from the input towards the atlas. Repeat it for a chain, "
        "in order. {subject} stands for each input's participant.",
        (),
        metavar="FILE",
    )
    usesqform: bool = describe("Align the input and the atlas by their headers.", False)
    mask: ImageSource | None = describe(
        "Use only the voxels above 0, on the input's grid. It may contain {subject}.", None
    )
    map: tuple[str, ...] = describe(
        "Tabulate only this map of a directory, such as cope1. Repeatable.", (), metavar="NAME"
    )
    subject: tuple[str, ...] = describe(
        "The participant of each input, in order. [default: sub-LABEL in its path, or else its "
        "directory's name]",
        (),
        metavar="LABEL",
    )
    tr: float | None = describe(
        "A series's repetition time in seconds. [default: the sidecar's, or the header's]", None
    )
