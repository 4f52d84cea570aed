"""What a catalogue entry is made of."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from ..report import Confidence, Flaw, Report
from .facts import Facts
from .remedy import Remedy
from .text import Hit


class Depth(enum.IntEnum):
    """How near an entry comes to the first cause. Deeper entries are listed first."""

    FALLBACK = 0  # Listed only when nothing else is.
    GENERAL = 1  # The family alone. A finer entry of the same family replaces it.
    ECHO = 2  # Often the consequence of another error.
    ERROR = 3
    CAUSE = 4  # Explains the errors that follow it.
    KNOWN = 5  # A known failure of one library.
    LOCATED = 6  # A re-run has shown it.


class Tells(enum.Enum):
    """How much an entry knows. Its value is the most confidence that its diagnosis can have."""

    CAUSE = "certain"
    MECHANISM = "likely"  # How the program failed. Several causes lead there.
    SYMPTOM = "possible"  # No more than the headline does.


@dataclass(frozen=True)
class Finding:
    confidence: Confidence
    evidence: tuple[str, ...]
    hit: Hit | None = None  # The line that the finding rests on, when it rests on one.
    depth: float | None = None  # In the place of its entry's.
    flaw: Flaw | None = None  # The one that it rests on.
    follows: bool = (
        False  # It can show as any kind of death, so it takes the family of that. One with a flaw does.
    )


@dataclass(frozen=True)
class LiveExample:
    """An example that fails when it is run as an isolated cell."""

    source: str
    options: str = ""
    locate: bool = False  # It gets its diagnosis only from `%triage locate`.

    @property
    def cell(self) -> str:
        return f"%%isolate {self.options}".rstrip() + f"\n{self.source}"


Rule = Callable[[Facts], Finding | None]


@dataclass(frozen=True)
class Entry:
    code: str
    family: str
    depth: Depth
    title: str
    explanation: str
    rule: Rule
    # Text to paste, a cell to run, or a report that needs a GPU to be made. A signature has a source instead.
    example: str | LiveExample | Report | None
    remedies: tuple[Remedy, ...] = ()
    next_step: str | None = None
    source: str | None = None  # The address of a public account of it.
    tells: Tells = Tells.CAUSE


def found(confidence: Confidence, basis: Hit | str | None, *more: Hit | str | None) -> Finding | None:
    """A finding that rests on `basis`, or None without one. Whatever is present in `more` is quoted too."""
    if not basis:
        return None
    evidence = (item.quote if isinstance(item, Hit) else item for item in (basis, *more) if item)
    return Finding(confidence, tuple(dict.fromkeys(evidence)), basis if isinstance(basis, Hit) else None)


def says(*patterns: str, confidence: Confidence = "certain") -> Rule:
    """The rule for a cause that one message is enough to name."""
    return lambda facts: found(confidence, facts.find(*patterns))


def either(*rules: Rule) -> Rule:
    return lambda facts: next(filter(None, (rule(facts) for rule in rules)), None)


def died_of(*signals: str) -> Rule:
    return lambda facts: found("certain", facts.death, facts.stack.where) if facts.signal in signals else None


def dies_in(pattern: str, depth: int | None = None, confidence: Confidence = "likely") -> Rule:
    """The rule for a cause that shows as a frame of the thread that crashed."""
    return lambda facts: found(confidence, facts.crash.quote(pattern, depth), facts.death)
