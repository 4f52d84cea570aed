"""The lines that a runtime or a library prints as it ends the process, for live crashes and pastes alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ..report import ExceptionInfo

Kind = Literal["check", "panic", "uncaught", "abort", "exit"]

_DETAIL = r"(?: \((?!core )[\w !]{1,20}\))?"
_HEAP = (
    rf"double free or corruption{_DETAIL}|corrupted (?:size vs\. prev_size|double-linked list){_DETAIL}"
    r"(?: while consolidating| in fastbins)?"
    r"|\b(?:free|malloc|realloc|munmap_chunk|malloc_consolidate|mremap_chunk|_?int_\w+|tcache_\w+)"
    r" ?\(\): (?:invalid|corrupted|double|memory|unaligned|unsorted|smallbin|largebin|mismatching|too many|chunks)"
    rf"(?: (?!Abort|core\b)[a-z0-9_>-]+){{0,7}}{_DETAIL}"
)
# The first row that matches a line decides. Every kind but "exit" and "panic" ends in abort().
_TABLE: tuple[tuple[Kind, str], ...] = (
    ("uncaught", r"terminate called after throwing an instance of '?(?P<type>[^']+)'?"),
    (
        "uncaught",
        r"(?:libc\+\+abi\S* )?terminating (?:with|due to) uncaught exception of type (?P<type>.+?)"
        r"(?:: (?P<what>.*)|$)",
    ),
    ("uncaught", r"Terminating app due to uncaught exception '(?P<type>\w+)', reason: (?P<what>.*)"),
    ("uncaught", r"Unhandled exception: (?P<type>(?:N|St)\d\w+)\.(?: what\(\): (?P<what>.*))?"),
    (
        "panic",
        r"thread '[^']*' (?:\(\d+\) )?panicked at (?:'(?P<what>.*)', \S+|\S+:\d+:\d+:(?: (?P<rest>.+))?)",
    ),
    ("abort", _HEAP),
    ("abort", r"\*\*\* (?:stack smashing|buffer overflow) detected \*\*\*(?:: .{0,200}terminated)?"),
    ("abort", r"malloc: (?:\*\*\* error for object|Heap corruption|Incorrect checksum|Double free).*"),
    ("abort", r"malloc: (?:Non-aligned pointer|Region cookie corrupted).*|BUG IN CLIENT OF LIBMALLOC: .*"),
    ("abort", r"Attempt to free invalid pointer.*|Fatal glibc error: .*|pure virtual method called"),
    ("abort", r"terminate called (?:without an active exception|recursively)|FATAL: exception not rethrown"),
    ("abort", r"OMP: Error #\d+.*|objc\[\d+\]: .*fork\(\) was called.*|ERROR: \w+Sanitizer: .*"),
    ("abort", r"^fatal runtime error: .*|^memory allocation of \d+ bytes failed"),
    ("check", r"^(?:(?:\S+: )?\S+:\d+: .*|\w+: )?Assertion [`'‘](?P<what>.*)['’] failed[.!]?"),
    ("check", r"\bAssertion failed: (?P<what>.+?)(?:, (?:function|file) .*| \(\S+:\d+\)|$)"),
    ("check", r"(?:\w+ a|\bA)ssertion '?(?P<what>[^`\"].{0,400}?)'? failed (?:in .{0,600} )?at \S+:\d.*"),
    ("check", r"failed assertion [`'](?P<what>.*?)'?$"),
    ("check", r"\bGGML_ASSERT(?:\((?P<what>.*)\)(?: failed|$)|: .*)"),
    ("check", r"\bCheck failed: .*|LLVM ERROR: .*|\[libprotobuf FATAL .*|OpenSSL internal error: .*"),
    ("check", r"UNREACHABLE executed at .*|Fatal error condition occurred in \S+: (?P<what>.*)"),
    ("check", r"^(?:\S+ \S+ )?\[?F\d{0,4} [\d:.\s]{0,40}\S+:\d+\] .*"),  # A fatal line of glog or abseil.
    ("check", r"Fatal Python error: (?!Segmentation|Aborted|Bus error|Illegal|Floating|.{0,30}parachute).*"),
    (
        "exit",
        r"(?i:Intel (?:one)?MKL FATAL ERROR).*|symbol lookup error: .*|Inconsistency detected by ld\.so.*",
    ),
    ("exit", r"error while loading shared libraries: .*|libgomp: (?:Thread creation failed|Out of memory).*"),
    ("exit", r"Could not load (?:library|symbol) (?:lib)?cu.*|Invalid handle\. Cannot load symbol.*"),
    ("exit", r"(?:Open)?BLAS ?(?:error)?: (?:Program is Terminated|Memory allocation still failed).*"),
    ("exit", r"forrtl: (?:severe|error).*|Fortran runtime error: .*"),
)
_ROWS = [(kind, re.compile(pattern)) for kind, pattern in _TABLE]
# A failed check is not fatal in a driver's log, in a warning or in an exception, as XGBoost and TVM raise it.
_SURVIVED = re.compile(r"NVRM: |\w(?:Error|Exception|Warning): ")
_WHAT = re.compile(r"\s*what\(\):\s*(.*)")
_WHAT_WITHIN = 8  # An exception's what() follows its type within this many lines.
_LONGEST = 4000


@dataclass(frozen=True)
class FatalLine:
    kind: Kind
    index: int  # Its index among the lines that were searched.
    before: str  # What precedes the message in its line, such as a logger's prefix or a person's words.
    ends_line: bool
    text: str
    what: str | None = None  # A check's condition, a panic's message or an exception's text.
    type: str | None = None  # The type of an uncaught exception.

    @property
    def exception(self) -> ExceptionInfo | None:
        return ExceptionInfo(self.type, self.what or "") if self.type else None


def fatal_lines(lines: Sequence[str]) -> Iterator[FatalLine]:
    for index, whole in enumerate(lines):
        line = whole[:_LONGEST].strip()
        for kind, pattern in _ROWS:
            if match := pattern.search(line):
                if not (kind == "check" and _SURVIVED.search(line, 0, match.start())):
                    yield _read(kind, match, index, lines[index + 1 : index + _WHAT_WITHIN])
                break


def last_lines(lines: list[str], count: int, died: bool) -> list[str]:
    """The last `count` lines. If the process `died`, they reach back to its last fatal line, however far that is."""
    if not died or len(lines) <= count:
        return lines[-count:]
    last_fatal = max((fatal.index for fatal in fatal_lines(lines)), default=len(lines))
    return lines[min(last_fatal, len(lines) - count) :]


def _read(kind: Kind, match: re.Match[str], index: int, following: Sequence[str]) -> FatalLine:
    parts, text = match.groupdict(), match[0]
    what = parts.get("what") or parts.get("rest")
    if kind == "uncaught" and not what:
        what = next((found[1].strip() for found in map(_WHAT.match, following) if found), None)
    elif kind == "panic" and not what and following:  # Since Rust 1.73 the message has a line of its own.
        what = following[0].strip()[:_LONGEST]
        text = f"{text} {what}"
    before, ends_line = match.string[: match.start()], match.end() == len(match.string)
    return FatalLine(kind, index, before, ends_line, text, what, parts.get("type"))
