"""The arguments of `run_dim`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import ImageSource, SurfaceArguments, describe
from bayesimg.workflows.ica.arguments import OrderCriterion


@dataclass(frozen=True, kw_only=True)
class DimArguments(SurfaceArguments):
    """The run, its mask and the model order criterion."""

    data: ImageSource = describe("The 4D image.")
    mask: ImageSource | None = describe(
        "Voxels to analyse. [default: every voxel that varies]", None
    )
    dimest: OrderCriterion = describe("The criterion that selects the model order.", "lap")
