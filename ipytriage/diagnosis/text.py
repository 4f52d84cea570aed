"""Searches a report's lines for messages."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..common.guesses import without_guesses
from .prose import Voice, voice

_LONGEST_LINE = 1500
_KEPT_AT_EACH_END = 2500
_LONGEST_QUOTE = 300
_MATCHES_TRIED = 200
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True)
class Hit:
    """A match of a pattern."""

    quote: str  # The line, shortened so that it can be shown as evidence.
    groups: tuple[str, ...]
    line: int  # An index into `Text.lines`.
    voice: Voice


class Text:
    """Lines to search. Patterns ignore case, and a space in one also matches a line break."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.lines = _bounded([" ".join(_shortened(line).split()) for line in lines if line.strip()])
        self._text = "\n".join(self.lines)
        # Lowering as bytes changes only ASCII, so that offsets stay valid in the original.
        self._lower = self._text.encode(errors="replace").lower().decode()
        self._starts = [0, *itertools.accumulate(len(line) + 1 for line in self.lines)]

    def find(self, *patterns: str) -> Hit | None:
        """Find the first line where a program prints one of the messages, or else where a person reports it."""
        hits = (hit for hit in self._hits(patterns) if hit.voice is not Voice.MENTION)
        return min(hits, key=lambda hit: (hit.voice, hit.line), default=None)

    def mentions(self, *patterns: str) -> Hit | None:
        """Find a match, whoever wrote it. It may be context for a diagnosis, but is too weak to be its basis."""
        return next(self._hits(patterns), None)

    def _hits(self, patterns: Iterable[str]) -> Iterator[Hit]:
        for pattern in patterns:
            if _first_word(pattern) not in self._lower:
                continue
            for match in itertools.islice(_compiled(pattern).finditer(self._lower), _MATCHES_TRIED):
                first = bisect.bisect_right(self._starts, match.start()) - 1
                last = bisect.bisect_right(self._starts, match.end() - 1) - 1
                groups = tuple(self._text[slice(*match.span(i + 1))] for i in range(match.re.groups))
                yield self._hit(first, last, match.start() - self._starts[first], groups)

    def hit_at(self, line: int, before: str) -> Hit | None:
        """Make a hit of the message that follows `before` in that line, unless it is only mentioned."""
        hit = self._hit(line, line, len(before), ())
        return None if hit.voice is Voice.MENTION else hit

    def _hit(self, first: int, last: int, column: int, groups: tuple[str, ...]) -> Hit:
        line = self.lines[first]
        is_guess = self._stated[first][column : column + 2] != line[column : column + 2]
        quote = _excerpt(" ".join(self.lines[first : last + 1]), column)
        return Hit(quote, groups, first, Voice.MENTION if is_guess else voice(line, column))

    @functools.cached_property
    def _stated(self) -> list[str]:
        """The lines, with each library's own list of possible causes blanked out."""
        return list(without_guesses(self.lines))


def _shortened(line: str) -> str:
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} … {line[-half:]}"


def _bounded(lines: list[str]) -> list[str]:
    """Keep the end of a long log and its first distinct lines, since the first cause is near one or the other."""
    if len(lines) <= 2 * _KEPT_AT_EACH_END:
        return lines
    distinct: dict[str, str] = {}
    for line in lines[:-_KEPT_AT_EACH_END]:
        distinct.setdefault(_NUMBER.sub("", line), line)
    return [*itertools.islice(distinct.values(), _KEPT_AT_EACH_END), *lines[-_KEPT_AT_EACH_END:]]


def _excerpt(line: str, column: int) -> str:
    start = 0 if column < _LONGEST_QUOTE // 2 or len(line) <= _LONGEST_QUOTE else column - 60
    end = start + _LONGEST_QUOTE
    return ("…" if start else "") + line[start:end] + ("…" if end < len(line) else "")


@functools.cache
def _first_word(pattern: str) -> str:
    """Extract a literal that every match holds, which spares compiling and running most patterns.

    Alternatives must therefore be separate patterns, or stand in a group.
    """
    match = re.match(r"(?:\^|\\b)?(\w*)(?![?*{])", pattern)
    return match[1].lower() if match else ""


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Lower the pattern's letters but not its escapes such as `\\S`, since the text is searched in lower case."""
    lowered = re.sub(r"\\.|[A-Z]", lambda m: m[0] if len(m[0]) == 2 else m[0].lower(), pattern)
    return re.compile(lowered.replace(" ", r"\s"), re.MULTILINE)
