"""The arguments of `run_bids`."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from bayesimg.errors import InputError
from bayesimg.workflows.arguments import CommonArguments, FilePath, describe

type Ignorable = Literal["t2w", "flair", "bold", "events", "asl", "dwi", "fieldmaps", "slicetiming"]

TEMPLATE_SPACE = "MNI152NLin2009aSym"


@dataclass(frozen=True, kw_only=True)
class BidsArguments(CommonArguments):
    """A study, the part of it to process, its models, and where to run."""

    bids_directory: FilePath = describe("The raw study, which is only read.")
    output_directory: FilePath = describe("Receives the derivatives.")
    level: Literal["participant", "group"] = describe(
        "group first brings the participant level up to date.", "participant"
    )
    participant_label: tuple[str, ...] = describe("Only these subjects.", (), metavar="LABEL")
    session_label: tuple[str, ...] = describe("Only these sessions.", (), metavar="LABEL")
    task: tuple[str, ...] = describe("Only these tasks' BOLD runs.", (), metavar="LABEL")
    ignore: tuple[Ignorable, ...] = describe("Omit these data or corrections.", ())
    skip_invalid: bool = describe(
        "Process the other subjects if some have invalid metadata.", False
    )
    resolution: float = describe(
        "The voxel size in standard space.", 2.0, metavar="MM", minimum=1, maximum=8
    )
    fibres: bool = describe("Also sample crossing fibres.", False)
    connectome: bool = describe("Also sample fibres, and track between the atlas's regions.", False)
    derivatives: FilePath | None = describe(
        "Start from fMRIPrep's BOLD series, and process nothing else.", None, metavar="DIRECTORY"
    )
    space: str | None = describe(
        "Their space, as MNI152NLin6Asym_res-2 or fsLR. [default: the only MNI volume]",
        None,
        metavar="NAME",
    )
    surface_left: FilePath | None = describe("For CIFTI series, the left midthickness mesh.", None)
    surface_right: FilePath | None = describe("The right one.", None)
    model: FilePath | None = describe("A BIDS Stats Models file, for the BOLD runs.", None)
    contrast: tuple[str, ...] = describe(
        "Or a first-level contrast, as 'face - house'. [default: each condition]",
        (),
        metavar="[TITLE=]SUM",
    )
    confound_columns: tuple[str, ...] = describe(
        "The confounds besides non-steady-state volumes, as 'trans_?,rot_?,csf'. [default: motion]",
        (),
        metavar="GLOBS",
    )
    fwhm: float = describe("The GLM's smoothing.", 5.0, metavar="MM", minimum=0, maximum=100)
    covariates: str | None = describe(
        "Columns of participants.tsv, for the group model.", None, metavar="NAME,..."
    )
    group_contrast: tuple[str, ...] = describe(
        "A contrast of their levels and slopes, as 'patients - controls'. [default: mean]",
        (),
        metavar="[TITLE=]SUM",
    )
    permutations: int = describe(
        "For family-wise error at the group level.", 5000, minimum=20, maximum=100_000
    )
    dry_run: bool = describe("Check the metadata and print the plan, but write nothing.", False)
    scheduler: str | None = describe(
        "Run subjects on this Dask cluster, which shares the disk.", None, metavar="tcp://HOST:PORT"
    )
    shard: str | None = describe(
        "Process every Nth subject from the Kth, in an array job.", None, metavar="K/N"
    )
    jobs: int | None = describe(
        "Cores, divided among subjects. [default: those that the process may use]",
        None,
        minimum=1,
        maximum=4096,
    )
    strict: bool = describe("Fail a subject on any warning.", False)
    overwrite: bool = describe("Recompute cached steps.", False)

    def __post_init__(self) -> None:
        conflicts = {
            "`model` excludes `contrast` and `confound_columns`": self.model
            and (self.contrast or self.confound_columns),
            "`space`, `surface_left` and `surface_right` need `derivatives`": not self.derivatives
            and (self.space or self.surface_left or self.surface_right),
            "`derivatives` excludes `fibres` and `connectome`": self.derivatives
            and (self.fibres or self.connectome),
            "`shard` is for the participant level": self.shard and self.level == "group",
        }
        for message, has_conflict in conflicts.items():
            if has_conflict:
                raise InputError(message)
        self.parse_shard()

    def parse_shard(self) -> slice:
        """Return the slice of the subjects that `shard` selects."""
        match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", self.shard or "1/1")
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise InputError(f"`shard`: expected K/N with K from 1 to N, found {self.shard}")
        return slice(int(match[1]) - 1, None, int(match[2]))

    @property
    def preprocessing_options(self) -> dict[str, Any]:
        """The options that change a subject's images, which both levels must share."""
        return {
            "resolution": self.resolution,
            "fwhm": self.fwhm,
            "confound_columns": ",".join(self.confound_columns),
            "seed": self.seed,
            "ignore": sorted({"t2w", "flair", "fieldmaps", "slicetiming"} & {*self.ignore}),
            "derivatives": "given" if self.derivatives else None,
        }
