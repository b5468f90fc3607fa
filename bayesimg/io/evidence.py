"""Read a table of log evidences, and check the provenance of log evidence maps."""

import itertools
import os
from collections.abc import Sequence

import numpy as np

from bayesimg import COMMAND_NAMES
from bayesimg.analyses.bms import (
    DECISIVE_LOG_FACTOR,
    check_criterion_names,
    check_logarithmic,
    find_complete_evidence,
)
from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.io.images import Image, strip_image_extension
from bayesimg.io.outputs import read_provenance
from bayesimg.io.subjects import (
    check_missing_value_codes,
    check_unique_subjects,
    could_identify_rows,
    drop_incomplete_rows,
    find_subject_column,
)
from bayesimg.io.tables import Table, format_truncated_list, read_table, split_comma_list
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Absolute log evidences of the same data are of one order of magnitude.
_MAX_MAGNITUDE_RATIO = 5
_SUMMARY_LABELS = ("total", "sum", "mean", "average")


def _select_models(table: Table, requested: str | None, subject_column: str | None) -> list[str]:
    models = [table.find_column(name) or name for name in split_comma_list(requested)]
    for name in [] if requested else table.column_names:
        if name == subject_column or could_identify_rows(table, name):
            log.info("%s: %s is an identifier, not a model", table.label, name)
        elif table.is_numeric(name):
            models.append(name)
        else:
            log.warning("%s: column %s is not numeric, and is excluded", table.label, name)
    if len(set(models)) < max(len(models), 2):
        raise InputError(
            f"{table.label}: expected two or more different models as column headings, found "
            f"{', '.join(models) or 'none'}"
        )
    return models


def _check_only_models(table: Table, models: list[str], values: Floats) -> None:
    """Require `models` if a column looks like an identifier or a covariate."""
    is_integer = (values == np.round(values)).all(axis=0)
    is_count = is_integer & (values >= 0).all(axis=0) & values.any(axis=0) & ~is_integer.all()
    medians = np.median(values, axis=0)
    largest = medians[np.abs(medians).argmax()]
    is_other_scale = np.zeros(len(models), bool)
    # Log Bayes factors, which have a 0 in each row, may be of any size.
    if abs(largest) > DECISIVE_LOG_FACTOR and values.all(axis=1).any():
        is_other_scale = _MAX_MAGNITUDE_RATIO * medians / largest < 1
    if is_count.any():
        reason = f"column {models[is_count.argmax()]} holds integers, unlike a log evidence"
    elif is_other_scale.any():
        index = is_other_scale.argmax()
        reason = (
            f"column {models[index]} is about {medians[index]:.4g} and column "
            f"{models[np.abs(medians).argmax()]} about {largest:.4g}, unlike log evidences of the "
            "same data"
        )
    else:
        return
    raise InputError(f"{table.label}: {reason}; name the models' columns with `models`")


def read_evidence_table(path: str, requested: str | None) -> tuple[list[str], list[str], Floats]:
    """Return the subjects with complete rows, the models and [subject, model]."""
    table = read_table(path, "`table`")
    first = table.column_names[0]
    if len(table) > 1 and (name := table.rows[-1][0]).lower() in _SUMMARY_LABELS:
        log.warning("%s: the last row, %s, is not a subject, and is excluded", table.label, name)
        table = table.select_rows(range(len(table) - 1))
    is_label = could_identify_rows(table, first) or not table.is_numeric(first)
    subject_column = find_subject_column(table) or (first if is_label else None)
    labels = table.get_strings(subject_column) if subject_column else table.row_names
    labels = labels or [str(k + 1) for k in range(len(table))]
    check_unique_subjects(table, labels, "; the table needs a column for each model")
    label_by_line = dict(zip(table.line_numbers, labels, strict=True))
    models = _select_models(table, requested, subject_column)
    values = np.column_stack([table.get_numbers(model, allow_missing=True) for model in models])
    check_logarithmic(values, table.label)
    check_criterion_names(values, models, table.label)
    for model, column in zip(models, values.T, strict=True):
        check_missing_value_codes(table, model, column)
    is_complete = find_complete_evidence(values)
    is_missing = ~is_complete[:, None] & (np.isnan(values) | (values == 0))
    table = drop_incomplete_rows(table, dict(zip(models, is_missing.T.tolist(), strict=True)))
    values, subjects = values[is_complete], [label_by_line[line] for line in table.line_numbers]
    if not requested:
        _check_only_models(table, models, values)
    _, groups, counts = np.unique(values, axis=0, return_inverse=True, return_counts=True)
    if (is_copy := (counts[groups] > 1) & (values % 1).any(axis=1)).any():
        log.warning(
            "%s: subjects %s have identical log evidences; check for duplicate rows",
            *(table.label, format_truncated_list(np.array(subjects)[is_copy].tolist())),
        )
    return subjects, models, values


def _read_data_hashes(image: Image) -> dict[str, str]:
    """Return the hashes of the fitted data, from any provenance file beside a log evidence map."""
    if image.path is None or strip_image_extension(image.path.name) != "log_evidence":
        return {}
    paths = (image.path.with_name(f"bayesimg-{name}.json") for name in COMMAND_NAMES)
    hashes = (read_provenance(path).get("evidence_of") for path in filter(os.path.lexists, paths))
    return next(filter(None, hashes), {})


def check_evidence_provenance(models: Sequence[Sequence[Image]]) -> bool:
    """Reject a subject whose fits used different data. Return whether all have provenance."""
    has_provenance = True
    for images in zip(*models, strict=False):
        fits = [
            (image.path.parent, hashes)
            for image in images
            if image.path and (hashes := _read_data_hashes(image))
        ]
        has_provenance &= len(fits) == len(images)
        for (directory, expected), (other_directory, actual) in itertools.pairwise(fits):
            if differing := [name for name in expected if expected[name] != actual.get(name)]:
                raise InputError(
                    f"{directory} and {other_directory} are evidences of different data: they "
                    f"differ in their {' and '.join(differing)}"
                )
    return has_provenance
