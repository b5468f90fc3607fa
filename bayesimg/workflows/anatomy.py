"""Find the image over which a report draws its maps.

A run stores only the paths and checksums of its inputs, so all the cost falls on the report.
"""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from bayesimg.arrays import Floats, Mask
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io import sources
from bayesimg.io.images import Image, open_image, strip_image_extension
from bayesimg.io.outputs import read_provenance
from bayesimg.io.ownership import PROVENANCE_GLOB
from bayesimg.io.template import has_standard_box, open_template
from bayesimg.logs import get_logger, redirect_logs
from bayesimg.report.volumes import Anatomy

log = get_logger(__name__)

# The inputs of these are statistics, whose mean is not anatomy.
_SECOND_LEVEL_COMMANDS = {
    "bms",
    "connect",
    "group",
    "mixture",
    "permute",
    "ppm",
    "regions",
    "track",
}
_ANATOMICAL_OUTPUTS = {"mean", "mean_func", "mean_S0samples", "neighbourhood"}
_MAX_CANDIDATE_COUNT, _MAX_INHERITANCE_DEPTH = 3, 2
_MIN_POSITIVE_FRACTION = 0.9
_SCANNER_CODE, _MNI_CODE = 1, 4
_MIN_TEMPLATE_DICE, _MIN_FRACTION_IN_TEMPLATE = 0.85, 0.25


def _get_nearest_values(values: Floats | Mask, grid: Grid, points: Floats) -> Floats:
    """Return the voxel at each of the world `points`, [point, 3], or 0 outside `grid`."""
    indices = np.rint(grid.compute_indices(points)).astype(int)
    is_inside = np.all((indices >= 0) & (indices < grid.shape), axis=1)
    return np.where(is_inside, values[*np.clip(indices, 0, np.array(grid.shape) - 1).T], 0)


def _sample_mask_points(mask: Mask, grid: Grid) -> Floats:
    indices = np.argwhere(mask)
    return apply_affine(grid.affine, indices[:: len(indices) // 5000 + 1])


def _read_anatomy(image: Image) -> Anatomy:
    name = image.path.name if image.path else "the given image"
    description = f"the mean of {name}" if image.volume_count > 1 else name
    return Anatomy(image.read_mean().astype(np.float32), image.grid.affine, description)


def read_background(image: Image, mask: Mask, grid: Grid) -> Anatomy | None:
    """Read the user's `image`, if it covers some of `mask` in world coordinates."""
    if image.grid.contains_points(_sample_mask_points(mask, grid)).any():
        return _read_anatomy(image)
    # An error would discard a finished analysis.
    log.warning(
        "%s is not drawn, since it does not overlap the maps: expected the space of %s, found %s",
        image.label,
        grid,
        image.grid,
    )
    return None


def _open_silently(path: str) -> Image:
    with redirect_logs(lambda level, message: None):  # the run has warned of its header
        return open_image(path, "the background")


def open_unchanged_input(provenance: dict[str, Any], path: str | None) -> Image | None:
    """Open an input of the run, if it is an image and is as the run read it."""
    if path is None or strip_image_extension(path) == path or not Path(path).is_file():
        return None
    with contextlib.suppress(InputError, OSError):
        if sources.InputFile(Path(path)).get_checksum() == provenance["inputs"].get(path):
            # In a new context, the image does not count as an input of the current run.
            return contextvars.Context().run(_open_silently, path)
    return None


def _list_inputs(provenance: dict[str, Any]) -> list[str]:
    return [path for path in provenance.get("inputs", ()) if path != provenance.get("background")]


def _iterate_scans(provenance: dict[str, Any], directory: Path) -> Iterator[Image]:
    """Yield the run's images that may show anatomy, the cheapest first."""
    for name in provenance["outputs"]:
        if strip_image_extension(name) in _ANATOMICAL_OUTPUTS:
            with contextlib.suppress(InputError):
                yield open_image(directory / name, "the background")
    if provenance["command"] not in _SECOND_LEVEL_COMMANDS:
        paths = [path for path in _list_inputs(provenance) if strip_image_extension(path) != path]
        # The first input is the scan; a later one could be a map of something else.
        yield from filter(None, (open_unchanged_input(provenance, path) for path in paths[:1]))


def _iterate_earlier_scans(provenance: dict[str, Any], depth: int) -> Iterator[Image]:
    """Yield the backgrounds and scans of the runs that wrote this run's first inputs."""
    for path in map(Path, _list_inputs(provenance)[:_MAX_CANDIDATE_COUNT]):
        for provenance_path in sorted(path.parent.glob(PROVENANCE_GLOB)):
            with contextlib.suppress(InputError, LookupError, TypeError):
                earlier = read_provenance(provenance_path)
                checksum = provenance["inputs"][str(path)]
                if path != provenance_path and earlier["checksums"][path.name] != checksum:
                    continue
                yield from filter(None, [open_unchanged_input(earlier, earlier.get("background"))])
                yield from _iterate_scans(earlier, path.parent)
                if depth > 1:
                    yield from _iterate_earlier_scans(earlier, depth - 1)


def _read_first_anatomy(images: Iterator[Image], points: Floats) -> Anatomy | None:
    for image in itertools.islice(images, _MAX_CANDIDATE_COUNT):
        with contextlib.suppress(InputError):
            anatomy = _read_anatomy(image)
            values = _get_nearest_values(anatomy.values, image.grid, points)
            # The mean of a demeaned series, or of effects, is noise.
            if np.mean(values > 0) >= _MIN_POSITIVE_FRACTION:
                return anatomy
    return None


def read_template(mask: Mask, grid: Grid, code: int = _MNI_CODE) -> Anatomy | None:
    """Read the template if the sform `code`, the box of `grid` or the outline of `mask` fits."""
    if code <= _SCANNER_CODE:
        return None
    brain = (image := open_template("brain_mask_2mm")).read_mask()
    fraction = _get_nearest_values(brain, image.grid, _sample_mask_points(mask, grid)).mean()
    volume = mask.sum() * grid.voxel_volume
    dice = 2 * fraction * volume / (volume + brain.sum() * image.grid.voxel_volume)
    is_standard = code == _MNI_CODE or has_standard_box(grid)
    if dice < _MIN_TEMPLATE_DICE and (not is_standard or fraction < _MIN_FRACTION_IN_TEMPLATE):
        return None
    template = open_template("T1_brain_1mm")
    return Anatomy(template.read_volume(), template.grid.affine, "the ICBM152 2009 template")


def find_anatomy(
    provenance: dict[str, Any], directory: Path, mask: Mask, grid: Grid
) -> Anatomy | None:
    """Return the run's mean image, or else the template, or else the anatomy of an earlier run."""
    points = _sample_mask_points(mask, grid)
    return (
        _read_first_anatomy(_iterate_scans(provenance, directory), points)
        or read_template(mask, grid, int(grid.header["sform_code"] or grid.header["qform_code"]))
        or _read_first_anatomy(_iterate_earlier_scans(provenance, _MAX_INHERITANCE_DEPTH), points)
    )
