"""The arguments of `run_prf`."""

from dataclasses import dataclass
from typing import Literal

from bayesimg.workflows.arguments import ClusterArguments, ImageSource, SurfaceArguments, describe
from bayesimg.workflows.fmri_arguments import SCALE_DESCRIPTION, Scale, SingleRunArguments


@dataclass(frozen=True, kw_only=True)
class PrfArguments(SingleRunArguments, ClusterArguments, SurfaceArguments):
    """The run, its stimulus and the receptive field model."""

    data: ImageSource = describe(
        "A 4D image, or a table with a row for each volume and a column for each series.",
        metavar="IMAGE|TABLE",
    )
    apertures: ImageSource = describe(
        "The stimulus, with a frame for each volume: a NIfTI image (x, y, 1, time), or a .npy or "
        ".npz array (time, x, y).",
        metavar="MOVIE",
    )
    width: float = describe(
        "The apertures' extent along x, from edge to edge.",
        metavar="DEGREES",
        minimum=1e-6,
        maximum=1e6,
    )
    mask: ImageSource | None = describe("Fit where it is above 0. [default: all]", None)
    model: Literal["gaussian", "mexican-hat"] = describe("The receptive field's shape.", "gaussian")
    fit_hrf: bool = describe("Estimate the HRF in each voxel, not once for the run.", False)
    flip_x: bool = describe("x decreases with the apertures' index.", False)
    flip_y: bool = describe("y decreases with the apertures' index, as in a bitmap.", False)
    scale: Scale = describe(SCALE_DESCRIPTION, "none")
