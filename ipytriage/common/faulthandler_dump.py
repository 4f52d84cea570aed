"""Reads faulthandler's dumps, from a process that could not be traced or from a pasted trace."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from ..report import Frame, Thread
from .recursion import fold
from .user_code import is_user_file, is_windows_path

FATAL = "Fatal Python error: "
_HEADER = re.compile(
    r"(?:(?P<current>Current thread|Stack)|Thread)(?: (?P<id>0x[0-9a-fA-F]+))?(?: \[(?P<name>.*)\])?"
    r" \(most recent call first\)"
)
# A traceback has a comma after the line number, and faulthandler has none.
_FRAME = re.compile(
    r'File "(?P<file>[^"]*)", line (?:(?P<line>\d{1,18})|\?+|-1) in (?P<function><[^<>]*>|\S+)'
)
_ESCAPE = re.compile(r"\\(?:x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


@dataclass(frozen=True)
class DumpHeader:
    """The line above one thread's frames."""

    is_current: bool  # This thread printed the dump.
    ident: str | None
    name: str | None  # Python prints it since 3.14.


def parse_header(line: str) -> DumpHeader | None:
    header = _HEADER.match(line)
    return DumpHeader(bool(header["current"]), header["id"], header["name"]) if header else None


def parse_frame(line: str) -> Frame | None:
    if not (frame := _FRAME.match(line.lstrip())):
        return None
    file, number = _unescape(frame["file"]), int(frame["line"]) if frame["line"] else None
    return Frame("python", _unescape(frame["function"]), file, number, user=is_user_file(file))


def parse_dump(text: str, pid: int | None, crashed: bool) -> list[Thread]:
    """The dump's threads, the main one first. If the process `crashed`, the one that printed is the culprit."""
    sections: list[tuple[Thread, list[Frame]]] = []
    for line in text.splitlines():
        if header := parse_header(line):
            sections.append((Thread(header.name, pid, culprit=crashed and header.is_current), []))
        elif sections and (frame := parse_frame(line)):
            sections[-1][1].append(frame)
    threads = [replace(thread, frames=fold(frames)) for thread, frames in reversed(sections)]
    if threads:
        threads[0] = replace(threads[0], name="MainThread", tid=pid)
    return threads


def _unescape(text: str) -> str:
    r"""Undo the escapes with which faulthandler keeps to ASCII.

    It does not escape backslashes, so in a Windows path "\xce" may be the start of "\xception.py", and is left.
    """
    if "\\" not in text:
        return text
    kept = "\\x" if is_windows_path(text) else None
    return _ESCAPE.sub(lambda code: code[0] if code[0][:2] == kept else chr(int(code[0][2:], 16)), text)
