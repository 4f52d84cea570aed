"""`mmap` objects, which are also what a `numpy.memmap` is a view of."""

import bisect
import mmap
import os
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...common.logs import suppress
from ..memory import Block, Region, address_of, regions
from ..tokens import DescriptorToken
from .base import CannotTravelError, Column, Division, Kind, Parts
from .opaque import Disposable

if TYPE_CHECKING:
    from ..graph import Graph


def _facts(obj: Any) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\w+)", mmap.mmap.__repr__(obj)))


def _regions_of(mappings: list[Any]) -> list[Region | None]:
    """The list of regions is read once, since each mapping makes it longer."""
    mapped = regions()
    starts = [region.start for region in mapped]
    return [mapped[bisect.bisect_right(starts, address_of(obj)) - 1] if mapped else None for obj in mappings]


def _shares_a_file(obj: Any, region: Region | None) -> bool:
    if _facts(obj)["access"] == "ACCESS_COPY" or (region and region.permissions.endswith("w-p")):
        return False
    with suppress(OSError, ValueError):
        return obj.size() >= 0 and not (region and region.path.startswith(("/dev/zero", "[")))
    return False


@dataclass(frozen=True)
class PrivateMmap(Kind):
    """Anonymous or private memory, which travels as its bytes."""

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        chosen: dict[Kind, list[Any]] = {Disposable(): [obj for obj in objects if obj.closed]}
        still_open = [obj for obj in objects if not obj.closed]
        for obj, region in zip(still_open, _regions_of(still_open), strict=True):
            chosen.setdefault(FileMapping() if _shares_a_file(obj, region) else self, []).append(obj)
        return [(kind, members) for kind, members in chosen.items() if members]

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (len(obj),)

    def make(self, *recipe: Any) -> Any:
        return mmap.mmap(-1, recipe[0])

    def contents(self, obj: Any) -> Parts:
        return () if obj.closed else (obj.tell(),)

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.seek(contents[0]) if contents else obj.close()

    def block(self, obj: Any) -> Block | None:
        return None if obj.closed else Block(address_of(obj), len(obj), shared=True)


@dataclass(frozen=True)
class FileMapping(PrivateMmap):
    """Each side maps the file. What a cell writes to it stays written, as with any file."""

    def take_apart(self, objects: list[Any], graph: "Graph") -> tuple[Column, Column]:
        # Each object keeps a descriptor of its own, which reaches even a deleted file.
        descriptors = _descriptors_by_inode()
        recipes = []
        for obj, region in zip(objects, _regions_of(objects), strict=True):
            usable = (
                (fd for fd in descriptors[region.inode] if _allows(fd, region.permissions)) if region else ()
            )
            if region is None or (fd := next(iter(usable), None)) is None:
                raise CannotTravelError(
                    "a memory-mapped file that cannot be found again", "Map it in the cell that uses it."
                )
            recipes.append(
                (DescriptorToken(fd), len(obj), "w" in region.permissions, int(_facts(obj)["offset"]))
            )
        return Column.of(recipes), self.read(objects)

    def make(self, *recipe: Any) -> Any:
        descriptor, size, writable, offset = recipe
        if descriptor.fd < 0:
            raise CannotTravelError("one of too many mapped files", "Map them in the cell that uses them.")
        return mmap.mmap(
            descriptor.fd, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ, offset=offset
        )

    def block(self, obj: Any) -> Block | None:
        return None if obj.closed else Block(address_of(obj), len(obj), external=True)


def _descriptors_by_inode() -> dict[int, list[int]]:
    found = defaultdict(list)
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The listing's own has been closed.
            found[os.stat(fd).st_ino].append(fd)
    return found


def _allows(fd: int, permissions: str) -> bool:
    import fcntl

    mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDWR or (mode == os.O_RDONLY and "w" not in permissions)
