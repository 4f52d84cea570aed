"""Checks that the chunks of glibc's main heap still add up, in this process.

Each chunk starts with two words: the size of the chunk before it, which is kept only while that one is free,
and its own size, whose low bits are flags. So the sizes lead from the start of the heap to its end, unless
something has written past a block. Other threads' arenas, the free lists and Python's own pools are not read.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import time

from ...common.syscalls import libc
from ..system.procfs import stat_fields

_PREV_INUSE = 1
_FLAGS = 15  # A chunk of the main heap has none of them set, apart from PREV_INUSE.
_HEADER, _MINSIZE = 16, 32
_WINDOW = 2**14
_START_BRK = 44  # Its place in /proc/self/stat, counted from the field after the program's name.
_WALKS = 3
_SECONDS = 0.5  # For each walk. What lies further on in a large heap goes unchecked.


def is_heap_damaged() -> bool:
    """False also means that it cannot be told, as with another allocator.

    Other threads may allocate during a walk and so lead it astray. Only real damage stops every walk at the
    same chunk.
    """
    if not (start := _start_of_heap()):
        return False
    with (
        contextlib.suppress(OSError),
        open("/proc/self/mem", "rb", buffering=0) as memory,
        mmap.mmap(-1, _WINDOW) as window,
        memoryview(window) as view,
        view.cast("Q") as words,
    ):
        first = _first_bad_chunk(memory.fileno(), words, start)
        return first is not None and all(
            _first_bad_chunk(memory.fileno(), words, start) == first for _ in range(_WALKS - 1)
        )
    return False


def _start_of_heap() -> int:
    """Zero unless the heap is that of a 64-bit glibc. tcmalloc, for one, takes memory from the same place."""
    try:
        own, used = ctypes.CDLL("libc.so.6")["malloc"], libc()["malloc"]
    except OSError:
        return 0
    is_glibcs = ctypes.cast(own, ctypes.c_void_p).value == ctypes.cast(used, ctypes.c_void_p).value
    fields = stat_fields("self")
    return int(fields[_START_BRK]) if is_glibcs and sys.maxsize > 2**32 and len(fields) > _START_BRK else 0


def _first_bad_chunk(memory: int, words: memoryview, chunk: int) -> int | None:
    """The heap is read through a file, so that a wild size cannot fault, and into `words`, which is outside it."""
    end = ctypes.c_size_t.in_dll(libc(), "__curbrk").value
    deadline = time.monotonic() + _SECONDS
    step = 0  # The size of the chunk before, in words.
    while chunk < end and time.monotonic() < deadline:
        room = (end - chunk) // 8
        index, count = 0, min(os.preadv(memory, [words], chunk) // 8 - 1, room)
        while index < count:
            field = words[index + 1]
            flags = field & _FLAGS
            if field < _MINSIZE or (flags != _PREV_INUSE and (flags or words[index] != 8 * step)):
                return _unless_foreign(chunk + 8 * index)
            step = field >> 3
            index += step
        if index > room:
            return _unless_foreign(chunk + 8 * (index - step))
        chunk += 8 * index
    return None


def _unless_foreign(address: int) -> int | None:
    """If other code has called `sbrk`, glibc's part ends at a page, at times with two bare headers before it."""
    return None if -address % mmap.PAGESIZE in (0, 2 * _HEADER) else address
