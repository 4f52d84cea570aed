"""The backtraces that Rust prints with RUST_BACKTRACE=1 or RUST_BACKTRACE=full."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame
from ..text import Line
from ..text.landmarks import RUST_SYMBOL

_HEADER = re.compile(r"[Ss]tack backtrace:$")
_FRAME = re.compile(
    rf"(?P<number>\d{{1,4}}): (?={RUST_SYMBOL})(?:(?P<address>0x[0-9a-f]+) - )?(?P<symbol>.+)"
)
_PLACE = re.compile(r"at (?P<file>.{1,400}?):(?P<line>\d{1,9})(?::\d+)?$")
# A full backtrace starts with the code that prints it, which a short one leaves out.
_END_OF_PRINTING = "__rust_end_short_backtrace"


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    stack: ParsedStack | None = None
    previous = -1
    for line in lines:
        if _HEADER.match(line.text):
            stack, previous = found.add_stack("rust", ParsedStack(line, Part.FAULTED)), -1
        elif frame := _FRAME.match(line.text):
            number = int(frame["number"])
            if not stack or number <= previous:
                if not (frame["address"] or "::" in frame["symbol"] or "rust_" in frame["symbol"]):
                    continue
                stack = found.add_stack("rust", ParsedStack(line, Part.FAULTED))
            elif number != previous + 1 and frame["symbol"].isalpha():
                continue
            previous = number
            stack.frames.append(native_frame(frame["symbol"], address=frame["address"]))
            if _END_OF_PRINTING in frame["symbol"]:
                stack.frames.clear()
        elif stack and (place := _PLACE.match(line.text)):
            if stack.frames and not stack.frames[-1].file:
                stack.frames[-1] = replace(stack.frames[-1], file=place["file"], line=int(place["line"]))
        else:
            continue
        found.claim(line)
