"""Pickled messages over a socket, between processes of ours."""

from __future__ import annotations

import os
import pickle
import selectors
import socket
import struct
import sys
import threading
from typing import Any

# What the descriptors that come on the monitor's control socket are for: one child, or a child kernel's cells.
WATCH, SERVE = b"w", b"k"
_LENGTH = struct.Struct("I")
_PACKAGE = __name__.partition(".")[0]
_SEARCH_PATH = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_command(module: str, handle: int | None, *options: str) -> list[str]:
    """Calls `main(handle)` of one of the modules of this copy of the package, with a clean path."""
    code = (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"sys.path.insert(0, {_SEARCH_PATH!r}); import {_PACKAGE}; del sys.path[0]; "
        f"from {_PACKAGE}.{module} import main; main({handle})"
    )
    return [sys.executable, *options, "-c", code]


class Link:
    """`receive` raises EOFError once the other side has gone, and TimeoutError if it is silent."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._buffer = bytearray()
        self._sending = threading.RLock()
        connection.setblocking(True)  # Whatever socket.setdefaulttimeout() says.

    @classmethod
    def inherited(cls, handle: int) -> Link:
        connection = socket.socket(fileno=handle)
        connection.set_inheritable(False)
        return cls(connection)

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending:
            self.socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, timeout: float | None = None) -> Any:
        while (end := self._message_end()) is None:
            if timeout is not None and not self._readable(timeout):
                raise TimeoutError
            try:
                data = self.socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._buffer += data
        data = bytes(self._buffer[_LENGTH.size : end])
        del self._buffer[:end]
        return pickle.loads(data)

    def close(self) -> None:
        self.socket.close()

    def _message_end(self) -> int | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        end: int = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
        return end if end <= len(self._buffer) else None

    def _readable(self, timeout: float) -> bool:
        # select() cannot take the descriptors above 1023 that a busy kernel has.
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(timeout))
