"""Decides which of a dead child kernel's processes end with it. The proxy adopts them all as its descendants."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Collection

from ..common.logs import log
from ..common.processes.procfs import ProcTable
from ..common.processes.tree import is_janitor, send_signal
from .fence import Others

_PATIENCE = 5.0
_TABLE = ProcTable()


def existing() -> frozenset[int]:
    return frozenset(_TABLE.pids())


def children_of(parent: int) -> list[int]:
    entries = ((pid, _TABLE.entry(pid)) for pid in _TABLE.pids())
    return [pid for pid, entry in entries if entry and entry.parent == parent and not entry.zombie]


def clear_up(
    proxy: int,
    helpers: Collection[int],
    earlier: Collection[int],
    workers: Collection[int],
    pause: Callable[[], object],
) -> Others:
    """End the processes that are not `earlier` than the snapshot, and the `workers` of pools.

    This waits until they have gone, since they hold locks and ports until then. It calls `pause` between checks.
    """
    holders, deadline = None, time.monotonic() + _PATIENCE
    while True:
        ending, spared = _partition(proxy, helpers, earlier, workers)
        if holders is None:
            holders = Others.find([pid for pid in (*ending, *spared) if pid in earlier], ()).held
        if not ending or time.monotonic() > deadline:
            if ending:
                log("processes %s have not ended, and the takeover goes on without waiting", ending)
            return Others(holders, Others.find((), spared).mapped)
        for pid in ending:
            send_signal(pid, signal.SIGKILL)
        pause()


def descendants(root: int) -> list[int]:
    return _partition(root, (), _TABLE.pids(), ())[1]


def _partition(
    proxy: int, helpers: Collection[int], earlier: Collection[int], workers: Collection[int]
) -> tuple[list[int], list[int]]:
    """Divide the proxy's descendants into those that must end and those that are spared."""
    children: dict[int, list[int]] = {}
    for pid in _TABLE.pids():
        if (entry := _TABLE.entry(pid)) and not entry.zombie and pid not in helpers:
            children.setdefault(entry.parent, []).append(pid)
    ending: list[int] = []
    spared: list[int] = []
    queue = [(pid, pid not in earlier) for pid in children.get(proxy, ())]
    for pid, ends in queue:  # A process ends if its parent does.
        ends = ends or pid in workers
        if not is_janitor(_TABLE.command(pid)):
            (ending if ends else spared).append(pid)
        queue += [(child, ends) for child in children.get(pid, ())]
    return ending, spared
