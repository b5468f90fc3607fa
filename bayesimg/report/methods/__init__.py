"""Write a run's methods paragraph from its provenance file.

Each command has a Jinja template here, `NAME.jinja`, in which line breaks do not count. It sees
`arguments`, `constants` (values by name), `provenance`, `is_surface`, the filters `number`,
`listing` and `counted`, and `cite("Author 2004", ...)`, which takes keys of `references.toml`.
"""

import functools
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import jinja2

_REVIEW_NOTE = "Written from the provenance file. Add the acquisition and any earlier processing."
_INCOMPLETE_NOTE = (
    "The provenance file does not hold the settings that a full description needs: run the command "
    "again with this version."
)


@dataclass(frozen=True)
class Methods:
    """Plain text, the references that it cites, and a note to its reader."""

    text: str
    references: list[str]
    note: str


def _format_listing(items: Iterable[Any]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


@functools.cache
def read_references() -> dict[str, str]:
    """Return each reference by the form in which it is cited."""
    return tomllib.loads(resources.files(__name__).joinpath("references.toml").read_text("utf-8"))


@functools.cache
def _create_environment() -> jinja2.Environment:
    # The page escapes the text.
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."), undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "number": lambda value: f"{value:.4g}",
        "listing": _format_listing,
        "counted": lambda count, noun: f"{count} {noun}{'s' * (count != 1)}",
    }
    return environment


def write_methods(provenance: dict[str, Any]) -> Methods:
    """Describe the run. If `provenance` lacks a value that is needed, only name the software."""
    cited: set[str] = set()

    def cite(*keys: str) -> str:
        cited.update(keys)
        return f"({'; '.join(keys)})"

    command, version = provenance["command"], provenance["versions"]["bayesimg"]
    software = f"The analysis was run with bayesimg-{command} (bayesimg {version})."
    outputs = provenance.get("outputs", ())
    is_surface = any(name.endswith((".dscalar.nii", ".func.gii")) for name in outputs)
    try:
        text = (
            _create_environment()
            .get_template(f"{command}.jinja")
            .render(
                arguments=provenance["arguments"],
                constants={name: each["value"] for name, each in provenance["constants"].items()},
                provenance=provenance,
                cite=cite,
                is_surface=is_surface,
            )
        )
    except jinja2.TemplateNotFound:
        return Methods(software, [], "")
    except LookupError, TypeError, ValueError, jinja2.UndefinedError:
        return Methods(software, [], _INCOMPLETE_NOTE)
    if is_surface:
        text = text.replace("each voxel", "each grayordinate")
    text = re.sub(r" (?=[,.;:](?: |$))", "", " ".join([software, *text.split()]))
    return Methods(text, [read_references()[key] for key in sorted(cited)], _REVIEW_NOTE)
