"""lldb: the stop reason, `bt`, `bt all` and `image list`."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import MACH_SIGNALS, signal_named
from ...report import Frame
from ..findings import ParsedFindings, ParsedStack, Part, native_frame
from ..text import Line

_THREAD = re.compile(r"(?P<selected>\* )?thread #(?P<number>\d+)(?:[,:] (?P<rest>.*))?$")
_REASON = re.compile(r"stop reason = (?:signal )?(\w+)")
_NAME = re.compile(r"(?:name|queue) = '([^']*)'")
_ADDRESS = re.compile(r"address[=:] ?(0x[0-9a-f]+)")
_FRAME = re.compile(
    r"(?:\* )?frame #(?P<number>\d{1,7}): (?P<address>0x[0-9a-f]+)(?: (?P<library>[^`]+)`?(?P<call>.*))?"
)
_END = re.compile(r"(?: \+ \d+)?(?: at (?P<file>\S+?):(?P<line>\d+)(?::\d+)?)?(?: \[\w+\])*$")
_IMAGE = re.compile(r"\[ ?\d+\] [0-9A-F-]{8,50} 0x[0-9a-f]+ (/.+)")
_DISASSEMBLY = re.compile(r"(?:-> )?0x[0-9a-f]+ <\+\d+>: |[\w.+-]+`.*:$")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    threads: dict[str, ParsedStack] = {}
    stack: ParsedStack | None = None
    for line in lines:
        if header := _THREAD.match(line.text):
            if header["number"] not in threads:
                threads[header["number"]] = found.add_stack("lldb", ParsedStack(line))
            stack = threads[header["number"]]
            _read_header(line, header, stack, found)
        elif numbered := _numbered_frame(line, found, in_thread=bool(threads)):
            number, frame = numbered
            if not stack or (number == 0 and not threads and len(stack.frames) > 1):
                stack = found.add_stack("lldb", ParsedStack(line, Part.SHOWN))
            if number == 0:  # lldb prints frame 0 when it stops, and again for `bt`.
                stack.frames.clear()
            stack.frames.append(frame)
            found.add_depth(line, number)
            found.claim(line)
        elif image := _IMAGE.match(line.text):
            found.libraries.append(image[1])
            found.claim(line)
        elif _DISASSEMBLY.match(line.text):
            found.claim(line)


def _numbered_frame(line: Line, found: ParsedFindings, *, in_thread: bool) -> tuple[int, Frame] | None:
    """A frame and its number. One with no address may be torch's, so it needs lldb's backtick or thread header."""
    if frame := _FRAME.match(line.text):
        return int(frame["number"]), _frame(frame)
    number, short = found.shortened.get(line.number, (None, None))
    if number is None or short is None or "frame #" not in line.text:
        return None
    return (number, short) if in_thread or "`" in line.text else None


def _read_header(line: Line, header: re.Match[str], stack: ParsedStack, found: ParsedFindings) -> None:
    if name := _NAME.search(line.text):
        stack.name = name[1]
    if header["selected"]:
        stack.part = max(stack.part, Part.SHOWN)
    reason = _REASON.search(line.text)
    if not reason:
        found.claim(line)
    elif reason[1] in ("breakpoint", "step"):
        found.paused = True
    elif (signal := MACH_SIGNALS.get(reason[1]) or signal_named(reason[1])) and signal != "SIGINT":
        stack.part = Part.FAULTED
        found.add_signal("lldb", line, signal)
        if address := _ADDRESS.search(line.text):
            found.add_fault(address[1])


def _frame(frame: re.Match[str]) -> Frame:
    call = frame["call"] or ""
    end = _END.search(call, max(len(call) - 400, 0))
    assert end  # Every part of the pattern is optional.
    return native_frame(
        call[: end.start()], library=frame["library"], address=frame["address"], **end.groupdict()
    )
