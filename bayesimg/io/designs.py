"""FSL's design files: design.mat, .con, .fts and .grp."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.io.text import read_matrix, read_text
from bayesimg.stats.design import Contrasts

_CONTRAST_NAME = re.compile(r'^[ \t"]*/ContrastName(\d{1,9})\b(.*)$', re.IGNORECASE | re.MULTILINE)


def read_design(path: str | Path, label: str, row_count: int, image_label: str) -> Floats:
    """Read [row, regressor], with a row for each volume of the image `image_label`."""
    design = read_matrix(path, label)
    if len(design) != row_count:
        raise InputError(
            f"{label}: {path} has {len(design)} rows, but {image_label} has {row_count} volumes"
        )
    return design


def read_contrasts(
    path: str | Path, label: str, f_path: str | Path | None = None, f_label: str = ""
) -> Contrasts:
    """Read t contrasts with their names and, from `f_path`, the F tests that join them."""
    weights = read_matrix(path, label)
    names_by_number = {
        int(k): name.strip(' \t,;"') for k, name in _CONTRAST_NAME.findall(read_text(path, label))
    }
    names = [names_by_number.get(k + 1, "") for k in range(len(weights))]
    if f_path is None:
        return Contrasts.from_weights(weights, names)
    tests = read_matrix(f_path, f_label)
    if tests.shape[1] != len(weights):
        raise InputError(
            f"{f_label}: {f_path} has {tests.shape[1]} columns, but {label} ({path}) has "
            f"{len(weights)} contrasts"
        )
    if not (np.isin(tests, (0, 1)).all() and tests.any(axis=1).all()):
        raise InputError(f"{f_label}: {f_path}: expected rows of 0 and 1, each with at least one 1")
    return Contrasts.from_weights(weights, names, [np.flatnonzero(test).tolist() for test in tests])


def read_groups(path: str | Path, label: str, row_count: int, image_label: str) -> Integers:
    """Read each volume's variance group, numbered from 1 without gaps."""
    table = read_design(path, label, row_count, image_label)
    if table.shape[1] != 1:
        raise InputError(f"{label}: {path}: expected one column, found {table.shape[1]}")
    groups = np.unique(table)
    if not np.array_equal(groups, np.arange(1, len(groups) + 1)):
        raise InputError(
            f"{label}: {path}: expected groups numbered 1, 2, ... without gaps; found "
            + ", ".join(f"{number:g}" for number in groups[:10])
        )
    return table[:, 0].astype(int)


def format_vest(
    matrix: ArrayLike, row_count_key: str = "NumPoints", names: Sequence[str] = ()
) -> str:
    """Return a design file's text. For contrasts, `row_count_key` is NumContrasts."""
    table = np.atleast_2d(matrix)
    lines = [f"/ContrastName{k}\t{' '.join(name.split())}" for k, name in enumerate(names, 1)]
    lines += [f"/NumWaves\t{table.shape[1]}", f"/{row_count_key}\t{len(table)}", "", "/Matrix"]
    return "\n".join(lines + ["\t".join(f"{x:.9g}" for x in row) for row in table]) + "\n"
