"""Take out of a report what its owner would not want on a public tracker."""

import bisect
import dataclasses
import functools
import os
import re
import typing
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from keyword import iskeyword
from pathlib import Path
from typing import Any

from ..common.logs import suppress
from ..report import LiveTensor, Notice, Report
from .phrases import count
from .secret_search import MASK, Span, find_secrets

_CODE_FIELDS = {"cell", "minimal_cell", "source", "context"}
_COMMAND_FIELDS = {"command", "options"}
_VALUE_FIELDS = {"locals", "keepable", "variables", "summary"}  # These are left out whole.
_HOME = re.compile(r"(?<![\w.])(?:/home|/Users|[A-Za-z]:\\{1,2}Users)(?:/|\\{1,2})[^/\\\s\"':,)]+")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_CUT_SHORT = re.compile(r"""(?<![^\s"'=:])([^\s"'=:…]{8,200}?)["']?(?:…|\.\.\.)""")
# As passwords these are masked where they are given, but elsewhere they are ordinary words.
_ORDINARY = re.compile(
    r"(?i)\d{1,5}|[a-z_ ]+[:=(,]|test|root|user|admin|guest|password|secret|token|default|postgres|mysql|redis"
)
_SHORTEST, _LONGEST = 4, 200  # Pieces of secrets with lengths in this range are looked for elsewhere.

# A Change takes a field's name and its strings, which belong together as lines or as the words of a command.
Change = Callable[[str, Sequence[str]], Sequence[str]]


def redact(report: Report) -> tuple[Report, int]:
    """The report without values, home directories and secrets, and the number of different secrets masked."""
    masker = _Masker()
    _walk(dict(os.environ), "environment", masker.learn)
    _walk(report, "", masker.learn)
    masker.index()
    masked: Report = _walk(report, "", masker.mask, drop=_VALUE_FIELDS)
    if number := len(masker.masked):
        text = f"This export has {count(number, 'secret')} masked as `{MASK}`."
        masked = dataclasses.replace(masked, notices=(Notice("secrets-masked", text=text), *masked.notices))
    return masked, number


def _walk(value: Any, field: str, change: Change, drop: typing.Collection[str] = ()) -> Any:
    """A copy with `change` applied to all its text, and with the fields in `drop` emptied."""
    if isinstance(value, str):
        return change(field, [value])[0]
    if isinstance(value, (tuple, list)):
        if all(isinstance(item, str) for item in value):
            return type(value)(change(field, value))
        return type(value)(_walk(item, field, change, drop) for item in value)
    if isinstance(value, dict):
        pairs = (
            change(f"{field} item", [key, item])
            if isinstance(item, str)
            else _walk([key, item], field, change, drop)
            for key, item in value.items()
        )
        return {pair[0]: pair[1] for pair in pairs}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((name, getattr(value, name)) for name in _free_fields(type(value)))
        emptied = () if isinstance(value, LiveTensor) else drop  # Its summary is only a shape.
        changed = {n: type(v)() if n in emptied else _walk(v, n, change, drop) for n, v in items if v}
        return dataclasses.replace(value, **changed)
    return value


@functools.cache
def _free_fields(kind: type) -> list[str]:
    """The fields of a dataclass that may hold any text, and not just one of the report's own words."""
    return [name for name, hint in typing.get_type_hints(kind).items() if "Literal" not in str(hint)]


def _search(field: str, texts: tuple[str, ...]) -> Iterator[list[tuple[int, Span]]]:
    """Each secret's pieces, as the number of a text and a span in it. The texts are read as one."""
    joint, words = "\n", texts
    if field in _COMMAND_FIELDS or field == "environment item":
        for number, text in enumerate(texts):
            yield from ([(number, span) for span in pieces] for pieces in find_secrets(text))
        # The shell has already split these, so a space or a quote in one does not end a value.
        words = tuple(re.sub(r"""[\s"'`\\,;&{}<()\[\]]""", "\0", text) for text in texts)
        words = tuple(text if text.count("=") > 1 else word for text, word in zip(texts, words, strict=True))
        joint = " " if field in _COMMAND_FIELDS else "="
    elif field.endswith(" item"):
        joint = "="
    starts = [0]
    for text in texts:
        starts.append(starts[-1] + len(text) + 1)
    is_code = field in _CODE_FIELDS or field in ("locals item", "keepable item")
    for pieces in find_secrets(joint.join(words), is_code=is_code):
        numbers = [bisect.bisect_right(starts, start) - 1 for start, _ in pieces]
        yield [
            (n, (start - starts[n], min(end - starts[n], len(texts[n]))))
            for n, (start, end) in zip(numbers, pieces, strict=True)
        ]


