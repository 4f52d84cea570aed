"""The parts of a 64-bit, little-endian ELF image that a stack trace needs."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.logs import suppress
from .cfi import Read

_LOAD, _NOTE, _UNWIND_HEADER = 1, 4, 0x6474E550
_FULL_SYMBOLS, _DYNAMIC_SYMBOLS = 2, 11
_FUNCTIONS = (2, 10)
_SYMBOL = struct.Struct("<IBBHQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_PIECE = _SYMBOL.size * 2**16
_LONGEST_NAME = 2**14
_EMBEDDED, _LARGEST = b".gnu_debugdata\0", 2**25
_QUICK_TO_SCAN = 50_000 * _SYMBOL.size


@dataclass(frozen=True)
class Header:
    """Places count from the load address, which is where the file's first byte is mapped."""

    first_address: int = 0  # What the file's own addresses count from.
    unwind_table: int | None = None
    build_id: str | None = None


def read_header(read: Read) -> Header:
    segments = _table(read, _SEGMENT, 32, 56)
    first = next((address - offset for kind, _, offset, address, *_ in segments if kind == _LOAD), 0)
    table = next((row[3] - first for row in segments if row[0] == _UNWIND_HEADER), None)
    notes = (read(row[3] - first, min(row[5], 4096)) for row in segments if row[0] == _NOTE)
    return Header(first, table, next(filter(None, map(_build_id, notes)), None))


def _table(read: Read, row: struct.Struct, place_at: int, count_at: int) -> list[tuple[int, ...]]:
    head = read(0, 64)
    if len(head) < 64 or not head.startswith(b"\x7fELF\x02\x01"):
        return []
    (place,), (count,) = struct.unpack_from("<Q", head, place_at), struct.unpack_from("<H", head, count_at)
    data = read(place, count * row.size)
    return list(row.iter_unpack(data[: len(data) - len(data) % row.size]))


def _build_id(notes: bytes) -> str | None:
    at = 0
    while at + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from("<III", notes, at)
        body = at + 12 + name_size + -name_size % 4
        if kind == 3 and notes[at + 12 : at + 16] == b"GNU\0":
            return notes[body : body + size].hex()
        at = body + size + -size % 4
    return None


def function_names(read: Read, wanted: set[tuple[int, int | None]]) -> dict[int, str]:
    """Name each address, given with the start of its function if that is known. `read` reads the file.

    A known start is found by a search of the table's bytes, far quicker than sorting half a million symbols.
    """
    sections = _table(read, _SECTION, 40, 60)
    tables = [row for kind in (_FULL_SYMBOLS, _DYNAMIC_SYMBOLS) for row in sections if row[1] == kind]
    names: dict[int, str] = {}
    for _, _, _, _, place, size, strings, *_ in tables:
        left = {(address, start) for address, start in wanted if address not in names}
        if not left or strings >= len(sections):
            continue
        found: dict[int, list[str]] = {}
        for piece in _pieces(read, place, size):
            for address, name_at in _matches(piece, left, scan_all=size <= _QUICK_TO_SCAN):
                name = read(sections[strings][4] + name_at, _LONGEST_NAME).partition(b"\0")[0]
                found.setdefault(address, []).append(name.decode(errors="replace").partition("@")[0])
        # Of several names for one function, `free` says more than `__libc_free`.
        best = {address: min(aliases, key=_obscurity) for address, aliases in found.items()}
        names.update({address: name for address, name in best.items() if name})
    return names


def embedded_symbols(read: Read) -> bytes:
    """The small ELF file of local symbols that Fedora's and manylinux's stripped libraries carry, if any."""
    sections, index = _table(read, _SECTION, 40, 60), int.from_bytes(read(62, 2), "little")
    for name_at, _, _, _, place, size, *_ in sections if index < len(sections) else ():
        if read(sections[index][4] + name_at, len(_EMBEDDED)) == _EMBEDDED:
            with suppress(ImportError):  # Python can be built without it.
                import lzma

                with suppress(lzma.LZMAError):
                    return lzma.LZMADecompressor().decompress(read(place, min(size, _LARGEST)), _LARGEST)
    return b""


def _obscurity(name: str) -> tuple[int, int, str]:
    return len(name) - len(name.lstrip("_")), len(name), name


def _pieces(read: Read, place: int, size: int) -> Iterator[bytes]:
    for start in range(0, size, _PIECE):
        piece = read(place + start, min(_PIECE, size - start))
        if len(piece) < _SYMBOL.size:
            return
        yield piece[: len(piece) - len(piece) % _SYMBOL.size]


def _matches(piece: bytes, wanted: set[tuple[int, int | None]], scan_all: bool) -> Iterator[tuple[int, int]]:
    """Each address that a function in this piece of the table covers, and the place of its name."""
    unfound = []
    values = memoryview(piece).cast("Q")[1::3].tobytes()
    for address, start in wanted:
        hits = list(_starting_at(piece, values, start)) if start is not None else []
        yield from ((address, name_at) for name_at in hits)
        if not hits and (scan_all or start is None):
            unfound.append(address)
    low, high = min(unfound, default=0), max(unfound, default=0)
    for name_at, info, _, _, value, size in _SYMBOL.iter_unpack(piece) if unfound else ():
        if value <= high and value + size > low and info & 15 in _FUNCTIONS:
            yield from ((address, name_at) for address in unfound if value <= address < value + size)


def _starting_at(piece: bytes, values: bytes, start: int) -> Iterator[int]:
    # The upper bytes are mostly zero, as is much of the table, and would slow the search.
    needle, at = (start % 2**64).to_bytes(8, "little").rstrip(b"\0"), -1
    while needle and (at := values.find(needle, at + 1)) >= 0:
        name_at, info, _, _, value, _ = _SYMBOL.unpack_from(piece, at // 8 * _SYMBOL.size)
        if at % 8 == 0 and value == start and info & 15 in _FUNCTIONS:
            yield name_at
