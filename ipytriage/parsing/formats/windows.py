"""Windows's fatal exceptions, as faulthandler, the Event Viewer and Visual Studio word them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.signals import STACK_OVERFLOW
from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame
from ..text import Line
from .exit_codes import add_windows_status

_FATAL = re.compile(r"Windows fatal exception: (?:code (?P<code>0x[0-9a-f]{8})|(?P<words>.+))")
_CODES = {
    "access violation": 0xC0000005,
    "page error": 0xC0000006,
    "float divide by zero": 0xC000008E,
    "int divide by zero": 0xC0000094,
    "integer overflow": 0xC0000095,
    "stack overflow": STACK_OVERFLOW,
}
_MODULE = re.compile(r"(?:Faulting module name|Fault Module Name): ([^,\s]+)")
_THROWN = re.compile(
    r"(?:Exception thrown|(?:Unhandled|First-chance) exception) at (?P<address>0x[0-9A-Fa-f]{1,16})"
    r" \((?P<library>[^()]{1,260})\)"
)
_ADDRESS = re.compile(r"(?i:access violation) (?:reading|writing)(?: location)? (0x[0-9A-Fa-f]{1,16})")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for line in lines:
        if thrown := _THROWN.search(line.text):
            frame = native_frame(None, **thrown.groupdict())
            found.add_stack("windows", ParsedStack(line, Part.FAULTED, frames=[frame]))
        if fatal := _FATAL.match(line.text):
            code = int(fatal["code"], 16) if fatal["code"] else _CODES.get(fatal["words"], 0)
            add_windows_status(found, line, code, exited=False)
        elif module := _MODULE.search(line.text):
            found.add_stack(
                "windows", ParsedStack(line, Part.FAULTED, frames=[native_frame(None, library=module[1])])
            )
        elif address := _ADDRESS.search(line.text):
            found.add_fault(address[1])
