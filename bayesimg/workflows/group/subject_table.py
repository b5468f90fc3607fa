"""Open a group study from a table with a row for each subject."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayesimg.analyses.group.covariates import NamedDesign, build_named_design, check_within_subject
from bayesimg.arrays import Integers
from bayesimg.errors import InputError
from bayesimg.io.images import Image, find_images, open_image
from bayesimg.io.subjects import (
    check_single_volumes,
    check_unique_subjects,
    drop_incomplete_rows,
    find_bids_subjects,
    find_singleton_levels,
    find_subject_column,
    normalise_subject_label,
    read_numeric_covariate,
    select_covariates,
)
from bayesimg.io.tables import Table, split_comma_list
from bayesimg.io.text import MISSING_MARKERS
from bayesimg.logs import get_logger
from bayesimg.workflows.group.arguments import GroupArguments
from bayesimg.workflows.group.inputs import GroupInputs

log = get_logger(__name__)

_IMAGE_COLUMN_NAMES = (("cope", "effect"), ("varcope", "variance"), ("dof", "tdof"))
_REPEATED_SUBJECT_ADVICE = (
    "; pool each subject's runs first with `runmode=fe`, or for a paired design pass "
    "`covariates=CONDITION,{}`. If they are different people, give each a distinct label in a "
    "column subject"
)


def _build_design(
    table: Table, covariates: Sequence[str], grouping: Sequence[str], subject: str | None
) -> NamedDesign:
    """Build the design. The variance groups and the subjects are factors even if numeric."""
    factors = {
        name: table.get_complete_strings(name)
        for name in (*grouping, *covariates)
        if name in (*grouping, subject) or not table.is_numeric(name)
    }
    if subject in factors:
        # A paired design: the conditions come first, so that their levels have means.
        labels = factors.pop(subject)
        spellings = dict(zip(map(normalise_subject_label, labels), labels, strict=True))
        factors[subject] = [spellings[normalise_subject_label(label)] for label in labels]
    for name, cells in factors.items():
        for level in find_singleton_levels(cells):
            log.warning(
                "%s: only one subject has the %s %s, so it does not inform the other levels; "
                "check the spelling",
                *(table.label, name, level),
            )
    numbers = {
        name: read_numeric_covariate(table, name) for name in covariates if name not in factors
    }
    return build_named_design(len(table), factors, numbers, separate=bool(grouping))


def _reject_unused_image_columns(
    table: Table, directory: Path, reserved: Sequence[str | None]
) -> None:
    """Reject variances under another column name, which would otherwise select least squares."""
    for name in table.column_names:
        # A long note would exceed the file system's limit on a name.
        paths = (directory / cell[:240] for cell in table.get_strings(name) if cell)
        if name not in reserved and any(map(find_images, paths)):
            raise InputError(
                f"{table.label}: the column {name} names images, but none is named varcope: "
                "rename it if it holds the variances, or else pass `runmode=ols`"
            )


def _find_study_column(table: Table) -> str | None:
    """Return the column that labels a meta-analysis's rows. With repeats, it is a covariate."""
    column = table.find_column("study")
    return column if column and len(set(table.get_strings(column))) == len(table) else None


def _read_blocks(table: Table, column: str) -> Integers:
    labels = map(normalise_subject_label, table.get_complete_strings(column))
    return np.unique([*labels], return_inverse=True)[1]


def open_table_inputs(arguments: GroupArguments, table: Table, directory: Path) -> GroupInputs:
    """Build the design of `table`, and open its images, whose paths are relative to `directory`."""
    cope, varcope, dof = (table.find_column(*names) for names in _IMAGE_COLUMN_NAMES)
    cope, subject = cope or "cope", find_subject_column(table) or _find_study_column(table)
    reserved = [cope, varcope, dof, subject]
    if dof and not (varcope and arguments.runmode != "ols"):
        log.info("%s: the column %s has no effect in ols", table.label, dof)
        dof = None
    is_missing = {
        column: [cell.lower() in MISSING_MARKERS for cell in table.get_strings(column)]
        for column in (cope, varcope, dof)
        if column
    }
    grouping = [
        table.find_column(name) or name for name in split_comma_list(arguments.variance_groups)
    ]
    if len(grouping) > 1:
        raise InputError(
            f"`variance_groups`: expected one column, found {arguments.variance_groups}"
        )
    if not (varcope or arguments.runmode):
        _reject_unused_image_columns(table, directory, reserved)
    blocking = [table.find_column(name) or name for name in filter(None, [arguments.blocks])]
    excluded = [*reserved, *grouping, *([] if arguments.covariates else blocking)]
    covariates = select_covariates(table, arguments.covariates, excluded)
    is_missing |= {
        name: table.find_missing_cells(name) for name in (*grouping, *blocking, *covariates)
    }
    table = drop_incomplete_rows(table, is_missing)
    names = table.get_strings(cope)
    labels = table.get_strings(subject) if subject else find_bids_subjects(names)
    subjects = labels or table.row_names or names
    # Fixed effects pool one subject's runs, and a subject factor models repeated measures.
    if labels and arguments.runmode != "fe" and subject not in covariates:
        check_unique_subjects(table, labels, _REPEATED_SUBJECT_ADVICE.format(subject or "subject"))
    design = _build_design(table, covariates, grouping, subject)
    texts = arguments.contrast or ["mean"] * (not arguments.ftest)
    contrasts = design.parse_contrasts(
        texts, arguments.ftest, "`contrast`" + " or `ftest`" * bool(arguments.ftest)
    )
    if subject in covariates and arguments.runmode != "fe":
        subject_keys = [normalise_subject_label(label) for label in subjects]
        check_within_subject(design, contrasts, subject_keys, table.label)
    reference = open_image(directory / names[0], f"{table.label}, line {table.line_numbers[0]}")

    def open_column(column: str | None) -> list[Image]:
        if column is None:
            return []
        cells = zip(table.line_numbers, table.get_complete_strings(column), strict=True)
        images = [
            open_image(directory / name, f"{table.label}, line {line}", reference)
            for line, name in cells
        ]
        check_single_volumes(images)
        return images

    return GroupInputs(
        open_column(cope),
        open_column(varcope),
        table.get_numbers(dof) if dof and table.is_numeric(dof) else open_column(dof),
        design.matrix,
        design.groups,
        contrasts,
        subjects,
        (f"the design of {table.label}", "`contrast`"),
        design.regressors,
        blocks=_read_blocks(table, *blocking) if blocking else None,
    )
