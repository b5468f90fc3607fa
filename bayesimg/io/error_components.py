"""The file of error components, from which regional means get their SDs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bayesimg.arrays import Floats
from bayesimg.errors import InputError
from bayesimg.geometry.domain import Domain
from bayesimg.io.archives import CORRUPT_ARCHIVE_ERRORS, check_format_version, read_arrays
from bayesimg.io.images import Image
from bayesimg.io.output_collection import OutputCollection
from bayesimg.stats.error_components import estimate_component_dof

ERROR_COMPONENTS_NAME = "error_components.npz"
_FORMAT = 1
# With fewer degrees of freedom than 2, less a margin for their estimation, no SD is stored.
MIN_COMPONENT_DOF = 1.8
_SAMPLE_SIZE = 256

# A map's name, its values [voxel], and its error components [component, voxel].
type MapErrors = tuple[str, Floats, Floats]


def _sample_values(values: Floats) -> Floats:
    return np.nan_to_num(values[:: len(values) // _SAMPLE_SIZE + 1].astype(np.float32))


def _write_components(path: Path, voxels: Domain, maps: Iterable[MapErrors]) -> None:
    arrays: dict[str, Any] = {
        "format": _FORMAT,
        "shape": voxels.mask.shape,
        "mask": np.packbits(voxels.mask.ravel(order="F")),
    }
    for name, values, components in maps:
        scale = np.maximum(components.max(axis=0), -components.min(axis=0)).astype(np.float32) / 127
        scale[~np.isfinite(scale)] = 0
        scaled = np.divide(components, scale, dtype=np.float32)
        scaled[:, scale == 0] = 0
        quantised = np.rint(scaled, out=scaled).astype(np.int8)
        if (dof := estimate_component_dof(scaled)) >= MIN_COMPONENT_DOF:
            fields = {"components": quantised, "scale": scale, "dof": round(dof, 1)}
            fields["sample"] = _sample_values(values)
            arrays |= {f"{name}/{key}": array for key, array in fields.items()}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def add_error_components(
    outputs: OutputCollection,
    voxels: Domain,
    generate_maps: Callable[[], Iterable[MapErrors]],
    prefix: str = "",
) -> None:
    """Add the file, at one byte for each component and voxel. It is computed only if written."""

    def write(path: Path) -> None:
        with np.errstate(all="ignore"):
            _write_components(path, voxels, generate_maps())

    outputs.add_file(prefix + ERROR_COMPONENTS_NAME, write)


@dataclass(frozen=True, eq=False)
class StoredComponents:
    """One map's components, which are `quantised` [component, voxel] times `scale` [voxel]."""

    voxels: Domain
    quantised: Floats
    scale: Floats
    dof: float
    sample: Floats

    def matches(self, values: Floats) -> bool:
        """Return whether the image `values` is the map that they were stored with."""
        return np.allclose(_sample_values(self.voxels.gather(values)), self.sample, 1e-4, 0)


def read_error_components(path: Path, like: Image) -> dict[str, StoredComponents]:
    """Read the components of each map, by its name. There are none for another grid than `like`."""
    try:
        arrays = read_arrays(path)
        check_format_version(str(path), "error components", int(arrays["format"]), _FORMAT)
        if tuple(arrays["shape"]) != like.grid.shape:
            return {}
        mask = np.unpackbits(arrays["mask"], count=like.grid.size).astype(bool)
        voxels = like.grid.create_domain(mask.reshape(like.grid.shape, order="F"))
        names = [key.removesuffix("/scale") for key in arrays if key.endswith("/scale")]
        return {
            name: StoredComponents(
                voxels,
                arrays[f"{name}/components"].reshape(-1, len(voxels)),
                arrays[f"{name}/scale"].reshape(len(voxels)),
                float(arrays[f"{name}/dof"]),
                arrays[f"{name}/sample"],
            )
            for name in names
        }
    except InputError:
        raise
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise InputError(f"cannot read {path} as error components: {error}") from error
