"""A subject's graph while it is planned, with the problems that planning finds."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from bayesimg.errors import InputError
from bayesimg.pipelines.arguments import BidsArguments
from bayesimg.pipelines.dataset import Scan, UnreadableImageError, format_entities
from bayesimg.pipelines.graph import Graph, StepFile


@dataclass(frozen=True)
class GroupInput:
    """A subject's `files` for the group analysis that `kind` and `entities` identify.

    `effect` is the name of a first-level contrast.
    """

    kind: Literal["volumes", "activation", "perfusion", "diffusion"]
    entities: Mapping[str, str]
    session: str | None
    files: Mapping[str, StepFile]
    effect: str = ""


@dataclass
class SubjectPlan:
    """The steps of one subject.

    Attributes
    ----------
    problems
        Missing or contradictory metadata, which stop the study before any work.
    errors
        Failures that stop only this subject.
    """

    label: str
    arguments: BidsArguments
    graph: Graph
    scans: list[Scan]
    problems: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    group_inputs: list[GroupInput] = field(default_factory=list)

    def select_scans(self, datatype: str, *suffixes: str) -> list[Scan]:
        """Return the magnitude images of the selected sessions that have one of `suffixes`."""
        sessions = self.arguments.session_label
        return [
            scan
            for scan in self.scans
            if scan.datatype == datatype
            and scan.suffix in suffixes
            and scan.suffix.lower() not in self.arguments.ignore
            and scan.entities.get("part", "mag") == "mag"
            and (not sessions or scan.session in sessions)
        ]

    @contextlib.contextmanager
    def collect_problems(self, subject: Scan | str) -> Iterator[None]:
        """Record an `InputError` about a scan, or about something named, and continue."""
        try:
            yield
        except InputError as error:
            name = subject if isinstance(subject, str) else subject.name
            if (message := f"{name}: {error}") not in self.problems:
                self.problems.append(message)
        except UnreadableImageError as error:
            if str(error) not in self.errors:
                self.errors.append(str(error))


def format_step_name(entities: Mapping[str, str | None], operation: str) -> str:
    """Return the name of a subject's step, such as ses-1_task-faces_realign."""
    return f"{format_entities({**entities, 'sub': None})}_{operation}".lstrip("_")


def format_prefix(entities: Mapping[str, str], datatype: str) -> str:
    """Return the start of a derivative's path, such as sub-01/func/sub-01_task-faces."""
    session = f"ses-{entities['ses']}/" if "ses" in entities else ""
    return f"sub-{entities['sub']}/{session}{datatype}/{format_entities(entities)}"
