"""Reads a process's memory. A read of what is not mapped returns fewer bytes, and never raises."""

from __future__ import annotations

import os

_BLOCK = 2**16
_MOST_BLOCKS = 64


class RemoteMemory:
    def __init__(self, pid: int) -> None:
        self._blocks: dict[int, bytes] = {}
        try:
            self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        except OSError:
            self._fd = -1

    def __enter__(self) -> RemoteMemory:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._fd, size, address)
        except (OSError, OverflowError):
            return b""

    def read_into(self, buffer: memoryview, address: int) -> int:
        try:
            return os.preadv(self._fd, [buffer], address)
        except (OSError, OverflowError):
            return 0

    def word(self, address: int, size: int = 8) -> int | None:
        data = self.read(address, size)
        return int.from_bytes(data, "little") if len(data) == size else None

    def stack_word(self, address: int) -> int | None:
        """Read a word through a cache, which is valid only while the process is stopped."""
        start = address - address % _BLOCK
        block = self._blocks.get(start)
        if block is None:
            if len(self._blocks) > _MOST_BLOCKS:
                self._blocks.clear()
            block = self._blocks[start] = self.read(start, _BLOCK)
        data = block[address - start : address - start + 8]
        return int.from_bytes(data, "little") if len(data) == 8 else self.word(address)

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1
