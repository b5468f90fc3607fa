"""Encode maps for the page's three-plane viewer, NiiVue, whose copy nilearn distributes."""

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from bayesimg.arrays import Floats
from bayesimg.report.colours import Pixels, get_palette
from bayesimg.report.layers import Layer

_MAX_ENCODED_SIZE = 12 * 2**20  # of all maps in a page
# A map of more voxels gets the smaller number of levels, which compresses far better.
_LEVEL_COUNTS, _MAX_PRECISE_VOXEL_COUNT = (4000, 250), 500_000
_MAX_TEXTURE_LENGTH = 1024


def _encode_array(array: NDArray[Any]) -> str:
    return base64.b64encode(isal_zlib.compress(array.tobytes("F"), 2)).decode()


def _encode_header(shape: Sequence[int], affine: Floats) -> str:
    """Encode the 352 bytes that precede the data in a NIfTI file of uint8."""
    header = nib.Nifti1Header(endianness="<")
    header.set_data_shape(shape)
    header.set_data_dtype(np.uint8)
    header.set_zooms(np.linalg.norm(affine[:3, :3], axis=0))
    header.set_sform(affine, "aligned")
    header.set_data_offset(352)
    header.set_slope_inter(1, 0)
    header["cal_max"] = 255
    return _encode_array(np.frombuffer(header.binaryblock + bytes(4), np.uint8))


@dataclass(eq=False)
class ViewerScene:
    """Anatomy in RAS order, and maps whose voxels each cover `factors` of its voxels."""

    anatomy: Pixels
    anatomy_affine: Floats
    map_affine: Floats
    factors: NDArray[Any]
    has_orientation: bool
    maps: list[dict[str, Any]] = field(default_factory=list)

    def add_map(self, layer: Layer, position: Sequence[int]) -> None:
        """Add a map, to open at the voxel `position`.

        Code 0 is NaN, 1 is below the scale, 2 + k is its level k, and the next code is above it.
        """
        values, scale = layer.values, layer.scale
        level_count = _LEVEL_COUNTS[values.size > _MAX_PRECISE_VOXEL_COUNT]
        codes, is_visible = np.zeros(values.shape, "<u2", "F"), ~np.isnan(values)
        levels = np.rint(scale.normalise_values(values[is_visible]) * level_count)
        codes[is_visible] = np.clip(levels, -1, level_count + 1) + 2
        self.maps.append(
            {
                "title": layer.title,
                "units": layer.panel.units,
                "low": scale.low,
                "high": scale.high,
                "threshold": 0.75 * scale.opaque_from,
                "levelCount": level_count,
                "palette": _encode_array(get_palette(scale.palette_name).ravel()),
                "position": list(position),
                "priority": layer.peak_priority,
                "codes": _encode_array(codes),
            }
        )


def _encode_scene(scene: ViewerScene) -> dict[str, Any]:
    map_shape = (scene.anatomy.shape // scene.factors).tolist()
    return {
        "anatomy": _encode_array(scene.anatomy),
        "anatomyHeader": _encode_header(scene.anatomy.shape, scene.anatomy_affine),
        "mapHeader": _encode_header(map_shape, scene.map_affine),
        "shape": map_shape,
        "affine": scene.map_affine[:3].tolist(),
        "hasOrientation": scene.has_orientation,
    }


def encode_scenes(scenes: Sequence[ViewerScene]) -> dict[str, Any] | None:
    """Return the data that viewer.js reads, or None if there is no map to show."""
    scenes = [scene for scene in scenes if max(scene.anatomy.shape) <= _MAX_TEXTURE_LENGTH]
    maps: list[dict[str, Any]] = [
        entry | {"scene": k} for k, scene in enumerate(scenes) for entry in scene.maps
    ]
    if not maps:
        return None
    order = sorted(range(len(maps)), key=lambda k: -maps[k]["priority"])
    sizes = np.cumsum([len(maps[k]["codes"]) for k in order])
    retained = sorted(order[: max(int(np.sum(sizes <= _MAX_ENCODED_SIZE)), 1)])
    return {
        "scenes": list(map(_encode_scene, scenes)),
        "maps": [maps[k] for k in retained],
        "firstIndex": retained.index(order[0]),
        "omittedCount": len(maps) - len(retained),
    }


@functools.cache
def read_scripts() -> dict[str, str]:
    """Return NiiVue and viewer.js by their SHA-256, or nothing if NiiVue is not installed."""
    # Importing nilearn would take a second, and the file has moved between its releases.
    spec = importlib.util.find_spec("nilearn")
    path = spec and spec.origin and next(Path(spec.origin).parent.rglob("niivue.umd.js"), None)
    if not path:
        return {}
    files = path, resources.files(__package__).joinpath("viewer.js")
    return {
        base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(): script
        for script in (file.read_text("utf-8") for file in files)
    }
