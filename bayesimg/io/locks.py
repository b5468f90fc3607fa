"""File locks that keep processes from changing each other's files in an output directory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from bayesimg.errors import InputError

# The directory lock is held only for renames.
DIRECTORY_TIMEOUT_SECONDS = 60.0


@contextlib.contextmanager
def _hold_lock(path: Path, timeout: float, holder: str) -> Iterator[None]:
    """Hold a lock, then remove its file and any empty directories that were created for it."""
    created = [directory for directory in path.parents if not directory.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(path).acquire(timeout, 0.01)
        except filelock.Timeout:
            raise InputError(
                f"{path.parent} is locked: {holder} is writing to it. Wait for it to finish, or "
                "choose another output directory"
            ) from None
        with lock:
            try:
                yield
            finally:
                # filelock retries if the file that it has locked was unlinked.
                path.unlink(missing_ok=True)
    finally:
        with contextlib.suppress(OSError):
            for directory in created:
                directory.rmdir()


def lock_run(directory: Path, run_name: str) -> contextlib.AbstractContextManager[None]:
    """Lock the staging directories, checkpoints and provenance file of one run, or fail at once.

    Runs with other names, such as shards or `segment` on other images, can share the directory.
    """
    return _hold_lock(directory / f".{run_name}.lock", 0, f"another process ({run_name})")


def lock_directory(directory: Path) -> contextlib.AbstractContextManager[None]:
    """Lock all files in `directory` against renames and removals by other runs."""
    return _hold_lock(directory / ".bayesimg.lock", DIRECTORY_TIMEOUT_SECONDS, "another process")
