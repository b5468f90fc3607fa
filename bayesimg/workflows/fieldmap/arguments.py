"""The arguments of `run_fieldmap` and `run_fieldmap_prepare`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import (
    FilePath,
    ImageSource,
    NamedOutputArguments,
    OutputPath,
    describe,
)


@dataclass(frozen=True, kw_only=True)
class FieldmapArguments(NamedOutputArguments):
    """The options of topup."""

    imain: tuple[ImageSource, ...] = describe(
        "Scans of one contrast with opposite phase encoding. Repeat it for separate files."
    )
    datain: FilePath | None = describe(
        "For each volume, its direction x y z and total readout time in s. [default: from the "
        "sidecars]",
        None,
    )
    no_motion: bool = describe("Assume that the head did not move between the scans.", False)
    nocheck: bool = describe("Do not check the directions and the contrast.", False)
    out: OutputPath | None = describe(
        "The prefix of _fieldcoef, _movpar.txt and _field_sd, the field's SD in Hz.", None
    )
    fout: OutputPath | None = describe("The field, in Hz.", None)
    iout: OutputPath | None = describe("The corrected scans.", None)
    dfout: OutputPath | None = describe("The prefix of each volume's relative warp field.", None)
    jacout: OutputPath | None = describe("The prefix of each volume's Jacobian.", None)
    rbmout: OutputPath | None = describe("The prefix of each volume's matrix to the first.", None)
    logout: OutputPath | None = describe("The command line and the summary.", None)


@dataclass(frozen=True, kw_only=True)
class FieldmapPrepareArguments(NamedOutputArguments):
    """The arguments of fsl_prepare_fieldmap, and a second phase image."""

    phase: ImageSource = describe("The phase difference, or the phase of the first echo.")
    magnitude: ImageSource = describe("The magnitude, preferably brain-extracted.")
    delta_te: float | None = describe(
        "The second echo time less the first, in ms. [default: from the sidecars]", None
    )
    phase2: ImageSource | None = describe("The phase of the second echo.", None)
    mask: ImageSource | None = describe(
        "The brain. [default: from the magnitude]", None, metavar="MASK"
    )
    nocheck: bool = describe("Do not check the phase's range or the echo times' unit.", False)
    out: OutputPath | None = describe("The field in rad/s. Its SD gets the suffix _sd.", None)
