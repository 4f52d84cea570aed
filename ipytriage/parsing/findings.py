"""What the readers of each format found, before it is weighed."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..common.signals import outcome_of
from ..common.symbols import function_name
from ..common.user_code import is_user_file
from ..report import ExceptionInfo, Frame, Outcome
from .text import Line

_VERY_DEEP = 5000


class Weight(enum.IntEnum):
    """How near a line is to the cause of the end."""

    HEARSAY = enum.auto()  # A person describes the end: "it segfaults".
    ECHO = enum.auto()  # Another program noticed the end: "the kernel died".
    STATUS = enum.auto()  # The line gives the process's signal or exit code.
    QUOTED = enum.auto()  # A sentence quotes the process's fatal message.
    CAUSE = enum.auto()  # The line is the fatal message of the process, or of what killed it.


class Part(enum.IntEnum):
    """What a stack had to do with the program's end."""

    BYSTANDER = enum.auto()
    SHOWN = enum.auto()  # Somebody chose to print this one.
    RAISED = enum.auto()
    FAULTED = enum.auto()


@dataclass(frozen=True)
class Ending:
    """One line's account of how the program ended."""

    line: Line
    weight: Weight
    outcome: Outcome
    message: str | None = None
    signal: str | None = None
    exit_code: int | None = None
    rank: int | None = None


@dataclass(eq=False)
class ParsedStack:
    line: Line
    part: Part = Part.BYSTANDER
    name: str | None = None
    pid: int | None = None
    tid: int | None = None
    holds_gil: bool | None = None
    frames: list[Frame] = field(default_factory=list)  # The innermost frame comes first.


@dataclass(eq=False)
class ParsedException:
    """A Python exception."""

    line: Line
    type: str
    message: str
    stack: ParsedStack | None = None
    cause: ParsedException | None = None
    ignored: bool = False  # Python printed it and went on.


@dataclass
class ParsedFindings:
    formats: dict[str, int] = field(default_factory=dict)  # The number of each format's first line.
    endings: list[Ending] = field(default_factory=list)
    stacks: list[ParsedStack] = field(default_factory=list)
    exceptions: list[ParsedException] = field(default_factory=list)
    native_exceptions: dict[int, ExceptionInfo] = field(default_factory=dict)  # The keys are line numbers.
    libraries: list[str] = field(default_factory=list)
    fault_address: int | None = None
    stack_overflow: bool = False
    paused: bool = False  # A debugger stopped at a breakpoint.
    remarks: dict[int, str] = field(default_factory=dict)  # Extra lines for `Report.output`, by line number.
    # Frames that were shortened by hand, each with its number in its stack, by line number.
    shortened: dict[int, tuple[int | None, Frame]] = field(default_factory=dict)
    _claimed: set[int] = field(default_factory=set)

    def saw(self, format_name: str, line: Line) -> None:
        self.formats[format_name] = min(line.number, self.formats.get(format_name, line.number))

    def claim(self, *lines: Line) -> None:
        """Take lines that are wholly understood, such as frames, from later readers and the output."""
        self._claimed.update(line.number for line in lines)

    def unclaimed(self, lines: Iterable[Line]) -> list[Line]:
        return [line for line in lines if line.number not in self._claimed]

    def add_stack(self, format_name: str, stack: ParsedStack) -> ParsedStack:
        self.saw(format_name, stack.line)
        self.stacks.append(stack)
        return stack

    def add_ending(self, format_name: str, ending: Ending) -> None:
        self.saw(format_name, ending.line)
        self.endings.append(ending)

    def add_signal(
        self, format_name: str, line: Line, signal: str | None, message: str | None = None
    ) -> None:
        if signal:
            self.add_ending(format_name, Ending(line, Weight.STATUS, outcome_of(signal), message, signal))

    def add_depth(self, line: Line, number: int) -> None:
        """A frame's number shows how deep a stack was, however much of it was cut from the paste."""
        if number >= _VERY_DEEP:
            self.remarks[line.number] = f"The backtrace is over {_VERY_DEEP} frames deep"

    def add_fault(self, address: str | None) -> None:
        if address and self.fault_address is None:
            self.fault_address = 0 if address == "(nil)" else int(address, 16)


_MAX_SOURCE = 300


def python_frame(file: str, line: str | None, function: str | None, source: str | None = None) -> Frame:
    source = source and source[:_MAX_SOURCE]
    return Frame("python", function, file, _number(line, 10), source, user=is_user_file(file))


def native_frame(
    symbol: str | None,
    *,
    library: str | None = None,
    file: str | None = None,
    line: str | None = None,
    address: str | None = None,
    offset: str | None = None,
) -> Frame:
    """Build a frame from the text that a reader cut out. `address` and `offset` are in hexadecimal."""
    return Frame(
        "native",
        function_name(symbol),
        file,
        _number(line, 10),
        library=None if library in ("", "???") else library,
        address=_number(address, 16),
        offset=_number(offset, 16),
    )


def _number(digits: str | None, base: int) -> int | None:
    return int(digits, base) if digits and len(digits) <= 18 else None
