"""The arguments of `run_group`."""

from dataclasses import dataclass
from typing import Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import (
    ClusterArguments,
    FilePath,
    ImageSource,
    describe,
)
from bayesimg.workflows.cluster_table_arguments import ClusterTableArguments

_FLAMEO_ARGUMENTS = (
    *("cope", "varcope", "dofvarcope", "designfile", "tcontrastsfile", "fcontrastsfile"),
    *("covsplitfile", "voxelwise_ev_numbers", "voxelwise_ev_filenames"),
)
_TABLE_ARGUMENTS = ("covariates", "variance_groups", "contrast", "ftest")


@dataclass(frozen=True, kw_only=True)
class GroupArguments(ClusterTableArguments, ClusterArguments):
    """A study, as flameo's inputs or as a table of subjects, and the inference to run."""

    cope: tuple[ImageSource, ...] = describe(
        "Effects: an image for each subject, or one with a volume per subject.", ()
    )
    varcope: tuple[ImageSource, ...] = describe("Their variances.", ())
    dofvarcope: tuple[ImageSource, ...] = describe("The variances' degrees of freedom.", ())
    voxelwise_ev_filenames: tuple[ImageSource, ...] = describe(
        "The values of voxelwise regressors, each with a volume per subject.", ()
    )
    voxelwise_ev_numbers: str | None = describe(
        "The design columns that they replace, from 1.", None, metavar="N,..."
    )
    mask: ImageSource | None = describe("Fit the voxels where it is above 0.", None)
    designfile: FilePath | None = describe("The design matrix, a row per subject.", None)
    tcontrastsfile: FilePath | None = describe("t contrasts.", None)
    fcontrastsfile: FilePath | None = describe("F tests.", None)
    covsplitfile: FilePath | None = describe("Variance groups. [default: one]", None)
    glm_directories: tuple[FilePath, ...] = describe(
        "Subjects' output directories of bayesimg-glm, in a common space.", (), metavar="DIRECTORY"
    )
    effect: str | None = describe(
        "The name or number of their contrast. [default: the only one]", None, metavar="NAME"
    )
    table: FilePath | None = describe(
        "Subjects' covariates and, without glm directories, their images.", None
    )
    covariates: str | None = describe(
        "The table's columns to use, or none. [default: all but identifiers]",
        None,
        metavar="NAME,...",
    )
    variance_groups: str | None = describe(
        "A column whose levels have separate variances.", None, metavar="NAME"
    )
    contrast: tuple[str, ...] = describe(
        "A t contrast of the table's levels and covariates; repeatable. [default: mean]",
        (),
        metavar="SUM",
    )
    ftest: tuple[str, ...] = describe(
        "An F test of such contrasts; repeatable.", (), metavar="SUM;..."
    )
    runmode: Literal["fe", "ols", "flame1", "flame12"] | None = describe(
        "flame12 is the exact posterior. [default: flame12, or ols without variances]", None
    )
    inferoutliers: bool = describe("Detect and downweight outlying subjects.", False)
    permutations: int | None = describe(
        "Also correct for family-wise error, with this many permutations or sign flips.",
        None,
        minimum=20,
        maximum=100_000,
    )
    cluster_z: float = describe(
        "The cluster-forming threshold.", 3.1, metavar="Z", minimum=1.5, maximum=30
    )
    tfce: bool = describe("Also correct by threshold-free cluster enhancement.", False)
    two_sided: bool = describe("Correct t contrasts in both directions.", False)
    blocks: FilePath | None = describe(
        "Blocks of dependent rows, flipped together: a file like `covsplitfile`, or a column of "
        "`table`.",
        None,
    )
    error_components: bool = describe(
        "Also write the file from which regional means get their SDs.", False
    )
    nopeoutput: bool = describe("Write no pe maps.", False)

    def __post_init__(self) -> None:
        is_named = self.table or self.glm_directories
        incompatible = _FLAMEO_ARGUMENTS if is_named else _TABLE_ARGUMENTS
        conflicts = ", ".join(f"`{name}`" for name in incompatible if getattr(self, name))
        if conflicts and self.table:
            raise InputError(f"`table` cannot be combined with {conflicts}")
        if conflicts and is_named:
            raise InputError(f"the directory {self.glm_directories[0]} excludes {conflicts}")
        if self.effect and not self.glm_directories:
            raise InputError("`effect` requires `glm_directories`")
        if conflicts:
            raise InputError(
                f"{conflicts} can only be used with `table`; with `designfile`, use "
                "`tcontrastsfile`, `fcontrastsfile` and `covsplitfile`"
            )
        for name in ("tfce", "two_sided", "blocks", "atlas"):
            if getattr(self, name) and not self.permutations:
                raise InputError(f"`{name}` requires `permutations`")
        if self.min_extent > 1 and not self.permutations:
            raise InputError("`min_extent` requires `permutations`")
        if not (is_named or self.cope):
            raise InputError("expected `cope`, `table` or `glm_directories`, found none")
        if (self.designfile or self.fcontrastsfile) and not self.tcontrastsfile:
            raise InputError("`designfile` and `fcontrastsfile` require `tcontrastsfile`")
