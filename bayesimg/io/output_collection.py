"""The images and files of a run, held until they are written or looked up."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bayesimg.geometry.domain import Domain
from bayesimg.geometry.grid import Grid
from bayesimg.io.image_output import OutputImage

# The names under which FSL writes a test's z, and the NIfTI intent that tells a viewer so.
_Z_MAP_NAME, _Z_SCORE_INTENT = re.compile(r"zf?stat\d+"), 5
_TIME_SERIES_NAME = re.compile(r"res4d|(mean|std)_response_.*")


class _Destination(Protocol):
    def check_names(self, images: Iterable[str], files: Iterable[str]) -> object: ...


class OutputCollection:
    """Outputs by their names, which are relative to the output directory.

    The names of images have no extension. `prefix` is that of the run's own files.
    """

    def __init__(self, prefix: str = "", destination: _Destination | None = None) -> None:
        self.prefix, self._destination = prefix, destination
        self.images: dict[str, OutputImage] = {}
        self.texts: dict[str, str] = {}
        self.file_writers: dict[str, Callable[[Path], object]] = {}
        self.completion_markers: list[str] = []

    def select(self, new_names: Mapping[str, str]) -> OutputCollection:
        """Return the outputs that are keys of `new_names`, under those names."""

        def rename[Value](values: dict[str, Value]) -> dict[str, Value]:
            return {new_names[name]: value for name, value in values.items() if name in new_names}

        selected = OutputCollection(self.prefix)
        selected.images, selected.texts = rename(self.images), rename(self.texts)
        selected.file_writers = rename(self.file_writers)
        return selected

    def check_names(self, images: Iterable[str] = (), files: Iterable[str] = ()) -> None:
        """Reject before any work the names that could not, or may not, be written later."""
        if self._destination:
            self._destination.check_names(images, files)

    def add_volumes(
        self,
        name: str,
        generate_volumes: Callable[[], Iterable[NDArray[Any]]],
        volume_count: int,
        grid: Grid,
        intent: int = 0,
        dtype: DTypeLike | None = None,
    ) -> None:
        """Add an image whose volumes are computed only when needed, perhaps more than once.

        Without a `dtype`, it is stored as uint8, int32 or float32, as suits the first volume.
        """
        if _Z_MAP_NAME.fullmatch(Path(name).name) and not grid.intent_name:
            intent = _Z_SCORE_INTENT
        is_series = bool(grid.brain_models and _TIME_SERIES_NAME.fullmatch(Path(name).name))
        self.images[name] = OutputImage(
            generate_volumes, volume_count, grid, intent, dtype, is_series
        )

    def add_image(self, name: str, array: NDArray[Any], grid: Grid, intent: int = 0) -> None:
        """Add an image, [x, y, z] or [x, y, z, volume]."""
        volumes = np.moveaxis(array.reshape(*grid.shape, -1), 3, 0)
        self.add_volumes(name, lambda: volumes, len(volumes), grid, intent)

    def add_rows(
        self,
        name: str,
        rows: Sequence[NDArray[Any]] | NDArray[Any],
        voxels: Domain,
        grid: Grid,
        intent: int = 0,
    ) -> None:
        """Add an image from [volume, voxel], never holding more than one whole volume."""

        def generate_volumes() -> Iterable[NDArray[Any]]:
            for row in rows:
                yield voxels.scatter(row if row.dtype.kind in "iub" else row.astype(np.float32))

        self.add_volumes(name, generate_volumes, len(rows), grid, intent)

    def add_text(self, name: str, text: str, *, marks_completion: bool = False) -> None:
        """Add a text file. One that `marks_completion` is moved into place after the others."""
        self.completion_markers += [name] * marks_completion
        self.texts[name] = text

    def add_file(self, name: str, write: Callable[[Path], object]) -> None:
        """Add a file that `write` creates, given its path, perhaps more than once."""
        self.file_writers[name] = write
