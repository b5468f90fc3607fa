"""Decide from provenance files which existing files a run may replace or remove."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bayesimg.errors import InputError
from bayesimg.io import sources
from bayesimg.io.images import strip_image_extension
from bayesimg.io.staging import is_inside
from bayesimg.logs import get_logger

log = get_logger(__name__)

PROVENANCE_GLOB = "*bayesimg-*.json"
# Follows the stem of the provenance file, in the name of the directory of its report's figures.
FIGURES_SUFFIX = "_figures"
# Outputs lie up to two subdirectories below their provenance file.
_MAX_DEPTH = 3


@dataclass(frozen=True, eq=False)
class _Provenance:
    path: Path
    content: dict[str, Any]
    outputs: set[Path]


def compute_checksum(path: Path) -> str:
    """Return the size and CRC-32 of an output file."""
    return sources.InputFile(path).get_checksum()


def _read_provenance_files(directory: Path) -> list[_Provenance]:
    """Read those in `directory`. A corrupt one lists no files."""
    provenances = []
    for path in directory.glob(PROVENANCE_GLOB):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            content = json.loads(path.read_bytes())
            outputs = {directory / name for name in content["outputs"]}
            provenances.append(_Provenance(path, content, outputs))
    return provenances


class ExistingFiles:
    """A snapshot of which run wrote each file in an output directory.

    Without `overwrite`, a run replaces files only if it has a `replace_pattern`: those whose name
    (less any image extension) matches it, and those that its earlier provenance file lists.
    """

    def __init__(
        self, provenance_path: Path, command: str, *, overwrite: bool, replace_pattern: str
    ) -> None:
        self._directory, self._command = provenance_path.parent, command
        self._root = self._directory.resolve()
        self._provenance_path = self._root / provenance_path.name
        self._overwrite, self._replace_pattern = overwrite, replace_pattern
        self._read_directory = functools.cache(_read_provenance_files)
        self._inputs = sources.resolve_input_paths()

    @functools.cached_property
    def _earlier_run(self) -> _Provenance:
        path = self._provenance_path
        sources.reject_broken_link(path)
        if not path.exists():
            return _Provenance(path, {}, set())
        for provenance in self._read_directory(self._root):
            if provenance.path == path:
                # `bayesimg report` writes the report after the provenance file.
                provenance.outputs.add(path.with_suffix(".html"))
                return provenance
        log.warning("%s is corrupt, so the earlier run's other files are not removed", path)
        return _Provenance(path, {}, set())

    def _is_earlier_output(self, name: str) -> bool:
        """Return whether the earlier run wrote the file `name`, and it is unchanged since."""
        path, checksums = self._root / name, self._earlier_run.content.get("checksums")
        expected = checksums.get(name) if isinstance(checksums, dict) else None
        return path in self._earlier_run.outputs and (
            expected is None or not path.is_file() or compute_checksum(path) == expected
        )

    def _find_other_owners(self, name: str) -> list[_Provenance]:
        path = self._root / name
        return [
            provenance
            for directory in path.parents[:_MAX_DEPTH]
            for provenance in self._read_directory(directory)
            if path in provenance.outputs and provenance.path != self._provenance_path
        ]

    def _may_replace_file(self, name: str) -> bool:
        path = self._root / name
        return self._overwrite or bool(
            self._replace_pattern
            and (
                re.fullmatch(self._replace_pattern, strip_image_extension(name))
                or path in (self._provenance_path, self._provenance_path.with_suffix(".html"))
                or self._is_earlier_output(name)
            )
        )

    def _check_existing_file(self, name: str) -> None:
        path = self._directory / name
        if not self._inputs.get(path.resolve(), True):
            raise InputError(
                f"{path} is an input, and would be replaced: choose another output name or "
                "directory"
            )
        if not self._may_replace_file(name):
            raise InputError(f"{path} exists: choose another output directory, or pass `overwrite`")

    def check_replaceable(self, name: str) -> None:
        """Raise `InputError` if the file `name` exists, and may not be replaced."""
        if os.path.lexists(self._directory / name):
            self._check_existing_file(name)

    def check_output(self, name: str) -> None:
        """Raise `InputError` unless the file `name` can be written, and may be."""
        path = self._directory / name
        parent = next(directory for directory in path.parents if os.path.lexists(directory))
        if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
            raise InputError(
                f"cannot write to {self._directory}: {parent} is not a writable directory"
            )
        if self._directory in parent.parents and (
            parent.stat().st_dev != self._directory.stat().st_dev
        ):
            raise InputError(
                f"cannot write {path}: {parent} is on another file system than {self._directory}"
            )
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a directory")
        if not os.path.lexists(path):
            return
        self._check_existing_file(name)
        for owner in self._find_other_owners(name):
            is_editable = is_inside(owner.path, self._root)
            is_permitted = self._overwrite or owner.content.get("command") == self._command
            if not (is_editable and is_permitted):
                raise InputError(
                    f"{path} is an output of another run, listed in {owner.path.name}: choose "
                    f"another output directory{', or pass `overwrite`' * is_editable}"
                )

    def check_other_format(self, name: str) -> None:
        """Check for a file that has an output image's stem but another extension."""
        if not os.path.lexists(path := self._directory / name):
            return
        self._check_existing_file(name)
        if not self._is_earlier_output(name):
            log.warning(
                "%s is not an output of this run, but has the same stem as one. It is left "
                "unchanged, so the name %s is ambiguous without its extension",
                path,
                strip_image_extension(path),
            )

    def find_stale_outputs(
        self, names: Iterable[str], *, only_subdirectories: bool = False
    ) -> list[str]:
        """Return the earlier run's files that this run neither replaces (`names`) nor reads.

        `only_subdirectories` limits them to its report, and the subdirectories of `names`.
        """
        paths = {self._root / name for name in names}
        stale_paths = self._earlier_run.outputs - paths
        if only_subdirectories:
            parents = {path.parent for path in paths} - {self._root}
            parents.add(self._root / f"{self._provenance_path.stem}{FIGURES_SUFFIX}")
            report = self._provenance_path.with_suffix(".html")
            stale_paths = {path for path in stale_paths if path.parent in parents or path == report}
        stale_names = [
            os.path.relpath(path, self._root)
            for path in sorted(stale_paths)
            if os.path.lexists(path)
            and not path.is_dir()
            and is_inside(path, self._root)
            and path.resolve() not in self._inputs
        ]
        stale_names = [name for name in stale_names if not self._find_other_owners(name)]
        modified_names = {name for name in stale_names if not self._is_earlier_output(name)}
        for name in sorted(modified_names):
            log.warning(
                "%s is not an output of this run. It is kept, since it was modified after the "
                "earlier run wrote it",
                self._directory / name,
            )
        return [name for name in stale_names if name not in modified_names]

    def revise_other_provenances(self, names: Iterable[str]) -> dict[str, dict[str, Any]]:
        """Return, by file name, other runs' provenance without the files that `names` replace."""
        revised: dict[str, dict[str, Any]] = {}
        for name in filter(lambda name: os.path.lexists(self._root / name), names):
            for owner in self._find_other_owners(name):
                content = revised.setdefault(os.path.relpath(owner.path, self._root), owner.content)
                listed_name = os.path.relpath(self._root / name, owner.path.parent)
                content["outputs"] = [other for other in content["outputs"] if other != listed_name]
                # Its report would show this run's image.
                if json.dumps(strip_image_extension(listed_name)) in json.dumps(
                    content.get("report")
                ):
                    content["report"] = None
        return revised
