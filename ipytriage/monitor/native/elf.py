"""Reads the parts of a 64-bit, little-endian ELF image that a stack trace needs, under the names of <elf.h>."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.logs import suppress
from .dwarf import Read

PT_LOAD, PT_NOTE, PT_GNU_EH_FRAME = 1, 4, 0x6474E550
SHT_SYMTAB, SHT_DYNSYM = 2, 11
STT_FUNC, STT_GNU_IFUNC = 2, 10
NT_GNU_BUILD_ID = 3
_MAGIC = b"\x7fELF\x02\x01"  # ELFMAG, ELFCLASS64 and ELFDATA2LSB.
_E_PHOFF, _E_SHOFF, _E_PHNUM, _E_SHNUM, _E_SHSTRNDX = 32, 40, 56, 60, 62  # Offsets in Elf64_Ehdr.
_SYMBOL = struct.Struct("<IBBHQQ")  # Elf64_Sym: st_name, st_info, st_other, st_shndx, st_value, st_size.
_SECTION = struct.Struct("<II16xQQI20x")  # Elf64_Shdr's sh_name, sh_type, sh_offset, sh_size and sh_link.
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")  # Elf64_Phdr's p_type, p_offset, p_vaddr and p_filesz.
_PIECE = _SYMBOL.size * 2**16
_LONGEST_NAME = 2**14
_EMBEDDED, _LARGEST = b".gnu_debugdata\0", 2**25
_QUICK_TO_SCAN = 50_000 * _SYMBOL.size


@dataclass(frozen=True)
class Header:
    """Offsets count from the load address, which is where the file's first byte is mapped."""

    first_address: int = 0  # The virtual address that the file gives its own first byte.
    unwind_table: int | None = None
    build_id: str | None = None


def read_header(read: Read) -> Header:
    segments = _table(read, _SEGMENT, _E_PHOFF, _E_PHNUM)
    first = next((address - offset for kind, offset, address, _ in segments if kind == PT_LOAD), 0)
    table = next((address - first for kind, _, address, _ in segments if kind == PT_GNU_EH_FRAME), None)
    notes = (read(address - first, min(size, 4096)) for kind, _, address, size in segments if kind == PT_NOTE)
    return Header(first, table, next(filter(None, map(_build_id, notes)), None))


def _table(read: Read, row: struct.Struct, place_at: int, count_at: int) -> list[tuple[int, ...]]:
    head = read(0, 64)
    if len(head) < 64 or not head.startswith(_MAGIC):
        return []
    (place,), (count,) = struct.unpack_from("<Q", head, place_at), struct.unpack_from("<H", head, count_at)
    data = read(place, count * row.size)
    return list(row.iter_unpack(data[: len(data) - len(data) % row.size]))


def _build_id(notes: bytes) -> str | None:
    at = 0
    while at + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from("<III", notes, at)
        body = at + 12 + name_size + -name_size % 4
        if kind == NT_GNU_BUILD_ID and notes[at + 12 : at + 16] == b"GNU\0":
            return notes[body : body + size].hex()
        at = body + size + -size % 4
    return None


def function_names(read: Read, wanted: set[tuple[int, int | None]]) -> dict[int, str]:
    """Name each address, given with the start of its function if that is known. `read` reads the file.

    A known start is found by searching the table's bytes, which is far quicker than sorting half a million symbols.
    """
    sections = _table(read, _SECTION, _E_SHOFF, _E_SHNUM)
    tables = [row for kind in (SHT_SYMTAB, SHT_DYNSYM) for row in sections if row[1] == kind]
    names: dict[int, str] = {}
    for _, _, place, size, strings in tables:
        left = {(address, start) for address, start in wanted if address not in names}
        if not left or strings >= len(sections):
            continue
        found: dict[int, list[str]] = {}
        for piece in _pieces(read, place, size):
            for address, name_at in _matches(piece, left, scan_all=size <= _QUICK_TO_SCAN):
                name = read(sections[strings][2] + name_at, _LONGEST_NAME).partition(b"\0")[0]
                found.setdefault(address, []).append(name.decode(errors="replace").partition("@")[0])
        # Of several names for one function, `free` says more than `__libc_free`.
        best = {address: min(aliases, key=_obscurity) for address, aliases in found.items()}
        names.update({address: name for address, name in best.items() if name})
    return names


def embedded_symbols(read: Read) -> bytes:
    """The small ELF file of local symbols that Fedora's and manylinux's stripped libraries carry, if any."""
    sections, index = (
        _table(read, _SECTION, _E_SHOFF, _E_SHNUM),
        int.from_bytes(read(_E_SHSTRNDX, 2), "little"),
    )
    for name_at, _, place, size, _ in sections if index < len(sections) else ():
        if read(sections[index][2] + name_at, len(_EMBEDDED)) == _EMBEDDED:
            with suppress(ImportError):  # Python can be built without lzma.
                import lzma

                with suppress(lzma.LZMAError):
                    return lzma.LZMADecompressor().decompress(read(place, min(size, _LARGEST)), _LARGEST)
    return b""


def _is_function(st_info: int) -> bool:
    return st_info & 0xF in (STT_FUNC, STT_GNU_IFUNC)


def _obscurity(name: str) -> tuple[int, int, str]:
    return len(name) - len(name.lstrip("_")), len(name), name


def _pieces(read: Read, place: int, size: int) -> Iterator[bytes]:
    for start in range(0, size, _PIECE):
        piece = read(place + start, min(_PIECE, size - start))
        if len(piece) < _SYMBOL.size:
            return
        yield piece[: len(piece) - len(piece) % _SYMBOL.size]


def _matches(piece: bytes, wanted: set[tuple[int, int | None]], scan_all: bool) -> Iterator[tuple[int, int]]:
    """Yield each wanted address that a function in this piece of the table covers, and its `st_name`."""
    unfound = []
    values = memoryview(piece).cast("Q")[1::3].tobytes()
    for address, start in wanted:
        hits = list(_starting_at(piece, values, start)) if start is not None else []
        yield from ((address, name_at) for name_at in hits)
        if not hits and (scan_all or start is None):
            unfound.append(address)
    low, high = min(unfound, default=0), max(unfound, default=0)
    for name_at, info, _, _, value, size in _SYMBOL.iter_unpack(piece) if unfound else ():
        if value <= high and value + size > low and _is_function(info):
            yield from ((address, name_at) for address in unfound if value <= address < value + size)


def _starting_at(piece: bytes, values: bytes, start: int) -> Iterator[int]:
    # The upper bytes are mostly zero, as is much of the table, and would slow the search.
    needle, at = (start % 2**64).to_bytes(8, "little").rstrip(b"\0"), -1
    while needle and (at := values.find(needle, at + 1)) >= 0:
        name_at, info, _, _, value, _ = _SYMBOL.unpack_from(piece, at // 8 * _SYMBOL.size)
        if at % 8 == 0 and value == start and _is_function(info):
            yield name_at
