"""Draw the maps of one voxel grid over anatomy."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from bayesimg.arrays import Floats, Mask
from bayesimg.geometry.grid import Grid
from bayesimg.report import cuts
from bayesimg.report.colours import Pixels
from bayesimg.report.contents import MapPanel
from bayesimg.report.layers import Layer, apply_significance
from bayesimg.report.mosaic import Drawing, Tile, draw_mosaic, format_number
from bayesimg.report.viewer import ViewerScene

# The second width, for grids of many voxels, prints at 280 dpi across 180 mm.
_FIGURE_WIDTHS, _MIN_WIDE_VOXEL_COUNT = (1120, 2000), 45
_MAX_TILE_HEIGHT_FRACTION = 0.3
_MAX_UPSAMPLING, _MAX_UPSAMPLED_LENGTH = 4, 230
_MARGIN_MM = 6.0
_OUTLINE_COLOURS = np.array([(51, 178, 255), (255, 64, 25), (255, 230, 25), (51, 230, 76)])


@dataclass(frozen=True, eq=False)
class Anatomy:
    """A background image, [x, y, z], on any grid. `description` names it in the page."""

    values: Floats
    affine: Floats
    description: str


def _find_peaks(layer: Layer) -> list[cuts.VoxelIndex]:
    values = np.nan_to_num(layer.values).astype(float)
    scores = np.abs(values) if layer.panel.signed or layer.is_thresholded else values
    return cuts.find_peaks(scores, min(layer.scale.opaque_from, (1 - 1e-9) * scores.max()))


def _cut_slice(volume: NDArray[Any], axis: int, index: int) -> NDArray[Any]:
    """Return [row, column, ...], with right or anterior on the left, as in FSL."""
    return np.ascontiguousarray(np.moveaxis(volume, axis, 0)[index, ::-1, ::-1].swapaxes(0, 1))


def _convert_to_grey(values: Floats) -> Pixels:
    values = np.nan_to_num(values, posinf=0, neginf=0)
    sample = values[::2, ::2, ::2]
    low, high = np.quantile(sample[sample != 0], (0.002, 0.995)) if sample.any() else (0, 1)
    low = min(low, 0)
    return (np.clip((values - low) / ((high - low) or 1), 0, 1) * 230).astype(np.uint8)


def _draw_outlines(image: Image.Image, labels: Floats) -> Image.Image:
    """Colour the inner boundary of each label, [row, column]."""
    levels = Image.fromarray(np.clip(np.nan_to_num(labels).round(), 0, 255).astype(np.uint8))
    resized = np.array(levels.resize(image.size, Image.Resampling.NEAREST))
    is_boundary = resized > ndimage.minimum_filter(resized, 4)
    pixels = np.array(image)
    pixels[is_boundary, :3] = _OUTLINE_COLOURS[(resized[is_boundary] - 1) % len(_OUTLINE_COLOURS)]
    return Image.fromarray(pixels)


class VolumeRenderer:
    """Draws maps within a non-empty `mask` on `grid`, and collects them for the viewer.

    Slices are planes of the grid, so that no map is interpolated. `read_image` returns an output
    by its name, as [x, y, z] or [x, y, z, volume].
    """

    def __init__(
        self, mask: Mask, grid: Grid, anatomy: Anatomy | None, read_image: Callable[[str], Floats]
    ) -> None:
        self._read_image = functools.lru_cache(2)(read_image)
        self._orientation = orientations.io_orientation(grid.affine)
        self._has_orientation = grid.has_orientation
        self._affine = cuts.compute_ras_affine(grid)
        self._spacing = voxel_sizes(self._affine)
        mask = orientations.apply_orientation(mask, self._orientation)
        grey = None if anatomy is None else _convert_to_grey(anatomy.values)

        def resample_anatomy(affine: Floats, shape: Sequence[int], order: int) -> Pixels:
            assert anatomy is not None
            matrix = np.linalg.solve(anatomy.affine, affine)
            return ndimage.affine_transform(
                grey, matrix, output_shape=tuple(shape), order=order, mode="grid-constant"
            )

        coarse = (
            mask * np.uint8(60) if grey is None else resample_anatomy(self._affine, mask.shape, 0)
        )
        # A small mask is shown within the whole head; a large one needs no more than a margin.
        is_bright = coarse > 50
        extent = mask if mask.sum() > 0.25 * is_bright.sum() else mask | is_bright
        margins = np.ceil(_MARGIN_MM / self._spacing).astype(int)
        self._box = tuple(
            slice(max(span.start - margin, 0), span.stop + margin)
            for span, margin in zip(
                ndimage.find_objects(extent.astype(np.uint8))[0], margins, strict=True
            )
        )
        self._affine = self._affine @ from_matvec(np.eye(3), [span.start for span in self._box])
        self._mask, self._anatomy = mask[self._box], coarse[self._box]
        self._factors, shape = np.ones(3, int), np.array(self._mask.shape)
        if anatomy is not None:
            to_anatomy = np.linalg.solve(anatomy.affine, self._affine)
            limits = np.clip(_MAX_UPSAMPLED_LENGTH // shape, 1, _MAX_UPSAMPLING)
            self._factors = np.clip(voxel_sizes(to_anatomy).round().astype(int), 1, limits)
        steps = 1 / self._factors
        anatomy_affine = self._affine @ from_matvec(np.diag(steps), (steps - 1) / 2)
        if self._factors.max() > 1:
            self._anatomy = resample_anatomy(anatomy_affine, shape * self._factors, 1)

        self.note = "The header gives no orientation, so left and right are unknown. "
        if self._has_orientation:
            self.note = "The subject's right (R) is on the left. Coordinates are in mm. "
        self.note += f"Background: {anatomy.description if anatomy else 'the analysed voxels'}."
        self.scene = ViewerScene(
            self._anatomy, anatomy_affine, self._affine, self._factors, self._has_orientation
        )

    def _crop_image(self, image: Floats) -> Floats:
        return orientations.apply_orientation(image, self._orientation)[self._box]

    def _read_cropped(self, name: str) -> Floats:
        return self._crop_image(self._read_image(name))

    def _build_layer(self, panel: MapPanel, heading: str) -> Layer:
        values = self._read_cropped(panel.brightness or panel.image)
        values = values[..., panel.volume or 0] if values.ndim == 4 else values
        values = apply_significance(panel, values, self._read_cropped)
        return Layer.from_values(panel, heading, values, self._mask)

    def _compute_overlay(self, layer: Layer, axis: int, index: int) -> Pixels:
        values = _cut_slice(layer.values, axis, index)
        pixels = layer.scale.compute_pixels(values)
        if layer.panel.brightness:
            directions = _cut_slice(self._read_cropped(layer.panel.image), axis, index)
            colours = np.abs(directions[..., np.argsort(self._orientation[:, 0])])
            colours = np.nan_to_num(colours * (values / layer.scale.high)[..., None])
            pixels[..., :3] = 255 * np.clip(colours, 0, 1)
        elif layer.scale.palette_name == "gray":  # which could not be told from the anatomy
            pixels[..., 3] = 255
        return pixels

    def _cut_tiles(
        self, layer: Layer, selected: list[tuple[int, int]], width: float, max_height: float
    ) -> list[Tile]:
        shape = self._mask.shape
        extents = np.array([np.delete(self._spacing * shape, axis) for axis, _ in selected])
        pixels_per_mm = min(0.98 * width / extents[:, 0].sum(), max_height / extents[:, 1].max())
        outlines = [self._read_cropped(name) for name in layer.panel.outlines]
        tiles = []
        for (axis, index), extent in zip(selected, extents, strict=True):
            size = tuple(np.maximum(extent * pixels_per_mm, 8).astype(int).tolist())
            grey = _cut_slice(self._anatomy, axis, int((index + 0.5) * self._factors[axis]))
            image = Image.fromarray(grey).resize(size, Image.Resampling.BILINEAR).convert("RGBA")
            overlay = Image.fromarray(self._compute_overlay(layer, axis, index))
            image.alpha_composite(overlay.resize(size, Image.Resampling.NEAREST))
            for labels in outlines:
                image = _draw_outlines(image, _cut_slice(labels, axis, index))
            label = cuts.format_slice_label(self._affine, shape, axis, index)
            tiles.append(
                Tile(image, label, axis) if self._has_orientation else Tile(image, "", None)
            )
        return tiles

    def _draw_layer(self, layer: Layer, peaks: list[cuts.VoxelIndex]) -> Drawing:
        width = _FIGURE_WIDTHS[max(self._anatomy.shape) >= _MIN_WIDE_VOXEL_COUNT]
        selected = cuts.select_cuts(self._mask, peaks)
        tiles = self._cut_tiles(layer, selected, width, _MAX_TILE_HEIGHT_FRACTION * width)
        titles = layer.list_titles()
        if layer.peak_priority == 2 and peaks and self._has_orientation:
            position = ", ".join(f"{round(c)}" for c in apply_affine(self._affine, peaks[0]))
            peak = layer.values[peaks[0]]
            level = layer.scale.opaque_from
            cluster = "Largest cluster" + f" beyond {level:g}" * bool(level)
            prefix = f"{cluster}: peak" if abs(peak) > level else "Peak"
            titles.append(f"{prefix} of {format_number(peak)} at ({position}) mm")
        return draw_mosaic(tiles, width, titles, layer.scale, layer.panel.units)

    def _add_to_viewer(self, layer: Layer, peaks: list[cuts.VoxelIndex]) -> cuts.VoxelIndex:
        position = peaks[0] if peaks else tuple(n // 2 for n in self._mask.shape)
        self.scene.add_map(layer, position)
        return position

    def add_to_viewer(self, panel: MapPanel) -> None:
        """Add a map to the viewer without drawing it."""
        self._add_to_viewer(self._build_layer(panel, ""), [])

    def cut_three_planes(self, layer: Layer, width: float, max_height: float) -> list[Tile]:
        """Cut an uncropped `layer` through its peak, and add it to the viewer."""
        layer = replace(layer, values=self._crop_image(layer.values))
        position = self._add_to_viewer(layer, _find_peaks(layer) if layer.peak_priority else [])
        return self._cut_tiles(layer, list(enumerate(position)), width, max_height)

    def draw_panels(self, panels: Sequence[MapPanel], heading: str) -> list[Drawing]:
        """Draw each map through the peaks of the nearest statistic among `panels`, if any."""
        layers = [self._build_layer(panel, heading) for panel in panels]
        priority = max(layer.peak_priority for layer in layers) or 1
        peak_lists = {
            k: _find_peaks(layer)
            for k, layer in enumerate(layers)
            if layer.peak_priority == priority
        }
        drawings = []
        for index, layer in enumerate(layers):
            peaks = peak_lists.get(min(peak_lists, key=lambda k: abs(k - index), default=-1), [])
            drawings.append(self._draw_layer(layer, peaks))
            if not layer.panel.brightness:
                self._add_to_viewer(layer, peaks)
        return drawings
