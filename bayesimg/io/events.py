"""BIDS events files."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.event_times import (
    check_durations,
    check_event_overlap,
    check_run_coverage,
    find_events_in_run,
    read_declared_units,
    warn_about_early_events,
)
from bayesimg.io.tables import Table, format_table, format_truncated_list, read_table
from bayesimg.logs import get_logger
from bayesimg.models.stimulus import Condition, check_condition_names

log = get_logger(__name__)

DEFAULT_CONDITION_NAME = "event"
# Unlike in a column of numbers, NA, NaN and null are valid labels.
BIDS_MISSING_VALUES = frozenset({"", "n/a", "#n/a"})
# The columns that BIDS defines, none of which holds conditions.
STANDARD_COLUMNS = (
    "onset",
    "duration",
    "modulation",
    "response_time",
    "stim_file",
    "sample",
    "HED",
)
CONDITION_COLUMN_PATTERN = re.compile(
    r"cond|type|categ|class|code|label|trigger|marker|^(value|event|stim|stimulus|task)s?$", re.I
)


def _check_no_condition_column(table: Table, modulators: Sequence[str]) -> None:
    """Reject a table without trial_type in which another column may hold the conditions."""
    known_columns = {table.find_column(name) for name in (*STANDARD_COLUMNS, *modulators)}
    for column in table.column_names:
        labels = sorted(
            {cell for cell in table.get_strings(column) if cell.lower() not in BIDS_MISSING_VALUES}
        )
        is_categorical = not table.is_numeric(column) or CONDITION_COLUMN_PATTERN.search(column)
        if column not in known_columns and len(labels) > 1 and is_categorical:
            raise InputError(
                f"{table.label}: expected a column trial_type, found {column} with "
                f"{format_truncated_list(labels, 4)}; rename the column of conditions (or, in the "
                "glm, hrf and decode analyses, give `condition_column`), or add a constant "
                "trial_type for a single condition"
            )
        if column not in known_columns and 1 < len(labels) <= len(table) / 2:
            values = table.get_numbers(column, allow_missing=True)
            if not np.nansum(values % 1):
                log.warning(
                    "%s has no trial_type, so all events are one condition, but %s holds the codes "
                    "%s; rename it if they are conditions, or else add a constant trial_type",
                    *(table.label, column, format_truncated_list(labels, 4)),
                )


def _drop_duplicate_rows(table: Table) -> Table:
    """Keep the first of the rows that agree in every column, since copies scale a regressor."""
    first_indices: dict[tuple[str, ...], int] = {}
    lines = [
        str(table.line_numbers[index])
        for index, row in enumerate(zip(*map(table.get_strings, table.column_names), strict=True))
        if first_indices.setdefault(row, index) != index
    ]
    if lines:
        log.warning(
            "%s: %d row(s) that repeat an earlier row are dropped, in line(s) %s",
            *(table.label, len(lines), format_truncated_list(lines)),
        )
    return table.select_rows(list(first_indices.values()))


def _read_condition_names(
    table: Table, condition_column: str | None, modulators: Sequence[str], *, merge: bool
) -> list[str]:
    """Return the condition of each row, which is empty if it has none."""
    column = condition_column or table.find_column("trial_type", "trialtype", "condition")
    if column is None:
        if not merge:
            _check_no_condition_column(table, modulators)
        log.info(
            "%s has no trial_type column, so all events are one condition, %s",
            table.label,
            DEFAULT_CONDITION_NAME,
        )
        return [DEFAULT_CONDITION_NAME] * len(table)
    cells = (unicodedata.normalize("NFKC", cell) for cell in table.get_strings(column))
    names = ["" if cell.lower() in BIDS_MISSING_VALUES else cell for cell in cells]
    if not any(names):
        raise InputError(
            f"{table.label}: no row has a {column}; expected at least one condition name"
        )
    if "" in names:
        log.info("%s: %d row(s) with no %s are skipped", table.label, names.count(""), column)
    return names


def _read_imputed_column(table: Table, column: str, condition: str, default: float) -> Floats:
    """Read one condition's column. A missing value gets the median of the others, or `default`."""
    values = table.get_numbers(column, allow_missing=True)
    if (is_missing := np.isnan(values)).any():
        values[is_missing] = default if is_missing.all() else np.median(values[~is_missing])
        log.warning(
            "%s: %d event(s) of %s have no %s, and get %g",
            *(table.label, is_missing.sum(), condition, column, values[is_missing][0]),
        )
    return values


