"""The arguments of `run_unwarp` and `run_unwarp_apply`."""

from dataclasses import dataclass
from typing import Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import (
    FilePath,
    ImageSource,
    NamedOutputArguments,
    OutputPath,
    ResultSource,
    describe,
)


@dataclass(frozen=True, kw_only=True)
class UnwarpArguments(NamedOutputArguments):
    """The options of fugue, and a check of the sign."""

    in_: ImageSource | None = describe("The image or series.", None)
    loadfmap: ImageSource | None = describe("The field, in rad/s or its sidecar's Units.", None)
    loadshift: ImageSource | None = describe("Or the shifts, in voxels.", None)
    phasemap: ImageSource | None = describe("Or two volumes of unwrapped phase.", None)
    asym: float | None = describe("The time between those two volumes, in s.", None)
    dwell: float | None = describe(
        "The effective echo spacing, in s. [default: from the sidecar]", None
    )
    dwelltoasym: float | None = describe(
        "`dwell` over `asym`, in place of either.", None, minimum=1e-9
    )
    unwarpdir: Literal["x", "y", "z", "x-", "y-", "z-"] | None = describe(
        "The phase-encoding direction. [default: from the sidecar]", None
    )
    mask: ImageSource | None = describe(
        "Where the field is valid. [default: where it is not 0]", None, metavar="MASK"
    )
    usesqform: bool = describe("Resample a field from another grid, by the headers.", False)
    opposite: ImageSource | None = describe(
        "A scan with the opposite direction and equal timing, to check the sign against.", None
    )
    icorr: bool = describe("Also correct the intensity.", False)
    icorronly: bool = describe("Correct only the intensity.", False)
    despike: bool = describe("Replace spikes in the field by the local median.", False)
    despikethreshold: float = describe("A spike, in local interquartile ranges.", 3.0, minimum=0)
    median: bool = describe("Apply a 3x3x3 median filter to the field.", False)
    smooth2: float = describe(
        "Smooth the field in each slice, by this SD in mm.", 0.0, minimum=0, maximum=1000
    )
    smooth3: float = describe("Smooth the field, by this SD in mm.", 0.0, minimum=0, maximum=1000)
    unwarp: OutputPath | None = describe("The corrected image.", None)
    warp: OutputPath | None = describe("The image with the distortion applied.", None)
    savefmap: OutputPath | None = describe("The field, in rad/s.", None)
    saveshift: OutputPath | None = describe(
        "The shifts, in voxels, less the direction's sign.", None
    )
    unmaskfmap: bool = describe("Keep the saved field's extension beyond the mask.", False)
    unmaskshift: bool = describe("Keep the saved shifts' extension beyond the mask.", False)

    def __post_init__(self) -> None:
        count = sum(source is not None for source in (self.loadfmap, self.loadshift, self.phasemap))
        if count != 1:
            raise InputError(
                f"expected one of `loadfmap`, `loadshift` and `phasemap`, found {count}"
            )
        if self.usesqform and (self.in_ is None or self.loadshift is not None):
            raise InputError("`usesqform` needs `in_`, and excludes `loadshift`")
        if self.in_ is None and (self.unwarp or self.warp or self.opposite is not None):
            raise InputError("`unwarp`, `warp` and `opposite` need `in_`")


@dataclass(frozen=True, kw_only=True)
class UnwarpApplyArguments(NamedOutputArguments):
    """The options of applytopup."""

    imain: tuple[ImageSource, ...] = describe("The series, with equal numbers of volumes.")
    topup: ResultSource = describe(
        "The prefix of the field's _fieldcoef and _movpar.txt, or their output directory.",
        metavar="PREFIX",
    )
    datain: FilePath | None = describe(
        "The directions and readout times. [default: from the sidecars]", None
    )
    inindex: tuple[int, ...] = describe(
        "Each series's row of the table and of the motion, from 1. [default: 1,2,... if there is a "
        "row for each]",
        (),
        minimum=1,
    )
    method: Literal["lsr", "jac"] = describe(
        "Least-squares restoration of opposite pairs, or Jacobian modulation and averaging.", "lsr"
    )
    interp: Literal["spline", "trilinear"] = describe("The interpolation of jac.", "spline")
    datatype: Literal["char", "short", "int", "float", "double"] = describe(
        "The output's type.", "float"
    )
    nocheck: bool = describe("Do not check the sign against an opposite pair.", False)
    out: OutputPath | None = describe("The corrected series.", None)
