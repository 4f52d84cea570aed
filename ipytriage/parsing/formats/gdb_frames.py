"""One frame of gdb's: `#3 0x7f12 in name (arg=value) at file.c:12`, on however many lines."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...report import Frame
from ..findings import native_frame, python_frame
from ..text import Line
from ..text.line import OPENING

VARIABLE = re.compile(r"([A-Za-z_]\w*) = (?=[\d<{\"'(@-]|true|false|\w+$)(.*)")

_START = re.compile(
    r"#(?P<number>\d{1,7}) (?=0x[0-9a-f]{4,16}(?: in\b|$)|<signal handler|Frame 0x"
    r"|[\w:~.@]+(?: \((?:\)|\w+=|$)|<|::|\(|$)|\w+ [\w:]+[<(])"
)
_ADDRESS = re.compile(r"(0x[0-9a-f]+) in ")
_PLACE = re.compile(r"\) (?:at (?P<file>[^()]{1,400}?):(?P<line>\d+)|from (?P<library>\S+))")
_ARGUMENTS = re.compile(r" \((?:\)|\.\.\.\)|\w+(?:@entry)?=)")
_ARGUMENT = re.compile(r'(?<![\w@])(\w+)=(?:\w+@entry=)?((?:"(?:[^"\\]|\\.){0,400}"|[^,"]){1,400})')
_CONTINUATION = re.compile(r"(?:at|from)(?: \S+)?$|at \S+:\d|from /|\(\)|\(\w+=")
_PYTHON = re.compile(r"Frame 0x[0-9a-f]+, for file (?P<file>[^,]+), line (?P<line>\d+), in (?P<function>\S+)")
_MAX_LINES = 200
_MAX_VARIABLES = 12
_MAX_VALUE = 200


@dataclass(frozen=True)
class NumberedFrame:
    number: int
    frame: Frame
    length: int  # The number of lines that it takes.


def frame_at(lines: Sequence[Line], at: int) -> NumberedFrame | None:
    """The frame that starts at this line, such as `#3 0x7f12 in f (n=1) at a.c:12`, however many lines it takes."""
    start = _START.match(lines[at].text)
    if not start:
        return None
    parts = [lines[at].text[start.end() :]]
    depth = _depth(parts[0])
    for line in lines[at + 1 : at + _MAX_LINES]:
        last = parts[-1]
        if line.text.startswith("#") or OPENING.match(line.text) or (depth <= 0 and _PLACE.search(last)):
            break
        unfinished = depth > 0 and not last.endswith("...")
        if not (unfinished or _CONTINUATION.match(line.text) or _lacks_end(parts, line.text)):
            break
        parts.append(line.text)
        depth += _depth(line.text)
    text = " ".join(parts).replace("( ", "(")
    if not ("(" in text or text.startswith(("0x", "<"))):
        return None
    return NumberedFrame(int(start["number"]), parse_frame(text), len(parts))


def _depth(text: str) -> int:
    text = re.sub(r'"(?:[^"\\]|\\.){0,400}"', "", text)
    return text.count("(") - text.count(")")


def _lacks_end(parts: Sequence[str], following: str) -> bool:
    """Whether the frame stops on a word that needs another, or in the middle of a name."""
    last = parts[-1]
    if last.rpartition(" ")[2] in ("in", "at", "from") or last.endswith(","):
        return True
    return not any(")" in part for part in parts) and bool(re.search(r"[(<]|::", following))


def parse_frame(text: str) -> Frame:
    """Parse what follows a frame's number."""
    if python := _PYTHON.match(text):
        return python_frame(python["file"], python["line"], python["function"])
    if text.startswith("<signal handler"):
        return Frame("native", "<signal handler called>")
    address = _ADDRESS.match(text)
    call = text[address.end() :] if address else text
    place: dict[str, str] = {}
    if places := list(_PLACE.finditer(call)):
        call, place = call[: places[-1].start()] + ")", places[-1].groupdict()
    arguments = _ARGUMENTS.search(call)
    symbol = call[: arguments.start()] if arguments else call
    frame = native_frame(symbol, address=address[1] if address else None, **place)
    if arguments:
        for argument in _ARGUMENT.finditer(call[arguments.start() :].removesuffix(")")):
            frame = with_variable(frame, argument[1], argument[2])
    return frame


def with_variable(frame: Frame, name: str, value: str) -> Frame:
    if value.startswith(("<", "...", "{")) or len(frame.locals) >= _MAX_VARIABLES:
        return frame
    return replace(frame, locals={**frame.locals, name: value[:_MAX_VALUE]})
