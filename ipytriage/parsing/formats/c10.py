"""The C++ frames that torch attaches to its errors."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame
from ..text import Line

_START = re.compile(r"frame #(\d{1,7}): ?")
_END = re.compile(r"(?: \+ (?P<offset>0x[0-9a-f]+|\d+))? \((?P<address>0x[0-9a-f]+) in (?P<library>[^)]*)\)")
_MAX_LINES = 40


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    stack: ParsedStack | None = None
    previous = 0
    for at, line in enumerate(lines):
        start = _START.match(line.text)
        if not start:
            continue
        if not stack or int(start[1]) <= previous:
            stack = found.add_stack("c10", ParsedStack(line, Part.RAISED))
        previous = int(start[1])
        parts = _lines_of_frame(lines[at : at + _MAX_LINES])
        text = " ".join(part.text for part in parts)[start.end() :]
        if end := _END.search(text):
            # The number is an offset into the function, unless there is no function.
            offset = end["offset"] if text.startswith("<unknown") else None
            frame = native_frame(
                text[: end.start()], library=end["library"], address=end["address"], offset=offset
            )
        elif line.number in found.shortened:
            frame = found.shortened[line.number][1]
        else:
            frame = native_frame(text.partition(" + 0x")[0])
        stack.frames.append(frame)
        found.claim(*parts)


def _lines_of_frame(lines: Sequence[Line]) -> Sequence[Line]:
    tail = ""
    for count, line in enumerate(lines, 1):
        if count > 1 and _START.match(line.text):
            break
        tail = f"{tail[-500:]} {line.text}"
        if _END.search(tail):
            return lines[:count]
    return lines[:1]
