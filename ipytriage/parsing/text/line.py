"""One line of a paste, and who wrote it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Writer:
    """The process behind a line, as far as the line's prefixes and heading tell."""

    label: str = ""
    rank: int | None = None
    pid: int | None = None
    title: str = ""  # The heading that somebody put over its lines.


@dataclass(frozen=True, slots=True)
class Line:
    """Never blank, with no prefix, no indentation and single spaces: pastes keep none of them reliably."""

    number: int
    text: str
    writer: Writer


def by_writer(lines: Iterable[Line]) -> list[list[Line]]:
    """Untangle the processes that wrote to one log."""
    streams: dict[Writer, list[Line]] = {}
    for line in lines:
        streams.setdefault(line.writer, []).append(line)
    return list(streams.values())
