"""The channels from a child to its watcher: a file for faulthandler's dumps, and a socket of JSON lines."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import struct
import sys
import tempfile
from dataclasses import astuple, dataclass
from typing import Any

from ...common.logs import suppress
from .allocator import AllocatorReading

if sys.platform == "linux":
    DUMP_SIGNAL: int | None = signal.SIGRTMIN + 11
    QUERY_SIGNAL = signal.SIGRTMIN + 12
    # SIGWINCH is ignored by default, so it is harmless if the monitor has died.
    ANSWERED_SIGNAL = signal.SIGWINCH
else:
    DUMP_SIGNAL = getattr(signal, "SIGINFO", None)
    QUERY_SIGNAL = ANSWERED_SIGNAL = 0

_LONGEST_DUMP = 4 * 2**20
_QUESTION = struct.Struct("=iQQ7?")


@dataclass(frozen=True)
class Ticket:
    """The settings that a child passes to `arm`, along with the descriptors."""

    monitor: int | None = None  # The pid that may trace it.
    dump_path: str | None = None  # Windows does not pass descriptors on, so the child opens this file.
    protects_kernel: bool = True  # If memory runs out, this child should be killed first.


@dataclass(frozen=True)
class Query:
    """The monitor's request, which it sends just before the signal that runs the query handler."""

    ident: int | None = None  # The thread that crashed or is busy, as `threading.get_ident` gives it.
    address: int | None = None  # The address of the fault.
    is_final: bool = False  # The process is about to die, and its other threads will not run again.
    flaws: bool = False  # The process should check the values that the thread's call uses.
    holders: bool = False  # Memory has run out, so the process should find the variables that hold it.
    wants_copy: bool = False
    is_first: bool = True  # No other process has left a copy for this failure, so older copies are dropped.
    save_devices: bool = False  # The process should copy its GPU's memory to the host at its next bytecode.

    def pack(self, pid: int) -> bytes:
        """The format is binary because parsing JSON calls malloc, which the crash may have left locked."""
        ident, address, *flags = astuple(self)
        return _QUESTION.pack(pid, ident or 0, address or 0, address is not None, *flags)

    @classmethod
    def unpack(cls, data: bytes, pid: int) -> Query:
        """Data that is not a query for the process `pid` gives the default query, which asks only for the threads."""
        if len(data) != _QUESTION.size:
            return cls()
        asked, ident, address, has_address, *flags = _QUESTION.unpack(data)
        return cls(ident or None, address if has_address else None, *flags) if asked == pid else cls()


class Channels:
    """The watcher's ends of the file and the socket."""

    def __init__(self, dump: int, pipe: int | None) -> None:
        self.dump = dump
        self.pipe = pipe
        self._unfinished = b""
        self._readings: list[AllocatorReading] = []
        self._answers: dict[int, dict[str, Any]] = {}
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

    def ask(self, pid: int, question: Query) -> None:
        self._answers.pop(pid, None)
        with suppress(OSError):
            os.write(self.pipe or -1, question.pack(pid))

    def answer_so_far(self, pid: int) -> dict[str, Any]:
        """An answer comes in parts, so that a crash in the middle of it costs only the rest."""
        self.drain()
        return self._answers.get(pid, {})

    def drain(self) -> None:
        while data := self._read():
            *lines, self._unfinished = (self._unfinished + data).split(b"\n")
            for line in filter(None, lines):
                # A process can die in the middle of a line.
                with suppress(ValueError, TypeError):
                    self._accept(*json.loads(line))

    def _read(self) -> bytes:
        try:
            return b"" if self.pipe is None else os.read(self.pipe, 65536)
        except (BlockingIOError, ConnectionError):  # Nothing has come, which is too usual for the log.
            return b""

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
            self._answers.setdefault(pid, {}).update(body)


class Sender:
    """The child's end of the socket."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._inode = os.fstat(fd).st_ino
        self._unanswered = b""

    def send(self, kind: str, body: Any) -> None:
        data = f"\n{json.dumps([kind, os.getpid(), body])}\n".encode()
        # The user's code may have closed the descriptor, and its number may now be one of their files.
        with suppress(OSError):
            while data and os.fstat(self._fd).st_ino == self._inode:
                data = data[os.write(self._fd, data) :]

    def question(self, peek: bool = False) -> Query:
        """Return the latest query. The monitor has given up on any earlier one that is still unread."""
        last = self._unanswered
        with suppress(OSError):
            poller = select.poll()
            poller.register(self._fd, select.POLLIN)
            while os.fstat(self._fd).st_ino == self._inode and poller.poll(0):
                if not (data := os.read(self._fd, _QUESTION.size)):
                    break
                last = data
        self._unanswered = last if peek else b""
        return Query.unpack(last, os.getpid())


def open_channels() -> tuple[Channels, tuple[int, ...], str | None]:
    """Returns the watcher's ends, the child's descriptors, and the dump's path, which Windows uses instead."""
    if sys.platform == "win32":
        dump, path = tempfile.mkstemp(prefix="ipytriage-")
        return Channels(dump, None), (), path
    if hasattr(os, "memfd_create"):
        dump = os.memfd_create("ipytriage-dump")
    else:
        with tempfile.TemporaryFile() as file:
            dump = os.dup(file.fileno())
    reader, writer = (end.detach() for end in socket.socketpair())
    os.set_blocking(reader, False)
    os.set_blocking(writer, True)  # The user may have set a default timeout for sockets.
    return Channels(dump, reader), (os.dup(dump), writer), None
