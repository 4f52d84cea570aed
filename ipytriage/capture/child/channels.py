"""How the child speaks to whoever watches it: a file for faulthandler, and a pipe of JSON lines."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

from .allocator import AllocatorReading

if sys.platform == "linux":
    DUMP_SIGNAL: int | None = signal.SIGRTMIN + 11
    INQUIRY_SIGNAL = signal.SIGRTMIN + 12
else:
    DUMP_SIGNAL = getattr(signal, "SIGINFO", None)
    INQUIRY_SIGNAL = 0

_LONGEST_DUMP = 4 * 2**20


@dataclass(frozen=True)
class Ticket:
    """What a child needs to arm itself, besides the descriptors."""

    monitor: int | None = None  # The pid that may trace it.
    dump_path: str | None = None  # On Windows, where descriptors are not handed on.


class Channels:
    """The watcher's ends."""

    def __init__(self, dump: int, pipe: int | None) -> None:
        self.dump = dump
        self.pipe = pipe
        self._unfinished = b""
        self._readings: list[AllocatorReading] = []
        self._answers: dict[int, Any] = {}
        self.stop_answered = False  # The child has run a signal handler since it was told of Stop.

    def read_dump(self, start: int = 0) -> str:
        if sys.platform == "win32":
            os.lseek(self.dump, start, os.SEEK_SET)
            return os.read(self.dump, _LONGEST_DUMP).decode(errors="replace")
        size = os.fstat(self.dump).st_size
        start = max(start, size - _LONGEST_DUMP)
        return os.pread(self.dump, size - start, start).decode(errors="replace")

    def allocator_readings(self) -> list[AllocatorReading]:
        self.drain()
        readings, self._readings = self._readings, []
        return readings

    def take_answer(self, pid: int) -> Any:
        self.drain()
        return self._answers.pop(pid, None)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.pipe is not None and (data := os.read(self.pipe, 65536)):
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                for line in lines:
                    # A process can die in the middle of a line.
                    with contextlib.suppress(ValueError, TypeError):
                        self._accept(*json.loads(line))

    def close(self) -> None:
        os.close(self.dump)
        if self.pipe is not None:
            os.close(self.pipe)

    def _accept(self, kind: str, pid: int, body: Any) -> None:
        if kind == "allocator":
            self._readings.append(AllocatorReading(**body))
        elif kind == "stop":
            self.stop_answered = True
        else:
            self._answers[pid] = body


class Sender:
    """The child's end of the pipe."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._inode = os.fstat(fd).st_ino

    def send(self, kind: str, body: Any) -> None:
        data = f"\n{json.dumps([kind, os.getpid(), body])}\n".encode()
        # The user's code may have closed the descriptor, and its number may now be one of their files.
        with contextlib.suppress(OSError):
            while data and os.fstat(self._fd).st_ino == self._inode:
                data = data[os.write(self._fd, data) :]


def open_channels() -> tuple[Channels, tuple[int, ...], str | None]:
    """The watcher's ends, the descriptors for the child, and on Windows the dump's path instead."""
    if sys.platform == "win32":
        dump, path = tempfile.mkstemp(prefix="ipytriage-")
        return Channels(dump, None), (), path
    if hasattr(os, "memfd_create"):
        dump = os.memfd_create("ipytriage-dump")
    else:
        with tempfile.TemporaryFile() as file:
            dump = os.dup(file.fileno())
    reader, writer = os.pipe()
    os.set_blocking(reader, False)
    return Channels(dump, reader), (os.dup(dump), writer), None
