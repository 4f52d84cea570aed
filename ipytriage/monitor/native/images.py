"""Finds the unwind rules and the function names in the libraries that one process has loaded."""

from __future__ import annotations

import ctypes
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ...common import rust
from ...common.logs import suppress
from ...common.maps import Mapping, Maps
from ...common.syscalls import libc
from ...report import Frame, Library
from .dwarf import Read, Rule, find_rule
from .elf import Header, embedded_symbols, function_names, read_header
from .memory import RemoteMemory

_VDSO = "[vdso]"
_MOST_KEPT = 20_000
# Names are cached by build id and offset, so that they serve for the next process too.
_names: dict[tuple[str, int], str | None] = {}


@dataclass(eq=False)
class Image:
    mapping: Mapping  # The mapping that holds the file's first byte.
    header: Header

    @property
    def key(self) -> str:
        return self.header.build_id or f"{self.mapping.path} {id(self)}"


class Images:
    """Unwind tables are read from the process's memory, so that a deleted library still has them."""

    def __init__(self, pid: int, maps: Maps, memory: RemoteMemory) -> None:
        self.maps = maps
        self._pid, self._memory = pid, memory
        self._by_start: dict[int, Image | None] = {}
        self._places: dict[int, tuple[Image | None, Rule | None]] = {}

    def locate(self, address: int) -> tuple[Image | None, Rule | None]:
        if address not in self._places:
            mapping = self.maps.at(address)
            image = self._image(mapping) if mapping and "x" in mapping.permissions else None
            rule = None
            if image and image.header.unwind_table is not None:
                start = image.mapping.start
                rule = find_rule(self._reader(start), image.header.unwind_table, address - start)
            self._places[address] = image, rule
        return self._places[address]

    def is_code(self, address: int) -> bool:
        mapping = self.maps.at(address)
        return mapping is not None and "x" in mapping.permissions

    def libraries(self) -> tuple[Library, ...]:
        images = ((mapping.path, self._image(mapping)) for mapping in self.maps.code())
        return tuple(Library(path, image.header.build_id if image else None) for path, image in images)

    def frames(self, places: Iterable[tuple[int, int]]) -> dict[tuple[int, int], Frame]:
        """Make a frame for each pair of a program counter and the address at which to look it up."""
        located = {place: self.locate(place[1]) for place in set(places)}
        wanted: dict[Image, set[tuple[int, int | None]]] = defaultdict(set)
        if len(_names) > _MOST_KEPT:
            _names.clear()
        for (_, inside), (image, rule) in located.items():
            if image and not (image.header.build_id and (image.key, inside - image.mapping.start) in _names):
                first = image.header.first_address
                wanted[image].add(
                    (inside - image.mapping.start + first, rule.start + first if rule else None)
                )
        for image, addresses in wanted.items():
            found = self._look_up(image, addresses)
            for address, _ in addresses:
                _names[image.key, address - image.header.first_address] = demangle(found.get(address))
        return {place: _frame(*place, image) for place, (image, _) in located.items()}

    def _reader(self, start: int) -> Read:
        return lambda offset, size: self._memory.read(start + offset, size)

    def _image(self, mapping: Mapping) -> Image | None:
        if mapping.start not in self._by_start:
            parts = self.maps.of_file(mapping.path) if mapping.path.startswith(("/", _VDSO)) else []
            first = [part for part in parts if part.offset == 0 and part.start <= mapping.start]
            self._by_start[mapping.start] = (
                Image(first[-1], read_header(self._reader(first[-1].start))) if first else None
            )
        return self._by_start[mapping.start]

    def _look_up(self, image: Image, wanted: set[tuple[int, int | None]]) -> dict[int, str]:
        names: dict[int, str] = {}
        for read in self._files(image):
            names |= function_names(read, {place for place in wanted if place[0] not in names})
            if all(address in names for address, _ in wanted):
                break
        return names

    def _files(self, image: Image) -> Iterator[Read]:
        mapping, build_id = image.mapping, image.header.build_id
        if mapping.path == _VDSO:
            yield self._reader(mapping.start)
            return
        # A file that has been replaced would give wrong names. Only root can still open the old one.
        original = f"/proc/{self._pid}/map_files/{mapping.start:x}-{mapping.end:x}"
        paths = [original if mapping.deleted else mapping.path]
        paths += [f"/usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"] if build_id else []
        for path in paths:
            with suppress(OSError), open(path, "rb", buffering=0) as file:
                yield (read := functools.partial(_read_file, file.fileno()))
                yield functools.partial(_read_bytes, embedded_symbols(read))


def _read_bytes(data: bytes, offset: int, size: int) -> bytes:
    return data[offset : offset + size]


def _read_file(fd: int, offset: int, size: int) -> bytes:
    try:
        return os.pread(fd, size, offset)
    except (OSError, OverflowError):
        return b""


def _frame(pc: int, inside: int, image: Image | None) -> Frame:
    if image is None:
        return Frame("native", address=pc)
    start, path = image.mapping.start, image.mapping.path
    name = _names.get((image.key, inside - start))
    return Frame("native", name, library=path, offset=pc - start, build_id=image.header.build_id, address=pc)


@functools.cache
def _cxa_demangle() -> Callable[..., int | None] | None:
    for name in ("libstdc++.so.6", "libc++abi.so.1"):
        with suppress(OSError):
            function = ctypes.CDLL(name)["__cxa_demangle"]
            function.restype = ctypes.c_void_p
            return function
    return None


def demangle(name: str | None) -> str | None:
    if name and (path := rust.demangle(name)):
        return path
    function = _cxa_demangle() if name and name.startswith("_Z") else None
    if not (name and function and (address := function(name.encode(), None, None, None))):
        return name
    text = ctypes.string_at(address).decode(errors="replace")
    libc().free(ctypes.c_void_p(address))
    return text
