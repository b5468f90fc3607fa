"""The options whose names depend on the model, such as pld3 and PSP_byname2_type."""

import math
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from nibabel import Nifti1Pair

from bayesimg.errors import InputError
from bayesimg.io.images import Image, open_image
from bayesimg.logs import get_logger
from bayesimg.workflows.arguments import ImageSource
from bayesimg.workflows.fit.arguments import normalise_option_name

log = get_logger(__name__)

_BOOLEANS = dict.fromkeys(("", "1", "true", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "off"), False)


def parse_number(text: str, name: str) -> float:
    """Parse one finite number, which is the value of the option `name`."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        hint = "; write decimals with a point" * ("," in text)
        raise InputError(f"`{name}`: expected a number, found {text!r}{hint}")
    return value


def _convert_value(name: str, value: Any) -> ImageSource:
    """Return an image as it is, and any other value as an option file would hold it."""
    if isinstance(value, str | Nifti1Pair):
        return value
    if isinstance(value, bool | np.bool):
        return "" if value else "off"
    if isinstance(value, numbers.Real):
        return str(value if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, os.PathLike):
        return str(os.fspath(value))
    raise InputError(
        f"`{name}`: expected a number, string, boolean, path or NIfTI image, or a non-empty flat "
        f"list of them; found {type(value).__name__}"
    )


def _convert_entries(
    values: Mapping[str, Any], *, expand_lists: bool
) -> Iterator[tuple[str, ImageSource]]:
    """Yield the entries that are not None, with lists expanded or joined by commas."""
    for name, value in values.items():
        items = value.tolist() if isinstance(value, np.ndarray) else value
        is_table = isinstance(value, np.ndarray) and value.ndim == 2 and 3 in value.shape
        if is_table and not expand_lists:
            rows = zip("xyz", value if len(value) == 3 else value.T, strict=True)
            components = {f"{name}_{axis}": row for axis, row in rows}
            yield from _convert_entries(components, expand_lists=False)
        elif isinstance(items, list | tuple | range) and items:
            converted = [_convert_value(name, item) for item in items]
            if expand_lists:
                yield from ((f"{name}{number}", item) for number, item in enumerate(converted, 1))
            elif all(isinstance(item, numbers.Real) for item in items):
                yield name, ",".join(str(float(item)) for item in items)
            else:
                raise InputError(f"`{name}`: expected a list of numbers, found non-numeric items")
        elif items is not None:
            yield name, _convert_value(name, items)


class ModelOptions:
    """Typed access to `model_options`, which tracks the entries that have not been read.

    With `expand_lists`, a list stands for name1, name2 and so on. A getter returns None for an
    absent option.
    """

    def __init__(self, values: Mapping[str, Any], *, expand_lists: bool) -> None:
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise InputError("`model_options`: expected a mapping whose keys are strings")
        self._values: dict[str, ImageSource] = {}
        self._unread_names: dict[str, str] = {}
        for name, value in _convert_entries(values, expand_lists=expand_lists):
            if (key := normalise_option_name(name)) in self._values:
                raise InputError(f"`model_options` sets `{name}` twice, expected once")
            self._values[key], self._unread_names[key] = value, name

    def __contains__(self, name: str) -> bool:
        return normalise_option_name(name) in self._values

    def _read_value(self, name: str) -> ImageSource | None:
        self._unread_names.pop(key := normalise_option_name(name), None)
        return self._values.get(key)

    def require_option(self, name: str, model_name: str) -> None:
        """Raise `InputError` if an option is absent."""
        if name not in self:
            raise InputError(f"the model {model_name} needs `{name}`")

    def get_value(self, name: str) -> ImageSource | None:
        """Return an option's text or nibabel image."""
        if (value := self._read_value(name)) == "":
            raise InputError(f"`{name}` needs a value")
        return value

    def get_text(self, name: str) -> str | None:
        """Return an option's text."""
        if isinstance(value := self.get_value(name), Nifti1Pair):
            raise InputError(f"`{name}`: expected a number or a string, found an image")
        return value

    def open_image(self, name: str, like: Image) -> Image | None:
        """Open an option's image, which must be on the grid of `like`."""
        source = self.get_value(name)
        return None if source is None else open_image(source, f"`{name}`", like)

    def is_enabled(self, *names: str) -> bool:
        """Return whether any of these boolean options is true."""
        states = []
        for name in names:
            text = "off" if (value := self._read_value(name)) is None else value
            if not isinstance(text, str) or text.lower() not in _BOOLEANS:
                actual = repr(text) if isinstance(text, str) else "an image"
                raise InputError(f"`{name}`: expected no value or a boolean, found {actual}")
            states.append(_BOOLEANS[text.lower()])
        return any(states)

    def get_number(self, name: str) -> float | None:
        """Return an option's finite number."""
        return None if (text := self.get_text(name)) is None else parse_number(text, name)

    def get_integer(self, name: str, minimum: int = 1) -> int | None:
        """Return an option's integer."""
        if (value := self.get_number(name)) is None:
            return None
        if value != int(value) or not minimum <= value < 2**31:
            raise InputError(f"`{name}`: expected an integer of {minimum} or more, found {value:g}")
        return int(value)

    def get_choice(self, name: str, choices: Sequence[str]) -> str:
        """Return which of `choices` an option holds. The first is the default."""
        value = (self.get_text(name) or choices[0]).lower()
        if value not in choices:
            raise InputError(f"`{name}={value}` is not supported: expected {' or '.join(choices)}")
        return value

    def list_numbered_names(self, prefix: str) -> list[str]:
        """Return those of prefix1, prefix2 and so on that are present, in order."""
        pattern = re.compile(re.escape(normalise_option_name(prefix)) + r"([1-9]\d*)")
        suffixes = sorted(int(match[1]) for match in map(pattern.fullmatch, self._values) if match)
        return [f"{prefix}{suffix}" for suffix in suffixes]

    def get_numbers(self, prefix: str) -> list[float]:
        """Return the values of prefix1, prefix2 and so on, or else the one of `prefix`, if any."""
        names = self.list_numbered_names(prefix)
        for number, name in enumerate(names, 1):
            if name != f"{prefix}{number}":
                raise InputError(f"`{name}` is given, but `{prefix}{number}` is missing")
        if names and prefix in self:
            raise InputError(
                f"expected either `{prefix}` or `{prefix}1`, `{prefix}2` and so on, found both"
            )
        return [value for value in map(self.get_number, names or [prefix]) if value is not None]

    def ignore_options(self, names: Sequence[str], reason: str) -> None:
        """Accept options that have no effect, and log the `reason`."""
        for name in names:
            if self._unread_names.pop(name, None):
                log.info("`%s` has no effect: %s", name, reason)

    def ignore_defaults(self, defaults: Mapping[str, float]) -> None:
        """Accept unsupported options whose value is the default, which turns their feature off."""
        for name, default in defaults.items():
            if self._values.get(name) in (f"{default:g}", f"{default:.1f}"):
                self.ignore_options([name], f"{default:g} is its default")

    def reject_unsupported_options(self, reasons: Mapping[str, str]) -> None:
        """Reject an unread option whose name matches a pattern in `reasons`, with that reason."""
        for key, name in self._unread_names.items():
            for pattern, reason in reasons.items():
                if re.fullmatch(pattern, key):
                    raise InputError(f"`{name}` is not supported: {reason}")

    def reject_unread_options(self, model_name: str) -> None:
        """Reject by name every option that has not been read."""
        if self._unread_names:
            names = ", ".join(f"`{name}`" for name in self._unread_names.values())
            raise InputError(f"not supported with the model {model_name}: {names}")
