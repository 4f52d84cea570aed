"""The notices about objects that could not travel, which name the variables that hold them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .handlers.base import CannotTravelError

Problem = tuple[CannotTravelError, list[str]]  # What went wrong, and the variables that it affects.

_MOST_NAMES = 5
_ENDINGS = {
    "left-behind": "It stayed behind in the child.",
    "not-updated": "The notebook still has it as it was before the cell.",
    "half-updated": "The notebook has it with only some of the cell's changes.",
    "not-sent": "It could not be sent to the child.",
    "graph-cut": "The value came back, but backward() cannot go through it.",
    "raw-pointer": "It points into the child, which has ended.",
    "rebound": "It was replaced by a changed copy, but something still holds the old one.",
}


@dataclass(frozen=True)
class StateNotice:
    code: str
    names: tuple[str, ...]
    text: str


def describe(problems: Iterable[Problem]) -> list[StateNotice]:
    """Give one notice for each sort of problem, and name each variable only once."""
    grouped: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    reported: set[str] = set()
    for error, names in problems:
        if error.what and (new := [name for name in names if name not in reported]):
            reported.update(new)
            grouped[error.code, error.what, error.remedy] += new
    return [
        StateNotice(code, tuple(names), f"{_subject(names)} {what}. {_ENDINGS[code]} {remedy}".strip())
        for (code, what, remedy), names in grouped.items()
    ]


def _subject(names: list[str]) -> str:
    listed = ", ".join(f"`{name}`" for name in names[:_MOST_NAMES])
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f"{listed}{more} {'holds' if len(names) == 1 else 'each hold'}"
