"""Checks that glibc's heaps and free lists in this process are still consistent.

Each chunk starts with two words: the size of the chunk before it, which is kept only while that one is free,
and its own size, whose low bits are flags. So the sizes lead from the start of a heap to its end, unless
something has written past a block. A free chunk's next words link it into a list, and a write to freed memory
breaks that. Blocks that have a mapping of their own, and Python's pools of small objects, are not read.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ...common.logs import suppress
from ...common.processes.procfs import stat_fields
from ...common.syscalls import libc
from . import arenas
from .memory import RemoteMemory

_PREV_INUSE, _NON_MAIN_ARENA, _FLAGS = 1, 4, 15
_HEADER, _MINSIZE = 16, 32
_LOCK_SIZE = 4
_WINDOW = 2**14
# The index of `start_brk` in /proc/self/stat, counted from the field after the program's name.
_START_BRK = 44
_WALKS = 4
_SECONDS = 0.5  # Each walk takes at most this long, so the far end of a large heap goes unchecked.
_FASTBIN_COUNT, _BIN_COUNT, _TCACHE_BINS = 10, 127, 64
_CHUNK = struct.Struct("8xQQQ")  # A chunk's `size`, `fd` and `bk`.
_HEADER_BROKEN = "the size in a block's header was overwritten, as by a write outside an array"
_LIST_BROKEN = "a list of free blocks was broken, as by a write to freed memory or a second free"


@dataclass(frozen=True)
class Damage:
    address: int
    description: str


def is_heap_damaged() -> bool:
    """The result is also False if the heap cannot be checked, as under another allocator."""
    return heap_damage() is not None


def can_check_heap() -> bool:
    return sys.platform == "linux" and bool(arenas.glibc_version())


def heap_damage(seconds: float = _SECONDS) -> Damage | None:
    """Find the first damage. Other threads may allocate during a walk, so it counts only if every walk finds it."""
    if not can_check_heap():
        return None
    with (
        suppress(OSError),
        RemoteMemory(os.getpid()) as memory,
        mmap.mmap(-1, _WINDOW) as window,
        memoryview(window) as view,
        view.cast("Q") as words,
    ):
        walk = _Walk(memory, words, seconds)
        for part in walk.parts():
            first = walk.check(part)
            if first and all(walk.check(part, again=True) == first for _ in range(_WALKS - 1)):
                return first
    return None


class _Walk:
    """Walks the heaps. It reads through /proc, so a wild address cannot fault, and its buffer is in no heap."""

    def __init__(self, memory: RemoteMemory, words: memoryview, seconds: float) -> None:
        self._memory, self._words, self._seconds = memory, words, seconds
        self._deadline = time.monotonic() + seconds
        self._mangles = arenas.glibc_version() >= (2, 32)

    def parts(self) -> Iterator[tuple[str, int]]:
        yield "main", 0
        every = arenas.arenas(self._memory)
        yield from (("heaps", arena) for arena in every[1:])
        yield from (("bins", arena) for arena in every)
        if (layout := arenas.layout()) and layout.tcache:
            yield from (("tcache", ident + layout.tcache) for ident in sys._current_frames())

    def check(self, part: tuple[str, int], again: bool = False) -> Damage | None:
        kind, address = part
        if again:
            self._await_allocations()
            self._deadline = time.monotonic() + self._seconds
        if kind == "main":
            found = self._main_heap()
        elif kind == "heaps":
            ends = (self._bad_chunk(*heap, _NON_MAIN_ARENA) for heap in arenas.heaps(self._memory, address))
            found = next(filter(None, ends), None)
        else:
            lists = self._bins(address) if kind == "bins" else self._tcache(address)
            found = next(filter(None, lists), None)
        return Damage(found, _HEADER_BROKEN if kind in ("main", "heaps") else _LIST_BROKEN) if found else None

    def _await_allocations(self) -> None:
        """Wait for threads that are inside malloc, since a half-linked list would stop every walk at the same place.

        Such a thread holds the mutex at the start of its arena. The wait is bounded, because the holder may have
        died.
        """
        deadline = time.monotonic() + _SECONDS
        for arena in arenas.arenas(self._memory):
            while any(self._memory.read(arena, _LOCK_SIZE)) and time.monotonic() < deadline:
                time.sleep(0.001)

    def _main_heap(self) -> int | None:
        """Check the main heap. If other code has called `sbrk`, glibc's part ends early, at a page boundary."""
        fields, end = stat_fields("self"), ctypes.c_size_t.in_dll(libc(), "__curbrk").value
        start = int(fields[_START_BRK]) if len(fields) > _START_BRK else 0
        found = self._bad_chunk(start, end, 0) if start else None
        return None if found is None or -found % mmap.PAGESIZE in (0, 2 * _HEADER) else found

    def _bad_chunk(self, chunk: int, end: int, allowed: int) -> int | None:
        words, mask = self._words, _FLAGS & ~allowed
        step = 0  # The size of the chunk before, in words.
        while chunk < end and time.monotonic() < self._deadline:
            room = (end - chunk) // 8
            index, count = 0, min(self._memory.read_into(words, chunk) // 8 - 1, room)
            if count <= 0:  # The heap has shrunk meanwhile.
                return None
            while index < count:
                field = words[index + 1]
                # Most chunks pass the first test, which is kept short because it runs a million times.
                if (field & mask != 1 or field < 32) and _is_bad(field, mask, words[index] == 8 * step):
                    return chunk + 8 * index
                step = field >> 3
                index += step
            # The last chunk of an arena's older heap may include the first of its two fenceposts.
            if index > room + (2 if allowed else 0):
                return chunk + 8 * (index - step)
            chunk += 8 * index
        return None

    def _bins(self, arena: int) -> Iterator[int | None]:
        for index in range(_FASTBIN_COUNT):
            first = self._memory.word(arena + arenas.FASTBINS + 8 * index) or 0
            yield self._bad_in_stack(first, _MINSIZE + 16 * index, 0)
        for index in range(_BIN_COUNT):
            yield self._bad_in_ring(arena + arenas.BINS + 16 * index - _HEADER)

    def _tcache(self, slot: int) -> Iterator[int | None]:
        cache = self._memory.word(slot) or 0
        if (self._memory.word(cache - 8) or 0) & ~7 == arenas.TCACHE_CHUNK:
            for index in range(_TCACHE_BINS):
                first = self._memory.word(cache + 2 * _TCACHE_BINS + 8 * index) or 0
                yield self._bad_in_stack(first, _MINSIZE + 16 * index, _HEADER)

    def _bad_in_stack(self, link: int, size: int, offset: int) -> int | None:
        """Check a singly linked list of chunks of one size, whose links point `offset` bytes into the next chunk."""
        previous, mark, count = link, 0, 0
        while link and time.monotonic() < self._deadline:
            data = self._memory.read(link - offset, _CHUNK.size)
            if link % 16 or link == mark or len(data) < _CHUNK.size or _CHUNK.unpack(data)[0] & ~7 != size:
                return previous
            count += 1
            mark = link if count & (count - 1) == 0 else mark  # This is Brent's way to detect a cycle.
            mask = (link - offset + _HEADER) >> 12 if self._mangles else 0
            previous, link = link, _CHUNK.unpack(data)[1] ^ mask
        return None

    def _bad_in_ring(self, head: int) -> int | None:
        previous, chunk = head, self._memory.word(head + _HEADER) or 0
        while time.monotonic() < self._deadline:
            data = self._memory.read(chunk, _CHUNK.size)
            if len(data) < _CHUNK.size or _CHUNK.unpack(data)[2] != previous:
                return previous
            if chunk == head:
                break
            previous, chunk = chunk, _CHUNK.unpack(data)[1]
        return None


def _is_bad(field: int, mask: int, is_size_before_right: bool) -> bool:
    flags = field & mask
    return field < _MINSIZE or (flags != _PREV_INUSE and (flags != 0 or not is_size_before_right))
