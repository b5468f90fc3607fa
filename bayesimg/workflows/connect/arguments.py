"""The arguments of `run_connect`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import CommonArguments, ImageSource, ResultSource, describe


@dataclass(frozen=True, kw_only=True)
class ConnectArguments(CommonArguments):
    """The fibre samples, the two regions and the sampler's sizes."""

    fibres: ResultSource = describe("Fibre samples, from the `fibres` analysis or bedpostx.")
    from_: ImageSource = describe("The region at one end.", metavar="MASK")
    to: ImageSource = describe("The region at the other end.", metavar="MASK")
    mask: ImageSource | None = describe(
        "Where the pathway may go. [default: nodif_brain_mask, or all voxels with samples]", None
    )
    controls: int = describe("Control points of the spline; a winding tract needs more.", 8)
    runs: int = describe("Independent runs, whose spread gives the Monte Carlo error.", 6)
    particles: int = describe("Splines in each run, for the pathway and for each null model.", 512)
    moves: int = describe("Metropolis moves at each temperature.", 100)
