"""Confound tables, such as fMRIPrep's, and plain columns of numbers."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.tables import Table, format_truncated_list, read_table_or_matrix, split_comma_list
from bayesimg.logs import get_logger

log = get_logger(__name__)

# The column names of fMRIPrep 1.0 and 1.1, less any number, and those of later versions.
RENAMED_COLUMNS = {
    "X": "trans_x",
    "Y": "trans_y",
    "Z": "trans_z",
    "RotX": "rot_x",
    "RotY": "rot_y",
    "RotZ": "rot_z",
    "GlobalSignal": "global_signal",
    "WhiteMatter": "white_matter",
    "FramewiseDisplacement": "framewise_displacement",
    "stdDVARS": "std_dvars",
    "non-stdDVARS": "dvars",
    "vx-wisestdDVARS": "vx_wisestd_dvars",
    "aCompCor": "a_comp_cor_",
    "tCompCor": "t_comp_cor_",
    "AROMAAggrComp": "aroma_motion_",
    "NonSteadyStateOutlier": "non_steady_state_outlier",
}
DEFAULT_COLUMNS = ("trans_[xyz]", "rot_[xyz]", "non_steady_state_outlier*")
# fMRIPrep lists hundreds of alternatives, which no model should hold together.
ALTERNATIVE_COLUMNS = (
    *("trans_[xyz]_*", "rot_[xyz]_*", "global_signal*", "csf*", "white_matter*", "*dvars", "rmsd"),
    *("framewise_displacement", "?_comp_cor_*", "tcompcor", "edge_comp_*", "cosine*"),
    *("motion_outlier*", "aroma_motion_*"),
)
# A table with one of these is not a selection of regressors: the global signal holds the task's
# effect, and DVARS measures quality.
UNSELECTED_TABLE_COLUMNS = ("global_signal*", "*dvars")
# The columns that identify the whole table of fMRIPrep, and that of `realign`.
COMPLETE_TABLE_COLUMNS = (
    ("global_signal", "framewise_displacement", "a_comp_cor_00"),
    ("global_signal", "framewise_displacement", "dvars", "rmsd", "rot_z_derivative1_power2"),
)


def _normalise_name(name: str) -> str:
    return name.lower().replace(" ", "_")


def _convert_to_current_name(column_name: str) -> str:
    prefix = re.sub(r"\d+$", "", column_name)
    return RENAMED_COLUMNS.get(prefix, prefix) + column_name.removeprefix(prefix)


def _match_columns(column_names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """Return the columns that match a glob, by their own name or by fMRIPrep's current one."""
    return [
        name
        for name in column_names
        if any(
            fnmatchcase(_normalise_name(spelling), _normalise_name(pattern))
            for spelling in (name, _convert_to_current_name(name))
            for pattern in patterns
        )
    ]


def _select_default_columns(table: Table) -> list[str]:
    names = table.column_names
    if len(names) == 1 or not _match_columns(names, UNSELECTED_TABLE_COLUMNS):
        return names
    default_names = _match_columns(names, DEFAULT_COLUMNS)
    if not default_names:
        raise InputError(
            f"{table.label} has fMRIPrep's columns but no motion parameters: choose among "
            f"{format_truncated_list(names, 30)} with `confound_columns` ('*' for all)"
        )
    if any(all(_match_columns(names, [name]) for name in each) for each in COMPLETE_TABLE_COLUMNS):
        return default_names
    omitted_names = _match_columns(names, ALTERNATIVE_COLUMNS)
    log.warning(
        "%s: fMRIPrep's %s are not regressed out by default; choose with `confound_columns` "
        "('*' for all)",
        table.label,
        format_truncated_list(omitted_names),
    )
    return [name for name in names if name not in omitted_names]


def _select_columns(table: Table, globs: Sequence[str]) -> list[str]:
    patterns = split_comma_list(*globs)
    for pattern in patterns:
        # A run may have no outliers, and then has no such column.
        if not _match_columns(table.column_names, [pattern]) and "outlier" not in pattern.lower():
            raise InputError(
                f"{table.label}: no column matches {pattern}; it has "
                f"{format_truncated_list(table.column_names, 30)}"
            )
    return (
        _match_columns(table.column_names, patterns) if patterns else _select_default_columns(table)
    )


def read_confounds(
    path: str | Path, label: str, volume_count: int, globs: Sequence[str] = ()
) -> tuple[list[str], Floats]:
    """Read the columns that match comma-separated globs, as names and [volume, confound].

    The default is all columns, or of fMRIPrep's the six motion parameters and the non-steady-state
    volumes. A derivative has no first value, so leading n/a cells get the column's mean.
    """
    table = read_table_or_matrix(path, label)
    if len(table) != volume_count:
        raise InputError(
            f"{table.label} has {len(table)} rows, but the run has {volume_count} volumes"
        )
    columns = {}
    for name in _select_columns(table, globs):
        column = table.get_numbers(name, allow_missing=True)
        if np.isnan(column).all():
            log.warning("%s: the column %s has no value, and is omitted", table.label, name)
            continue
        first_row = int(np.argmax(np.isfinite(column)))
        if len(missing_rows := first_row + np.flatnonzero(np.isnan(column[first_row:]))):
            raise InputError(
                f"{table.label}, line {table.line_numbers[missing_rows[0]]}, column {name}: "
                "expected a number; only the first rows of a column may be n/a"
            )
        column[:first_row] = column[first_row:].mean()
        columns[name] = column
    log.info("%s: the confounds are %s", table.label, ", ".join(columns) or "none")
    return list(columns), np.column_stack([np.empty((volume_count, 0)), *columns.values()])
