"""The descriptors that join a kernel and one child."""

import os
import socket

from ...common.channel import Channel
from ...common.logs import suppress


class ChildDescriptors:
    """The kernel's ends, and until `hand_over` the child's: channel, stdout, stderr and answers to Stop."""

    def __init__(self) -> None:
        self._ours: list[int] = []
        self.theirs: list[int] = []
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.theirs.append(theirs.detach())
        try:
            for _ in range(3):
                read, write = os.pipe()
                self._ours.append(read)
                self.theirs.append(write)
        except OSError:
            self.close()
            raise
        *self.outputs, self._answers = self._ours
        os.set_blocking(self._answers, False)

    def take_answer(self) -> bool:
        with suppress(BlockingIOError):
            return bool(os.read(self._answers, 4096))
        return False

    def hand_over(self) -> None:
        """The child has its ends now."""
        while self.theirs:
            os.close(self.theirs.pop())

    def close_ours(self) -> None:
        self.channel.close()
        while self._ours:
            os.close(self._ours.pop())

    def close(self) -> None:
        self.hand_over()
        self.close_ours()
