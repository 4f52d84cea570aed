"""The child's connection to the kernel, which all its threads share."""

import itertools
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from ...common.channel import Channel
from ..messages import Job, Reply, Sync


class KernelLink:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._pid = os.getpid()
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._busy = False
        self._queued: deque[object] = deque()
        self._last_stream: str | None = None
        os.register_at_fork(after_in_child=channel.close)

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self._pid

    def announce(self, message: object) -> tuple[Job, tuple[int, ...]]:
        self._channel.send((None, message))
        return self._channel.receive_with_descriptors()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> Any:
        """Send a message, and wait until the kernel has dealt with it. A worker's messages are dropped."""
        if self.in_worker:
            return None
        with self._lock:
            if self._busy:  # A finaliser or a signal handler has interrupted this thread's own exchange.
                self._queued.append(message)
                return None
            self._busy = True
            try:
                reply = self._exchange(message, descriptors)
                while self._queued:
                    self._exchange(self._queued.popleft(), ())
            finally:
                self._busy = False
        if reply.error:
            raise reply.error
        return reply.value

    def turn_to(self, stream: str) -> None:
        """Call this before a write. It waits until what went to the other stream has reached the notebook."""
        if self._last_stream not in (stream, None):
            self.send(Sync())
        self._last_stream = stream

    def _exchange(self, message: object, descriptors: Sequence[int]) -> Reply:
        number = next(self._numbers)
        self._last_stream = None
        self._channel.send((number, message), descriptors)
        try:
            while True:
                reply: Reply = self._channel.receive()
                if reply.number == number:  # An exception may have left an earlier reply unread.
                    return reply
        except EOFError:  # The kernel has gone.
            os._exit(1)
