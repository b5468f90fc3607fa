"""Read the images of a run for its report, and choose the renderer of their domain."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.arrays import Floats, Mask
from bayesimg.engine.posterior import Status
from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import FSL_COEFFICIENT_INTENTS, Image, open_image, strip_image_extension
from bayesimg.io.surface_images import accept_surface_data
from bayesimg.logs import get_logger
from bayesimg.report.contents import MapPanel, ReportContents
from bayesimg.report.page import MapRenderer
from bayesimg.report.surfaces import SurfaceRenderer
from bayesimg.report.viewer import ViewerScene
from bayesimg.report.volumes import Anatomy, VolumeRenderer
from bayesimg.workflows.anatomy import (
    find_anatomy,
    open_unchanged_input,
    read_background,
    read_template,
)

log = get_logger(__name__)

_MAX_VIEWED_OUTPUT_COUNT = 2


def _iterate_output_scenes(
    names: list[str], directory: Path, background: Image | None
) -> Iterator[ViewerScene]:
    """Yield the first volume of each output image, for a report that has no maps of its own."""
    for name in names:
        if strip_image_extension(name) == name or ".img" in Path(name).suffixes:
            continue
        with contextlib.suppress(InputError):  # the report does not depend on these files
            image = open_image(directory / name, "the report")
            values = image.read_first_volume()
            mask = np.isfinite(values) & (values != 0)
            if not mask.any() or image.grid.header["intent_code"] in FSL_COEFFICIENT_INTENTS:
                continue
            anatomy = read_background(background, mask, image.grid) if background else None
            renderer = VolumeRenderer(mask, image.grid, anatomy, {name: values}.__getitem__)
            title = name + ", first volume" * (image.volume_count > 1)
            renderer.add_to_viewer(MapPanel(name, title, "", "gray"))
            yield renderer.scene


def create_renderer(
    contents: ReportContents, provenance: dict[str, Any], directory: Path, background: Image | None
) -> tuple[MapRenderer | None, list[ViewerScene]]:
    """Return what draws the maps of the run in `directory`, and the scenes of the viewer."""

    def open_output(name: str, meshes: Sequence[str | None] = (None, None)) -> Image:
        # A user's file may have the same stem and another extension.
        file_name = next(
            (other for other in provenance["outputs"] if strip_image_extension(other) == name), name
        )
        with accept_surface_data(*meshes):
            return open_image(directory / file_name, "the report")

    def choose_anatomy(mask: Mask, grid: Grid) -> Anatomy | None:
        if anatomy := background and read_background(background, mask, grid):
            return anatomy
        if status.grid.brain_models:  # CIFTI has no sform code, and is nearly always in MNI space
            return read_template(mask, grid)
        return find_anatomy(provenance, directory, mask, grid)

    def read_output(name: str) -> Floats:
        image = open_output(name)
        return image.read_volume() if image.volume_count == 1 else image.read_array()

    if not background and (path := provenance.get("background")):
        background = open_unchanged_input(provenance, path)
        if not background:
            log.warning("the run's background, %s, has moved or changed, and is not drawn", path)
    if not contents.status:
        names = provenance["outputs"] if contents.slices else []
        scenes = _iterate_output_scenes(names, directory, background)
        return None, list(itertools.islice(scenes, _MAX_VIEWED_OUTPUT_COUNT))
    try:
        status = open_output(contents.status, provenance.get("meshes", (None, None)))
    except InputError, OSError:  # a mesh has moved or changed since the run
        status = open_output(contents.status)
    mask = np.isin(status.read_volume(), (Status.FITTED, Status.UNCONVERGED, Status.PRIOR_MISMATCH))
    if not mask.any():
        return None, []
    if models := status.grid.brain_models:
        surfaces = SurfaceRenderer(mask.ravel(), models, choose_anatomy, read_output)
        return surfaces, [surfaces.subcortex.scene] if surfaces.subcortex else []
    renderer = VolumeRenderer(mask, status.grid, choose_anatomy(mask, status.grid), read_output)
    return renderer, [renderer.scene]
