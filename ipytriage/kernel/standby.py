"""Takes standbys, and makes throwaway copies.

`Standbys.take` returns twice, as `fork` does: with None now, and with a Recovery in the standby if that takes over.
"""

from __future__ import annotations

import functools
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

from .. import blackbox
from ..common.debugger import stop_tracing
from ..common.logs import log, log_exception, set_role, suppress
from ..common.protocol import DropOrphans, Heirs, Revival
from ..common.syscalls import OwnSyscalls
from ..compat import cpython, dataloader, pools
from ..fencing import descriptors, devices, fence, processes, shared_memory
from ..fresh.launch import openmp
from ..fresh.launch.process import Child, end_with_parent, fork_child, run_as_child
from ..report import Notice
from . import gpu
from .child import ChildKernel, kernel_threads
from .recovery import BeforeSnapshot, Recovery
from .succession import PROMOTION

_READY_SECONDS = 10


class Standbys:
    """Holds two standbys at most: the first, from before a cell, and the one from its last checkpoint."""

    def __init__(
        self,
        shell: Any,
        kernel: ChildKernel,
        spares: Callable[[], Collection[int]],
        most_saved: int | None = None,
    ) -> None:
        """`most_saved` bounds the shared memory that is rolled back, in bytes."""
        self._shell, self._kernel, self._line, self._spares = shell, kernel, kernel.line, spares
        self._most_saved = most_saved
        copier = self._line.copier
        copier.shell, copier.keeper = shell, kernel.proxy
        copier.save_gpu = functools.partial(gpu.save_at_death, shell.user_ns)
        # This becomes a list once it is known that the monitor cannot take them.
        self._forked: list[int] | None = None
        self._monitors: set[int] = set()  # The monitors that have taken any of the standbys.

    @property
    def are_forked(self) -> bool:
        return self._forked is not None

    def take(self, first: bool, rewind: bool, repeats: int = 0) -> Recovery | None:
        """Take a standby, or raise OSError. With `rewind`, a takeover takes back what was written to logs."""
        dataloader.watch()
        self._monitors.update(filter(None, [self._line.linked_to]))
        for stream in (sys.__stdout__, sys.__stderr__):  # A standby would write buffered text again.
            with suppress(AttributeError, OSError, ValueError):
                type(stream).flush(stream)  # type: ignore[arg-type,union-attr]
        before = BeforeSnapshot()
        kept = frozenset({*self._kernel.descriptors, *blackbox.descriptors(), *pools.tracker_descriptors()})
        workers = before.pools.workers | set(self._spares())
        revival = None
        if gpu.is_started():
            first = True  # Keep one standby, since each holds a copy of the GPU's memory.
            if self._forked is None:
                self._line.ask("drop_standbys")
                self._forked = []
        if self._forked is None:
            facts = {"kept": kept, "left_out": before.pools.threads, "workers": workers, "rewind": rewind}
            facts |= {"most_saved": self._most_saved, "repeats": repeats, "own_threads": kernel_threads()}
            try:
                revival = self._line.ask_for_copy("snapshot", facts, first)
            except OSError as error:
                log("the monitor cannot take a standby: %s", error)
                if not first:
                    raise
                self._line.ask("drop_standbys")
                self._forked = []
        if self._forked is not None:
            revival = self._fork(first, kept, workers, rewind)
        if revival is None:
            log("a standby has been taken%s", "" if self._forked is None else " by a plain fork")
            return None
        recovery = Recovery(self._shell, before, revival, is_copy=False)
        self._kernel.take_over()
        return recovery

    def keep_only_first(self) -> None:
        self._line.ask("fall_back")
        self._keep_forked((self._forked or [])[:1])

    def drop(self) -> None:
        if silent := self._monitors - {self._line.ask("release")}:
            self._kernel.tell(DropOrphans(frozenset(silent)))
        self._keep_forked([])

    def _keep_forked(self, kept: list[int]) -> None:
        if self._forked is None:
            return
        dropped, self._forked = set(self._forked) - set(kept), kept
        self._kernel.tell(Heirs(tuple(kept)))
        for pid in dropped:
            with suppress(ProcessLookupError, ChildProcessError):  # The proxy may have adopted it.
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def _fork(
        self, first: bool, kept: frozenset[int], workers: frozenset[int], rewind: bool
    ) -> Revival | None:
        """Take a standby without ptrace, or with CUDA: a plain fork, with one thread and its own descriptors."""
        assert self._forked is not None
        older = [] if first else self._forked[:1]
        most_saved = shared_memory.MOST_SAVED if self._most_saved is None else self._most_saved
        record = fence.FenceRecord.take(OwnSyscalls(), kept, None, most_saved, gpu.pinned_addresses())
        earlier, has_cuda = processes.existing(), gpu.is_started()
        own = kernel_threads()
        others = {thread.ident or 0 for thread in cpython.all_threads() if thread.native_id not in own}
        openmp.pause(openmp.gnu_runtimes())
        read_end, write_end = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with open(read_end, "rb", buffering=0):
                with open(write_end, "wb", buffering=0) as announce:
                    with blackbox.kept_in_forks():
                        pid = gpu.fork() if has_cuda else cpython.fork_as_is()
                    if not pid:
                        self._forked, call, proxy = older, OwnSyscalls(), self._kernel.proxy
                        self._wait_for_promotion(call, record, has_cuda, lambda: announce.write(b"!"))
                if pid:
                    # Until it is ready, the standby holds the ports and pipes that the cell may close.
                    poller = select.poll()
                    poller.register(read_end, select.POLLIN)
                    poller.poll(1000 * _READY_SECONDS)
                    self._keep_forked([*older, pid])
                    self._line.tell("adopt", pid, first)
                    return None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        helpers = {os.getpid(), self._kernel.monitor.pid or 0, *older}
        if has_cuda:  # The dead kernel's device memory is not freed before these have gone.
            workers |= devices.holders(proxy)
        survivors = processes.clear_up(proxy, helpers, earlier, workers, lambda: time.sleep(0.002))
        losses = fence.after_death(call, record, survivors, (), rewind)
        return Revival(losses, forked_away=frozenset(others - {threading.get_ident()}))

    def _wait_for_promotion(
        self, call: OwnSyscalls, record: fence.FenceRecord, has_cuda: bool, announce: Callable[[], object]
    ) -> None:
        proxy = self._kernel.proxy
        try:
            set_role("standby")
            for number in record.table.keys() - set(descriptors.open_numbers(call.pid)):
                del record.table[number]  # A library's at-fork handler has closed it.
            if has_cuda:
                gpu.release_devices(call, record)
            fence.let_go(call, record)
            announce()
            while not (sent := signal.sigtimedwait([PROMOTION], 1)) or sent.si_pid != proxy:
                os.kill(proxy, 0)
            end_with_parent(proxy)
            # Drop the signals that were meant for the dead cell.
            while signal.sigtimedwait(signal.valid_signals(), 0):
                pass
        except BaseException as error:
            log_exception(error)
            os._exit(1)


