"""Atomic writes and memoised checksums, so that a rerun changes no file."""

import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any


def _get_temporary_path(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def write_if_changed(path: Path, text: str) -> None:
    """Replace the file `path` atomically, unless it already holds `text`."""
    content = text.encode("utf-8", "backslashreplace")
    if not (path.is_file() and path.read_bytes() == content):
        (temporary := _get_temporary_path(path)).write_bytes(content)
        temporary.replace(path)


def format_json(content: Any) -> str:
    """Return the text of a JSON file."""
    return json.dumps(content, indent=1) + "\n"


def read_record(path: Path) -> dict[str, Any]:
    """Read one of the cache's JSON files. A missing or corrupt one is empty."""
    try:
        content = json.loads(path.read_bytes())
    except OSError, ValueError:
        return {}
    return content if isinstance(content, dict) else {}


def link_file(source: Path, destination: Path) -> None:
    """Make `destination` a hard link to `source`, or else a copy, unless it is one already."""
    if destination.exists():
        expected, actual = source.stat(), destination.stat()
        if (expected.st_size, expected.st_mtime_ns) == (actual.st_size, actual.st_mtime_ns):
            return
    temporary = _get_temporary_path(destination)
    try:
        os.link(source, temporary)
    except OSError:
        shutil.copy2(source, temporary)
    temporary.replace(destination)


class ChecksumCache:
    """Checksums that are recomputed only when a file's size or timestamps change."""

    def __init__(self, path: Path) -> None:
        self._path, self._entries = path, read_record(path)

    def get_checksum(self, path: str | Path) -> str:
        """Return the SHA-256 of the file at `path`, following links."""
        status, key = os.stat(path), os.fspath(path)  # noqa: PTH116
        signature = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        if (entry := self._entries.get(key)) is None or entry[0] != signature:
            with Path(path).open("rb") as file:
                entry = [signature, hashlib.file_digest(file, "sha256").hexdigest()]
            self._entries[key] = entry
        return entry[1]

    def save(self) -> None:
        """Store the checksums for the next run."""
        write_if_changed(self._path, format_json(self._entries))
