"""`mmap` objects, which are also what a `numpy.memmap` is a view of."""

import contextlib
import mmap
import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..memory import Block, address_of, region_at
from ..tokens import Descriptor
from .base import CannotTravelError, Kind, Parts, Varied
from .opaque import Disposable

if TYPE_CHECKING:
    from ..graph import Graph


def _facts(obj: Any) -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\w+)", mmap.mmap.__repr__(obj)))


def _has_file(obj: Any) -> bool:
    with contextlib.suppress(OSError, ValueError):
        region = region_at(address_of(obj))
        return obj.size() >= 0 and not (region and region.path.startswith(("/dev/zero", "[")))
    return False


@dataclass(frozen=True)
class Mapping(Varied):
    """Anonymous or private memory, which travels as its bytes."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        if obj.closed:
            return Disposable()
        return FileMapping() if _has_file(obj) and _facts(obj)["access"] != "ACCESS_COPY" else self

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
class FileMapping(Mapping):
    """Each side maps the file. What a cell writes to it stays written, as with any file."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        region, facts = region_at(address_of(obj)), _facts(obj)
        # The object keeps a descriptor of its own, which reaches even a deleted file.
        for name in os.listdir("/proc/self/fd") if region else ():
            with contextlib.suppress(OSError):
                if (
                    region
                    and os.stat(int(name)).st_ino == region.inode
                    and _allows(int(name), region.permissions)
                ):
                    return Descriptor(int(name)), len(obj), "w" in region.permissions, int(facts["offset"])
        raise CannotTravelError(
            "a memory-mapped file that cannot be found again", "Map it in the cell that uses it."
        )

    def make(self, *recipe: Any) -> Any:
        descriptor, size, writable, offset = recipe
        if descriptor.fd < 0:
            raise CannotTravelError("one of too many mapped files", "Map them in the cell that uses them.")
        return mmap.mmap(
            descriptor.fd, size, access=mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ, offset=offset
        )

    def block(self, obj: Any) -> Block | None:
        return None if obj.closed else Block(address_of(obj), len(obj), external=True)


def _allows(fd: int, permissions: str) -> bool:
    import fcntl

    mode = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
    return mode == os.O_RDWR or (mode == os.O_RDONLY and "w" not in permissions)
