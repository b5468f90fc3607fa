"""Parse model files, whose lines are connections such as `V1 -> V5 by Attention`."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bayesimg.errors import InputError
from bayesimg.logs import get_logger
from bayesimg.models.network import MAX_INPUTS, MAX_REGIONS, Network
from bayesimg.models.stimulus import Condition

log = get_logger(__name__)

_ARROW = re.compile(r"(<-+>|-+>|<-+)")
_MODULATED = re.compile(r"[\s,;:(]+(?:modulated[ _-])?by\b[\s:]*|\s*:\s+", re.IGNORECASE)
_ASCII_TRANSLATION = str.maketrans({"→": "->", "←": "<-", "↔": "<->", "–": "-", "—": "-", "−": "-"})
_MAX_LINE_LENGTH = 2000
_MAX_LINKS = 10**5


@dataclass(frozen=True)
class Link:
    """A connection, with its modulating input if any. `location` names its file and line."""

    source: str
    target: str
    modulator: str | None
    location: str


@dataclass(frozen=True)
class Specification:
    """A model file. `sums` has each input that sums conditions, with its terms and location."""

    label: str
    links: list[Link]
    sums: dict[str, tuple[list[str], str]]

    @classmethod
    def from_text(cls, text: str, label: str = "the model") -> Specification:
        """Read lines such as `Photic -> V1`, `V1 -> V5 by Motion` and `All = a + b`."""
        links: list[Link] = []
        sums: dict[str, tuple[list[str], str]] = {}
        for line_number, raw_line in enumerate(text.splitlines(), 1):
            location = f"{label}, line {line_number}"
            line = (
                re.sub(r"(^|\s)#.*", "", raw_line)
                .translate(_ASCII_TRANSLATION)
                .strip()
                .strip(',;"\t ')
            )
            if len(line) > _MAX_LINE_LENGTH or len(links) > _MAX_LINKS:
                raise InputError(
                    f"{location}: expected at most {_MAX_LINE_LENGTH} characters in a line and "
                    f"{_MAX_LINKS} connections in a model"
                )
            if _ARROW.search(line):
                links += _parse_links(line, location)
            elif match := re.fullmatch(r"([^=]+)=([^=>]+)", line):
                name, terms = match[1].strip(), _split_names(match[2], "+", location)
                if sums.setdefault(name, (terms, location))[0] != terms:
                    raise InputError(f"{location}: the input {name} is already defined differently")
            elif line:
                raise InputError(
                    f"{location}: expected a connection such as 'V1 -> V5 by Attention', found "
                    f"{line[:60]!r}; start a comment with #"
                )
        if not links:
            raise InputError(f"{label}: expected at least one connection, found none")
        return cls(label, links, sums)


def _split_names(text: str, separators: str, location: str) -> list[str]:
    names = [name.strip().strip("\"'") for name in re.split(f"[{separators}]", text)]
    if not all(names):
        raise InputError(f"{location}: a name is missing in {text.strip()!r}")
    return names


def _parse_links(line: str, location: str) -> list[Link]:
    path, *modulator_text = _MODULATED.split(line, maxsplit=1)
    modulators = (
        _split_names(modulator_text[0].rstrip(")"), ",;", location) if modulator_text else [None]
    )
    parts = _ARROW.split(path)
    links: list[Link] = []
    for index in range(1, len(parts), 2):
        left, right = (_split_names(parts[index + side], ",;", location) for side in (-1, 1))
        pairs = list(itertools.product(left, right))
        directed_pairs = pairs * parts[index].endswith(">") + [
            pair[::-1] for pair in pairs
        ] * parts[index].startswith("<")
        if len(links) + len(directed_pairs) * len(modulators) > _MAX_LINKS:
            raise InputError(f"{location}: expected at most {_MAX_LINKS} connections in a model")
        links += [
            Link(*pair, modulator, location) for pair in directed_pairs for modulator in modulators
        ]
    if not links:
        raise InputError(f"{location}: expected the connection first, and then 'by' and its inputs")
    return links


def _find_name(name: str, valid_names: Sequence[str]) -> str | None:
    """Match exactly, or else in another letter case if that is unambiguous."""
    matches = [other for other in valid_names if other.casefold() == name.casefold()]
    return name if name in valid_names else matches[0] if len(matches) == 1 else None


def _resolve_name(name: str, valid_names: Sequence[str], kind: str, location: str) -> str:
    if (match := _find_name(name, valid_names)) is None:
        choices = ", ".join(valid_names[:40]) + ", ..." * (len(valid_names) > 40)
        raise InputError(f"{location}: {name} is not {kind}; expected one of {choices}")
    return match


def _add_summed_conditions(
    models: Sequence[Specification], conditions: Sequence[Condition]
) -> dict[str, Condition]:
    by_name = {condition.name: condition for condition in conditions}
    summed_inputs: dict[str, list[str]] = {}
    for model in models:
        for name, (terms, location) in model.sums.items():
            condition_names = sorted(
                _resolve_name(term, list(by_name), "a condition", location) for term in terms
            )
            if (
                name in by_name
                or summed_inputs.setdefault(name, condition_names) != condition_names
            ):
                raise InputError(f"{location}: the input {name} is already defined differently")
    fields = ("onsets", "durations", "amplitudes")
    return by_name | {
        name: Condition(
            name,
            *(
                np.concatenate([getattr(by_name[part], field) for part in condition_names])
                for field in fields
            ),
        )
        for name, condition_names in summed_inputs.items()
    }


def _resolve_link(link: Link, regions: Sequence[str], inputs: Sequence[str]) -> Link:
    location = link.location
    source = _resolve_name(link.source, [*regions, *inputs], "a region or an input", location)
    if source in regions and source in inputs:
        raise InputError(f"{location}: {source} names both a region and an input")
    target = _resolve_name(link.target, regions, "a region", location)
    if link.modulator is None:
        return Link(source, target, None, location)
    if source in inputs:
        raise InputError(
            f"{location}: only connections between regions can be modulated, but the source "
            f"{source} is an input"
        )
    return Link(
        source, target, _resolve_name(link.modulator, inputs, "an input", location), location
    )


def _log_unused_conditions(
    models: Sequence[Specification], conditions: Sequence[Condition], inputs: Sequence[str]
) -> None:
    """Log the unused conditions. One with a single event is probably a mistyped name."""
    terms = (term for model in models for terms, _ in model.sums.values() for term in terms)
    used = {name.casefold() for name in (*inputs, *terms)}
    for condition in conditions:
        if condition.name.casefold() not in used:
            event_count = len(condition.onsets)
            log_message = log.warning if event_count == 1 else log.info
            log_message(
                "no model names %r, so its %d event(s) are ignored", condition.name, event_count
            )


def build_networks(
    models: Sequence[Specification], regions: Sequence[str], conditions: Sequence[Condition]
) -> tuple[list[Network], list[Condition]]:
    """Return the models' networks, and the events of their inputs.

    Each network has every region and input that any model names, so that they are comparable.
    """
    events = _add_summed_conditions(models, conditions)
    resolved = [
        [_resolve_link(link, regions, list(events)) for link in model.links] for model in models
    ]
    referenced_names = dict.fromkeys(
        name
        for links in resolved
        for link in links
        for name in (link.source, link.target, link.modulator)
    )
    used_regions = tuple(region for region in regions if region in referenced_names)
    inputs = tuple(name for name in referenced_names if name in events)
    region_count, input_count = len(used_regions), len(inputs)
    if region_count > MAX_REGIONS or input_count > MAX_INPUTS:
        raise InputError(
            f"expected up to {MAX_REGIONS} regions and {MAX_INPUTS} inputs, found "
            f"{region_count} and {input_count}"
        )
    _log_unused_conditions(models, conditions, inputs)
    networks = []
    for model, links in zip(models, resolved, strict=True):
        a = np.zeros((region_count, region_count), bool)
        b = np.zeros((input_count, region_count, region_count), bool)
        c = np.zeros((region_count, input_count), bool)
        for link in links:
            target = used_regions.index(link.target)
            if link.source in inputs:
                c[target, inputs.index(link.source)] = True
                continue
            a[target, used_regions.index(link.source)] = True
            if link.modulator:
                b[inputs.index(link.modulator), target, used_regions.index(link.source)] = True
        if not c.any():
            raise InputError(
                f"{model.label}: nothing drives the network: expected at least 1 driving input, "
                f"found 0; add a line such as '{next(iter(events))} -> {used_regions[0]}'"
            )
        networks.append(Network.from_masks(used_regions, inputs, a, b, c))
    return networks, [events[name] for name in inputs]
