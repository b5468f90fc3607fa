"""A graph of steps, each cached by its options and the checksums of its inputs.

A step writes to a directory of its own, and its record last, so a killed run resumes at the first
step without a record. Derivatives are hard links to files in those directories.
"""

import hashlib
import json
import os
import shutil
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import bayesimg
from bayesimg.errors import InputError
from bayesimg.pipelines.context import StepContext, open_step_context
from bayesimg.pipelines.files import (
    ChecksumCache,
    format_json,
    link_file,
    read_record,
    write_if_changed,
)

WORK_DIRECTORY, RECORD_NAME = "work", "step.json"
type Record = dict[str, Any]


@dataclass(frozen=True)
class SourceFile:
    """An input file, with the `companions` that a workflow finds by its name, such as sidecars."""

    path: Path
    companions: tuple[Path, ...] = ()


@dataclass(frozen=True, eq=False)
class Step:
    """A call of `function(context, **arguments)`.

    Attributes
    ----------
    arguments
        JSON values, in which a `SourceFile`, a `StepFile` or a whole `Step` is a dependency. The
        function receives its path.
    exports
        The derivatives' paths within the output directory, by the step's file names. A file that
        the step does not write is omitted.
    """

    name: str
    function: Callable[..., None]
    arguments: Mapping[str, Any]
    exports: Mapping[str, str]

    def __truediv__(self, file_name: str) -> StepFile:
        return StepFile(self, file_name)


@dataclass(frozen=True)
class StepFile:
    """One file of a step, with the names of its `companions`."""

    step: Step
    name: str
    companions: tuple[str, ...] = ()


def _map_dependencies(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, SourceFile | StepFile | Step):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: _map_dependencies(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_dependencies(item, convert) for item in value]
    return value


@dataclass
class Graph:
    """The steps of a subject or of the group, each after those that it depends on."""

    output_directory: Path
    name: str
    steps: dict[str, Step] = field(default_factory=dict)

    @property
    def directory(self) -> Path:
        """The directory that holds the steps' directories."""
        return self.output_directory / WORK_DIRECTORY / self.name

    def add_step(
        self,
        name: str,
        function: Callable[..., None],
        exports: Mapping[str, str] | None = None,
        /,
        **arguments: Any,
    ) -> Step:
        """Add a step, and return it."""
        if name in self.steps:
            raise InputError(f"{self.name}: two inputs would give the same output, {name}")
        step = self.steps[name] = Step(name, function, arguments, exports or {})
        return step

    def get_path(self, dependency: SourceFile | StepFile | Step) -> Path:
        """Return the path of a file, or the directory of a step."""
        if isinstance(dependency, SourceFile):
            return dependency.path
        if isinstance(dependency, StepFile):
            return self.directory / dependency.step.name / dependency.name
        return self.directory / dependency.name

    def read_records(self) -> dict[str, Record]:
        """Return the records of the published steps, including those of earlier selections."""
        stored = sorted(path.parent.name for path in self.directory.glob(f"*/{RECORD_NAME}"))
        names = dict.fromkeys([*self.steps, *stored])
        records = {name: read_record(self.directory / name / RECORD_NAME) for name in names}
        return {
            name: record
            for name, record in records.items()
            if record and not record.get("is_outdated")
        }

    def remove_step(self, name: str) -> None:
        """Delete a step's derivatives and then its directory."""
        directory = self.directory / name
        self.remove_exports(read_record(directory / RECORD_NAME).get("exports", []))
        (directory / RECORD_NAME).unlink(missing_ok=True)
        if directory.exists():
            shutil.rmtree(directory)

    def remove_exports(self, names: list[str]) -> None:
        """Delete derivatives that a record lists."""
        for name in names:
            if not (Path(name).is_absolute() or ".." in Path(name).parts):
                (self.output_directory / name).unlink(missing_ok=True)


@dataclass
class GraphResult:
    """The names of the steps that ran or were cached, and messages that start with step names."""

    computed: list[str] = field(default_factory=list)
    cached: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class _UnavailableInputError(Exception):
    """A step depends on one that has no current record."""


