"""Reads what faulthandler printed in a process that could not be traced."""

from __future__ import annotations

import re
from dataclasses import replace

from ..report import Frame, Thread
from .recursion import fold

FATAL = "Fatal Python error: "
_HEADER = re.compile(
    r"(Current thread|Thread|Stack)(?: 0x[0-9a-f]+)?(?: \[(.*)\])? \(most recent call first\)"
)
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?\?\?),? in (.*)')
_ESCAPE = re.compile(r"\\(?:x([89a-f][0-9a-f])|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")


def parse_dump(text: str, pid: int | None, crashed: bool) -> list[Thread]:
    """The main thread comes first. If the process `crashed`, the thread that printed is the culprit."""
    sections: list[tuple[Thread, list[Frame]]] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            sections.append((Thread(header[2], pid, culprit=crashed and header[1] != "Thread"), []))
        elif sections and (frame := _FRAME.match(line)):
            number = int(frame[2]) if frame[2].isdigit() else None
            sections[-1][1].append(Frame("python", _unescape(frame[3]), _unescape(frame[1]), number))
    threads = [replace(thread, frames=fold(frames)) for thread, frames in reversed(sections)]
    if threads:
        threads[0] = replace(threads[0], name="MainThread", tid=pid)
    return threads


def _unescape(text: str) -> str:
    """faulthandler prints only ASCII."""
    return _ESCAPE.sub(lambda match: chr(int(match[match.lastindex or 1], 16)), text)
