"""Draw maps of grayordinates: each hemisphere from two sides, and the subcortex in slices."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image, ImageDraw

from bayesimg.arrays import Floats, Integers, Mask
from bayesimg.geometry.brain_models import LEFT_CORTEX, BrainModels, format_structure
from bayesimg.geometry.grid import Grid
from bayesimg.geometry.mesh import MeshDomain
from bayesimg.report.colours import Pixels
from bayesimg.report.contents import MapPanel
from bayesimg.report.layers import Layer, apply_significance
from bayesimg.report.mosaic import Drawing, Tile, draw_mosaic
from bayesimg.report.volumes import Anatomy, VolumeRenderer

_FIGURE_WIDTH, _VIEW_WIDTH, _VIEW_HEIGHT = 2000, 335, 260
_CORTEX_GREY = 190


@dataclass(frozen=True, eq=False)
class _View:
    """Each pixel's nearest visible vertex, and its brightness, which is 0 off the mesh."""

    vertex_indices: Integers
    shading: Floats

    @classmethod
    def from_mesh(cls, mesh: MeshDomain, side: int) -> _View:
        """Project `mesh` as it is seen from the right (`side` 1) or the left (-1)."""
        points = mesh.vertices[:, 1:] * [side, -1]
        points = points - (points.min(axis=0) + points.max(axis=0)) / 2
        size = np.array([_VIEW_WIDTH, _VIEW_HEIGHT])
        points = 0.96 * points / np.max(np.ptp(points, axis=0) / size) + size / 2
        corners = mesh.vertices[mesh.faces]
        # The painter's algorithm does not depend on the order of a face's corners.
        order = np.argsort(side * corners[..., 0].sum(axis=1))
        draw = ImageDraw.Draw(image := Image.new("I", (_VIEW_WIDTH, _VIEW_HEIGHT), -1))
        polygons = points[mesh.faces[order]].reshape(-1, 6).tolist()
        for index, polygon in zip(order.tolist(), polygons, strict=True):
            draw.polygon(polygon, index)
        face_indices = np.asarray(image)
        candidates = mesh.faces[face_indices]
        centres = np.stack(np.meshgrid(*map(np.arange, size)), axis=-1) + 0.5
        nearest = np.linalg.norm(points[candidates] - centres[:, :, None], axis=-1).argmin(axis=-1)
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        cosines = np.abs(normals[:, 0]) / (np.linalg.norm(normals, axis=1) + 1e-30)
        return cls(
            np.take_along_axis(candidates, nearest[..., None], -1)[..., 0],
            np.where(face_indices >= 0, 0.5 + 0.5 * cosines[face_indices], 0),
        )

    def paint_vertices(self, colours: Pixels) -> Image.Image:
        """Draw `colours`, [vertex, RGBA], over grey."""
        opacity = colours[:, 3:] / 255
        blended = opacity * colours[:, :3] + (1 - opacity) * _CORTEX_GREY
        return Image.fromarray(
            (blended[self.vertex_indices] * self.shading[..., None]).astype("u1")
        )


def _plot_vertices(layer: Layer, values: Floats) -> Image.Image:
    """Plot `values`, from the bottom to the top of the colour scale, against their index."""
    width, indices = 2 * _VIEW_WIDTH - 20, np.flatnonzero(~np.isnan(values))
    pixels = np.full((_VIEW_HEIGHT // 2, width // 2, 3), 40, np.uint8)
    heights = np.clip(layer.scale.normalise_values(values[indices]), 0, 1)
    rows = np.rint((1 - heights) * (len(pixels) - 1)).astype(int)
    colours = layer.scale.compute_pixels(values[indices])[:, :3]
    pixels[rows, indices * (width // 2) // len(values)] = colours
    return Image.fromarray(pixels).resize((width, _VIEW_HEIGHT), Image.Resampling.NEAREST)


def scatter_subcortex(values: Floats | Mask, models: BrainModels) -> Floats:
    """Return the voxels among the grayordinates' `values` as a volume, with NaN elsewhere."""
    volume = np.full(models.axis.volume_shape, np.nan, np.float32)
    volume[*models.axis.voxel[models.volume_columns].T] = values[models.volume_columns]
    return volume


class SurfaceRenderer:
    """Draws maps within `mask`, [grayordinate]. `read_image` returns an output by its name.

    `find_anatomy` returns the background of the subcortex, given its mask and grid.
    """

    def __init__(
        self,
        mask: Mask,
        models: BrainModels,
        find_anatomy: Callable[[Mask, Grid], Anatomy | None],
        read_image: Callable[[str], Floats],
    ) -> None:
        self._mask, self._models = mask, models
        self._read_image = functools.lru_cache(2)(read_image)
        self._views = {
            name: [_View.from_mesh(mesh, side) for side in (-1, 1)]
            for name, mesh in models.meshes.items()
        }
        self.subcortex, self.note = None, ""
        if mask[models.volume_columns].any():
            volume_mask = scatter_subcortex(mask, models) > 0
            grid = Grid(models.axis.volume_shape, models.axis.affine)
            anatomy = find_anatomy(volume_mask, grid)
            self.subcortex = VolumeRenderer(volume_mask, grid, anatomy, read_image)
            self.note = f"It shows the subcortex. {self.subcortex.note}"

    def _draw_hemisphere(self, layer: Layer, name: str) -> list[Tile]:
        columns = self._models.surface_columns[name]
        values = np.full(self._models.axis.nvertices[name], np.nan)
        values[self._models.axis.vertex[columns]] = layer.values[columns]
        if name not in self._views:
            label = f"{format_structure(name)}: value against vertex index"
            return [Tile(_plot_vertices(layer, values), label, None)]
        labels = (
            ["Left, lateral", "Left, medial"]
            if name == LEFT_CORTEX
            else ["Right, medial", "Right, lateral"]
        )
        colours = layer.scale.compute_pixels(values)
        return [
            Tile(view.paint_vertices(colours), label, None)
            for view, label in zip(self._views[name], labels, strict=True)
        ]

    def draw_panels(self, panels: Sequence[MapPanel], heading: str) -> list[Drawing]:
        """Draw each map, with one colour scale for all structures."""
        drawings = []
        for panel in panels:
            values = self._read_image(panel.image).reshape(len(self._mask), -1)
            panel = replace(panel, outlines=[])
            values = apply_significance(panel, values[:, panel.volume or 0], self._read_image)
            layer = Layer.from_values(panel, heading, values, self._mask)
            names = sorted(self._models.surface_columns)
            tiles = [tile for name in names for tile in self._draw_hemisphere(layer, name)]
            cortex_width = sum(tile.image.width for tile in tiles)
            width = max(_FIGURE_WIDTH, cortex_width + 600 * bool(self.subcortex))
            if self.subcortex:
                voxels = replace(layer, values=scatter_subcortex(layer.values, self._models))
                tiles += self.subcortex.cut_three_planes(voxels, width - cortex_width, _VIEW_HEIGHT)
            drawings.append(
                draw_mosaic(tiles, width, layer.list_titles(), layer.scale, panel.units)
            )
        return drawings
