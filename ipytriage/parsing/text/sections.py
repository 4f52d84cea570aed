"""Headings that people put over each process's stacks: `-- pid 5120 (rank 0) --`, `Rank 1:`, `### Worker 2`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from .line import LANDMARK, Line, Writer
from .shorthand import parse_shorthand

_MAX_LENGTH = 120
_DECORATION = "-=#*_~+:[]<>/`─━═ "
_IDENTITY = re.compile(
    r"(?<![a-z])(?P<kind>local[ _-]?rank|rank|pid|process|proc|worker|gpu|node|task|[tdp]p)s?"
    r"(?! ?==)[ _:=#\[-]{0,3}(?P<id>\d{1,8})(?!\w)",
    re.I,
)
_ASIDE = re.compile(r"\([^()]*\)| (?:-+|is) .*|[:,] .*")
_MAX_OTHER_WORDS = 4
# These are programs' own lines, which their readers need as they are.
_PRINTED = re.compile(
    r"Thread |\[(?:New|Switching|Current|Inferior|Detaching)|Process \d+(?:: | [a-z]+ed\b)|\(gdb"
    r"|Process \S+-\d|rank : |\w+(?:Error|Exception): "
)
_STACK = re.compile(
    rf"{LANDMARK.pattern}|(?:\* )?[Tt]hread #?\d|Traceback |[Ss]tack backtrace|.*\[0x[0-9a-f]+\]$|\d+ \S+ 0x"
)
# The line under a traceback's frame is usually source code, which may well mention a rank.
_ABOVE_SOURCE = re.compile(r'File "[^"]*", line \d+, in ')
_STARTS_AS_HEADING = re.compile(r"[-=#*\[A-Z]|(?:rank|pid|worker) \d|rank\d+:")
_STACK_WITHIN = 5  # A heading counts only if a stack starts within this many lines.
_OTHER_HEADING = re.compile(
    r"#{2,6} \w.*|[-=]{2,} ?[A-Za-z][\w ]*[-=]{2,}|(?!The above|During)[A-Z][a-z]+ [A-Za-z ,']+:"
)
_LEAST_PID = 100  # "Process 2" is somebody's own numbering.


def heading(text: str) -> Writer | None:
    """The process that a line names, if that is about all that it does."""
    if len(text) > _MAX_LENGTH or not _IDENTITY.search(text) or _PRINTED.match(text):
        return None
    title = text.strip(_DECORATION)
    words = re.findall(r"[^\W\d][\w-]*", _ASIDE.sub("", _IDENTITY.sub("", title)))
    if len(words) > (_MAX_OTHER_WORDS if title != text else 0) or parse_shorthand(text):
        return None
    if not (_IDENTITY.match(title) or _IDENTITY.search(title.partition(": ")[0])):
        return None
    ids = {found["kind"].lower(): int(found["id"]) for found in reversed(list(_IDENTITY.finditer(text)))}
    local_rank = next((number for kind, number in ids.items() if kind.startswith("local")), None)
    process = ids.get("process", ids.get("proc", 0))
    pid = ids.get("pid", process if process >= _LEAST_PID else None)
    return Writer(rank=ids.get("rank", local_rank), pid=pid, title=title)


def with_sections(lines: Sequence[Line]) -> list[Line]:
    """Give the lines under each heading to the process that it names. Their own prefixes still come first."""
    result: list[Line] = []
    section: Writer | None = None
    has_stack = False
    for at, line in enumerate(lines):
        named, text = _split_heading(line.text)
        following = (one.text for one in lines[at + 1 : at + 1 + _STACK_WITHIN])
        is_source = (
            at > 0 and _ABOVE_SOURCE.match(lines[at - 1].text) and not _STARTS_AS_HEADING.match(line.text)
        )
        if named and not is_source and (text != line.text or any(map(_is_of_stack, following))):
            # Two headings with no stack between them, such as a rank and then a pid, name one process.
            section = _merged(named, section) if section and not has_stack else named
            has_stack = text != line.text
        elif section and has_stack and _OTHER_HEADING.fullmatch(text[:_MAX_LENGTH]):
            section = None
        elif section and not has_stack:
            has_stack = _is_of_stack(text)
        result.append(Line(line.number, text, _merged(line.writer, section)) if section else line)
    return result


def _split_heading(text: str) -> tuple[Writer | None, str]:
    """The process that a line names, and its text. If a frame shares the heading's line, only the frame is kept."""
    start, colon, rest = text.partition(": ")
    if colon and (named := heading(f"{start}:")) and (frame := parse_shorthand(rest)) and frame.line:
        return named, rest
    return heading(text), text


def _is_of_stack(text: str) -> bool:
    return bool(_STACK.match(text[:1000]) or parse_shorthand(text))


def _merged(first: Writer, second: Writer) -> Writer:
    rank = second.rank if first.rank is None else first.rank
    return replace(first, rank=rank, pid=first.pid or second.pid, title=first.title or second.title)
