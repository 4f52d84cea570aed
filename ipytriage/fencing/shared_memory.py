"""Saves, restores and detaches shared mappings, which a fork shares with its parent instead of copying."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable, Iterator

from ..common.logs import suppress
from ..common.maps import Mapping
from ..common.syscalls import MAP_FIXED, Syscalls

MOST_SAVED = 256 * 2**20
_CHUNK = 16 * 2**20


def is_unnamed(mapping: Mapping) -> bool:
    """Whether no other program could open it. Shared tensors, `Value`, locks and anonymous `mmap` are like this."""
    return mapping.deleted or mapping.path.startswith("[anon_shmem")


def save_contents(pid: int, mappings: Iterable[Mapping], room: int) -> dict[Mapping, bytes]:
    """Save the contents of unnamed mappings, from the smallest up, until they would exceed `room` bytes."""
    saved = {}
    for mapping in sorted(filter(is_unnamed, mappings), key=lambda mapping: mapping.size):
        room -= mapping.size
        if room >= 0:
            with _memory(pid) as memory:
                saved[mapping] = os.pread(memory, mapping.size, mapping.start)
    return saved


def restore_contents(pid: int, mapping: Mapping, contents: bytes) -> None:
    with _memory(pid) as memory:
        os.pwrite(memory, contents, mapping.start)


def detach(call: Syscalls, mapping: Mapping, file: int | None = None) -> None:
    """Move the contents onto private pages, or onto those of another open file."""
    flags = MAP_FIXED | (mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if file is None else mmap.MAP_SHARED)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    for start in range(mapping.start, mapping.end, _CHUNK):
        size, contents = min(_CHUNK, mapping.end - start), b""
        with _memory(call.pid) as memory:
            contents = os.pread(memory, size, start)
        place = (-1, 0) if file is None else (file, mapping.offset + start - mapping.start)
        call("mmap", start, size, access, flags, *place)
        with _memory(call.pid) as memory:
            os.pwrite(memory, contents, start)


@contextlib.contextmanager
def _memory(pid: int) -> Iterator[int]:
    """Open a process's memory. I/O errors are ignored, since pages past the end of a truncated file give them."""
    memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
    try:
        with suppress(OSError):
            yield memory
    finally:
        os.close(memory)
