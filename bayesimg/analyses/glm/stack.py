"""Missing and duplicate data in a stack of subjects' contrast images."""

import hashlib

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.logs import get_logger

log = get_logger(__name__)

# Volumes with fewer distinct values may be equal by chance.
_MIN_DISTINCT_VALUES = 10


def exclude_incomplete_voxels(series: Floats, label: str) -> None:
    """Set to 0, and so exclude from fits, the voxels of [subject, voxel] that any subject lacks.

    A contrast image is exactly 0, or not finite, outside its subject's mask.
    """
    is_missing = (series == 0) | ~np.isfinite(series)
    is_incomplete = is_missing.any(axis=0)
    remedy = "the group analysis fits each voxel to the subjects that have it"
    if is_incomplete.all():
        missing_counts = is_missing.sum(axis=1)
        raise InputError(
            f"{label}: no voxel has a value in every subject; volume {missing_counts.argmax() + 1} "
            f"is 0 or not finite in {missing_counts.max()} of {len(is_incomplete)} ({remedy})"
        )
    if partial_count := np.sum(is_incomplete & ~is_missing.all(axis=0)):
        log.warning(
            "%s: %d voxel(s) are 0 or not finite in some subjects, and are excluded; %s",
            *(label, partial_count, remedy),
        )
    series[:, is_incomplete] = 0


def check_distinct_subjects(series: Floats, label: str) -> None:
    """Raise InputError if two rows of [subject, voxel] are copies of one image."""
    first_numbers: dict[bytes, int] = {}
    for number, row in enumerate(series, 1):
        first_number = first_numbers.setdefault(hashlib.sha256(row.tobytes()).digest(), number)
        if first_number != number and len(np.unique(row)) >= _MIN_DISTINCT_VALUES:
            raise InputError(
                f"{label}: volumes {first_number} and {number} are identical, and would count as "
                "two subjects; stack each subject once"
            )
