"""The one reader of /proc/PID/maps, which lists a process's memory mappings."""

from __future__ import annotations

import bisect
import os
from typing import NamedTuple

from .processes.procfs import read_text

_DELETED = " (deleted)"


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    inode: int
    path: str  # This is a file's path, a name such as "[stack]", or "".
    deleted: bool

    @property
    def size(self) -> int:
        return self.end - self.start


class Maps:
    """A process's mappings. Each line is parsed only when it is needed, since a process with torch has a thousand."""

    def __init__(self, text: str) -> None:
        self._lines = text.split("\n")[:-1]

    def at(self, address: int) -> Mapping | None:
        index = bisect.bisect_right(self._lines, address, key=lambda line: int(line[: line.index("-")], 16))
        found = _parse(self._lines[index - 1]) if index else None
        return found if found and address < found.end else None

    def all(self) -> list[Mapping]:
        return list(map(_parse, self._lines))

    def of_file(self, path: str) -> list[Mapping]:
        found = (_parse(line) for line in self._lines if path in line)
        return [mapping for mapping in found if mapping.path == path]

    def code(self) -> list[Mapping]:
        """The first executable mapping of each file."""
        found = [_parse(line) for line in self._lines if "xp " in line[:40] and " /" in line]
        return list({mapping.path: mapping for mapping in reversed(found)}.values())[::-1]

    def shared(self) -> list[Mapping]:
        """The writable mappings that a fork shares instead of copying."""
        return [_parse(line) for line in self._lines if " rw-s " in line]

    def of_devices(self) -> list[Mapping]:
        return [_parse(line) for line in self._lines if "/dev/" in line]

    def changed_in(self, other: Maps) -> list[Mapping]:
        return list(map(_parse, set(self._lines) - set(other._lines)))

    def size_missing_from(self, other: Maps) -> int:
        return sum(mapping.size for mapping in self.changed_in(other) if other.at(mapping.start) is None)

    def libraries(self) -> list[str]:
        return [mapping.path for mapping in self.code()]


def read_maps(pid: int) -> Maps:
    return Maps(read_text(f"/proc/{pid}/maps"))


def _parse(line: str) -> Mapping:
    span, permissions, offset, _, inode, *rest = line.split(None, 5)
    start, end = span.split("-")
    path = rest[0] if rest else ""
    numbers = int(start, 16), int(end, 16), permissions, int(offset, 16), int(inode)
    return Mapping(*numbers, path.removesuffix(_DELETED), path.endswith(_DELETED))


def own_place(address: int) -> tuple[str, int] | None:
    """The library of this process that holds a variable, and the variable's offset in it."""
    maps = read_maps(os.getpid())
    mapping = maps.at(address)
    # The .bss section is an anonymous mapping just after the file's own.
    if mapping and not mapping.path.startswith("/"):
        mapping = maps.at(mapping.start - 1)
    parts = maps.of_file(mapping.path) if mapping and mapping.path else []
    return (parts[0].path, address - parts[0].start) if parts else None


def address_in(maps: Maps, place: tuple[str, int] | None) -> int | None:
    """The address in another process of a variable that `own_place` found, if it has loaded the same library."""
    parts = maps.of_file(place[0]) if place else []
    return parts[0].start + place[1] if place and parts else None
