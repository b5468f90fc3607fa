"""Write images: NIfTI a volume at a time, and CIFTI-2 and GIFTI whole."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import nibabel as nib
import numpy as np
from isal import igzip
from numpy.typing import DTypeLike, NDArray

from bayesimg.errors import InputError
from bayesimg.geometry.grid import Grid
from bayesimg.io.images import (
    FSL_COEFFICIENT_INTENTS,
    SECONDS_PER_UNIT,
    VECTOR_INTENT,
    create_grid,
    strip_image_extension,
)
from bayesimg.io.surface_images import (
    build_surface_image,
    select_extension,
)

_GEOMETRY_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units", "dim_info"),
)


def _open_output_file(path: Path, mode: str) -> IO[bytes]:
    if path.suffix.lower() == ".gz":
        return igzip.IGzipFile(path, mode, compresslevel=1, mtime=0)  # type: ignore[return-value]
    return path.open(mode)


@dataclass(frozen=True)
class ImageFormat:
    """The file format that FSLOUTPUTTYPE asks for."""

    version: int = 1
    is_pair: bool = False
    is_compressed: bool = True

    @classmethod
    def from_environment(cls, name: str = "") -> ImageFormat:
        """Read FSLOUTPUTTYPE. Unset, it follows the extension of `name`, or else is NIFTI_GZ."""
        if not (requested := os.environ.get("FSLOUTPUTTYPE")):
            extension = name.removeprefix(strip_image_extension(name)).lower() or ".nii.gz"
            return cls(1, not extension.startswith(".nii"), extension.endswith(".gz"))
        formats = {
            f"NIFTI{'2' * (version - 1)}{'_PAIR' * pair}{'_GZ' * is_compressed}": cls(
                version, pair, is_compressed
            )
            for version in (1, 2)
            for pair in (False, True)
            for is_compressed in (True, False)
        }
        if requested.strip().upper() not in formats:
            raise InputError(
                f"FSLOUTPUTTYPE: expected one of {', '.join(formats)}; found {requested}"
            )
        return formats[requested.strip().upper()]

    def list_file_names(self, name: str) -> list[str]:
        """Return an image's file names, the header's first."""
        parts = (".hdr", ".img") if self.is_pair else (".nii",)
        return [name + part + ".gz" * self.is_compressed for part in parts]


@dataclass(frozen=True, eq=False)
class OutputImage:
    """An image whose volumes are generated when it is written or converted."""

    generate_volumes: Callable[[], Iterable[NDArray[Any]]]
    volume_count: int
    grid: Grid
    intent: int = 0
    dtype: DTypeLike | None = None
    is_time_series: bool = False

    @property
    def has_time_axis(self) -> bool:
        """Whether its volumes are times, with a known step."""
        return self.is_time_series and int(self.grid.header["xyzt_units"]) & 56 in SECONDS_PER_UNIT

    def list_file_names(self, name: str, image_format: ImageFormat) -> list[str]:
        """Return its file names. `image_format` applies only to volumes."""
        if models := self.grid.brain_models:
            return [name + select_extension(models, is_series=self.has_time_axis)]
        return image_format.list_file_names(name)


def _build_header(image: OutputImage, dtype: Any, image_format: ImageFormat) -> Any:
    grid = image.grid
    shape = (*grid.shape, image.volume_count) if image.volume_count > 1 else grid.shape
    if image.intent == VECTOR_INTENT:
        shape = (*grid.shape, 1, image.volume_count)
    classes: Any = (
        (nib.nifti1.Nifti1Header, nib.nifti1.Nifti1PairHeader),
        (nib.nifti2.Nifti2Header, nib.nifti2.Nifti2PairHeader),
    )
    # NIfTI-1 holds each size in 16 bits.
    header = classes[image_format.version == 2 or max(shape) >= 2**15][image_format.is_pair]()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header.set_slope_inter(1.0, 0.0)
    if (geometry := grid.header) is None:
        geometry = create_grid(grid.shape, grid.affine, "aligned").header
    for field in _GEOMETRY_FIELDS:
        header[field] = geometry[field]
    header["pixdim"][:5], header["intent_code"] = geometry["pixdim"][:5], image.intent
    if image.intent in FSL_COEFFICIENT_INTENTS:
        for field in ("intent_p1", "intent_p2", "intent_p3"):
            header[field] = geometry[field]
    header["intent_name"], header["descrip"] = grid.intent_name, grid.description
    return header


def _select_output_dtype(volume: NDArray[Any]) -> type[np.generic]:
    if volume.dtype in (bool, np.uint8):
        return np.uint8
    if volume.dtype.kind not in "iu":
        return np.float32
    return np.int32 if volume.min() >= -(2**31) and volume.max() < 2**31 else np.int64


def _convert_volumes(
    image: OutputImage, image_format: ImageFormat
) -> tuple[Any, Iterator[NDArray[Any]]]:
    """Return the header and the volumes. The first sets the data type: an integer, or float32."""
    first = next(remaining := iter(image.generate_volumes()))
    dtype = np.dtype(image.dtype or _select_output_dtype(first))
    casting: Any = "unsafe" if dtype.kind == "f" else "same_value"
    volumes = itertools.chain([first], remaining)
    converted = (volume.astype(dtype, casting=casting, copy=False) for volume in volumes)
    return _build_header(image, dtype, image_format), converted


def write_image(path: Path, image: OutputImage, image_format: ImageFormat) -> None:
    """Write `image` one volume at a time. `path` has no extension."""
    paths = [Path(name) for name in image.list_file_names(str(path), image_format)]
    if image.grid.brain_models:
        _build_stored_image(image, path.name).to_filename(paths[0])
        return
    header, volumes = _convert_volumes(image, image_format)
    if image_format.is_pair:
        with _open_output_file(paths[0], "wb") as file:
            header.write_to(file)
    with _open_output_file(paths[-1], "wb") as file:
        if not image_format.is_pair:
            header.write_to(file)
        for volume in volumes:
            file.write(volume.ravel(order="F").view(np.uint8).data)


def build_nibabel_image(image: OutputImage, name: str = "") -> Any:
    """Return in memory what `write_image` writes. Surface images store their `name`."""
    stored, models = _build_stored_image(image, name), image.grid.brain_models
    return nib.Cifti2Image.from_bytes(stored.to_bytes()) if models and models.cifti_xml else stored


def _build_stored_image(image: OutputImage, name: str) -> Any:
    header, volumes = _convert_volumes(image, ImageFormat())
    array = np.empty((*image.grid.shape, image.volume_count), header.get_data_dtype(), order="F")
    with np.errstate(all="ignore"):
        for index, volume in enumerate(volumes):
            array[..., index] = volume.reshape(image.grid.shape)
    if models := image.grid.brain_models:
        values = array[:, 0, 0].T
        return build_surface_image(values, models, header, name, is_series=image.has_time_axis)
    image_class: Any = nib.Nifti2Image if isinstance(header, nib.Nifti2Header) else nib.Nifti1Image
    return image_class(array.reshape(header.get_data_shape()), header.get_best_affine(), header)
