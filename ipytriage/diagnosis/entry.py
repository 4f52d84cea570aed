"""The parts of a catalogue entry, and the constructors of common rules."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from ..report import Confidence, Flaw, Report
from .facts import Facts
from .remedy import Remedy
from .text import Hit


class Depth(enum.IntEnum):
    """How near an entry comes to the first cause. Deeper entries are listed first."""

    FALLBACK = 0  # The entry is listed only if no deeper one is better than "possible".
    GENERAL = 1  # The entry names only the family, so a finer entry of that family replaces it.
    CONSEQUENCE = 2  # The error is often the consequence of another one.
    ERROR = 3  # The error stands by itself.
    CAUSE = 4  # The error explains those that follow it.
    KNOWN = 5  # The entry is a known signature of one library.
    LOCATED = 6  # A re-run has shown the cause.


class Explains(enum.Enum):
    """How much of a failure an entry explains. The value is the highest confidence that its diagnosis can have."""

    CAUSE = "certain"
    MECHANISM = "likely"  # The entry explains how the program failed, but several causes lead there.
    SYMPTOM = "possible"  # The entry explains no more than the report's headline does.


@dataclass(frozen=True)
class Finding:
    """What a rule has found in one report."""

    confidence: Confidence
    evidence: tuple[str, ...]
    hit: Hit | None = None  # The line of output that the finding rests on, if any.
    depth: float | None = None  # If set, this replaces the entry's depth.
    flaw: Flaw | None = None  # The bad value that the finding rests on, if any.
    takes_family: bool = False  # The cause can lead to any kind of death, so it takes that death's family.


@dataclass(frozen=True)
class LiveExample:
    """An example that fails when it is run as an isolated cell."""

    source: str
    options: str = ""
    locate: bool = False  # The example gets its diagnosis only from `%triage locate`.

    @property
    def cell(self) -> str:
        return f"%%isolate {self.options}".rstrip() + f"\n{self.source}"


Rule = Callable[[Facts], Finding | None]


@dataclass(frozen=True)
class Entry:
    """One known cause: the rule that recognises it, and what the user is told about it."""

    code: str
    family: str
    depth: Depth
    title: str
    explanation: str
    rule: Rule
    # The example is text to paste, a cell to run, or a report as a GPU would give it. A signature has none.
    example: str | LiveExample | Report | None
    remedies: tuple[Remedy, ...] = ()
    next_step: str | None = None
    source: str | None = None  # The URL of a public account of the failure.
    explains: Explains = Explains.CAUSE


def found(
    confidence: Confidence,
    basis: Hit | str | None,
    *more: Hit | str | None,
    depth: float | None = None,
    flaw: Flaw | None = None,
    takes_family: bool = False,
) -> Finding | None:
    """Make a finding that rests on `basis`, or None without one. Whatever is present in `more` is quoted too."""
    if not basis:
        return None
    evidence = (item.quote if isinstance(item, Hit) else item for item in (basis, *more) if item)
    hit = basis if isinstance(basis, Hit) else None
    return Finding(confidence, tuple(dict.fromkeys(evidence)), hit, depth, flaw, takes_family or bool(flaw))


def says(
    *patterns: str, confidence: Confidence = "certain", note: Callable[[Facts], str | None] | None = None
) -> Rule:
    """Make the rule for a cause that one message is enough to name. `note` gives one more line of evidence."""

    def rule(facts: Facts) -> Finding | None:
        hit = facts.find(*patterns)
        return found(confidence, hit, note(facts) if hit and note else None)

    return rule


def either(*rules: Rule) -> Rule:
    """Make the rule that gives the first finding of these rules."""
    return lambda facts: next(filter(None, (rule(facts) for rule in rules)), None)


def died_of(*signals: str) -> Rule:
    return lambda facts: found("certain", facts.death, facts.stack.where) if facts.signal in signals else None


def dies_in(pattern: str, depth: int | None = None, confidence: Confidence = "likely") -> Rule:
    """Make the rule for a cause that shows as a frame of the thread that crashed."""
    return lambda facts: found(confidence, facts.crash.quote(pattern, depth), facts.death)
