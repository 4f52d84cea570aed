"""What a runtime or a library prints just before it ends the process."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...common.fatal_lines import FatalLine, fatal_lines
from ..findings import Ending, ParsedFindings, Weight
from ..text import Line

_PREFIX = re.compile(r"\*\*\* (?:Error in|glibc detected)|\S*$|\S+ \S*$")


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    for fatal in fatal_lines([line.text for line in lines]):
        line = lines[fatal.index]
        found.add_ending("fatal-message", _ending(fatal, line))
        if fatal.exception:
            found.native_exceptions[line.number] = fatal.exception


def _ending(fatal: FatalLine, line: Line) -> Ending:
    if fatal.kind == "panic":  # It may go on as an exception, so it does not tell how the process ended.
        return Ending(line, Weight.QUOTED, "unknown", fatal.text)
    if fatal.kind == "exit":
        return Ending(line, Weight.CAUSE, "exited", fatal.text)
    printed = fatal.ends_line or _PREFIX.match(fatal.before)
    return Ending(line, Weight.CAUSE if printed else Weight.QUOTED, "crashed", fatal.text, "SIGABRT")