def _build_modulated_conditions(
    table: Table, condition: Condition, modulators: Sequence[str]
) -> dict[str, Condition]:
    """Return a parametric modulation for each of `modulators` that varies within `condition`."""
    modulated = {}
    for column in modulators:
        values = table.get_numbers(column, allow_missing=True)
        if len(np.unique(known_values := values[np.isfinite(values)])) > 1:
            amplitudes = np.nan_to_num(values - known_values.mean()) * condition.amplitudes
            name = f"{condition.name}_x_{column}"
            modulated[column] = Condition(name, condition.onsets, condition.durations, amplitudes)
    return modulated


def read_events(
    path: str | Path,
    label: str,
    run_seconds: float,
    modulators: Sequence[str] = (),
    *,
    tr: float | None = None,
    condition_column: str | None = None,
    merge: bool = False,
) -> list[Condition]:
    """Read a run's conditions, sorted by name. A `modulation` column scales the events.

    Each of the `modulators` columns adds CONDITION_x_COLUMN after each condition in which it
    varies. Its values are centred within the condition, and an event without one counts as average.
    `tr` lets times in volumes be detected. A caller that will `merge` the conditions needs no
    column of them.
    """
    table, is_in_seconds = _drop_duplicate_rows(read_table(path, label)), read_declared_units(path)
    names = np.array(_read_condition_names(table, condition_column, modulators, merge=merge))
    table, names = table.select_rows(np.flatnonzero(names != "").tolist()), names[names != ""]
    check_condition_names(names.tolist(), table.label)
    onsets = table.get_numbers("onset", allow_missing=True)
    is_in_run = find_events_in_run(table, onsets, run_seconds)
    if empty_conditions := sorted(set(names) - set(names[is_in_run])):
        log.warning(
            "%s: %s has no event in the run", table.label, format_truncated_list(empty_conditions)
        )
    has_modulation = table.find_column("modulation") not in (
        None,
        *map(table.find_column, modulators),
    )

    conditions, base_conditions, unused_modulators = [], [], set(modulators)
    for name in sorted(set(names[is_in_run].tolist())):
        rows = table.select_rows(indices := np.flatnonzero(is_in_run & (names == name)).tolist())
        durations = _read_imputed_column(rows, "duration", name, 0)
        check_durations(rows, durations, run_seconds)
        amplitudes: Floats = np.ones(len(rows))
        if has_modulation:
            amplitudes = _read_imputed_column(rows, "modulation", name, 1)
        condition = Condition(name, onsets[indices], durations, amplitudes)
        base_conditions.append(condition)
        modulated = _build_modulated_conditions(rows, condition, modulators)
        conditions += [condition, *modulated.values()]
        unused_modulators -= modulated.keys()
    if unused_modulators:
        raise InputError(
            f"{table.label}: the modulator {min(unused_modulators)} is constant within every "
            "condition; expected at least 2 distinct values in one"
        )
    all_names = [condition.name for condition in conditions]
    if duplicates := [name for name in all_names if all_names.count(name) > 1]:
        raise InputError(f"{table.label}: {duplicates[0]} names both a condition and a modulator")
    onsets, durations = np.hstack([[each.onsets, each.durations] for each in conditions])
    warn_about_early_events(table.label, onsets, durations)
    if not is_in_seconds:
        check_run_coverage(table.label, onsets, durations, run_seconds, tr)
        for condition in base_conditions:
            check_event_overlap(table.label, condition)
    return conditions


def format_events(conditions: Sequence[Condition]) -> str:
    """Return an events file's text, in order of onset. Amplitudes are omitted."""
    rows = sorted(
        (onset, duration, condition.name)
        for condition in conditions
        for onset, duration in zip(condition.onsets, condition.durations, strict=True)
    )
    onsets, durations, names = zip(*rows, strict=True)
    return format_table({"onset": onsets, "duration": durations, "trial_type": names})
