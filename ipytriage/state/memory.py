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

CHUNK = 2**20
WRITABLE = 0x200


class _Buffer(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("rest", ctypes.c_void_p * 15))


def _api(name: str, result: Any, *arguments: Any) -> Any:
    # A prototype of our own, since the user may have set other types on `ctypes.pythonapi`.
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_from_memory = _api("PyMemoryView_FromMemory", ctypes.py_object, *[ctypes.c_ssize_t] * 2, ctypes.c_int)
_get_buffer = _api("PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)
_release_buffer = _api("PyBuffer_Release", None, ctypes.c_void_p)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.cdll.msvcrt if sys.platform == "win32" else ctypes.CDLL(None, use_errno=True)
    libc.memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return libc


class Host:
    """Linux grants more memory than it has and then kills a process, so a large copy asks first."""

    # The bytes that can still be taken. The package that knows the system's limits puts its own function here.
    room: Callable[[], int | None] = staticmethod(lambda: None)

    @classmethod
    def require(cls, size: int) -> None:
        if size > CHUNK and (room := cls.room()) is not None and size > room:
            raise OSError(errno.ENOMEM, f"the host has {max(room, 0) >> 20:,} MiB to spare")


def view(address: int, size: int) -> memoryview:
    return _from_memory(address, size, WRITABLE) if size else memoryview(bytearray())


def address_of(buffer: object) -> int:
    found = _Buffer()
    _get_buffer(buffer, ctypes.byref(found), 0)
    address: int = found.address or 0
    _release_buffer(ctypes.byref(found))
    return address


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
    address: int
    size: int
    borrowed: bool = False  # Something else allocated it.
    shared: bool = False  # Other processes map it too, and may write to it while the kernel waits.
    external: bool = False  # A file's pages, which each side maps for itself.

    @property
    def on_host(self) -> bool:
        return True

    def read(self, start: int, stop: int) -> memoryview:
        return view(self.address + start, stop - start)

    @contextlib.contextmanager
    def writing(self, start: int, stop: int) -> Iterator[memoryview]:
        yield self.read(start, stop)

    def is_readable(self) -> bool:
        """Whether both ends are still mapped. The system says so with an error, where a load would crash."""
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


@dataclass(frozen=True)
class Region:
    """A line of /proc/self/maps."""

    start: int
    end: int
    permissions: str
    inode: int
    path: str


def regions() -> list[Region]:
    try:
        with open("/proc/self/maps", "rb") as maps:
            rows = [line.split(None, 5) for line in os.fsdecode(maps.read()).splitlines()]
    except OSError:
        return []
    spans = ([int(end, 16) for end in row[0].split("-")] for row in rows)
    return [
        Region(a, b, row[1], int(row[4]), "".join(row[5:])) for (a, b), row in zip(spans, rows, strict=True)
    ]


def region_at(address: int) -> Region | None:
    return next((region for region in regions() if region.start <= address < region.end), None)


def prefer_huge_pages(address: int, size: int) -> None:
    """Before a large block is first written. Faulting it in a small page at a time costs more than the copy."""
    if size >= 4 * CHUNK and hasattr(mmap, "MADV_HUGEPAGE"):
        lead = -address % mmap.PAGESIZE
        _libc().madvise(
            ctypes.c_void_p(address + lead), ctypes.c_size_t(size - lead - mmap.PAGESIZE), mmap.MADV_HUGEPAGE
        )


class OtherMemory:
    """The memory of a process that is waiting for us. The kernel's is the untouched copy of every block."""

    def __init__(self, pid: int, fd: int) -> None:
        self.pid, self.fd = pid, fd
        self._direct = hasattr(_libc(), "process_vm_readv")

    @classmethod
    def open(cls) -> "OtherMemory | None":
        """In the process to be read. The descriptor needs no right to trace, wherever it is then used."""
        try:
            return cls(os.getpid(), os.open("/proc/self/mem", os.O_RDONLY))
        except OSError:
            return None

    def copy(self, address: int, target: memoryview) -> None:
        if self._direct and len(target) >= CHUNK // 16:  # Faster, where Yama and seccomp allow it.
            spans = [(ctypes.c_size_t * 2)(start, len(target)) for start in (address_of(target), address)]
            one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
            if _libc().process_vm_readv(self.pid, spans[0], one, spans[1], one, none) == len(target):
                return
            self._direct = False
        if os.preadv(self.fd, [target], address) != len(target):
            raise OSError("part of another process's memory could not be read")

    def close(self) -> None:
        os.close(self.fd)
