"""The native backtraces that a program prints itself: those of crash handlers, glibc, torch and Rust."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..findings import ParsedFindings, ParsedStack, Part, native_frame
from ..text import Line
from ..text.line import RUST_SYMBOL

_HANDLER_ADDRESS = r"(?P<address>0x[0-9a-f]{4,16})"
_HANDLER_NUMBER = r"(?P<number>\d{1,4})"
_HANDLER_FRAMES = {
    "sanitizer": re.compile(
        rf"#{_HANDLER_NUMBER} {_HANDLER_ADDRESS} (?:in (?P<symbol>.+?) )??"
        rf"(?:\((?P<library>[^() ]+)\+(?P<offset>0x[0-9a-f]+)\)"
        r"(?: \(BuildId: \w+\))?|(?<! at )(?<! in )(?P<file>[^\s()=]+):(?P<line>\d+)(?::\d+)?)$"
    ),
    "coredumpctl": re.compile(
        rf"#{_HANDLER_NUMBER} {_HANDLER_ADDRESS} (?!in )(?P<symbol>.+) "
        rf"\((?P<library>[^() ]+)(?: \+ (?P<offset>0x[0-9a-f]+))?\)$"
    ),
    "glog": re.compile(rf"(?P<first>PC: )?@ {_HANDLER_ADDRESS} (?:(?:\d+|\(unknown\)) )?(?P<symbol>.+)"),
    "ucx": re.compile(
        rf"{_HANDLER_NUMBER} (?P<offset>0x[0-9a-f]{{16}}) (?P<symbol>.+)\(\) (?:\?+:0|(?P<file>\S+):(?P<line>\d+))$"
    ),
    "valgrind": re.compile(
        r"==\d+== (?:(?P<first>at)|by) (?P<address>0x[0-9A-F]+): (?P<symbol>.+) "
        r"\((?:in (?P<library>[^()]+)|(?P<file>[^():]+):(?P<line>\d+))\)$"
    ),
    "windbg": re.compile(
        r"(?:[0-9a-f]{2,3} )?(?:[0-9a-f]{8}`[0-9a-f]{8} |: ){2,8}(?P<library>[\w.-]+)"
        r"(?:!(?P<symbol>[^+\[]+)|\+(?P<offset>0x[0-9a-f]+))"
    ),
    "windows": re.compile(
        r"(?:[0-9a-fA-F`]{2,17} ){0,3}(?:\[Inline Frame\] )?"
        r"(?P<library>[\w.-]+\.(?:dll|pyd|exe))!(?P<symbol>[^\s(+]+)"
    ),
}
_HANDLER_PLACE = ("library", "file", "line", "address", "offset")


def read_crash_handlers(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the frames of the tools that print each one on a line of its own."""
    stack: ParsedStack | None = None
    for line in lines:
        for name, pattern in _HANDLER_FRAMES.items():
            if frame := pattern.match(line.text):
                parts = frame.groupdict()
                if not stack or parts.get("number") == "0" or parts.get("first"):
                    # The first stack is the faulty access. Later ones are other threads, or allocations.
                    stack = found.add_stack(
                        name, ParsedStack(line, Part.BYSTANDER if stack else Part.FAULTED)
                    )
                stack.frames.append(
                    native_frame(parts["symbol"], **{key: parts.get(key) for key in _HANDLER_PLACE})
                )
                found.claim(line)
                break


_GLIBC_FRAME = re.compile(
    r"(?:\[bt\] )?(?:[\[(#]? ?(?P<number>\d{1,4})[\]):]? )?(?P<library>[^\s(\[]+)"
    r"(?:\((?P<symbol>.*?)(?:[+-](?P<offset>0x[0-9a-f]+|0))?\))? ?\[(?P<address>0x[0-9a-f]+)\]"
)
_GLIBC_HEADING = re.compile(r"=+ (?:Backtrace|Memory map): =+$")
_GLIBC_MAPPING = re.compile(
    r"[0-9a-f]{6,16}-[0-9a-f]{6,16} [rwxps-]{2,6} [0-9a-f]{8,16} \S+ \d+(?: (?P<path>.+))?"
)
_GLIBC_LIBRARY = re.compile(r"/\S+\.so[.\d]*(?!\S)")
# The process may die before it ends its last line, and the shell's message then follows on the same line.
_GLIBC_SHELL_MESSAGE = re.compile(r"Aborted|Segmentation fault")


