"""The one-line native frames of other crash handlers."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..findings import ParsedFindings, ParsedStack, Part
from ..frames import native_frame
from ..text import Line

_ADDRESS = r"(?P<address>0x[0-9a-f]{4,16})"
_NUMBER = r"(?P<number>\d{1,4})"
_FRAMES = {
    "sanitizer": re.compile(
        rf"#{_NUMBER} {_ADDRESS} (?:in (?P<symbol>.+?) )??"
        rf"(?:\((?P<library>[^() ]+)\+(?P<offset>0x[0-9a-f]+)\)"
        r"(?: \(BuildId: \w+\))?|(?<! at )(?<! in )(?P<file>[^\s()=]+):(?P<line>\d+)(?::\d+)?)$"
    ),
    "coredumpctl": re.compile(
        rf"#{_NUMBER} {_ADDRESS} (?!in )(?P<symbol>.+) "
        rf"\((?P<library>[^() ]+)(?: \+ (?P<offset>0x[0-9a-f]+))?\)$"
    ),
    "glog": re.compile(rf"(?P<first>PC: )?@ {_ADDRESS} (?:(?:\d+|\(unknown\)) )?(?P<symbol>.+)"),
    "ucx": re.compile(
        rf"{_NUMBER} (?P<offset>0x[0-9a-f]{{16}}) (?P<symbol>.+)\(\) (?:\?+:0|(?P<file>\S+):(?P<line>\d+))$"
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
_PLACE = ("library", "file", "line", "address", "offset")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    stack: ParsedStack | None = None
    for line in lines:
        for name, pattern in _FRAMES.items():
            if frame := pattern.match(line.text):
                parts = frame.groupdict()
                if not stack or parts.get("number") == "0" or parts.get("first"):
                    # The first stack is the faulty access. Later ones are other threads, or allocations.
                    stack = found.add_stack(
                        name, ParsedStack(line, Part.BYSTANDER if stack else Part.FAULTED)
                    )
                stack.frames.append(native_frame(parts["symbol"], **{key: parts.get(key) for key in _PLACE}))
                found.claim(line)
                break
