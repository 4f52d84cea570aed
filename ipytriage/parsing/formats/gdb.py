"""gdb and cuda-gdb: `bt`, `bt full`, `thread apply all bt`, `info threads`, and why it stopped."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ...common.signals import signal_named
from ...report import Frame
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight
from ..text import Line
from .gdb_frames import VARIABLE, NumberedFrame, frame_at, parse_frame, with_variable

_SIGNAL = re.compile(
    r'(?:Thread (?P<thread>[\d.]+)(?: "(?P<name>[^"]*)")?|Program) (?:received|terminated with) signal '
    r"(?P<signal>\w+)"
)
_BREAKPOINT = re.compile(
    r"(?:Thread .{1,60} hit )?(?:Temporary b|B)reakpoint [\d.]+, |.{0,60}Catchpoint \d+ \(.*\),"
)
_THREAD = re.compile(
    r"Thread (?P<thread>[\d.]+) \((?=Thread|LWP|process)(?:.{0,40}?LWP (?P<tid>\d{1,9}))?"
    r'[^"]{0,60}(?:"(?P<name>[^"]*)")?.?:$'
)
_CURRENT = re.compile(r"\[(?:Switching to|Current thread is (?P<thread>\d+)) .{0,40}?LWP (?P<tid>\d{1,9})")
_LISTED_THREAD = re.compile(
    r"(?P<current>\* )?[\d.]{1,9} (?:Thread 0x\w+ \()?(?:LWP|process) (?P<tid>\d{1,9})\)? "
    r'(?:"(?P<name>[^"]*)" )?(?P<frame>.+)'
)
_CHATTER = re.compile(
    r"\[(?:New |Thread |Detaching )|\(gdb\)(?: bt| backtrace| where| bt full)?$"
    r"|No (?:symbol table info|locals)"
    r"|\d+ (?:in \S+|\S+: No such file or directory\.)$|Using host libthread_db|(?:Reading|Loaded) symbols"
)
_STOP_PLACE = re.compile(r"0x[0-9a-f]{8,16} in |[\w:]+ \(.*\) at \S+:\d+$")

# These functions take the fatal message as an argument, which may be the only place where a paste has it.
_MESSAGE_ARGUMENTS = (
    (re.compile(r"malloc_printerr"), "str", "{}"),
    (re.compile(r"Py_FatalError|^fatal_error"), "msg", "Fatal Python error: {}"),
    (re.compile(r"fortify_fail"), "msg", "*** {} ***"),
    (re.compile(r"assert_fail|malloc_assert"), "assertion", "Assertion `{}' failed."),
)
# Under gdb the main thread's stack starts at a fixed address, and its usual 8 MiB end here.
_PAST_THE_STACK = re.compile(r"Cannot access memory at address 0x7fffff7f[ef][0-9a-f]{3}\b")
_ABORT = re.compile(r"(?:__GI_)?abort|malloc_printerr|_?Py_FatalError\w*|std::terminate")
_RAISE = re.compile(r"raise|pthread_kill|[sS]ig(?:nal)?_?[hH]andler|faulthandler_fatal_error")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    session = _Session(found)
    at = 0
    while at < len(lines):
        if numbered := _fuller(frame_at(lines, at), *found.shortened.get(lines[at].number, (None, None))):
            session.add_frame(lines[at], numbered.number, numbered.frame)
            found.claim(*lines[at : at + numbered.length])
            at += numbered.length
        else:
            session.add_line(lines[at])
            at += 1
    if session.number < 0:  # A backtrace says all that the list of threads does.
        for stack in session.listed:
            found.add_stack("gdb", stack)


def _fuller(printed: NumberedFrame | None, number: int | None, short: Frame | None) -> NumberedFrame | None:
    """The frame in gdb's own form, unless reading it as a shortened frame gives a file or library that this lacks."""
    if short is None or (printed and (printed.frame.library or printed.frame.file)):
        return printed
    if printed and not (short.library or short.file):
        return printed
    return None if number is None else NumberedFrame(number, short, 1)