def describe_error(error: BaseException) -> str:
    """Return one line about a failure. An unexpected one includes its type and origin."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    frames = traceback.extract_tb(error.__traceback__)
    origin = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split())}{origin}"


class GraphRunner:
    """Runs the steps of one graph that are not current."""

    def __init__(self, graph: Graph, seed: int = 0) -> None:
        self._graph, self._seed, self._directory = graph, seed, graph.directory
        self._checksums = ChecksumCache(self._directory / "checksums.json")
        self._records: dict[str, Record] = {}

    def _get_digest(self, dependency: SourceFile | StepFile | Step) -> Any:
        if isinstance(dependency, SourceFile):
            return [*map(self._checksums.get_checksum, (dependency.path, *dependency.companions))]
        step = dependency if isinstance(dependency, Step) else dependency.step
        if step.name not in self._records:
            raise _UnavailableInputError
        files = self._records[step.name]["files"]
        if isinstance(dependency, StepFile):
            return [files.get(name) for name in (dependency.name, *dependency.companions)]
        # Provenance files hold run times, which would make every dependent step stale.
        return {name: value for name, value in files.items() if "bayesimg-" not in name}

    def _compute_key(self, step: Step) -> str:
        arguments = _map_dependencies(step.arguments, self._get_digest)
        content = [bayesimg.__version__, step.function.__name__, self._seed, arguments]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def _find_current_record(self, step: Step) -> Record | None:
        directory = self._directory / step.name
        if not (record := read_record(directory / RECORD_NAME)):
            return None
        if record.get("key") != self._compute_key(step):
            return None
        try:
            is_intact = all(
                self._checksums.get_checksum(f"{directory}{os.sep}{name}") == checksum
                for name, checksum in record["files"].items()
            )
        except FileNotFoundError:
            return None
        return record if is_intact else None

    def iterate_states(self) -> Iterator[tuple[Step, bool]]:
        """Yield each step and whether it is cached. Nothing is written."""
        is_started = self._directory.exists()
        for step in self._graph.steps.values():
            try:
                record = self._find_current_record(step) if is_started else None
            except _UnavailableInputError:
                record = None
            if record:
                self._records[step.name] = record
            yield step, bool(record)

    def _compute_step(self, step: Step, jobs: int) -> Record:
        key, directory = self._compute_key(step), self._directory / step.name
        self._graph.remove_step(step.name)
        directory.mkdir(parents=True)
        context = StepContext(directory, jobs, self._seed)
        with open_step_context(context):
            step.function(context, **_map_dependencies(step.arguments, self._graph.get_path))
        paths = sorted(path for path in directory.rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): "" for path in paths}
        return {"key": key, "files": files, "exports": [], **context.build_record()}

    def _list_inputs(self, step: Step) -> dict[str, Any]:
        """Return the checksum of each input file, and the key of each step that `step` reads."""
        sources: dict[str, str] = {}
        keys: dict[str, str] = {}

        def add_dependency(dependency: SourceFile | StepFile | Step) -> None:
            if isinstance(dependency, SourceFile):
                for path in (dependency.path, *dependency.companions):
                    sources[str(path)] = self._checksums.get_checksum(path)
            else:
                name = (dependency if isinstance(dependency, Step) else dependency.step).name
                keys[name] = self._records[name]["key"]

        _map_dependencies(step.arguments, add_dependency)
        return {"sources": sources, "input_keys": keys}

    def _has_changed(self, path: str, checksum: str) -> bool:
        try:
            return self._checksums.get_checksum(path) != checksum
        except OSError:
            return not os.path.lexists(path)  # DataLad leaves a link to content that it drops

    def _find_outdated_step(self, records: Mapping[str, Record]) -> str | None:
        keys = {name: record["key"] for name, record in records.items()}
        for name, record in records.items():
            if name not in self._records and (
                not record.get("input_keys", {}).items() <= keys.items()
                or any(self._has_changed(*item) for item in record.get("sources", {}).items())
            ):
                return name
        return None

    def unpublish_outdated_steps(self) -> list[str]:
        """Unlink the derivatives of steps that did not run, if their inputs have changed or gone.

        Their directories stay, so they are published again without work if the inputs return.
        Returns a warning for the steps, if there are any.
        """
        records, names = self._graph.read_records(), []
        current = {path for record in self._records.values() for path in record["exports"]}
        while name := self._find_outdated_step(records):
            record = records.pop(name)
            self._graph.remove_exports([path for path in record["exports"] if path not in current])
            record |= {"exports": [], "is_outdated": True}
            write_if_changed(self._directory / name / RECORD_NAME, format_json(record))
            names.append(name)
        message = f"the derivatives of {', '.join(names)} are removed: their inputs have changed"
        return [message] if names else []

    def _publish_step(self, step: Step, record: Record, *, is_new: bool) -> None:
        """Link the derivatives and write the record."""
        directory, root = self._directory / step.name, self._graph.output_directory
        exports = {name: path for name, path in step.exports.items() if name in record["files"]}
        self._graph.remove_exports([*{*record["exports"]} - {*exports.values()}])
        for name, path in exports.items():
            link_file(directory / name, root / path)
        if is_new:  # after linking, which changes a file's ctime
            for name in record["files"]:
                record["files"][name] = self._checksums.get_checksum(directory / name)
        record |= {"exports": [*exports.values()], "is_outdated": False, **self._list_inputs(step)}
        write_if_changed(directory / RECORD_NAME, format_json(record))

    def run(self, jobs: int = 1, *, strict: bool = False, overwrite: bool = False) -> GraphResult:
        """Run every step that is not current. A failure stops only the steps that depend on it."""
        result = GraphResult()
        for step in self._graph.steps.values():
            try:
                cached = None if overwrite else self._find_current_record(step)
                record = cached or self._compute_step(step, jobs)
                self._publish_step(step, record, is_new=not cached)
            except Exception as error:
                if not isinstance(error, _UnavailableInputError):
                    result.errors.append(f"{step.name}: {describe_error(error)}")
                # Its earlier outputs would pass for results of the present inputs.
                self._graph.remove_step(step.name)
                continue
            self._records[step.name] = record
            if strict and record["warnings"]:
                message = f"{record['warnings'][0]} (a failure under `strict`)"
                result.errors.append(f"{step.name}: {message}")
            (result.cached if cached else result.computed).append(step.name)
            if not cached:
                result.warnings += [f"{step.name}: {text}" for text in record["warnings"]]
                self._checksums.save()
        self._checksums.save()
        return result
