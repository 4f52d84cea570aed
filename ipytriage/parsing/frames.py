"""Frames from the pieces of text that the readers cut out."""

from __future__ import annotations

from ..common.symbols import function_name
from ..common.user_code import is_user_file
from ..report import Frame

_MAX_SOURCE = 300


def python_frame(file: str, line: str | None, function: str | None, source: str | None = None) -> Frame:
    source = source and source[:_MAX_SOURCE]
    return Frame("python", function, file, _number(line, 10), source, user=is_user_file(file))


def native_frame(
    symbol: str | None,
    *,
    library: str | None = None,
    file: str | None = None,
    line: str | None = None,
    address: str | None = None,
    offset: str | None = None,
) -> Frame:
    """`address` and `offset` are in hexadecimal."""
    return Frame(
        "native",
        function_name(symbol),
        file,
        _number(line, 10),
        library=None if library in ("", "???") else library,
        address=_number(address, 16),
        offset=_number(offset, 16),
    )


def _number(digits: str | None, base: int) -> int | None:
    return int(digits, base) if digits and len(digits) <= 18 else None
