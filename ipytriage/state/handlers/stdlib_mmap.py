"""`mmap` objects, which are also what a `numpy.memmap` is a view of."""

import mmap
import os
import re
from collections import defaultdict
from typing import Any

from ...common.logs import suppress
from ...common.maps import Mapping, read_maps
from ..memory import Block, address_of
from ..packing import DescriptorToken
from .base import CannotTravelError, Column, Division, Handler, Parts, WalkContext
from .opaque import Disposable


def _repr_fields(obj: object) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\w+)", mmap.mmap.__repr__(obj)))


def _regions_of(objects: list[Any]) -> list[Mapping | None]:
    """The mapping under each object. /proc is read only once, since each object makes the list longer."""
    maps = read_maps(os.getpid())
    return [maps.at(address_of(obj)) for obj in objects]


def _shares_a_file(obj: Any, region: Mapping | None) -> bool:
    if _repr_fields(obj)["access"] == "ACCESS_COPY" or (region and region.permissions.endswith("w-p")):
        return False
    with suppress(OSError, ValueError):
        return obj.size() >= 0 and not (region and region.path.startswith(("/dev/zero", "[")))
    return False


class PrivateMmap(Handler):
    """Anonymous or private memory, which travels as its bytes."""

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        chosen: dict[Handler, list[Any]] = {Disposable(): [obj for obj in objects if obj.closed]}
        still_open = [obj for obj in objects if not obj.closed]
        for obj, region in zip(still_open, _regions_of(still_open), strict=True):
            chosen.setdefault(FileMapping() if _shares_a_file(obj, region) else self, []).append(obj)
        return [(handler, members) for handler, members in chosen.items() if members]

    def recipe(self, obj: mmap.mmap, context: WalkContext) -> Parts:
        return (len(obj),)

    def make(self, *recipe: Any) -> object:
        return mmap.mmap(-1, recipe[0])

    def contents(self, obj: mmap.mmap) -> Parts:
        return () if obj.closed else (obj.tell(),)

    def fill(self, obj: mmap.mmap, contents: Parts) -> None:
        obj.seek(contents[0]) if contents else obj.close()

    def block(self, obj: mmap.mmap) -> Block | None:
        return None if obj.closed else Block(address_of(obj), len(obj), shared=True)


class FileMapping(PrivateMmap):
    """Each side maps the file. What a cell writes to it stays written, as with any file."""

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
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
                (DescriptorToken(fd), len(obj), "w" in region.permissions, int(_repr_fields(obj)["offset"]))
            )
        return Column.of(recipes), self.read(objects)

    def make(self, *recipe: Any) -> object:
        descriptor, size, writable, offset = recipe
        if descriptor.fd < 0:
            raise CannotTravelError("one of too many mapped files", "Map them in the cell that uses them.")
        return mmap.mmap(
            descriptor.fd, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ, offset=offset
        )

    def block(self, obj: mmap.mmap) -> Block | None:
        return None if obj.closed else Block(address_of(obj), len(obj), external=True)


def _descriptors_by_inode() -> dict[int, list[int]]:
    found = defaultdict(list)
    for fd in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # The descriptor of the listing itself is closed by now.
            found[os.stat(fd).st_ino].append(fd)
    return found


def _allows(fd: int, permissions: str) -> bool:
    import fcntl

    mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDWR or (mode == os.O_RDONLY and "w" not in permissions)
