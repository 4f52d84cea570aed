"""Keeps the standbys, which are the one from before the cell and the one from an isolated cell's last checkpoint."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from ...common.logs import log, suppress
from ...common.processes.procfs import ProcTable
from ...common.processes.tree import send_signal
from ...common.protocol import Heirs, Revival, SnapshotRequest, Succeeded
from ...common.user_code import is_user_file
from ...fencing import fence, processes, shared_memory
from ...fencing.descriptors import Table, read_table
from ..native.memory import RemoteMemory
from ..stacks.python_reader import Interpreter
from .inject import Tracee
from .snapshot import CLONE_FILES, CLONE_PARENT, Freezer, SavedThread, Snapshot
from .threads import Stops

_MOST_REPEATS = 3


@dataclass(eq=False)
class Standby:
    pid: int
    earlier: frozenset[int]  # The processes that existed when it was taken.
    # A standby that the child kernel has forked for itself has none of the following.
    process: Tracee | None = None
    snapshot: Snapshot | None = None
    record: fence.FenceRecord | None = None
    revivals: int = 0


class StandbyStore:
    def __init__(
        self, proxy: int, send_to_proxy: Callable[[object], object], pause: Callable[[], None]
    ) -> None:
        """`pause` waits a moment, and lets the processes that have been killed end."""
        self.all: list[Standby] = []
        self._proxy, self._send_to_proxy, self._pause = proxy, send_to_proxy, pause

    def take(self, freezer: Freezer, request: SnapshotRequest, first: bool) -> None:
        """Take a standby. The older one is dropped only once the new one is complete."""
        most_saved = shared_memory.MOST_SAVED if request.most_saved is None else request.most_saved
        with freezer.frozen(request) as (snapshot, tracees):
            main, earlier, table = tracees[request.pid], processes.existing(), Table()
            flags = CLONE_FILES | CLONE_PARENT
            copy = snapshot.clone(main, flags, lambda: table.update(read_table(request.pid)))
            with _killed_on_error(copy):
                record = fence.FenceRecord.take(main, request.kept, table, most_saved=most_saved)
        copy.park()
        self.add(Standby(copy.pid, earlier, copy, snapshot, record, request.repeats), first)

    def add(self, standby: Standby, first: bool) -> None:
        log(
            "process %s is a standby, %s", standby.pid, "with threads" if standby.snapshot else "a plain fork"
        )
        saved = None
        if standby.record:
            saved = pickle.dumps(replace(standby, process=None, record=replace(standby.record, contents={})))
        self.keep([standby] if first else [*self.all[:1], standby], saved)

    def adopt(self, saved: bytes, stops: Stops) -> None:
        """Take charge of a standby whose monitor has died. The proxy calls this."""
        standby: Standby = pickle.loads(saved)
        assert standby.snapshot
        with suppress(OSError):
            self.all.append(replace(standby, process=standby.snapshot.seize(standby.pid, stops)))

    def keep(self, kept: list[Standby], newest: bytes | None = None) -> None:
        dropped, self.all = [standby for standby in self.all if standby not in kept], kept
        if any(standby.process for standby in (*dropped, *kept)):
            self._send_to_proxy(Heirs(tuple(standby.pid for standby in kept), os.getpid(), newest))
        for standby in dropped:
            if standby.process:  # The child kernel ends those that it has forked.
                with suppress(OSError):  # Freeing the standby's memory must not take the cell's core from it.
                    os.sched_setscheduler(standby.pid, os.SCHED_BATCH, os.sched_param(0))
                send_signal(standby.pid, signal.SIGKILL)

    def give_up(self) -> None:
        for standby in self.all:
            send_signal(standby.pid, signal.SIGKILL)
        self.keep([])

    def forget(self, pid: int) -> None:
        """Remove a standby whose process has ended."""
        self.all = [standby for standby in self.all if standby.pid != pid]

    def private_size(self) -> int:
        """The memory that only the standbys hold, which is the old contents of what the cell wrote or freed."""
        return sum(shares.private for standby in self.all if (shares := ProcTable().shares(standby.pid)))

    def take_over(self, culprit: int | None, may_rewind: bool) -> int | None:
        """Revive a copy of the newest standby, which stays in case that copy dies too. Returns its pid."""
        while self.all and self.all[-1].process:
            standby = self.all[-1]
            with suppress(OSError):
                if standby.revivals <= _MOST_REPEATS:
                    return self._revive(standby, culprit, may_rewind)
            if standby.revivals > _MOST_REPEATS or not ProcTable().resident(standby.pid):
                self.keep(self.all[:-1])
        return self.all.pop().pid if self.all else None  # The proxy itself wakes a forked standby.

    def _revive(self, standby: Standby, culprit: int | None, may_rewind: bool) -> int:
        process, snapshot, record = standby.process, standby.snapshot, standby.record
        assert process
        assert snapshot
        assert record
        request, repeats = snapshot.request, standby.revivals
        standby.revivals += 1
        process.unpark()
        # A death during a takeover is not traced, so after two such deaths every thread is a suspect.
        unproven = {t.tid for t in snapshot.threads} - request.own_threads if repeats > 1 else set()
        suspects = [t for t in snapshot.threads[1:] if t.tid in {culprit, *unproven} - {request.tid}]
        crashed = _had_own_work(suspects, standby.pid, snapshot, record)
        left_out = request.left_out | {thread.tid for thread in crashed}
        helpers = {os.getpid(), *(one.pid for one in self.all)}
        others = processes.clear_up(self._proxy, helpers, standby.earlier, request.workers, self._pause)
        awaited = snapshot.awaited(process, left_out)
        losses = fence.after_death(process, record, others, awaited, request.rewind and may_rewind)
        copy = snapshot.clone(process, CLONE_FILES | CLONE_PARENT)
        process.park()
        with _killed_on_error(copy):
            self._send_to_proxy(Succeeded(copy.pid))
            idents = frozenset(thread.ident for thread in crashed)
            snapshot.revive(copy, Revival(losses, crashed=idents, repeats=repeats), left_out)
        log("revived standby %s as %s, without threads %s", standby.pid, copy.pid, sorted(left_out))
        return copy.pid


def _had_own_work(
    threads: Collection[SavedThread], pid: int, snapshot: Snapshot, record: fence.FenceRecord
) -> list[SavedThread]:
    """Select the threads that were busy at the snapshot. An idle pool thread only ran the dead cell's work."""
    if not threads:
        return []
    with RemoteMemory(pid) as memory:
        interpreter = Interpreter.of(record.maps, memory)
        users = {
            state.ident
            for state in (interpreter.threads() if interpreter else ())
            if interpreter and any(is_user_file(frame.code.file) for frame in interpreter.frames(state))
        }

    def is_busy(thread: SavedThread) -> bool:
        mapping = record.maps.at(thread.registers.rip)
        spins = mapping is not None and "omp" in os.path.basename(mapping.path)
        return thread.registers.orig_rax < 0 and not spins

    return [t for t in threads if t.ident in users or t.sleeps or snapshot.is_timer(t) or is_busy(t)]


