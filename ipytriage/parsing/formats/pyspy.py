"""`py-spy dump`, with or without --native and --locals."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame, python_frame
from ..text import Line

_PROCESS = re.compile(r"Process (\d{1,9}): ")
_THREAD = re.compile(
    r"Thread (?:(?P<tid>\d{1,18})|0x[0-9A-Fa-f]+) \((?P<state>(?:active|idle)(?:\+gil)?)\)"
    r'(?::? "(?P<name>.*)")?'
)
_FRAME = re.compile(
    r"(?P<function>.+) \((?P<file>[^():]+\.[\w.+-]+|<[^()]+>|python[\d.]*)(?::(?P<line>\d+))?\)$"
)
_LOCAL = re.compile(r"(\w+): (.{1,200})")
_SECTION = ("Arguments:", "Locals:")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    pid: int | None = None
    stack: ParsedStack | None = None
    in_locals = False
    for line in lines:
        if process := _PROCESS.match(line.text):
            pid, stack = int(process[1]), None
        elif thread := _THREAD.match(line.text):
            part = Part.SHOWN if thread["name"] in ("MainThread", None) else Part.BYSTANDER
            tid = int(thread["tid"]) if thread["tid"] else None
            stack = found.add_stack(
                "py-spy", ParsedStack(line, part, thread["name"], pid, tid, "gil" in thread["state"])
            )
            found.claim(line)
        elif stack and (frame := _FRAME.match(line.text)):
            function, file, number = frame.group("function", "file", "line")
            if file.endswith((".py", ">")):
                stack.frames.append(python_frame(file, number, function))
            elif number:
                stack.frames.append(native_frame(function, file=file, line=number))
            else:
                stack.frames.append(native_frame(function, library=file))
            in_locals = False
            found.claim(line)
        elif stack and stack.frames and line.text in _SECTION:
            in_locals = True
            found.claim(line)
        elif stack and stack.frames and in_locals and (local := _LOCAL.match(line.text)):
            stack.frames[-1].locals[local[1]] = local[2]
            found.claim(line)
        elif stack and stack.frames:
            stack = None
