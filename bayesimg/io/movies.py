"""Stimulus movies, and series that are stored as a table."""

from pathlib import Path
from typing import Any

import numpy as np
from nibabel import Nifti1Pair
from numpy.typing import NDArray

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io import sources
from bayesimg.io.archives import CORRUPT_ARCHIVE_ERRORS, read_arrays
from bayesimg.io.images import open_image
from bayesimg.io.text import read_matrix
from bayesimg.logs import get_logger

log = get_logger(__name__)

MAX_BYTES = 2**33
_TABLE_SUFFIXES = (".tsv", ".csv", ".txt", ".1d")


def _read_single_array(path: str, label: str) -> NDArray[Any]:
    if path.lower().endswith(".npy"):
        sources.register_input(path)
        return np.lib.format.open_memmap(path, "r")
    if len(arrays := read_arrays(path, MAX_BYTES)) != 1:
        raise InputError(f"{label}: expected one array in {path}, found {', '.join(arrays) or 0}")
    return arrays.popitem()[1]


def read_movie(source: str | Nifti1Pair, label: str) -> NDArray[Any]:
    """Read [time, x, y] or [time, x] from NumPy's formats, or from an image (x, y, 1, time)."""
    if isinstance(source, str) and source.lower().endswith((".npy", ".npz")):
        try:
            return _read_single_array(source, label)
        except InputError:
            raise
        except CORRUPT_ARCHIVE_ERRORS as error:
            cause = getattr(error, "strerror", None) or f"it is not an array of numbers ({error})"
            raise InputError(f"{label}: cannot read {source}: {cause}") from error
    image = open_image(source, label)
    shape = (*image.grid.shape, image.volume_count)
    if min(shape[2:]) > 1:
        raise InputError(f"{image.label}: expected a movie of shape (x, y, 1, time), found {shape}")
    return np.moveaxis(image.read_array().reshape(*shape[:2], -1), 2, 0)


def has_table_suffix(path: str) -> bool:
    """Whether a file has the suffix of a text table, with or without .gz."""
    return Path(path.lower().removesuffix(".gz")).suffix in _TABLE_SUFFIXES


def read_series_table(path: str, label: str) -> Floats:
    """Read [volume, series]. A column that increases in even steps is time, and is dropped."""
    table = read_matrix(path, label, has_numbered_columns=True)
    with np.errstate(invalid="ignore"):
        steps = np.diff(table, axis=0)
    is_time_column = steps.max(axis=0, initial=0) < 1.25 * steps.min(axis=0, initial=np.inf)
    if len(table) < 3 or is_time_column.all():
        raise InputError(
            f"{label}: expected a row for each volume in {path} (at least 3), and a column of "
            f"data other than time; found {len(table)} rows"
        )
    for column in np.flatnonzero(is_time_column):
        log.info("%s: column %d of %s holds times, and is not fitted", label, column + 1, path)
    return table[:, ~is_time_column]
