"""One line of a paste, who wrote it, and the phrases that show where a line starts."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

# These phrases begin a line wherever a program prints them, so they show where a paste's lines really start.
# They are distinctive enough to be looked for in the middle of a line.
LANDMARK = re.compile(
    r"(?<!Original )(?<!Group )(?<!\+\+ )Traceback \(most recent call (?:last|first)\):"
    r"|Fatal Python error: |Windows fatal exception: |\*\*\* Error in |terminate called "
    r"|(?:Current thread|Thread) 0x[0-9a-f]+ (?:\[[^\]]{0,40}\] )?\(most recent"
    r"|(?<!Binary )File \"[^\"]{1,400}\", line \d|(?:\* )?frame #\d+: |#\d+ +0x[0-9a-f]{6}"
    r"|Thread \d+ \"[^\"]{0,40}\" received signal|Program received signal|what\(\): "
)

EXCEPTION_TYPE = (
    r"(?:[A-Za-z_]\w{0,60}\.){0,8}"
    r"(?:[A-Z_]\w{0,60}(?:Error|Exception|Interrupt|Exit|Fault)|Exception|StopIteration|BrokenProcessPool)"
)

# This follows "3: " in a Rust backtrace, whose number must not be taken for the rank that `srun --label` prints.
RUST_SYMBOL = (
    r" {0,18}0x[0-9a-f]{1,16} - \S|(?:<unknown>|[a-z_]\w{0,200}|[A-Z]\w{0,60}_\w{1,140})\s?$"
    r"|<[^:]{0,100}::\w|[a-z_]\w{0,60}::[\w:]{0,400}(?:[<{]|\s?$)"
)

# These count only at the start of a line. They show that the line is not the rest of a wrapped one.
OPENING = re.compile(
    rf"{LANDMARK.pattern}|{EXCEPTION_TYPE}(?::|$)|#\d+ |File \"|\((?:gdb|lldb|Python|C)\)|\$ |```|[-=*]{{3}}"
    r"|(?:Current t|T)hread \d|\[(?:New|Thread|Switching|Rank|PG|Previous) |Extension modules|Cell In"
    r"|Segmentation fault|Aborted|Killed|Bus error|Illegal instruction|During handling|The above exception"
    r"|\d+ +\S+\s+0x[0-9a-f]{8}|[0-9a-f]{6,16}-[0-9a-f]{6,16} |[\w./+-]+\(\w*\+0x|Exception raised from"
    r"|CUDA kernel errors|For debugging consider|Compile with|OMP: |Process \d|Original Traceback"
    r"|[a-z]+: error: |0x[0-9a-f]{12,16} in |(?:PC: )?@ +0x|-{1,6}> *\d|\d+ frames$|\d+\s+\S+: No such file"
    rf"|stack backtrace:|\d{{1,4}}: (?:{RUST_SYMBOL})"
)


@dataclass(frozen=True, slots=True)
class Writer:
    """The process behind a line, as far as the line's prefixes and heading tell."""

    label: str = ""
    rank: int | None = None
    pid: int | None = None
    title: str = ""  # The heading that somebody put over its lines.


@dataclass(frozen=True, slots=True)
class Line:
    """A line that is not blank, without its prefix, indentation or runs of spaces, which pastes do not keep."""

    number: int
    text: str
    writer: Writer


def by_writer(lines: Iterable[Line]) -> list[list[Line]]:
    """Untangle the processes that wrote to one log."""
    streams: dict[Writer, list[Line]] = {}
    for line in lines:
        streams.setdefault(line.writer, []).append(line)
    return list(streams.values())
