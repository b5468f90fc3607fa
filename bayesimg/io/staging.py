"""Write files to a staging directory and rename them, so that a kill at any moment loses nothing.

Until all are written, the earlier result is untouched. Then one rename makes the staging directory
`NAME.pending`, with a plan of the remaining moves, which a later process can complete.
"""

import contextlib
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from bayesimg.errors import InputError

_PLAN_NAME = ".plan.json"


@contextlib.contextmanager
def create_staging_directory(directory: Path, run_name: str) -> Iterator[Path]:
    """Yield a hidden directory in `directory`. The caller holds the lock of `run_name`."""
    # Under that lock, any other staging directory of this name is that of a killed run.
    for abandoned in directory.glob(f".{glob.escape(run_name)}.????????/"):
        shutil.rmtree(abandoned, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(prefix=f".{run_name}.", dir=directory) as stage:
            yield Path(stage)
    except OSError as error:
        if error.errno and error.filename is None:  # a failed write names no file
            error.filename = str(directory)
        raise


def is_inside(path: Path, directory: Path) -> bool:
    """Return whether a file's name, rather than its link target, is within `directory`."""
    return path.parent.resolve().is_relative_to(directory.resolve())


def _move_files(pending: Path, names: Sequence[str], stale_names: Sequence[str]) -> None:
    directory = pending.parent
    remaining = [name for name in names if (pending / name).exists()]
    # The old provenance file goes first and the new one comes last, so two runs never mix.
    for name in (*reversed(remaining), *stale_names):
        (directory / name).unlink(missing_ok=True)
    for emptied in {(directory / name).parent for name in stale_names} - {directory}:
        with contextlib.suppress(OSError):
            emptied.rmdir()
    for name in remaining:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (pending / name).replace(directory / name)
    shutil.rmtree(pending, ignore_errors=True)


def publish_files(
    stage: Path, pending: Path, names: Sequence[str], stale_names: Sequence[str]
) -> None:
    """Move `names` out of `stage` in order, and remove `stale_names`, under the directory lock."""
    plan = {"names": names, "leftovers": stale_names}
    (stage / _PLAN_NAME).write_text(json.dumps(plan), "utf-8")
    stage.rename(pending)
    try:
        _move_files(pending, names, stale_names)
    except KeyboardInterrupt, SystemExit:
        _move_files(pending, names, stale_names)
        raise


def find_pending_directories(directory: Path) -> list[Path]:
    """Return the directories of runs that are renaming their files, or were killed doing so."""
    # In a shared directory, another user's plan must not move or remove this user's files.
    candidates = directory.glob("*bayesimg-*.pending/")
    return [path for path in candidates if _get_owner(path) == os.getuid()]


def _get_owner(path: Path) -> int | None:
    with contextlib.suppress(FileNotFoundError):  # a live run has just removed it
        return path.lstat().st_uid
    return None


def recover_pending_files(directory: Path) -> None:
    """Complete the renames of killed runs. The caller holds the directory lock."""
    for pending in find_pending_directories(directory):
        if not any(path.is_file() for path in pending.rglob("*")):
            shutil.rmtree(pending)  # only its removal was interrupted
            continue
        try:
            plan = json.loads((pending / _PLAN_NAME).read_bytes())
            names, stale_names = plan["names"], plan["leftovers"]
            if not (
                all(is_inside(pending / name, pending) for name in names)
                and all(is_inside(directory / name, directory) for name in stale_names)
            ):
                raise ValueError(f"{_PLAN_NAME} lists a file outside the output directory")
            plan_time = (pending / _PLAN_NAME).stat().st_mtime_ns
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"{pending} contains the staged files of an interrupted run, but its plan is "
                f"corrupt ({error}): move them to the parent directory, or remove it"
            ) from error
        remaining = [name for name in names if (pending / name).exists()]
        for path in (directory / name for name in remaining + stale_names):
            if path.exists() and path.stat().st_mtime_ns > plan_time:
                raise InputError(
                    f"{pending} contains the staged files of an interrupted run, which would "
                    f"replace the newer {path}: move that file, or remove the directory"
                )
        _move_files(pending, names, stale_names)
