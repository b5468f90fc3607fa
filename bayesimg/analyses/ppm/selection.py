"""Select a contrast or parameter of a run by its name or number."""

import re
from collections.abc import Sequence

from bayesimg.errors import InputError


def _format_choices(names: Sequence[str], source: str) -> str:
    return f"{source} has " + (
        ", ".join(f"{k} ({name})" for k, name in enumerate(names, 1)) or "none"
    )


def find_index(
    requested: str | None, names: Sequence[str], label: str, source: str = "`in_`"
) -> int | None:
    """Find a name, ignoring case and spaces, or a number from 1. None selects the only name."""
    if requested is None:
        if len(names) != 1:
            raise InputError(f"expected {label}: {_format_choices(names, source)}")
        return 0
    *keys, key = ("".join(name.lower().split()) for name in (*names, requested))
    name_index = names.index(requested) if requested in names else [*keys, key].index(key)
    match = re.fullmatch(r"(cope)?(\d{1,9})", requested.strip())
    index = int(match[2]) - 1 if match else -1
    if name_index == len(names):
        if match and not 0 <= index < len(names):
            raise InputError(
                f"{label}: number {index + 1} is out of range 1 to {len(names)}: "
                f"{_format_choices(names, source)}"
            )
        return index if match else None
    if key.isdecimal() and 0 <= index < len(names) and index != name_index:
        raise InputError(
            f"{label}: {key} is both a number and a name; give cope{index + 1} for the number, "
            f"or cope{name_index + 1} for the name: {_format_choices(names, source)}"
        )
    return name_index


def select_index(
    requested: str | None, names: Sequence[str], label: str, source: str = "`in_`"
) -> int:
    """Return the result of `find_index`, or raise InputError if there is no match."""
    if (index := find_index(requested, names, label, source)) is None:
        raise InputError(f"{label}: {requested!r} was not found: {_format_choices(names, source)}")
    return index