def read_glibc(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the lines of backtrace_symbols(), which Open MPI and many others print too, and glibc's memory map."""
    stack: ParsedStack | None = None
    for line in lines:
        if "[0x" in line.text and (frame := _GLIBC_FRAME.match(line.text)):
            if not stack or frame["number"] == "0":
                stack = found.add_stack("glibc", ParsedStack(line, Part.FAULTED))
            offset = None if frame["symbol"] else frame["offset"]
            stack.frames.append(
                native_frame(
                    frame["symbol"], library=frame["library"], address=frame["address"], offset=offset
                )
            )
            found.claim(line)
        elif _GLIBC_HEADING.match(line.text):
            stack = None
            found.claim(line)
        elif mapping := _GLIBC_MAPPING.match(line.text):
            found.saw("glibc", line)
            path = mapping["path"] or ""
            if library := _GLIBC_LIBRARY.match(path):
                found.libraries.append(library[0])
            if not _GLIBC_SHELL_MESSAGE.search(path):
                found.claim(line)


_C10_START = re.compile(r"frame #(\d{1,7}): ?")
_C10_END = re.compile(
    r"(?: \+ (?P<offset>0x[0-9a-f]+|\d+))? \((?P<address>0x[0-9a-f]+) in (?P<library>[^)]*)\)"
)
_C10_MAX_LINES = 40


def read_c10(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the C++ frames that torch attaches to its errors."""
    stack: ParsedStack | None = None
    previous = 0
    for at, line in enumerate(lines):
        start = _C10_START.match(line.text)
        if not start:
            continue
        if not stack or int(start[1]) <= previous:
            stack = found.add_stack("c10", ParsedStack(line, Part.RAISED))
        previous = int(start[1])
        parts = _lines_of_frame(lines[at : at + _C10_MAX_LINES])
        text = " ".join(part.text for part in parts)[start.end() :]
        if end := _C10_END.search(text):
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
        if count > 1 and _C10_START.match(line.text):
            break
        tail = f"{tail[-500:]} {line.text}"
        if _C10_END.search(tail):
            return lines[:count]
    return lines[:1]


_RUST_HEADER = re.compile(r"[Ss]tack backtrace:$")
_RUST_FRAME = re.compile(
    rf"(?P<number>\d{{1,4}}): (?={RUST_SYMBOL})(?:(?P<address>0x[0-9a-f]+) - )?(?P<symbol>.+)"
)
_RUST_PLACE = re.compile(r"at (?P<file>.{1,400}?):(?P<line>\d{1,9})(?::\d+)?$")
# A full backtrace starts with the code that prints it, which a short one leaves out.
_RUST_END_OF_PRINTING = "__rust_end_short_backtrace"


def read_rust(lines: Sequence[Line], found: ParsedFindings) -> None:
    """Read the backtraces that Rust prints with RUST_BACKTRACE=1 or RUST_BACKTRACE=full."""
    stack: ParsedStack | None = None
    previous = -1
    for line in lines:
        if _RUST_HEADER.match(line.text):
            stack, previous = found.add_stack("rust", ParsedStack(line, Part.FAULTED)), -1
        elif frame := _RUST_FRAME.match(line.text):
            number = int(frame["number"])
            if not stack or number <= previous:
                if not (frame["address"] or "::" in frame["symbol"] or "rust_" in frame["symbol"]):
                    continue
                stack = found.add_stack("rust", ParsedStack(line, Part.FAULTED))
            elif number != previous + 1 and frame["symbol"].isalpha():
                continue
            previous = number
            stack.frames.append(native_frame(frame["symbol"], address=frame["address"]))
            if _RUST_END_OF_PRINTING in frame["symbol"]:
                stack.frames.clear()
        elif stack and (place := _RUST_PLACE.match(line.text)):
            if stack.frames and not stack.frames[-1].file:
                stack.frames[-1] = replace(stack.frames[-1], file=place["file"], line=int(place["line"]))
        else:
            continue
        found.claim(line)
