"""The stacks of all Python threads, as faulthandler, py-spy and pystack print them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ...common.faulthandler_dump import parse_frame, parse_header
from ...common.signals import SIGNAL_WORDS, signal_named
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight, native_frame, python_frame
from ..text import Line
from ..text.shorthand import ELISION

_PARACHUTE = r"(?:\w+: )?(?:\(\w+ parachute\) )?"  # pygame's own signal handler prints this.
_FATAL = re.compile(rf"Fatal Python error: (?:{_PARACHUTE}(?P<signal>{SIGNAL_WORDS})|.+)")
_TIMEOUT = re.compile(r"Timeout \(\d+:\d\d:\d\d[.\d]*\)!")
_C_FRAME = re.compile(
    r'Binary file "(?P<library>[^"]*)"(?:, at (?P<symbol>[^+ ]*)\+(?P<offset>0x[0-9a-f]+))?'
    r" \[(?P<address>0x[0-9a-f]+)\]"
)


def read_faulthandler(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read faulthandler's dumps, which Python also prints with a fatal error of its own."""
    stack: ParsedStack | None = None
    native: ParsedStack | None = None
    goes_on = False  # The last frame is just above, so one that was shortened by hand belongs with it.
    for line in lines:
        follows, goes_on = goes_on, False
        if fatal := _FATAL.match(line.text):
            signal = signal_named(fatal["signal"] or "SIGABRT")
            weight = Weight.STATUS if fatal["signal"] else Weight.CAUSE
            found.add_ending("faulthandler", Ending(line, weight, "crashed", fatal[0], signal))
            stack = native = None
        elif _TIMEOUT.match(line.text):
            found.add_ending("faulthandler", Ending(line, Weight.STATUS, "hung", line.text))
        elif header := parse_header(line.text):
            part = Part.FAULTED if header.is_current else Part.BYSTANDER
            stack = found.add_stack("faulthandler", ParsedStack(line, part, header.name or header.ident))
            found.claim(line)
        elif python := parse_frame(line.text):
            stack = stack or found.add_stack("faulthandler", ParsedStack(line, Part.SHOWN))
            stack.frames.append(python)
            found.claim(line)
            goes_on = True
        elif stack and follows and line.number in found.shortened and '", line ' not in line.text:
            stack.frames.append(found.shortened[line.number][1])
            found.claim(line)
            goes_on = True
        elif follows and ELISION.fullmatch(line.text):
            goes_on = True
        elif frame := _C_FRAME.match(line.text):
            native = native or found.add_stack("faulthandler", ParsedStack(line, Part.FAULTED))
            offset = None if frame["symbol"] else frame["offset"]
            native.frames.append(
                native_frame(
                    frame["symbol"], library=frame["library"], address=frame["address"], offset=offset
                )
            )
            found.claim(line)


# py-spy and pystack print a frame's variables in the same way.
_LOCALS_HEADINGS = ("Arguments:", "Locals:")
_LOCAL = re.compile(r"(\w+): (.{1,200})")

_PY_SPY_PROCESS = re.compile(r"Process (\d{1,9}): ")
_PY_SPY_THREAD = re.compile(
    r"Thread (?:(?P<tid>\d{1,18})|0x[0-9A-Fa-f]+) \((?P<state>(?:active|idle)(?:\+gil)?)\)"
    r'(?::? "(?P<name>.*)")?'
)
_PY_SPY_FRAME = re.compile(
    r"(?P<function>.+) \((?P<file>[^():]+\.[\w.+-]+|<[^()]+>|python[\d.]*)(?::(?P<line>\d+))?\)$"
)


def read_py_spy(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read `py-spy dump`, with or without --native and --locals."""
    pid: int | None = None
    stack: ParsedStack | None = None
    in_locals = False
    for line in lines:
        if process := _PY_SPY_PROCESS.match(line.text):
            pid, stack = int(process[1]), None
        elif thread := _PY_SPY_THREAD.match(line.text):
            part = Part.SHOWN if thread["name"] in ("MainThread", None) else Part.BYSTANDER
            tid = int(thread["tid"]) if thread["tid"] else None
            stack = found.add_stack(
                "py-spy", ParsedStack(line, part, thread["name"], pid, tid, "gil" in thread["state"])
            )
            found.claim(line)
        elif stack and (frame := _PY_SPY_FRAME.match(line.text)):
            function, file, number = frame.group("function", "file", "line")
            if file.endswith((".py", ">")):
                stack.frames.append(python_frame(file, number, function))
            elif number:
                stack.frames.append(native_frame(function, file=file, line=number))
            else:
                stack.frames.append(native_frame(function, library=file))
            in_locals = False
            found.claim(line)
        elif stack and stack.frames and line.text in _LOCALS_HEADINGS:
            in_locals = True
            found.claim(line)
        elif stack and stack.frames and in_locals and (local := _LOCAL.match(line.text)):
            stack.frames[-1].locals[local[1]] = local[2]
            found.claim(line)
        elif stack and stack.frames:
            stack = None


_PYSTACK_THREAD = re.compile(
    r"Traceback for thread (?P<tid>\d{1,9}) (?:\((?P<name>.*)\) )?\[(?P<state>[^\]]*)\]"
)
_PYSTACK_FRAME = re.compile(r'File "(?P<file>[^"]*)", line (?P<line>\d+), in (?P<function>.+)')
_PYSTACK_LIBRARY = re.compile(r"(?P<symbol>.+) \((?:inlined|(?P<library>[^()]+))\)$")
_PYSTACK_DEATH = re.compile(
    r"The process died due (?:receiving signal (\w+)|a (segmentation fault)(?: .* (0x[0-9a-f]+))?)"
)
_PYSTACK_KINDS = ("(Python)", "(C)")


def read_pystack(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read `pystack remote` and `pystack core`, with or without --native and --locals."""
    stacks: list[ParsedStack] = []
    stack: ParsedStack | None = None
    kind, expected = "(Python)", ""
    for line in lines:
        if death := _PYSTACK_DEATH.match(line.text):
            found.add_signal("pystack", line, signal_named(death[1] or death[2]))
            found.add_fault(death[3])
            continue
        if thread := _PYSTACK_THREAD.match(line.text):
            holds_gil = "Has the GIL" in thread["state"]
            stack = ParsedStack(line, Part.SHOWN, thread["name"], tid=int(thread["tid"]), holds_gil=holds_gil)
            stacks.append(found.add_stack("pystack", stack))
            expected = ""
        elif not stack:
            continue
        elif line.text in _PYSTACK_KINDS:
            kind = line.text
        elif frame := _PYSTACK_FRAME.match(line.text):
            file, number, function = frame.group("file", "line", "function")
            if kind == "(Python)":
                stack.frames.append(python_frame(file, number, function))
            else:
                named = _PYSTACK_LIBRARY.match(function)
                symbol, library = named.groups() if named else (function, None)
                place = {} if file == "???" else {"file": file, "line": number}
                stack.frames.append(native_frame(symbol, library=library, **place))
            expected = "source" if kind == "(Python)" else ""
        elif stack.frames and line.text in _LOCALS_HEADINGS:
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
