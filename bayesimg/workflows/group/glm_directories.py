"""Open a group study from `glm` output directories, joined to a table of participants."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from bayesimg.analyses.ppm.selection import select_index
from bayesimg.arrays import Mask
from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image
from bayesimg.io.outputs import read_provenance
from bayesimg.io.subjects import (
    check_unique_subjects,
    find_bids_subjects,
    find_subject_column,
    normalise_subject_label,
)
from bayesimg.io.tables import Table, format_truncated_list, read_table
from bayesimg.logs import get_logger
from bayesimg.workflows.group.arguments import GroupArguments
from bayesimg.workflows.group.inputs import GroupInputs
from bayesimg.workflows.group.subject_table import open_table_inputs

log = get_logger(__name__)

_PROVENANCE_NAME = "bayesimg-glm.json"
_IMAGE_COLUMNS = ["cope", "varcope"]
# A warning is issued if the common mask is a smaller fraction of the median subject's.
_MIN_COMMON_FRACTION = 0.8


def _read_contrast_names(directory: Path) -> list[str]:
    if not (path := directory / _PROVENANCE_NAME).is_file():
        raise InputError(
            f"{directory}: expected an output directory of bayesimg-glm, found no {path.name} "
            "there; name other programs' images in the columns cope and varcope of `table`"
        )
    return [str(name) for name in read_provenance(path).get("contrasts", [])]


def _find_image_names(
    directories: Sequence[Path], requested: str | None
) -> tuple[str, list[list[str]]]:
    """Return the contrast's name, and each directory's cope and varcope of that name."""
    names = [_read_contrast_names(directory) for directory in directories]
    name = names[0][select_index(requested, names[0], "`effect`", str(directories[0]))]
    log.info("first-level contrast: %s", name)
    rows = []
    for directory, candidates in zip(directories, names, strict=True):
        if candidates.count(name) != 1:
            raise InputError(
                f"{directory}: expected one contrast named {name}, as in {directories[0]}; found "
                f"{', '.join(candidates) or 'none'}"
            )
        number = candidates.index(name) + 1
        rows.append([str(directory.absolute() / f"{kind}{number}") for kind in _IMAGE_COLUMNS])
    return name, rows


def _label_directories(directories: Sequence[Path]) -> list[str]:
    """Return each path's sub-<label>, or else the last of its components that differs."""
    if labels := find_bids_subjects([str(directory.absolute()) for directory in directories]):
        return labels
    components = zip(*(reversed(each.absolute().parts) for each in directories), strict=False)
    return next(
        (list(names) for names in components if len(set(names)) > 1), [*map(str, directories)]
    )


def _join_participants(path: Path, directories: Sequence[Path], images: list[list[str]]) -> Table:
    """Return the table's rows for `directories`, with their images as further columns."""
    table = read_table(path, "`table`")
    if not (column := find_subject_column(table)) or table.find_column(*_IMAGE_COLUMNS):
        raise InputError(
            f"{table.label}: with glm directories, expected a column participant_id and no column "
            f"cope or varcope; found {', '.join(table.column_names)}"
        )
    subjects, labels = table.get_complete_strings(column), _label_directories(directories)
    check_unique_subjects(table, subjects, "; list repeated measures in a column cope")
    rows = {normalise_subject_label(subject): index for index, subject in enumerate(subjects)}
    indices: list[int] = []
    for directory, label in zip(directories, labels, strict=True):
        if (index := rows.get(normalise_subject_label(label))) is None:
            raise InputError(f"{table.label}: expected a row for {label} ({directory}), found none")
        indices.append(index)
    if unmatched := [subject for k, subject in enumerate(subjects) if k not in indices]:
        log.warning(
            "%s: %d participant(s) have no directory, and are excluded: %s",
            *(table.label, len(unmatched), format_truncated_list(unmatched)),
        )
    table = table.select_rows(indices)
    joined = [row + names for row, names in zip(table.rows, images, strict=True)]
    return replace(table, column_names=table.column_names + _IMAGE_COLUMNS, rows=joined)


def open_glm_directories(arguments: GroupArguments) -> GroupInputs:
    """Open one contrast of each directory. Without `table`, the design is the mean."""
    directories = [*map(Path, arguments.glm_directories)]
    contrast_name, images = _find_image_names(directories, arguments.effect)
    if arguments.table:
        table = _join_participants(Path(arguments.table), directories, images)
    else:
        table = Table("the glm directories", _IMAGE_COLUMNS, images, [*range(1, len(images) + 1)])
    return replace(open_table_inputs(arguments, table, Path()), first_level_contrast=contrast_name)


def read_common_mask(copes: Sequence[Image], subjects: Sequence[str]) -> Mask:
    """Intersect the masks that lie beside `copes`."""
    common_mask, sizes = np.ones(copes[0].grid.shape, bool), []
    for cope in copes:
        mask = open_image((cope.path or Path()).with_name("mask"), "a glm mask", cope).read_mask()
        common_mask &= mask
        sizes.append(mask.sum())
    size, median_size = common_mask.sum(), np.median(sizes)
    message = (
        f"the subjects' masks share {size} voxels, where the median subject has {median_size:.0f} "
        f"and {subjects[sizes.index(min(sizes))]} has {min(sizes)}"
    )
    advice = "check their registration, or pass `mask` to fit voxels that some subjects lack"
    if not size:
        raise InputError(f"{message}: {advice}")
    if size < _MIN_COMMON_FRACTION * median_size:
        log.warning("%s: %s", message, advice)
    else:
        log.info(message)
    return common_mask
