"""Reads stacks without ptrace, by sending each process the signal on which faulthandler prints them."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable, Iterator

from ..common.faulthandler_dump import parse_dump
from ..common.processes.tree import ProcessTree, send_signal
from ..report import Frame, Notice, Thread
from .agent.channels import DUMP_SIGNAL, Channels, Query
from .findings import Death, Observation

_DUMP_DEADLINE = 1.0
_DUMP_POLL = 0.02


class Observer:
    """A session's source of stacks. Its subclasses in the monitor read the processes' memory instead."""

    def __init__(self, tree: ProcessTree, channels: Channels, untraced: str | None) -> None:
        self.tree = tree
        self.channels = channels
        self.untraced = untraced  # Why the tree is not traced, and what to do about that.
        self.deaths: list[Death] = []
        self.notices: list[Notice] = []
        self.killing = False  # This is set once ipytriage itself is killing the processes.
        # This starts as True, since a cell can be running before the message that it has started arrives.
        self.reads_lines = True
        self.exit_expected = False

    def user_line(self) -> Frame | None:
        """Find the line that the user's code is on, without stopping it."""
        return None

    def positions(self) -> Iterator[Hashable]:
        """Yield a value for each thread that changes when the thread's stack does."""
        return iter(())

    def pollers(self, pid: int) -> set[int]:
        """The threads of a process that only look for work, however much processor time they use."""
        return set()

    def look(self, question: Query | None = None) -> Observation:
        """Read every thread of the tree. With a `question`, its processes are also queried where that is safe."""
        return Observation(tuple(thread for pid in self.tree.pids for thread in self.threads_of(pid)))

    def threads_of(self, pid: int) -> list[Thread]:
        catches = DUMP_SIGNAL and self.tree.table.catches(pid, DUMP_SIGNAL)
        if not DUMP_SIGNAL or not (catches or (catches is None and pid == self.tree.root)):
            return []
        start = size = os.fstat(self.channels.dump).st_size
        deadline = time.monotonic() + _DUMP_DEADLINE
        if not send_signal(pid, DUMP_SIGNAL):
            return []
        while time.monotonic() < deadline:
            time.sleep(_DUMP_POLL)
            before, size = size, os.fstat(self.channels.dump).st_size
            if start < size == before:
                break
        return parse_dump(self.channels.read_dump(start), pid, crashed=False)
