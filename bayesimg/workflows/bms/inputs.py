"""Open and read each model's maps of log evidence or of a parameter."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.voxels import Voxels
from bayesimg.io.images import Image, find_images, open_image, strip_image_extension
from bayesimg.io.subjects import (
    check_distinct_images,
    check_single_volumes,
    count_volumes,
    read_subject_rows,
)
from bayesimg.workflows.arguments import check_image_source, list_items
from bayesimg.workflows.bms.arguments import NamedEntries
from bayesimg.workflows.context import RunContext
from bayesimg.workflows.result import WorkflowResult

EVIDENCE_LABEL = "`evidence`"


def parse_named_entries(entries: NamedEntries, label: str) -> dict[str, Any]:
    """Return the values by name. The default name is an image's file name, or else modelN."""
    if isinstance(entries, Mapping):
        return {str(name): value for name, value in entries.items()}
    values: dict[str, Any] = {}
    for number, entry in enumerate(list_items(entries, label), 1):
        name, value = f"model{number}", entry
        if isinstance(entry, str):
            name, _, value = entry.partition("=")
            if not value or find_images(entry):
                name, value = Path(strip_image_extension(entry)).name, entry
        if not (name := name.strip()) or name in values:
            raise InputError(
                f"{label}: expected a unique name for entry {number}, found {name!r}"
                f"{' twice' * bool(name)}; write NAME={value}"
            )
        values[name] = value
    return values


@dataclass(frozen=True)
class ModelMaps:
    """One model's maps. `subjects` are labels from the paths that a glob pattern matched."""

    label: str
    images: list[Image]
    subjects: list[str] | None

    def __len__(self) -> int:
        return count_volumes(self.images)


def _find_distinguishing_names(paths: list[str]) -> list[str]:
    """Return the first path component in which `paths` differ."""
    depth = len(Path(os.path.commonpath(paths)).parts)
    return [strip_image_extension(Path(path).parts[depth]) for path in paths]


def _strip_common_affixes(names: list[str]) -> list[str]:
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    end = len(os.path.commonprefix([name[::-1] for name in names]))  # noqa: RUF071
    return [name[start : len(name) - end] for name in names]


def _resolve_image_source(source: Any, label: str, run: RunContext) -> Any:
    """Replace a GLM's result or output directory by the path of its log evidence."""
    if isinstance(source, WorkflowResult):
        source = str(run.resolve_directory(source))
    check_image_source(source, label)
    if not isinstance(source, str) or not Path(source).is_dir() or find_images(source):
        return source
    if label == EVIDENCE_LABEL and find_images(path := Path(source, "log_evidence")):
        return path
    hint = "; bayesimg-glm writes log_evidence only with a proper prior" * (label == EVIDENCE_LABEL)
    raise InputError(f"{label}: expected an image, found the directory {source}{hint}")


def _check_same_subjects(maps: ModelMaps, like: ModelMaps) -> None:
    if len(maps) != len(like):
        raise InputError(f"{maps.label} has {len(maps)} subjects, but {like.label} has {len(like)}")
    if maps.subjects and like.subjects:
        keys, expected_keys = map(_strip_common_affixes, (maps.subjects, like.subjects))
        for index, key in enumerate(keys):
            if key != expected_keys[index]:
                raise InputError(
                    f"{maps.label} has other subjects than {like.label}: "
                    f"{maps.images[index].path} would be paired with {like.images[index].path}"
                )


def open_model_maps(
    model: str, value: Any, label: str, like: ModelMaps | None, run: RunContext
) -> ModelMaps:
    """Open an image, a glob pattern or a list. Its grid and subjects must match `like`."""
    sources, subjects, name = list_items(value, label), None, model
    if not sources:
        raise InputError(f"{label}: expected images for {model}, found none")
    if len(sources) == 1 and isinstance(sources[0], str):
        name = sources[0]
        matches = [] if find_images(name) else glob.glob(name) or glob.glob(f"{name}.nii*")  # noqa: PTH207
        sources = sorted(matches) or sources
        subjects = _find_distinguishing_names(sources) if len(sources) > 1 else None
    images: list[Image] = []
    for source in sources:
        reference = next(iter(like.images if like else images), None)
        images.append(open_image(_resolve_image_source(source, label, run), label, reference))
    if len(images) > 1:
        check_single_volumes(images)
    if label == EVIDENCE_LABEL:
        check_distinct_images(images)
    maps = ModelMaps(f"{label} ({name})", images, subjects)
    if like:
        _check_same_subjects(maps, like)
    return maps


def open_parameter_maps(
    entries: NamedEntries, label: str, evidence: dict[str, ModelMaps], run: RunContext
) -> list[ModelMaps | None]:
    """Open a parameter's maps in the models' order. None is a model that fixes it at 0."""
    values = parse_named_entries(entries, label)
    if set(values) != set(evidence):
        raise InputError(
            f"{label}: expected MODEL=IMAGES or MODEL=0 for each of {', '.join(evidence)}; found "
            f"{', '.join(values)}"
        )
    return [
        None
        if np.isscalar(values[model]) and values[model] in ("0", 0)
        else open_model_maps(model, values[model], label, like, run)
        for model, like in evidence.items()
    ]


def find_evidence_voxels(models: Sequence[ModelMaps]) -> Voxels:
    """Return the voxels in which any subject has a non-zero evidence."""
    mask = np.zeros(models[0].images[0].grid.shape, bool)
    all_voxels = Voxels(~mask)
    for image in (image for maps in models for image in maps.images):
        mask |= all_voxels.scatter((np.abs(image.read_series(all_voxels)) > 0).any(axis=0))
    return Voxels(mask)


def read_model_maps(
    models: Sequence[ModelMaps | None], voxels: Voxels, subject_count: int
) -> Floats:
    """Return [subject, model, voxel], with 0 for a model without maps."""
    values = np.zeros((subject_count, len(models), len(voxels)), np.float32)
    for index, maps in enumerate(models):
        if maps:
            values[:, index] = read_subject_rows(maps.images, voxels)
    return values
