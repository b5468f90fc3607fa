"""The arguments that shape cluster tables."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import FilePath, SurfaceArguments, describe


@dataclass(frozen=True, kw_only=True)
class ClusterTableArguments(SurfaceArguments):
    """The arguments of every workflow that lists clusters."""

    atlas: FilePath | None = describe(
        "Name the clusters by this label image; in MNI space, cerebra is the packaged atlas.",
        None,
        metavar="IMAGE",
    )
    atlas_volume: int | None = describe(
        "Which of the atlas's parcellations to use, from 1, if it has several.", None, minimum=1
    )
    usesqform: bool = describe(
        "Align the atlas by the headers, though they do not state a template's space.", False
    )
    min_extent: int = describe("List only clusters of at least this many voxels.", 1, minimum=1)
    peak_distance: float = describe(
        "List peaks that are more than this far apart.", 8.0, metavar="MM", minimum=0
    )
