"""Read a sample from text or from a file. A missing value is NaN."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.subjects import MISSING_VALUE_CODES, find_missing_value_codes, is_identifier
from bayesimg.io.tables import read_rows, read_table_or_matrix
from bayesimg.io.text import MISSING_MARKERS, NUMBER_PATTERN
from bayesimg.logs import get_logger

log = get_logger(__name__)


def _is_title(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\W\d]\D*", cell)) and cell.lower() not in {*MISSING_MARKERS, "inf"}


def _is_value(cell: str) -> bool:
    return bool(NUMBER_PATTERN.fullmatch(cell)) or cell.lower() in MISSING_MARKERS


def _parse_values(cells: list[str]) -> Floats:
    return np.array([np.nan if cell.lower() in MISSING_MARKERS else float(cell) for cell in cells])


def _find_gaps(path: str, label: str) -> list[int]:
    """Return the positions of the values that follow an empty line."""
    lines = [line for line, cells in read_rows(path, label) if any(map(_is_value, cells))]
    return (np.flatnonzero(np.diff(lines) > 1) + 2).tolist()


def _read_file(path: str, label: str) -> Floats:
    rows = read_rows(path, label)
    cells = [cell for _, row in rows for cell in row]
    if (
        len(rows) in (1, len(cells))
        and all(map(_is_value, cells))
        and MISSING_MARKERS & {*map(str.lower, cells)}
    ):
        return _parse_values(cells)
    table = read_table_or_matrix(path, label)
    # In a single column, the first line of titles was taken for the header.
    while len(table.column_names) == 1 < len(table) and _is_title(table.rows[0][0]):
        table = replace(
            table,
            column_names=table.rows[0],
            rows=table.rows[1:],
            line_numbers=table.line_numbers[1:],
        )
    columns = [
        table.get_numbers(name, allow_missing=True)
        for name in table.column_names
        if table.is_numeric(name) and not is_identifier(table, name)
    ]
    if not columns or (len(columns) > 1 and len(table) > 1):
        raise InputError(
            f"{table.label}: expected one row or one column of numbers, found {len(table)} row(s) "
            f"and {len(columns)} such column(s)"
        )
    return np.concatenate(columns)


def _read_sample(text: str, label: str) -> tuple[Floats, list[int]]:
    """Read numbers from `text`, or from the file with one row or column of them that it names."""
    normalised = text.replace("\N{MINUS SIGN}", "-").strip("[],; ")
    cells = re.split(r"\s*[,;]\s*|\s+", normalised)
    gaps = []
    if not all(map(_is_value, cells)) or (len(cells) == 1 and Path(text).exists()):
        values, gaps = _read_file(text, label), _find_gaps(text, label)
    elif (
        re.search(r"\d,\d", normalised)
        and re.search(r"[;\s]", normalised)
        and "." not in normalised
    ):
        raise InputError(f"{label}: write decimals with a point; found {text!r}")
    else:
        values = _parse_values(cells)
    if (is_code := find_missing_value_codes(values, (0, *MISSING_VALUE_CODES))).any():
        log.warning(
            "%s: value %d is %g, an outlier; if it is a code for a missing value, write n/a",
            *(label, is_code.argmax() + 1, values[is_code.argmax()]),
        )
    return values, gaps


def read_samples(text_a: str, text_b: str, *, paired: bool) -> tuple[Floats, Floats]:
    """Read the values of `a` and `b`. Empty lines are skipped, unless that could shift pairs."""
    (a, gaps_a), (b, gaps_b) = _read_sample(text_a, "`a`"), _read_sample(text_b, "`b`")
    if paired and gaps_a and gaps_b and gaps_a != gaps_b:
        raise InputError(
            f"`paired`: {text_a} has empty lines before value(s) {gaps_a} and {text_b} before "
            f"{gaps_b}, so the pairs are ambiguous; write n/a for a missing value"
        )
    return a, b
