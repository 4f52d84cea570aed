"""The proxy's knowledge of who the child kernel is, and who would follow it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection

from ..common.processes.tree import send_signal
from ..common.protocol import Heirs, Succeeded
from ..common.syscalls import libc

PROMOTION = signal.SIGUSR1  # A forked standby waits for this.
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans(adopt: bool) -> None:
    """Whether this process becomes the parent of each of its descendants whose own parent ends."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


class Succession:
    def __init__(self, kernel: int) -> None:
        self.kernel = kernel
        self.is_vacant = False  # The child kernel has ended, and no standby has taken over yet.
        self._heirs = Heirs(())
        self._saved: dict[int, bytes] = {}

    @property
    def heirs(self) -> list[int]:
        return list(filter(_is_child, self._heirs.pids))

    @property
    def are_orphans(self) -> bool:
        """Whether the monitor that took them has died."""
        return self._heirs.monitor is not None and not _is_child(self._heirs.monitor)

    def note(self, message: object) -> None:
        if isinstance(message, Succeeded):
            self.kernel, self.is_vacant = message.pid, False
        elif isinstance(message, Heirs):
            if message.monitor and not message.pids and self._heirs.monitor is None:
                return  # The monitor has dropped its own, and the child kernel has forked others since.
            if message.monitor != self._heirs.monitor and self._heirs.monitor is not None:
                self.drop_all()  # Another takes standbys only once that monitor has died.
            self._heirs = message
            self._saved = {pid: saved for pid, saved in self._saved.items() if pid in message.pids}
            if message.newest:
                self._saved[message.pids[-1]] = message.newest

    def drop_those_of(self, monitors: Collection[int]) -> None:
        if self._heirs.monitor in monitors:
            self.drop_all()

    def drop_all(self) -> None:
        for pid in self.heirs:
            send_signal(pid, signal.SIGKILL)
        self._heirs, self._saved = Heirs(()), {}

    def fill_vacancy(self) -> None:
        """A living monitor revives its standbys by itself. The rest are the proxy's to wake."""
        heirs = self.heirs
        if heirs and self._heirs.monitor is None:
            self.kernel, self.is_vacant, self._heirs = heirs[-1], False, Heirs(tuple(heirs[:-1]))
            send_signal(self.kernel, PROMOTION)
        elif heirs and self.are_orphans:
            self._revive(heirs)

    def _revive(self, heirs: list[int]) -> None:
        """Each is used once, since nobody is left to count the repeats."""
        from ..monitor.tracer.standbys import StandbyStore
        from ..monitor.tracer.threads import Stops

        pid = None
        while heirs and pid is None:
            heir, standbys = heirs.pop(), StandbyStore(os.getpid(), lambda _: None, lambda: time.sleep(0.002))
            standbys.adopt(self._saved.pop(heir), Stops())
            pid = standbys.take_over(culprit=None, may_rewind=False)
            send_signal(heir, signal.SIGKILL)
        self._heirs = Heirs(tuple(heirs), self._heirs.monitor)
        if pid:
            self.note(Succeeded(pid))


def _is_child(pid: int) -> bool:
    """Whether it has not been collected yet. If it has ended, the proxy is about to be told so."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