def throwaway_copy(
    shell: Any, kernel: ChildKernel, kept: Collection[int], serve: Callable[[tuple[Notice, ...]], None]
) -> Child:
    """Run `serve` in a copy of the child kernel that cannot disturb it. `serve` gets the notices of what it lacks."""
    dataloader.watch()
    kernel.line.connect()
    before, all_kept = BeforeSnapshot(), frozenset({0, 1, 2, *kept, *pools.tracker_descriptors()})
    debuggers = (t.native_id or 0 for t in before.threads if getattr(t, "is_pydev_daemon_thread", False))
    facts = {"kept": all_kept, "left_out": before.pools.threads | kernel_threads() | set(debuggers)}
    ours = {*kernel.descriptors, *blackbox.descriptors()}

    def serve_in_copy(revival: Revival) -> None:
        losses = revival.losses
        for number in ours:
            losses.fenced.pop(number, None)
            losses.written.pop(number, None)
        recovery = Recovery(shell, before, revival, is_copy=True)
        set_role("throwaway copy")
        blackbox.disown()
        stop_tracing()
        with cpython.outside_event_loop():
            serve(recovery.finish())
        recovery.flush_logs()

    def serve_in_fork() -> None:
        others = fence.Others.find(set(processes.descendants(before.pid)) - {os.getpid()}, ())
        inherited = set(descriptors.open_numbers(os.getpid()))  # A library may have closed some at the fork.
        table = {number: found for number, found in kernel_table.items() if number in inherited}
        serve_in_copy(Revival(fence.for_copy(OwnSyscalls(), table, all_kept, others, ())))

    try:
        answer = kernel.line.ask_for_copy("copy", facts, error=cpython.Parked)
    except OSError as error:
        log("the throwaway copy is a plain fork: %s", error)
        kernel_table = descriptors.read_table(before.pid)
        return fork_child(serve_in_fork)
    if isinstance(answer, Revival):
        run_as_child(before.pid, lambda: serve_in_copy(answer))
    return Child(answer)
