"""The two ways to number a cell's lines.

The editor counts the cell's *header*, which is its `%%isolate` line and the blank lines around that. An isolated
cell is compiled below a commented copy of its header, so tracebacks, warnings and debuggers give the editor's
numbers. A report counts within the body, and keeps the difference in `cell_offset`.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

from ...report import Cause, Frame, Report, Sample

_HEADER = re.compile(r"(?:(?:[ \t\r]*\n|[ \t]*%%.*\n)*?[ \t]*%%isolate(?=\s).*\n)?(?:[ \t\r]*\n)*")


def header_of(text: str) -> str:
    """Return a cell's header, which includes any other cell magic above `%%isolate`."""
    found = _HEADER.match(text)
    return found[0] if found else ""


def as_comments(header: str) -> str:
    lines = (" ".join(line.split()) for line in header.split("\n")[:-1])
    return "".join(f"# {line}\n" if line else "\n" for line in lines)


def source_below(header: str, transform: Callable[[str], str], body: str) -> str:
    """Turn a cell's body into Python, with the line numbers that the editor shows. `transform` is IPython's."""
    try:
        return as_comments(header) + transform(body)
    except SyntaxError as error:
        error.lineno = error.lineno and error.lineno + header.count("\n")
        raise


def counted_in_body(report: Report, header: str, file: str | None = None) -> Report:
    """Renumber the report of a cell that was compiled below this header. `file` names a file with the body alone."""
    above, file = header.count("\n"), file or report.cell_file

    def renumber(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(renumber, value))
        if isinstance(value, (Frame, Sample, Cause)):
            is_in_cell = value.file == report.cell_file
            return replace(_moved_up(value, above), file=file) if is_in_cell else value
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{name: renumber(part) for name, part in vars(value).items()})
        return value

    return replace(renumber(report), cell_file=file) if above and report.cell_file else report


def _moved_up(place: Frame | Sample | Cause, above: int) -> Frame | Sample | Cause:
    if isinstance(place, Frame) and place.context_start:
        start = max(place.context_start, above + 1)
        context = place.context[start - place.context_start :]
        place = replace(place, context=context, context_start=start - above)
    return replace(place, line=place.line - above if place.line and place.line > above else None)
