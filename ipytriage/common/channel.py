"""Pickled messages, with descriptors attached, over a stream socket between two of ipytriage's processes."""

import os
import pickle
import selectors
import signal
import socket
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

HEADER = struct.Struct("!QH")  # It holds the pickle's length and the number of attached descriptors.
MAX_DESCRIPTORS = 250  # Linux passes at most 253 in one message.
READ_SIZE = 2**16

Received = tuple[Any, tuple[int, ...]]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # The user may have set a default timeout for sockets.
        connection.set_inheritable(False)
        self.socket = connection
        self._bytes = bytearray()
        self._descriptors: deque[int] = deque()
        self._sending = threading.RLock()
        self.ended = False

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ours, theirs = socket.socketpair()
        return cls(ours), cls(theirs)

    @classmethod
    def adopt(cls, descriptor: int) -> "Channel":
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send one message. If the other side has gone, `ended` says so."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        data = HEADER.pack(len(body), len(descriptors)) + body
        try:
            with self._sending, _signals_blocked():
                sent = socket.send_fds(self.socket, [data], descriptors) if descriptors else 0
                if sent < len(data):
                    self.socket.sendall(memoryview(data)[sent:])
        except ConnectionError:
            self.ended = True

    def receive(self, timeout: float | None = None) -> Any:
        """Wait for the next message. Raises EOFError if the other side has gone, and TimeoutError if it is silent."""
        return self.receive_with_descriptors(timeout)[0]

    def receive_with_descriptors(self, timeout: float | None = None) -> Received:
        while (received := self._take()) is None:
            if timeout is not None and not self._is_readable(timeout):
                raise TimeoutError
            if not self._read():
                raise EOFError
        return received

    def poll(self) -> Received | None:
        """Return the next message and its descriptors, or None if it has not arrived whole."""
        try:
            return self.receive_with_descriptors(timeout=0)
        except (TimeoutError, EOFError):
            return None

    def close(self) -> None:
        self.socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _is_readable(self, timeout: float) -> bool:
        # select() cannot take the descriptors above 1023 that a busy kernel has.
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(timeout))

    def _read(self) -> bool:
        try:
            if sys.platform == "win32":
                data, descriptors = self.socket.recv(READ_SIZE), []
            else:
                data, descriptors, _, _ = socket.recv_fds(self.socket, READ_SIZE, MAX_DESCRIPTORS)
        except ConnectionError:
            data, descriptors = b"", []
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        self._descriptors.extend(descriptors)
        self._bytes += data
        self.ended |= not data
        return bool(data)

    def _take(self) -> Received | None:
        if len(self._bytes) < HEADER.size:
            return None
        size, count = HEADER.unpack_from(self._bytes)
        end = HEADER.size + size
        if len(self._bytes) < end:
            return None
        whole, self._bytes = self._bytes, self._bytes[end:]
        if len(self._descriptors) < count:
            raise OSError("too many open files to take a message; raise the limit with `ulimit -n`")
        descriptors = tuple(self._descriptors.popleft() for _ in range(count))
        return pickle.loads(memoryview(whole)[HEADER.size : end]), descriptors


@contextmanager
def _signals_blocked() -> Iterator[None]:
    """Block signals, because a handler that raised in the middle of a message would garble all later ones."""
    if sys.platform == "win32":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(
            signal.SIG_BLOCK, (signal.SIGINT, signal.SIGALRM, signal.SIGCHLD, signal.SIGURG)
        )
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
