"""The proxy's record of which process is the child kernel, and which standbys could take over from it."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Collection

from ..common.logs import log
from ..common.processes.tree import send_signal
from ..common.protocol import Heirs, Succeeded
from ..common.syscalls import libc

PROMOTION = signal.SIGUSR1  # A forked standby waits for this.
_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans(adopt: bool) -> None:
    """Set whether this process becomes the parent of each of its descendants whose own parent ends."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


class Succession:
    def __init__(self, kernel: int) -> None:
        self.kernel = kernel
        self.is_vacant = False  # The child kernel has ended, and no standby has taken over yet.
        self._known = Heirs(())
        self._saved: dict[int, bytes] = {}

    @property
    def standbys(self) -> list[int]:
        return list(filter(_is_child, self._known.pids))

    @property
    def are_orphans(self) -> bool:
        """Whether the monitor that took the standbys has died."""
        return self._known.monitor is not None and not _is_child(self._known.monitor)

    def note(self, message: object) -> None:
        if isinstance(message, Succeeded):
            self.kernel, self.is_vacant = message.pid, False
        elif isinstance(message, Heirs):
            if message.monitor and not message.pids and self._known.monitor is None:
                return  # The monitor has dropped its own, and the child kernel has forked others since.
            if message.monitor != self._known.monitor and self._known.monitor is not None:
                self.drop_all()  # Another monitor takes standbys only once the earlier one has died.
            self._known = message
            self._saved = {pid: saved for pid, saved in self._saved.items() if pid in message.pids}
            if message.newest:
                self._saved[message.pids[-1]] = message.newest

    def drop_those_of(self, monitors: Collection[int]) -> None:
        if self._known.monitor in monitors:
            self.drop_all()

    def drop_all(self) -> None:
        for pid in self.standbys:
            send_signal(pid, signal.SIGKILL)
        self._known, self._saved = Heirs(()), {}

    def fill_vacancy(self) -> None:
        """Wake a standby that is a plain fork, or whose monitor has died. A living monitor revives its own."""
        standbys = self.standbys
        if standbys and self._known.monitor is None:
            self.kernel, self.is_vacant, self._known = standbys[-1], False, Heirs(tuple(standbys[:-1]))
            log("the proxy wakes the standby %d", self.kernel)
            send_signal(self.kernel, PROMOTION)
        elif standbys and self.are_orphans:
            self._revive(standbys)

    def _revive(self, standbys: list[int]) -> None:
        """Revive the newest standby that works. Each is tried once, since no monitor is left to count the repeats."""
        from ..monitor.tracer.standbys import StandbyStore
        from ..monitor.tracer.threads import Stops

        pid = None
        while standbys and pid is None:
            standby, store = (
                standbys.pop(),
                StandbyStore(os.getpid(), lambda _: None, lambda: time.sleep(0.002)),
            )
            log("the monitor has died, so the proxy revives the standby %d", standby)
            store.adopt(self._saved.pop(standby), Stops())
            pid = store.take_over(culprit=None, may_rewind=False)
            send_signal(standby, signal.SIGKILL)
        self._known = Heirs(tuple(standbys), self._known.monitor)
        if pid:
            self.note(Succeeded(pid))


def _is_child(pid: int) -> bool:
    """Whether the process is a child that has not been reaped. If it has ended, the proxy is about to learn so."""
    try:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
