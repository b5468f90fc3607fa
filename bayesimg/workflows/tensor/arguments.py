"""The arguments of `run_tensor`."""

from dataclasses import dataclass

from bayesimg.workflows.arguments import (
    FilePath,
    ImageSource,
    NamedOutputArguments,
    OutputPath,
    describe,
)


@dataclass(frozen=True, kw_only=True)
class TensorArguments(NamedOutputArguments):
    """The options of dtifit."""

    data: ImageSource = describe("The diffusion series.")
    mask: ImageSource = describe("Fit where it is above 0.")
    bvals: FilePath = describe("b-values, in s/mm².")
    bvecs: FilePath = describe("Gradient directions, as 3xN or Nx3.")
    out: OutputPath | None = describe("The prefix of the outputs: OUT_FA and so on.", None)
    save_tensor: bool = describe("Also write the tensor's six entries.", False)
    sse: bool = describe("Also write the sum of squared residuals of the log signal.", False)
    error_components: bool = describe(
        "Also write the file from which regional means of FA and MD get their SDs.", False
    )
    gradnonlin: ImageSource | None = describe("Gradient deviations, as 9 volumes.", None)
