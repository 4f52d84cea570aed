"""Raw memory: blocks of this process, and another's as this one reads it."""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ..common.logs import log
from ..compat.cpython_objects import address_of as address_of
from ..compat.cpython_objects import view as view

CHUNK = 2**20


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)
    libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return libc


class Host:
    """Checks for room before a large copy, since Linux grants more memory than it has and then kills a process."""

    # This returns the bytes that are still free. fresh/room.py, which knows the system's limits, replaces it.
    room: Callable[[], int | None] = staticmethod(lambda: None)

    @classmethod
    def require(cls, size: int) -> None:
        if size > CHUNK and (room := cls.room()) is not None and size > room:
            raise OSError(errno.ENOMEM, f"the host has {max(room, 0) >> 20:,} MiB to spare")


def are_equal(first: memoryview, second: memoryview) -> bool:
    if len(first) < 4096:
        return bytes(first) == bytes(second)
    return len(first) == len(second) and not _libc().memcmp(address_of(first), address_of(second), len(first))


def window(owner: object, address: int, size: int) -> Any:
    """A buffer over part of an object's memory, which keeps the object alive."""
    opening = (ctypes.c_ubyte * size).from_address(address)
    opening.owner = owner  # type: ignore[attr-defined]
    return opening


@dataclass(frozen=True)
class Block:
    """The raw memory that belongs to an object."""

    address: int
    size: int
    borrowed: bool = False  # Something else allocated it.
    shared: bool = False  # Other processes map it too, and may write to it during the cell.
    external: bool = False  # It is a file's pages, which each process maps for itself.

    @property
    def on_host(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> memoryview:
        return view(self.address + start, stop - start)

    @contextlib.contextmanager
    def writing(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self.read(start, stop)

    def is_readable(self) -> bool:
        """Whether both ends are still mapped. A system call fails with EFAULT where a load would crash."""
        reader, writer = os.pipe()
        try:
            for start in (0, self.size - 1) if self.size else ():
                os.write(writer, self.read(start, start + 1))
        except OSError:
            return False
        finally:
            os.close(reader)
            os.close(writer)
        return True


def prefer_huge_pages(address: int, size: int) -> None:
    """Ask for huge pages before a large block is first written, since small page faults cost more than the copy."""
    if size >= 4 * CHUNK and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -address % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(address + lead), ctypes.c_size_t(size - lead - mmap.PAGESIZE), mmap.MADV_HUGEPAGE
        )


class OtherMemory:
    """The memory of a process that is waiting for this one. The kernel's holds the original of every block."""

    def __init__(self, pid: int, fd: int) -> None:
        self.pid, self.fd = pid, fd
        self._direct = hasattr(_libc(), "process_vm_readv")

    @classmethod
    def open(cls) -> "OtherMemory | None":
        """Open this process's memory for another to read. The descriptor then needs no permission to trace."""
        try:
            return cls(os.getpid(), os.open("/proc/self/mem", os.O_RDONLY))
        except OSError:
            return None

    def copy(self, address: int, target: memoryview) -> None:
        if self._direct and len(target) >= CHUNK // 16:  # This is faster, where Yama and seccomp allow it.
            spans = [(ctypes.c_size_t * 2)(start, len(target)) for start in (address_of(target), address)]
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            if _libc().process_vm_readv(self.pid, spans[0], one, spans[1], one, none) == len(target):
                return
            log("process_vm_readv is refused, so memory is read through /proc")
            self._direct = False
        if os.preadv(self.fd, [target], address) != len(target):
            raise OSError("part of another process's memory could not be read")

    def close(self) -> None:
        os.close(self.fd)
