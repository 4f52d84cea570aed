"""glibc's backtrace_symbols() lines, which Open MPI and many others print too, and its memory map."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame
from ..text import Line

_FRAME = re.compile(
    r"(?:\[bt\] )?(?:[\[(#]? ?(?P<number>\d{1,4})[\]):]? )?(?P<library>[^\s(\[]+)"
    r"(?:\((?P<symbol>.*?)(?:[+-](?P<offset>0x[0-9a-f]+|0))?\))? ?\[(?P<address>0x[0-9a-f]+)\]"
)
_HEADING = re.compile(r"=+ (?:Backtrace|Memory map): =+$")
_MAPPING = re.compile(r"[0-9a-f]{6,16}-[0-9a-f]{6,16} [rwxps-]{2,6} [0-9a-f]{8,16} \S+ \d+(?: (?P<path>.+))?")
_LIBRARY = re.compile(r"/\S+\.so[.\d]*(?!\S)")
# The process may die before it ends its last line, and the shell's word then follows at once.
_SHELLS_WORD = re.compile(r"Aborted|Segmentation fault")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    stack: ParsedStack | None = None
    for line in lines:
        if "[0x" in line.text and (frame := _FRAME.match(line.text)):
            if not stack or frame["number"] == "0":
                stack = found.add_stack("glibc", ParsedStack(line, Part.FAULTED))
            offset = None if frame["symbol"] else frame["offset"]
            stack.frames.append(
                native_frame(
                    frame["symbol"], library=frame["library"], address=frame["address"], offset=offset
                )
            )
            found.claim(line)
        elif _HEADING.match(line.text):
            stack = None
            found.claim(line)
        elif mapping := _MAPPING.match(line.text):
            found.saw("glibc", line)
            path = mapping["path"] or ""
            if library := _LIBRARY.match(path):
                found.libraries.append(library[0])
            if not _SHELLS_WORD.search(path):
                found.claim(line)
