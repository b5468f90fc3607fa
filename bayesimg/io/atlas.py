"""Read a label image and the names of its regions."""

import contextlib
import itertools
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes

from bayesimg.arrays import Floats, Integers
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.tables import read_table
from bayesimg.io.template import get_template_path, is_in_template_space

PACKAGED_ATLAS_NAME = "cerebra"


def read_region_names(path: str | Path, label: str) -> dict[int, str]:
    """Read the names of positive labels from a table with the columns index and name."""
    table = read_table(path, label)
    labels, names = table.get_numbers("index").tolist(), table.get_complete_strings("name")
    if fractions := [value for value in labels if not value.is_integer()]:
        raise InputError(f"{table.label}: expected an integer index, found {fractions[0]:g}")
    names_by_label = {
        int(value): " ".join(name.split())
        for value, name in zip(labels, names, strict=True)
        if value > 0
    }
    for column, cells in (("index", [*map(int, labels)]), ("name", [*names_by_label.values()])):
        if duplicates := [cell for cell, count in Counter(cells).items() if count > 1]:
            raise InputError(
                f"{table.label}: expected each {column} once, found {duplicates[0]} repeated"
            )
    return names_by_label


def _read_embedded_names(image: Any, volume_index: int) -> dict[int, str]:
    """Return the label table of a CIFTI-2 or GIFTI label image."""
    if isinstance(image, nib.GiftiImage):
        return {key: name for key, name in image.labeltable.get_labels_as_dict().items() if name}
    tables = getattr(image.header.get_axis(0), "label", [])
    table = tables[volume_index] if volume_index < len(tables) else {}
    return {key: name for key, (name, _) in table.items()}


def open_atlas(
    source: Any, label: str, like: Image, names_path: str | None = None, volume_index: int = 0
) -> tuple[Image, dict[int, str]]:
    """Open a label image for `like`, or the packaged atlas by its name, with the known names.

    They come from `names_path`, or else a table beside the image with its stem and the extension
    .tsv, or else the label table of a surface file.
    """
    default_path = None
    if is_packaged_atlas(source):
        source = get_template_path("cerebra_1mm")
        default_path = source.with_name("cerebra.tsv")
    image = open_image(source, label)
    if bool(image.grid.brain_models) != bool(like.grid.brain_models):
        raise InputError(
            f"expected {image.label} and {like.label} to be both volumes or both surface data"
        )
    if like.grid.brain_models:
        image = open_image(source, label, like)
    default_path = default_path or (image.path and Path(f"{strip_image_extension(image.path)}.tsv"))
    if names_path:
        return image, read_region_names(names_path, "`label_names`")
    if default_path and default_path.is_file():
        return image, read_region_names(default_path, label)
    if not image.grid.brain_models:
        return image, {}
    return image, _read_embedded_names(nib.load(image.path) if image.path else source, volume_index)


def select_volume(image: Image, index: int) -> Image:
    """Return one volume of `image`, which has no file."""
    with contextlib.closing(image.iterate_volumes()) as volumes:
        volume = next(itertools.islice(volumes, index, None))
    return Image(f"{image.label}, volume {index + 1}", None, image.grid, 1, volume, None)


def open_parcellation(
    source: Any, label: str, like: Image, volume_number: int | None, names_path: str | None = None
) -> tuple[Image, dict[int, str]]:
    """Open one volume of an atlas as `open_atlas` does. Several need a `volume_number`, from 1."""
    index = (volume_number or 1) - 1
    image, names = open_atlas(source, label, like, names_path, index)
    if index >= image.volume_count or (image.volume_count > 1 and not volume_number):
        raise InputError(
            f"{image.label} has {image.volume_count} volume(s): expected an `atlas_volume` "
            f"from 1 to {image.volume_count}, found {volume_number or 'none'}"
        )
    return select_volume(image, index) if image.volume_count > 1 else image, names


def check_shared_space(atlas: Image, image: Image, advice: str, *, usesqform: bool) -> None:
    """Reject volumes on different grids, unless their world coordinates are known to agree."""
    if not (usesqform or (is_in_template_space(image.grid) and is_in_template_space(atlas.grid))):
        raise InputError(
            f"{image.label} is neither on the grid of {atlas.label} nor marked as being in a "
            f"template's space with it: {advice}, or `usesqform` if their headers do align them"
        )
    if not (image.grid.has_orientation and atlas.grid.has_orientation):
        raise InputError(f"expected {atlas.label} and {image.label} to have an sform or qform")


def is_packaged_atlas(source: Any) -> bool:
    """Return whether `source` is the packaged atlas's name."""
    return isinstance(source, str) and source.lower() == PACKAGED_ATLAS_NAME


@dataclass(frozen=True, eq=False)
class Atlas:
    """Integer labels on `grid`, where 0 is unlabelled, and the names that are known."""

    labels: Integers
    grid: Grid
    names: dict[int, str]

    def get_region_name(self, label: int) -> str:
        """Return a label's name, or else its number."""
        return self.names.get(label, str(label)) if label else "n/a"

    def find_nearest_label(self, position: Floats, max_distance: float) -> tuple[int, float]:
        """Return the label nearest to a world `position` and its distance in mm, or 0 and NaN."""
        centre = np.rint(self.grid.compute_indices(position)).astype(int)
        radii = np.ceil(max_distance / voxel_sizes(self.grid.affine)).astype(int)
        start = np.maximum(centre - radii, 0)
        indices = start + np.argwhere(
            self.labels[*map(slice, start, centre + radii + 1, strict=True)]
        )
        distances = np.linalg.norm((indices - centre) @ self.grid.affine[:3, :3].T, axis=1)
        if distances.min(initial=np.inf) > max_distance:
            return 0, np.nan
        return int(self.labels[*indices[distances.argmin()]]), float(distances.min())


def _resample_labels(labels: Integers, source: Grid, target: Grid) -> Integers:
    """Look up the label nearest to each voxel of `target`, a slice at a time."""
    matrix = np.linalg.solve(source.affine, target.affine)
    first_slice = np.tensordot(matrix[:3, :2], np.indices(target.shape[:2]), 1)
    padded, result = np.pad(labels, 1), np.empty(target.shape, labels.dtype)
    for k in range(target.shape[2]):
        positions = first_slice + (k * matrix[:3, 2] + matrix[:3, 3] + 1.5)[:, None, None]
        indices = np.floor(positions).astype(int)
        result[..., k] = padded.ravel()[np.ravel_multi_index(tuple(indices), padded.shape, "clip")]
    return result


def read_atlas(
    source: str, label: str, like: Image, volume_number: int | None, *, usesqform: bool
) -> Atlas:
    """Read a label image, or the packaged atlas by its name, onto the grid of `like`.

    Volumes are aligned by their headers. Names are found as by `open_atlas`.
    """
    image, names = open_parcellation(source, label, like, volume_number)
    labels = image.read_labels()
    if not like.grid.matches(image.grid):
        advice = "pass an atlas that is resampled to the map's grid"
        check_shared_space(image, like, advice, usesqform=usesqform)
        labels = _resample_labels(labels, image.grid, like.grid)
    if not labels.any():
        raise InputError(f"{image.label} has no label within {like.label}: are they in one space?")
    return Atlas(labels, like.grid, names)
