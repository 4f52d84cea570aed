"""Python's tracebacks, as the interpreter, IPython, rich and pytest print them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ...common.fatal_lines import fatal_lines
from ..findings import ParsedException, ParsedFindings, ParsedStack, Part, python_frame
from ..text import Line
from ..text.line import EXCEPTION_TYPE
from ..text.shorthand import ELISION

_HEADER = re.compile(
    r"(?:(?P<type>[\w.]+) ?|[^\w]*|\+ Exception Group )Traceback \(most recent call (?P<order>last|first)\)"
)
_CHAIN = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_IGNORED = re.compile(r"Exception ignored |Error in atexit|--- Logging error")
_PLAIN_FRAME = re.compile(
    r'File "(?P<file>[^"]*)", line (?P<line>\d+)(?:, in (?P<function>[^\s]+)(?: (?P<source>.+))?)?$'
)
_FUNCTION = r"(?P<function>[\w.<>]+|<cell line: \d+>)"
# These are followed by a numbered listing, in which an arrow marks the line.
_LISTED_FRAMES = (
    re.compile(rf"(?:Cell|Input) (?P<file>In ?\[\d*\])(?:, line (?P<line>\d+))?(?:,? in {_FUNCTION}.*)?$"),
    re.compile(rf"File (?P<file>[^\"]+?):(?P<line>\d+)(?:, in {_FUNCTION}.*)?$"),
    re.compile(
        rf"(?P<file>(?:[/~.]|\w:\\).*?\.\w+|\S+\.py\w?|<[\w -]+>)"
        rf"(?::(?P<line>\d+))? in {_FUNCTION}?(?:\(.*)?$"
    ),
)
_PYTEST_FRAME = re.compile(rf"(?P<file>\S+\.py):(?P<line>\d+): in {_FUNCTION}$")
_LISTING = re.compile(r"(?:(?P<arrow>-*>|❱) ?)?(?P<line>\d{1,7})(?: [│ ]*(?P<source>.*))?$")
_FILLER = re.compile(r"[~^ ]+$|\(\.\.\.[^)]*\)$|[-─╭╰╮╯│ ]+$|\d+ frames$|\[\.\.\. skipping ")
_REPEATED = re.compile(r"\[Previous line repeated (\d{1,9}) more time")

_KNOWN_TYPE = re.compile(rf"(?<![\w.])(?P<type>{EXCEPTION_TYPE})(?:$| ?: ?(?P<message>.*))")
_ANY_TYPE = re.compile(
    r"(?P<type>(?:\w+\.)+(?:[A-Z]\w*|error|timeout)|[A-Z][a-z]+[A-Z]\w+|Empty)(?:$|: (?P<message>.*))"
)
_MORE_MESSAGE = re.compile(r"CUDA kernel errors|For debugging consider|Compile with|nccl\w+: |Last error:")
_NOT_SOURCE = re.compile(r"Segmentation fault|Aborted|Killed|Bus error|Fatal Python")
_MAX_MESSAGE = 4000
_MAX_GAP = 12


def read(lines: Sequence[Line], found: ParsedFindings) -> None:
    reader = _TracebackReader(found)
    for line in lines:
        reader.add(line)
    reader.close()


class _TracebackReader:
    """Follows one writer's tracebacks and exceptions, line by line."""

    def __init__(self, found: ParsedFindings) -> None:
        self.found = found
        self.stack: ParsedStack | None = None  # The open traceback, with its frames as printed.
        self.innermost_first = False
        self.headers = 0  # More than one means that several processes wrote at once.
        self.listed = False  # The last frame has a numbered listing.
        self.gap = 0  # The number of lines since the last one that belonged to the traceback.
        self.last: ParsedException | None = None
        self.open_message = False
        self.chained = False
        self.ignored = False

    def add(self, line: Line) -> None:
        open_message, self.open_message = self.open_message, False
        if self._add_structure(line) or self._add_frame(line) or self._add_listing(line):
            self.gap = 0
            self.found.claim(line)
        elif self.last and open_message and self._continues(self.last, line.text):
            self.last.message = f"{self.last.message}\n{line.text}".strip()[:_MAX_MESSAGE]
            self.open_message = True
        elif not self._add_exception(line) and not self._add_source(line):
            self.ignored |= bool(_IGNORED.match(line.text))
            self.gap += 1
            if self.gap > _MAX_GAP:
                self.close()

    def close(self) -> ParsedStack | None:
        stack, self.stack = self.stack, None
        if stack and self.headers > 1:
            stack.frames = list({(frame.file, frame.line): frame for frame in stack.frames}.values())
        if stack and not self.innermost_first:
            stack.frames.reverse()
        self.headers, self.innermost_first = 0, False
        return stack

    def _open(self, line: Line) -> ParsedStack:
        self.stack = self.stack or self.found.add_stack("traceback", ParsedStack(line, Part.SHOWN))
        return self.stack

    def _add_structure(self, line: Line) -> bool:
        if header := _HEADER.match(line.text):
            if self.stack and self.stack.frames:
                self.close()
            self._open(line)
            self.headers += 1
            self.innermost_first = header["order"] == "first"  # gdb's py-bt prints this order.
            self.chained |= header["type"] == "Original"  # torch re-raises a worker's exception.
            return True
        if _CHAIN.match(line.text):
            self.chained = True
            return True
        if self.stack and self.stack.frames and (repeated := _REPEATED.match(line.text)):
            frames, repeats = self.stack.frames, int(repeated[1])
            while frames[-2:-1] == frames[-1:]:  # Python prints the frame three times before it counts.
                frames.pop()
                repeats += 1
            frames[-1] = replace(frames[-1], repeats=repeats)
            return True
        return bool(self.stack and (_FILLER.match(line.text) or ELISION.fullmatch(line.text)))

    def _add_frame(self, line: Line) -> bool:
        for pattern in (_PLAIN_FRAME, _PYTEST_FRAME, *_LISTED_FRAMES):
            if frame := pattern.match(line.text):
                break
        else:
            return self._add_shortened(line)
        self.listed = pattern in _LISTED_FRAMES
        function = frame["function"]
        if self.listed and (not function or function.startswith("<cell line")):
            function = "<module>"
        # Where the newlines were lost, the source follows the frame, and the exception follows the source.
        source = frame.groupdict().get("source")
        raised = _KNOWN_TYPE.search(source) if source else None
        if source and raised and raised["message"]:
            source = source[: raised.start()].strip()
        self._open(line).frames.append(python_frame(frame["file"], frame["line"], function, source or None))
        if raised and raised["message"]:
            self._raise(line, raised)
            self.found.remarks[line.number] = raised[0]
        return True

    def _add_shortened(self, line: Line) -> bool:
        if line.number not in self.found.shortened:
            return False
        self._open(line).frames.append(self.found.shortened[line.number][1])
        self.listed = False
        return True

    def _add_listing(self, line: Line) -> bool:
        listing = _LISTING.match(line.text)
        if not (listing and self.listed and self.stack and self.stack.frames):
            return False
        frame, number = self.stack.frames[-1], int(listing["line"])
        if listing["arrow"] or number == frame.line:
            self.stack.frames[-1] = replace(frame, line=number, source=listing["source"])
        return True

    def _add_source(self, line: Line) -> bool:
        if not (self.stack and self.stack.frames) or self.gap or self.listed:
            return False
        frame = self.stack.frames[-1]
        if frame.source or _NOT_SOURCE.match(line.text):
            return False
        if any(not fatal.before for fatal in fatal_lines([line.text])):
            return False
        self.stack.frames[-1] = python_frame(
            frame.file or "", str(frame.line or ""), frame.function, line.text
        )
        self.found.claim(line)
        return True

    def _add_exception(self, line: Line) -> bool:
        raised = _KNOWN_TYPE.match(line.text)
        if not raised and self.stack and self.stack.frames and not self.gap:
            raised = _ANY_TYPE.match(line.text)
        if not raised and not self.stack and "Error: " in line.text and "Warning" not in line.text:
            raised = _KNOWN_TYPE.search(line.text)  # A sentence or a log line quotes it.
        if raised:
            self._raise(line, raised)
        return bool(raised)

    def _raise(self, line: Line, raised: re.Match[str]) -> None:
        stack = self.close()
        if stack:
            stack.part = Part.RAISED
        cause = self.last if self.chained else None
        message = (raised["message"] or "")[:_MAX_MESSAGE]
        self.last = ParsedException(line, raised["type"], message, stack, cause, self.ignored)
        self.found.exceptions.append(self.last)
        self.found.saw("traceback", line)
        self.open_message, self.chained, self.ignored = True, False, False

    @staticmethod
    def _continues(raised: ParsedException, text: str) -> bool:
        if _MORE_MESSAGE.match(text):
            return True
        return raised.line.text.endswith(":") and "\n" not in raised.message and not _KNOWN_TYPE.match(text)
