"""Pickled messages, with descriptors attached, over a Unix socket."""

import os
import pickle
import signal
import socket
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

HEADER = struct.Struct("!QH")  # The pickle's length, and how many descriptors belong to it.
MAX_DESCRIPTORS = 250  # Linux passes at most 253 in one message.
READ_SIZE = 2**16

Received = tuple[Any, tuple[int, ...]]


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)  # The user may have set a default timeout for sockets.
        connection.set_inheritable(False)
        self._socket = connection
        self._bytes = bytearray()
        self._descriptors: deque[int] = deque()
        self.ended = False

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        ours, theirs = socket.socketpair()
        return cls(ours), cls(theirs)

    @classmethod
    def adopt(cls, descriptor: int) -> "Channel":
        return cls(socket.socket(fileno=descriptor))

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """Send one message. If the other side has gone, `ended` says so."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        parts = [HEADER.pack(len(body), len(descriptors)), body]
        # A handler that raised between two halves of a message would garble all that follow.
        handled = (signal.SIGINT, signal.SIGALRM, signal.SIGCHLD, signal.SIGURG)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)
        try:
            if descriptors:
                sent = socket.send_fds(self._socket, parts, descriptors)
            else:
                sent = self._socket.sendmsg(parts)
            if sent < HEADER.size + len(body):
                self._socket.sendall(memoryview(b"".join(parts))[sent:])
        except ConnectionError:
            self.ended = True
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def receive(self) -> Received:
        """Wait for the next message. EOFError means that the other side has gone."""
        while (received := self._take()) is None:
            if not self._read():
                raise EOFError
        return received

    def poll(self) -> Received | None:
        """The next message, if all of it has come."""
        self._socket.setblocking(False)
        try:
            return self.receive()
        except (BlockingIOError, EOFError):
            return None
        finally:
            self._socket.setblocking(True)

    def close(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _read(self) -> bool:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, READ_SIZE, MAX_DESCRIPTORS)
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
