"""faulthandler's dumps, which Python also prints with a fatal error of its own."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.faulthandler_dump import parse_frame, parse_header
from ...common.signals import SIGNAL_WORDS, signal_named
from ..findings import Ending, ParsedFindings, ParsedStack, Part, Weight
from ..frames import native_frame
from ..text import Line
from ..text.shorthand import ELISION

_PARACHUTE = r"(?:\w+: )?(?:\(\w+ parachute\) )?"  # pygame's own handler.
_FATAL = re.compile(rf"Fatal Python error: (?:{_PARACHUTE}(?P<signal>{SIGNAL_WORDS})|.+)")
_TIMEOUT = re.compile(r"Timeout \(\d+:\d\d:\d\d[.\d]*\)!")
_C_FRAME = re.compile(
    r'Binary file "(?P<library>[^"]*)"(?:, at (?P<symbol>[^+ ]*)\+(?P<offset>0x[0-9a-f]+))?'
    r" \[(?P<address>0x[0-9a-f]+)\]"
)


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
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