class _Session:
    """Follows what gdb printed, line by line."""

    def __init__(self, found: ParsedFindings) -> None:
        self.found = found
        self.stack: ParsedStack | None = None  # The stack that the next frame belongs to.
        self.stopped: ParsedStack | None = None  # The thread that got the signal.
        self.stopped_thread: str | None = None  # gdb's number for that thread.
        self.listed: list[ParsedStack] = []  # The threads that `info threads` listed.
        self.number = -1  # The number of the last frame.
        self.after_frame = False

    def add_line(self, line: Line) -> None:
        after_frame, self.after_frame = self.after_frame, False
        if stop := _SIGNAL.search(line.text):
            self._stop(line, stop)
        elif _BREAKPOINT.match(line.text):
            self.found.paused = True
            self.found.saw("gdb", line)
        elif header := _THREAD.match(line.text):
            self._start_thread(line, header)
        elif (current := _CURRENT.match(line.text)) and self.stopped:
            self.stopped.tid = int(current["tid"])
            self.stopped_thread = current["thread"] or self.stopped_thread
            self.found.claim(line)
        elif row := _LISTED_THREAD.match(line.text):
            part = Part.SHOWN if row["current"] else Part.BYSTANDER
            frames = [parse_frame(row["frame"])]
            self.listed.append(ParsedStack(line, part, row["name"], tid=int(row["tid"]), frames=frames))
            self.found.claim(line)
        elif _CHATTER.match(line.text):
            self.after_frame = after_frame
            self.found.claim(line)
        elif self.stopped and not self.stopped.frames and _STOP_PLACE.match(line.text):
            self.add_frame(line, 0, parse_frame(line.text))
            self.found.claim(line)
        elif after_frame and self.stack and (variable := VARIABLE.match(line.text)):
            self.stack.frames[-1] = with_variable(self.stack.frames[-1], variable[1], variable[2])
            self.after_frame = True
            self.found.claim(line)

    def add_frame(self, line: Line, number: int, frame: Frame) -> None:
        stack = self.stack
        if stack and stack.frames and number == self.number and _same_place(frame, stack.frames[-1]):
            stack.frames.pop()  # gdb prints frame 0 when it stops or loads a core, and again for `bt`.
        elif not stack or (stack.frames and number <= self.number):
            stack = self.stack = self.found.add_stack("gdb", ParsedStack(line, Part.SHOWN))
        stack.frames.append(frame)
        self.number, self.after_frame = number, True
        self.found.add_depth(line, number)
        self._read_clues(line, stack, frame)

    def _stop(self, line: Line, stop: re.Match[str]) -> None:
        signal = signal_named(stop["signal"])
        if stop["signal"] == "SIGTRAP" and "received" in line.text:
            self.found.paused = True
        elif signal != "SIGINT":  # Ctrl-C is how one looks at a hang.
            self.found.add_signal("gdb", line, signal)
        part = Part.SHOWN if signal in ("SIGINT", "SIGTRAP") else Part.FAULTED
        self.stack = self.stopped = self.found.add_stack("gdb", ParsedStack(line, part, stop["name"]))
        self.stopped_thread = stop["thread"] or "1"

    def _start_thread(self, line: Line, header: re.Match[str]) -> None:
        tid = int(header["tid"]) if header["tid"] else None
        stopped = self.stopped
        if stopped and (tid == stopped.tid if stopped.tid else header["thread"] == self.stopped_thread):
            stopped.frames.clear()
            stopped.tid, stopped.name = tid, header["name"] or stopped.name
            self.stack = stopped
        else:
            part = Part.SHOWN if header["thread"] == "1" else Part.BYSTANDER
            self.stack = self.found.add_stack("gdb", ParsedStack(line, part, header["name"], tid=tid))
        self.found.claim(line)

    def _read_clues(self, line: Line, stack: ParsedStack, frame: Frame) -> None:
        function = frame.function or ""
        number = next((frame.locals[name] for name in ("sig", "signo", "signum") if name in frame.locals), "")
        signal = "SIGABRT" if _ABORT.fullmatch(function) else _RAISE.search(function) and signal_named(number)
        if signal:
            stack.part = Part.FAULTED
            self.found.add_signal("gdb", line, signal)
        if self.number == 0 and _PAST_THE_STACK.search(line.text):
            self.found.remarks[line.number] = "The innermost frame lies past the end of the stack"
        for pattern, argument, wording in _MESSAGE_ARGUMENTS:
            text = re.search(r'"(.+)"', frame.locals.get(argument, ""))
            if text and pattern.search(function):
                ending = Ending(line, Weight.CAUSE, "crashed", wording.format(text[1]), "SIGABRT")
                self.found.add_ending("gdb", ending)
                self.found.remarks[line.number] = wording.format(text[1])


def _same_place(one: Frame, other: Frame) -> bool:
    return replace(one, locals={}, library=None) == replace(other, locals={}, library=None)
