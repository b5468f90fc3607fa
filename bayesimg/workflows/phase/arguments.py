"""The arguments of `run_phase`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import ImageSource, NamedOutputArguments, OutputPath, describe


@dataclass(frozen=True, kw_only=True)
class PhaseArguments(NamedOutputArguments):
    """The options of prelude, and echo times."""

    phase: tuple[ImageSource, ...] = describe(
        "Wrapped phase, in radians or a scanner's range. Repeat it for further echoes."
    )
    abs: tuple[ImageSource, ...] = describe("The magnitude: one volume, or one for each.", ())
    mask: ImageSource | None = describe("Unwrap only these voxels.", None, metavar="MASK")
    thresh: float | None = describe("Unwrap only where `abs` is above this.", None, minimum=0)
    echo_time: tuple[float, ...] = describe(
        "Each volume's echo time, to unwrap across echoes. [default: from the sidecars]",
        (),
        metavar="MS",
    )
    slices: bool = describe("Unwrap each slice alone.", False)
    out: OutputPath | None = describe("The unwrapped phase, in radians.", None)
    savemask: OutputPath | None = describe("The voxels that were unwrapped.", None)
    rawphase: OutputPath | None = describe("The wrapped phase, in radians.", None)
