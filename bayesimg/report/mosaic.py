"""Lay out a row of slices with their labels and a colour bar, as PNG and SVG.

Matplotlib would take ten times as long, and a report may hold a hundred maps.
"""

import base64
import functools
import html
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from bayesimg.report.colours import ColourScale

# The directions at the left and right edges of a sagittal, a coronal and an axial slice.
_EDGE_MARKS = ("AP", "RL", "RL")
_TEXT_ANCHORS = {"l": "start", "m": "middle", "r": "end"}
_FONT_SIZES_PER_ROW = 80
_BAR_WIDTH, _BAR_BACKGROUND = 13, (110, 110, 110, 255)  # the width is in font sizes


@dataclass(frozen=True)
class Drawing:
    """One figure, in both formats."""

    png: bytes
    svg: bytes


@dataclass(frozen=True)
class Tile:
    """A slice normal to the anatomical `axis`, which is None if the orientation is unknown."""

    image: Image.Image
    label: str
    axis: int | None


def encode_data_uri(png: bytes) -> str:
    """Return a PNG as a data URI."""
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _encode_png(image: Image.Image) -> bytes:
    image.save(file := io.BytesIO(), "png", compress_level=2)
    return file.getvalue()


@functools.cache
def _load_font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib as mpl

    path = Path(mpl.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)


def format_number(value: float) -> str:
    """Return three significant digits, with no exponent for values in the thousands."""
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value + 0:.3g}"


class _Canvas:
    """Rasters and text on black. Text stays text in the SVG."""

    def __init__(self, width: int, height: int, font_size: int) -> None:
        self.font = _load_font(font_size)
        self.raster = Image.new("RGB", (width, height))
        self._texts: list[tuple[int, int, str, str]] = []

    def add_text(self, x: float, baseline: float, text: str, alignment: str = "l") -> None:
        printable = "".join(character if character.isprintable() else " " for character in text)
        self._texts.append((round(x), round(baseline), printable, alignment))

    def render_drawing(self) -> Drawing:
        width, height = self.raster.size
        elements = [
            '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
            f'viewBox="0 0 {width} {height}" width="180mm" height="{180 * height / width:.2f}mm" '
            f'font-family="DejaVu Sans, sans-serif" font-size="{self.font.size}" fill="white">',
            f'<image width="{width}" height="{height}" '
            f'xlink:href="{encode_data_uri(_encode_png(self.raster))}"/>',
        ]
        draw = ImageDraw.Draw(labelled := self.raster.copy())
        for x, y, text, alignment in self._texts:
            draw.text((x, y), text, "white", self.font, anchor=f"{alignment}s")
            anchor = _TEXT_ANCHORS[alignment]
            elements.append(
                f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(text)}</text>'
            )
        return Drawing(_encode_png(labelled), "\n".join([*elements, "</svg>\n"]).encode())


def _add_colour_bar(canvas: _Canvas, scale: ColourScale, units: str, left: int, top: int) -> None:
    """Add the bar, with an arrowhead and the extreme value at an end that saturates."""
    size = round(canvas.font.size)
    width = _BAR_WIDTH * size
    pixels = scale.compute_pixels(np.linspace(scale.low, scale.high, width)[None].repeat(size, 0))
    bar = Image.new("RGBA", (width, size), _BAR_BACKGROUND)
    bar.alpha_composite(Image.fromarray(pixels))
    canvas.raster.paste(bar, (left, top))
    ends = (0, -1, scale.low, scale.minimum), (width - 1, 1, scale.high, scale.maximum)
    for (offset, sign, limit, extreme), saturates in zip(ends, scale.saturation, strict=True):
        x = left + offset
        canvas.add_text(x, top + 2.1 * size, format_number(limit), "m")
        if saturates:
            corners = [(x, top), (x + sign * size * 0.8, top + size / 2), (x, top + size - 1)]
            ImageDraw.Draw(canvas.raster).polygon(corners, tuple(pixels[0, offset, :3].tolist()))
            text = f"{'max' if sign > 0 else 'min'} {format_number(extreme)}"
            canvas.add_text(x + sign * size, top + 0.9 * size, text, "l" if sign > 0 else "r")
    is_short = canvas.font.getlength(units) < width - 5 * size
    canvas.add_text(left + width / 2, top + (2.1 if is_short else -0.3) * size, units, "m")


def draw_mosaic(
    tiles: Sequence[Tile], width: int, titles: Sequence[str], scale: ColourScale, units: str
) -> Drawing:
    """Draw `tiles`, whose widths add up to `width` at most, below up to two lines of `titles`."""
    size = width // _FONT_SIZES_PER_ROW
    top, tile_height = 4 * size, max(tile.image.height for tile in tiles)
    canvas = _Canvas(width, top + tile_height + 2 * size, size)
    bar_left = width - (_BAR_WIDTH + 8) * size
    for row, title in enumerate(titles):
        max_length = int(len(title) * (bar_left - 8 * size) / (canvas.font.getlength(title) or 1))
        text = title if len(title) <= max_length else title[: max_length - 1] + "…"
        canvas.add_text(size / 2, (1.5 + 1.4 * row) * size, text)
    _add_colour_bar(canvas, scale, units, bar_left, round(1.3 * size))
    gap = (width - sum(tile.image.width for tile in tiles)) / len(tiles)
    x, baseline = gap / 2, top + tile_height + 1.3 * size
    for tile in tiles:
        canvas.raster.paste(tile.image, (round(x), top + (tile_height - tile.image.height) // 2))
        centre = x + tile.image.width / 2
        canvas.add_text(centre, baseline, tile.label, "m")
        if tile.axis is not None:
            offset = max(0.38 * tile.image.width, canvas.font.getlength(tile.label) / 2 + size)
            for sign, mark in zip((-1, 1), _EDGE_MARKS[tile.axis], strict=True):
                canvas.add_text(centre + sign * offset, baseline, mark, "m")
        x += tile.image.width + gap
    return canvas.render_drawing()
