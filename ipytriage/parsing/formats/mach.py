"""Mach exceptions such as EXC_BAD_ACCESS, wherever they are quoted outside a crash report or lldb's own line."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import MACH_SIGNALS, SIGNAL_NAME, outcome_of
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_EXCEPTION = re.compile(
    rf"\b(?P<name>{'|'.join(MACH_SIGNALS)})\b"
    rf"(?P<details>`? ?[(/] ?(?:(?P<signal>{SIGNAL_NAME})|code ?=|KERN_)|.{{0,40}}?0x[0-9a-f])?"
)
_ADDRESS = re.compile(r"(?:address ?[=:]?|\bat) ?(0x[0-9a-fA-F]{1,16})\b")
_DENIAL = re.compile(r"(?:\b(?:no|not|never|without)|n't) [^.,;]{0,30}$")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    understood = {ending.line.number for ending in found.endings}
    for line in lines:
        exception = _EXCEPTION.search(line.text) if "EXC_" in line.text else None
        if not exception or _DENIAL.search(line.text, 0, exception.start()):
            continue
        if exception["name"] == "EXC_BAD_ACCESS" and (
            address := _ADDRESS.search(line.text, exception.end("name"))
        ):
            found.add_fault(address[1])
        if line.number in understood:
            continue
        signal = exception["signal"] or MACH_SIGNALS[exception["name"]]
        if exception["details"]:
            found.add_signal("macos", line, signal)
        else:
            found.add_ending("prose", Ending(line, Weight.HEARSAY, outcome_of(signal), signal=signal))
