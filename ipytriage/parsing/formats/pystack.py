"""`pystack remote` and `pystack core`, with or without --native and --locals."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ...common.signals import signal_named
from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame, python_frame
from ..text import Line

_THREAD = re.compile(r"Traceback for thread (?P<tid>\d{1,9}) (?:\((?P<name>.*)\) )?\[(?P<state>[^\]]*)\]")
_FRAME = re.compile(r'File "(?P<file>[^"]*)", line (?P<line>\d+), in (?P<function>.+)')
_LIBRARY = re.compile(r"(?P<symbol>.+) \((?:inlined|(?P<library>[^()]+))\)$")
_DEATH = re.compile(
    r"The process died due (?:receiving signal (\w+)|a (segmentation fault)(?: .* (0x[0-9a-f]+))?)"
)
_LOCAL = re.compile(r"(\w+): (.{1,200})")
_KINDS = ("(Python)", "(C)")
_SECTION = ("Arguments:", "Locals:")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    stacks: list[ParsedStack] = []
    stack: ParsedStack | None = None
    kind, expected = "(Python)", ""
    for line in lines:
        if death := _DEATH.match(line.text):
            found.add_signal("pystack", line, signal_named(death[1] or death[2]))
            found.add_fault(death[3])
            continue
        if thread := _THREAD.match(line.text):
            holds_gil = "Has the GIL" in thread["state"]
            stack = ParsedStack(line, Part.SHOWN, thread["name"], tid=int(thread["tid"]), holds_gil=holds_gil)
            stacks.append(found.add_stack("pystack", stack))
            expected = ""
        elif not stack:
            continue
        elif line.text in _KINDS:
            kind = line.text
        elif frame := _FRAME.match(line.text):
            file, number, function = frame.group("file", "line", "function")
            if kind == "(Python)":
                stack.frames.append(python_frame(file, number, function))
            else:
                named = _LIBRARY.match(function)
                symbol, library = named.groups() if named else (function, None)
                place = {} if file == "???" else {"file": file, "line": number}
                stack.frames.append(native_frame(symbol, library=library, **place))
            expected = "source" if kind == "(Python)" else ""
        elif stack.frames and line.text in _SECTION:
            expected = "locals"
        elif expected == "source":
            stack.frames[-1], expected = replace(stack.frames[-1], source=line.text), ""
        elif expected == "locals" and (local := _LOCAL.match(line.text)):
            stack.frames[-1].locals[local[1]] = local[2]
        else:
            stack = None
            continue
        found.claim(line)
    for stack in stacks:
        stack.frames.reverse()
