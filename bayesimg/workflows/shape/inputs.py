"""Read the images, labels and models of the shape workflows."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bayesimg.analyses.shape import ShapeModel
from bayesimg.arrays import Mask
from bayesimg.errors import InputError
from bayesimg.io.archives import CORRUPT_ARCHIVE_ERRORS, read_arrays
from bayesimg.io.images import Image, strip_image_extension
from bayesimg.io.tables import format_truncated_list
from bayesimg.logs import get_logger

log = get_logger(__name__)

MESH_NAME = "mesh.surf.gii"
_MAX_MODEL_BYTES = 2**30


def get_directory(sources: Sequence[object]) -> str | None:
    """Return the directory that a single path names, or None for a list of subjects."""
    return sources[0] if len(sources) == 1 and isinstance(sources[0], str) else None


def list_images(directory: str, label: str) -> dict[str, Path]:
    """Return the images in `directory` by name, less extensions. Hidden files are ignored."""
    if not Path(directory).is_dir():
        raise InputError(f"{label}: {directory} is not a directory")
    paths: dict[str, Path] = {}
    for path in sorted(Path(directory).iterdir()):
        name = strip_image_extension(path.name)
        if name == path.name or name.startswith(".") or ".img" in path.name[len(name) :].lower():
            continue
        if name in paths:
            raise InputError(f"{label}: {name} is ambiguous: {paths[name]} and {path} exist")
        paths[name] = path
    if not paths:
        raise InputError(f"{label}: {directory} contains no NIfTI images")
    return paths


def parse_label_values(entries: Sequence[str]) -> list[int]:
    """Parse integers that are separated by commas or spaces."""
    try:
        return [int(token) for entry in entries for token in entry.replace(",", " ").split()]
    except ValueError:
        raise InputError(f"`label`: expected integers, found {' '.join(entries)}") from None


def read_structure(image: Image, label_values: Sequence[int]) -> Mask:
    """Return where a label image has one of `label_values`, or by default is not 0."""
    labels = image.read_labels()
    if absent_values := [value for value in label_values if not (labels == value).any()]:
        raise InputError(f"{image.label}: the label {absent_values[0]} is empty")
    if label_values:
        return np.isin(labels, label_values)
    if len(distinct_values := np.unique(labels[labels != 0])) > 1:
        # The message names no file, so that subjects with the same labels share one warning.
        log.warning(
            "the labels %s are merged into one structure; confirm or change that with `label`",
            format_truncated_list([*map(str, distinct_values)]),
        )
    return labels != 0


def read_model(path: str) -> tuple[ShapeModel, str]:
    """Return a model, and a digest that distinguishes its meshes from those of other models."""
    label = f"the model {path}"
    try:
        arrays = read_arrays(path, _MAX_MODEL_BYTES)
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(f"cannot read {label} as the .npz file of training: {error}") from error
    model = ShapeModel.from_arrays(arrays, label)
    return model, hashlib.sha256(model.joint.mean.tobytes()).hexdigest()[:16]
