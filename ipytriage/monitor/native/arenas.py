"""Finds glibc's malloc arenas in this process, with no debugging symbols.

The names and offsets are those of `struct malloc_state` and `heap_info` in 64-bit glibc 2.27 and later. Each
candidate is checked against them, so nothing is found under another allocator or layout.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.syscalls import libc
from .memory import RemoteMemory

FASTBINS, TOP, BINS, ARENA_SIZE = 16, 96, 112, 2200
HEAP_MAX_SIZE = 64 * 2**20  # A heap of any arena but the main one starts at a multiple of this.
TCACHE_CHUNK = 0x290  # The size of a thread's cache, from glibc 2.30 to 2.41.
_NEXT, _ATTACHED_THREADS, _SYSTEM_MEM, _MAX_SYSTEM_MEM = 2160, 2176, 2184, 2192
_MOST_ARENAS = 2000
_NEAR_ERRNO = range(-128, 129, 8)  # libc's other thread-local variables lie this close to `errno`.


@dataclass(frozen=True)
class ArenaLayout:
    main_arena: int
    # These two are offsets from a thread's `pthread_self()` to its variables of the same names.
    thread_arena: int
    tcache: int | None


def glibc_version() -> tuple[int, ...]:
    """The version of glibc, or an empty tuple unless `malloc` is that of a 64-bit glibc."""
    try:
        own, used = ctypes.CDLL("libc.so.6")["malloc"], libc()["malloc"]
        version = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
    except (OSError, ValueError, IndexError):
        return ()
    is_glibcs = ctypes.cast(own, ctypes.c_void_p).value == ctypes.cast(used, ctypes.c_void_p).value
    return tuple(map(int, version.split(".")[:2])) if is_glibcs and sys.maxsize > 2**32 else ()


@functools.cache
def layout() -> ArenaLayout | None:
    if sys.platform != "linux" or glibc_version() < (2, 27):
        return None
    locate = libc()["__errno_location"]
    locate.restype = ctypes.c_size_t
    slots, own = [locate() // 8 * 8 + offset for offset in _NEAR_ERRNO], threading.get_ident()
    with RemoteMemory(os.getpid()) as memory:
        words = {slot: memory.word(slot) or 0 for slot in slots}
        for slot, word in words.items():
            if ring := _ring(memory, word):
                main = [arena for arena in ring if memory.word(arena - arena % HEAP_MAX_SIZE) != arena]
                caches = (s - own for s, w in words.items() if (memory.word(w - 8) or 0) & ~7 == TCACHE_CHUNK)
                return ArenaLayout(main[0], slot - own, next(caches, None)) if len(main) == 1 else None
    return None


def arenas(memory: RemoteMemory) -> list[int]:
    """List the arenas, starting with the main one."""
    return _ring(memory, found.main_arena) if (found := layout()) else []


def _ring(memory: RemoteMemory, first: int) -> list[int]:
    """Follow the circular list of arenas from `first`. The result is empty if `first` is not an arena."""
    ring = [first]
    while len(ring) < _MOST_ARENAS:
        offsets = (_NEXT, _ATTACHED_THREADS, _SYSTEM_MEM, _MAX_SYSTEM_MEM)
        following, threads, size, most = (memory.word(ring[-1] + offset) or 0 for offset in offsets)
        if not following or threads > 2**20 or not 0 < size <= most:
            break
        if following == first:
            return ring
        ring.append(following)
    return []


def heaps(memory: RemoteMemory, arena: int) -> Iterator[tuple[int, int]]:
    """Yield the first chunk and the end of each heap of a secondary arena, the newest first."""
    top = memory.word(arena + TOP) or 0
    heap, header, fenceposts = top - top % HEAP_MAX_SIZE, arena % HEAP_MAX_SIZE, 0
    while heap and memory.word(heap) == arena:
        start = arena + ARENA_SIZE if heap + header == arena else heap + header
        yield start + -start % 16, heap + (memory.word(heap + 16) or 0) - fenceposts
        heap, fenceposts = memory.word(heap + 8) or 0, 32  # An older heap ends with two fencepost headers.


def start_afresh() -> None:
    """Unlock every arena, and drop this thread's arena and cache. This is only for a process that is about to die.

    The crash may have left that arena locked or damaged. glibc gives the thread another at its next `malloc`.
    """
    if not (found := layout()):
        return
    for slot in filter(None, (found.thread_arena, found.tcache)):
        ctypes.c_size_t.from_address(threading.get_ident() + slot).value = 0
    arena = found.main_arena
    for _ in range(_MOST_ARENAS):
        ctypes.c_int.from_address(arena).value = 0
        if (arena := ctypes.c_size_t.from_address(arena + _NEXT).value) == found.main_arena:
            return
