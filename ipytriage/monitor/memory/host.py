"""Measures the host memory that a process tree adds to the machine's use."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence

from ...common.processes.tree import ProcessTree

_FIRST_AUDIT = 0.2
_AUDIT_GAP = 0.5
_AUDIT_SHARE = 0.002  # Audits take at most this share of the time, since each walks every page table.


class HostMeter:
    """Counts a page once however many processes map it, and not at all if the tree's origin has it too.

    Resident sizes are cheap to read but count shared pages again in every fork. An audit finds how much
    of each is shared, and that amount is subtracted until the next one.
    """

    def __init__(self, tree: ProcessTree) -> None:
        self._tree = tree
        self._table = tree.table
        self._child = tree.root
        self._shared: dict[int, int] = {}
        self._peaks: dict[int, int] = {}
        self._next_audit = time.monotonic() + _FIRST_AUDIT
        self.requested: int | None = None  # The memory that the child had requested at the last reading.

    def read(self, pids: Sequence[int]) -> dict[int, int]:
        """The most that each live process has held since the last reading."""
        sizes, shared, peaks = {}, {}, {}
        for pid in pids:
            if resident := self._table.resident(pid):
                # A new process is a fork, all of whose pages are its parent's, until an audit says otherwise.
                inherited = resident.size if self._table.quick else 0
                shared[pid] = min(self._shared.get(pid, inherited), resident.size)
                peaks[pid] = resident.peak
                if pid == self._child:
                    self.requested = resident.requested
                size = resident.size
                if resident.peak > self._peaks.get(pid, resident.peak):
                    size = max(size, resident.peak - resident.files)
                sizes[pid] = size - shared[pid] + resident.page_tables
        self._peaks = peaks
        for pid in self._shared.keys() - shared.keys():
            self._shared.pop(pid, None)
        for pid, size in shared.items():
            self._shared[pid] = min(self._shared.get(pid, size), size)
        return sizes

    def audit_if_due(self, pids: Sequence[int]) -> None:
        """Start an audit in a thread, since it takes about 10 ms for each GiB."""
        if self._table.quick and time.monotonic() >= self._next_audit:
            self._next_audit = float("inf")
            threading.Thread(target=self.audit, args=(pids,), daemon=True).start()

    def audit(self, pids: Sequence[int]) -> None:
        began = time.thread_time()
        earlier, origin = self._tree.earlier, self._tree.origin
        own_pids = (pid for pid in pids if pid == self._child or pid not in earlier)
        shares = {pid: found for pid in own_pids if (found := self._table.shares(pid))}
        parent = self._table.shares(origin) if origin else None
        # If a worker exited meanwhile, its share of the pages has moved to the others, and the figures do not add up.
        if self._child in shares and all(self._table.resident(pid) for pid in shares):
            total = sum(found.proportional for found in shares.values())
            if parent:
                total -= parent.resident - parent.proportional
            child = shares.pop(self._child)
            own = max(total - sum(found.private for found in shares.values()), child.private)
            shared = {pid: found.resident - found.private for pid, found in shares.items()}
            shared[self._child] = child.resident - own
            if self._child in earlier:  # Pages that it shares with a checkpoint's standby still count.
                shared[self._child] = min(shared[self._child], self._shared.get(self._child, child.resident))
            self._shared.update(shared)
        cost = time.thread_time() - began
        self._next_audit = time.monotonic() + max(_AUDIT_GAP, cost / _AUDIT_SHARE)