class _Masker:
    """Masks each secret everywhere in a report, once it has been recognised in one place."""

    def __init__(self) -> None:
        self.search = functools.cache(lambda field, texts: list(_search(field, texts)))
        self.repeats = functools.cache(lambda text: list(self._repeats(text)))
        self.secrets: set[tuple[str, ...]] = set()
        self.owners: dict[str, str] = {}  # Each piece and spelling leads to the secret that it counts as.
        self.lengths: dict[str, set[int]] = {}  # The lengths of the pieces, by their first characters.
        self.ordered: list[str] = []
        self.masked: set[str] = set()
        home = ""
        with suppress(RuntimeError):  # The user has no home directory.
            home = str(Path.home()).rstrip("/")
        self.home = re.compile(rf"(?<![\w.])(?<!:/){re.escape(home)}(?![\w-])" if home else "(?!)")

    def learn(self, field: str, texts: Sequence[str]) -> Sequence[str]:
        plain = tuple(_COLOUR.sub("", text) for text in texts)
        for pieces in self.search(field, plain):
            self.secrets.add(tuple(plain[number][start:end] for number, (start, end) in pieces))
        return texts

    def index(self) -> None:
        for pieces in sorted(self.secrets, key=lambda pieces: (-len(pieces), pieces)):
            owner = self.owners.get(pieces[0], "".join(pieces))
            for piece in pieces:
                self.owners.setdefault(piece, owner)
                escaped = piece.encode(errors="replace")
                spellings = {piece, urllib.parse.quote(escaped, safe=""), urllib.parse.quote_plus(escaped)}
                spellings |= {urllib.parse.unquote(piece), re.sub(r"\\(\W)", r"\1", piece)}
                for part in (s[i : i + _LONGEST] for s in spellings for i in range(0, len(s), _LONGEST)):
                    if len(part) >= _SHORTEST and not iskeyword(part) and not _ORDINARY.fullmatch(part):
                        self.owners.setdefault(part, owner)
                        self.lengths.setdefault(part[:_SHORTEST], set()).add(len(part))
        self.ordered = sorted(self.owners)

    def _repeats(self, text: str) -> Iterator[tuple[int, int, str]]:
        """Where known secrets stand: whole, or cut short before an ellipsis."""
        for match in _CUT_SHORT.finditer(text):
            after = bisect.bisect_right(self.ordered, match[1])
            for piece in self.ordered[after : after + 1]:
                if piece.startswith(match[1]):
                    yield *match.span(1), self.owners[piece]
        for start in range(len(text) if self.lengths else 0):
            for length in self.lengths.get(text[start : start + _SHORTEST], ()):
                piece, end = text[start : start + length], start + length
                if piece in self.owners and (_is_distinctive(piece) or _stands_alone(text, start, end)):
                    yield start, end, self.owners[piece]

    def mask(self, field: str, texts: Sequence[str]) -> Sequence[str]:
        plain = tuple(_COLOUR.sub("", text) for text in texts)
        found = [list(self.repeats(text)) for text in plain]
        for pieces in self.search(field, plain):
            for number, (start, end) in pieces:
                found[number].append((start, end, self.owners[plain[number][start:end]]))
        return [self._replace(text, spans) for text, spans in zip(plain, found, strict=True)]

    def _replace(self, text: str, spans: list[tuple[int, int, str]]) -> str:
        parts: list[str] = []
        done = 0
        for start, end, owner in sorted(spans, key=lambda span: (span[0], -span[1])):
            if start > done or not parts:
                parts += [text[done:start], MASK]
                self.masked.add(owner)
            done = max(done, end)
        return _HOME.sub("~", self.home.sub("~", "".join(parts) + text[done:]))


def _is_distinctive(piece: str) -> bool:
    """Whether it cannot be a part of an ordinary word or number."""
    return len(piece) >= 16 or (len(piece) >= 8 and not piece.isalpha() and not piece.isdigit())


def _stands_alone(text: str, start: int, end: int) -> bool:
    edge = r"[\w.]" if text[start].isdigit() else r"\w"
    before, after = text[max(start - 2, 0) : start], text[end : end + 2]
    return not re.search(rf"(?<!\\){edge}\Z", before) and not re.match(r"\w|\.\d", after)