def make_throwaway_copy(freezer: Freezer, request: SnapshotRequest) -> int:
    """Copy the child kernel, with all its threads, into a child process that has its own descriptor table."""
    others = fence.Others.find(processes.descendants(request.pid), ())
    with freezer.frozen(request, idle=request.left_out.__contains__) as (snapshot, tracees):
        copy = snapshot.clone(tracees[request.pid], 0)
        with _killed_on_error(copy):
            table, awaited = read_table(request.pid), snapshot.awaited(copy, request.left_out)
            losses = fence.for_copy(copy, table, request.kept, others, awaited)
    with _killed_on_error(copy):
        snapshot.revive(copy, Revival(losses), request.left_out)
    return copy.pid


def hand_over(freezer: Freezer, request: SnapshotRequest) -> int:
    """Move every thread but those `left_out` to a new child process, and end them in the process that asked."""
    with freezer.frozen(request, idle=lambda _: True) as (snapshot, tracees):
        copy = snapshot.clone(tracees[request.pid], 0)
        with _killed_on_error(copy):
            snapshot.revive(copy, Revival(), request.left_out)
        moved = [thread for thread in snapshot.threads[1:] if thread.tid not in request.left_out]
        snapshot.raise_in(tracees[request.pid], list(filter(snapshot.waits_for_gil, moved)))
        for thread in moved:
            if not snapshot.waits_for_gil(thread):
                tracees[thread.tid].exit()
    return copy.pid


@contextlib.contextmanager
def _killed_on_error(copy: Tracee) -> Iterator[None]:
    try:
        yield
    except OSError:
        send_signal(copy.pid, signal.SIGKILL)
        raise
