"""Tells a cell that is stuck from one that is slow."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Hashable, Iterable

from ..common.processes.procfs import thread_times
from ..common.processes.tree import ProcessTree

_WINDOW = 0.4
_WORKING_SHARE = 0.05  # This is a share of one core. A thread that polls, or waits for the GIL, uses less.
_TRANSFER = 16 * 1024  # More bytes than this in a window count as progress. Heartbeats are smaller.


class StallClock:
    """Times a stall. Output, CPU or GPU work, I/O, and a stack not yet seen in this stall all count as progress."""

    def __init__(self, tree: ProcessTree, pollers: Callable[[int], Collection[int]]) -> None:
        """`pollers` gives the threads of a process whose use of the CPU does not count as work."""
        self._tree, self._pollers = tree, pollers
        # The threads' times, for the processes that had pollers at the last check.
        self._thread_cpu: dict[int, dict[int, float]] = {}
        self._moved_at = self._checked_at = time.monotonic()
        self._cpu: dict[int, float] = {}
        self._transferred: dict[int, int] = {}
        self._stacks: set[Hashable] = set()

    @property
    def seconds(self) -> float:
        """For how long there is known to have been no progress."""
        return max(self._checked_at - self._moved_at, 0.0)

    def reset(self) -> None:
        self._moved_at = time.monotonic()

    def check(self, gpu_busy: bool, stacks: Iterable[Hashable]) -> None:
        """`stacks` is read only when nothing cheaper has shown progress."""
        now = time.monotonic()
        elapsed = now - self._checked_at
        if elapsed < _WINDOW:
            return
        self._checked_at = now
        cpu = {pid: entry.cpu for pid, entry in self._tree.members.items()}
        transferred = {pid: self._tree.table.transferred(pid) for pid in cpu}
        least, earlier, self._thread_cpu = elapsed * _WORKING_SHARE, self._thread_cpu, {}
        busy = (pid for pid, used in cpu.items() if used - self._cpu.get(pid, 0) > least)
        worked = any(self._has_worked(pid, earlier.get(pid), least) for pid in busy)
        moved_data = any(
            count - self._transferred.get(pid, 0) > _TRANSFER for pid, count in transferred.items()
        )
        self._cpu, self._transferred = cpu, transferred
        if worked or moved_data or gpu_busy:
            self._stacks.clear()
            self.reset()
        elif new := set(stacks) - self._stacks:
            if self._stacks:
                self.reset()
            self._stacks |= new

    def _has_worked(self, pid: int, earlier: dict[int, float] | None, least: float) -> bool:
        if not (pollers := self._pollers(pid)):
            return True
        self._thread_cpu[pid] = now = thread_times(pid)
        if earlier is None or earlier.keys() - now.keys():  # A thread that has ended may have done work.
            return True
        return sum(used - earlier.get(tid, 0) for tid, used in now.items() if tid not in pollers) > least
