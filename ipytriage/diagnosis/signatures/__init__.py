"""Reads known failures of particular libraries from the tables here. docs/traces.md gives their form."""

import configparser
import itertools
import re
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from ...common.platform import TRAITS
from ...report import Confidence
from ..entry import Depth, Entry, Finding, found
from ..facts import Facts
from ..remedy import Remedy
from ..text import Hit

_HEADING = re.compile(r"(?P<library>[a-z0-9-]+)\.(?P<name>[a-z0-9-]+): (?P<family>[a-z-]+)")
_REQUIRED = {"cause", "fix", "source"}
_OPTIONAL = {"message", "frame", "with", "unless", "on", "signal", "confidence", "env", "command"}
_NATIVE_DEPTH = 6
_PYTHON_DEPTH = 2


@dataclass(frozen=True)
class Signature:
    """The rule of one row. Its patterns are regular expressions, made from the row's plain text."""

    messages: tuple[str, ...]
    frames: tuple[str, ...]
    context: tuple[tuple[str, ...], ...]  # One pattern of each group has to be somewhere in the report.
    exclusions: tuple[str, ...]
    platforms: tuple[str, ...]
    signals: tuple[str, ...]  # "hang" stands for a program that stood still.
    confidence: Confidence

    def __call__(self, facts: Facts) -> Finding | None:
        if self.signals and ("hang" if facts.hung else facts.signal) not in self.signals:
            return None
        basis = facts.find(*self.messages) or self._frame(facts)
        if not basis or (self.platforms and not facts.platform.has(*self.platforms)):
            return None
        context = [facts.surroundings.mentions(*group) for group in self.context]
        if not all(context) or facts.surroundings.mentions(*self.exclusions):
            return None
        return found(self.confidence, basis, None if isinstance(basis, Hit) else facts.death)

    def _frame(self, facts: Facts) -> str | None:
        stack = facts.stack if "hang" in self.signals and facts.hung else facts.crash
        if not (stack.frames and any(stack.names.mentions(pattern) for pattern in self.frames)):
            return None
        loading = itertools.takewhile(lambda frame: "importlib" in (frame.file or ""), stack.python)
        return stack.quote(f"(?i){'|'.join(self.frames)}", _NATIVE_DEPTH, len(list(loading)) + _PYTHON_DEPTH)


def entries_in(table: str) -> Iterator[Entry]:
    """Read a table's rows. A malformed row raises a ValueError that names it."""
    rows = configparser.ConfigParser(interpolation=None, delimiters=["="])
    rows.read_string(table)
    return (_entry(heading, rows[heading]) for heading in rows.sections())


def _entry(heading: str, row: Mapping[str, str]) -> Entry:
    named = _HEADING.fullmatch(heading)
    confidence = row.get("confidence", "likely")
    faults = [
        *(["its heading is not [library.name: family]"] * (not named)),
        *(["it has neither a message nor a frame"] * {"message", "frame"}.isdisjoint(row)),
        *(f"it has no {key}" for key in _REQUIRED - set(row)),
        *(f"{key} is no key" for key in set(row) - _REQUIRED - _OPTIONAL),
        *(f"{trait} is no platform" for trait in set(row.get("on", "").split()) - TRAITS),
        *([f"{confidence} is no confidence"] * (confidence not in typing.get_args(Confidence))),
    ]
    if faults or not named:
        raise ValueError(f"The signature [{heading}] cannot be read: {', and '.join(faults)}.")
    rule = Signature(
        messages=_patterns(row.get("message", "").splitlines()),
        frames=_patterns(row.get("frame", "").splitlines()),
        context=tuple(_patterns(group.split(" | ")) for group in row.get("with", "").splitlines() if group),
        exclusions=_patterns(row.get("unless", "").splitlines()),
        platforms=tuple(row.get("on", "").split()),
        signals=tuple(row.get("signal", "").split()),
        confidence=typing.cast(Confidence, confidence),
    )
    code = f"{named['library']}-{named['name']}"
    title, explanation = _first_sentence(row["cause"])
    next_step = " ".join(row["fix"].split()) or None
    env = dict(setting.split("=", 1) for setting in row.get("env", "").split())
    remedies: tuple[Remedy, ...] = ()
    if env or "command" in row:
        action, rest = _first_sentence(row["fix"])
        cost = "The program has to be started again."
        remedies = (Remedy(code, action, "avoids", cost, env=env, shell=row.get("command")),)
        next_step = rest or None
    family, source = named["family"], row["source"]
    return Entry(code, family, Depth.KNOWN, title, explanation, rule, None, remedies, next_step, source)


def _patterns(texts: list[str]) -> tuple[str, ...]:
    """Make patterns of plain texts, in which only `...` is special: it stands for any part of a line."""
    parts = (
        [re.escape(part.strip()).replace("\\ ", " ") for part in text.split("...")] for text in texts if text
    )
    return tuple(".{0,300}?".join(one) for one in parts)


def _first_sentence(text: str) -> tuple[str, str]:
    first, _, rest = " ".join(text.split()).partition(". ")
    return first.removesuffix("."), rest


SIGNATURES = tuple(
    entry
    for path in sorted(Path(__file__).parent.glob("*.ini"))
    for entry in entries_in(path.read_text(encoding="utf-8"))
)
