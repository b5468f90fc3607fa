"""Arrays that are kept in a temporary file, because together they would not fit into memory."""

import tempfile
import threading
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


class ArrayStore:
    """Stores arrays by key, from any thread.

    The file has no name, so it disappears with the store or the process. It is created in
    `directory`, by default the system's temporary directory.
    """

    def __init__(self, directory: Path | None = None) -> None:
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._offsets: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def save_array(self, key: Hashable, array: NDArray[Any]) -> None:
        """Append `array` to the file."""
        with self._lock:
            self._offsets[key] = self._file.seek(0, 2)
            np.save(self._file, array)

    def load_array(self, key: Hashable) -> NDArray[Any]:
        """Return a copy of the array that was saved under `key`."""
        with self._lock:
            self._file.seek(self._offsets[key])
            return np.load(self._file)
