"""Mixins with the arguments of every workflow that models an fMRI time series.

List them before `CommonArguments` among a class's bases. The readers in `io` use the same argument
names in their messages.
"""

from dataclasses import dataclass
from typing import Literal

from bayesimg.workflows.arguments import FilePath, describe

type Scale = Literal["percent", "none"]

SCALE_DESCRIPTION = (
    "percent scales each voxel of each run to a mean of 100; none keeps the data's units."
)


@dataclass(frozen=True, kw_only=True)
class TimingArguments:
    """The acquisition times of the volumes, for `io.timing.read_timing`."""

    tr: float | None = describe(
        "Repetition time. [default: from the sidecar, or else the header]", None, metavar="S"
    )
    slice_time_ref: float | None = describe(
        "Volume k is sampled at (k + F) TR. [default: from StartTime, the header's toffset or the "
        "mean of SliceTiming, or else 0]",
        None,
        metavar="F",
        minimum=0,
        maximum=1,
    )


@dataclass(frozen=True, kw_only=True)
class NuisanceArguments:
    """The drift model and the selection of confounds. The workflow declares `confounds`."""

    high_pass: float | None = describe(
        "High-pass cutoff: model drift with periods of at least this; 0 for none. [default: 128]",
        None,
        metavar="S",
        minimum=0,
    )
    confound_columns: tuple[str, ...] = describe(
        "Columns of `confounds`, as in 'trans_?,rot_?,a_comp_cor_0[0-5]'. [default: all, or for "
        "fMRIPrep's table the six motion parameters and the non-steady-state volumes]",
        (),
        metavar="GLOBS",
    )


@dataclass(frozen=True, kw_only=True)
class SingleRunArguments(TimingArguments, NuisanceArguments):
    """The timing, drift and confounds of one run."""

    confounds: FilePath | None = describe("A table of confound regressors.", None)


@dataclass(frozen=True, kw_only=True)
class MultiRunArguments(TimingArguments, NuisanceArguments):
    """The timing, drift and confounds of one or more runs."""

    confounds: tuple[FilePath, ...] = describe("A table of confound regressors for each run.", ())


@dataclass(frozen=True, kw_only=True)
class ConditionArguments:
    """How to read conditions from `events`, which the workflow declares."""

    condition_column: str | None = describe(
        "The column of `events` that names the conditions. [default: trial_type]",
        None,
        metavar="COLUMN",
    )
