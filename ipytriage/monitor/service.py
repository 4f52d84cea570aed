"""What the monitor does for a child kernel: it watches each isolated cell, and keeps its standbys."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

from ..capture.child.channels import Channels
from ..capture.findings import Findings
from ..capture.limits import ANSWER_SECONDS, HANDLING_STOP, Limits
from ..capture.memory.ceiling import Ceiling
from ..capture.memory.gpu import GpuMeter, has_driver
from ..capture.session import Session
from ..capture.system import process_table
from ..capture.system.base import Entry
from ..capture.system.procfs import read_text, thread_ids
from ..capture.system.tree import ProcessTree, send_signal
from ..common.packets import PacketLink
from ..common.protocol import Reaped, SnapshotRequest, Status, Stop, Touch
from ..fencing import processes
from ..report import Notice, StopReason
from . import ptrace, standbys
from .peeker import Peeker
from .snapshot import Freezer
from .standbys import Standby, Standbys
from .threads import Stops
from .tracer import Tracer, observe

_STANDBY_DROPPED = (
    "Memory ran short, so the standby was given up to free what it held. From then on the cell ran "
    "unprotected. Delete what you no longer need, or change large arrays in a cell that is not isolated."
)


class _CellTree(ProcessTree):
    """The child kernel and its descendants. A takeover decides which of those end with it."""

    def __init__(self, root: int, ignored: Collection[int]) -> None:
        super().__init__(root, process_table())
        self.ignore(ignored)

    def ignore(self, pids: Collection[int]) -> None:
        self._outsiders.update(pids)
        for pid in pids:
            self.members.pop(pid, None)

    def kill(self) -> list[str]:
        send_signal(self.root, signal.SIGKILL)
        return []

    def has_survivors(self) -> bool:
        return False

    def _belongs(self, entry: Entry) -> bool:
        return entry.parent in self.members


class _CellSession(Session):
    def __init__(self, limits: Limits, observer: Peeker, ceiling: Ceiling, kept: Standbys) -> None:
        super().__init__(limits, observer, ceiling, GpuMeter(0, has_driver(), limits.visible_gpus))
        self._standbys, self._margin = kept, ceiling.margin
        self._interrupted_instead = False
        self._audit_due = 0.0

    def stop(self, reason: StopReason) -> None:
        """Without a standby, ending the cell would end the kernel. It is interrupted instead."""
        if self._standbys.all:
            super().stop(reason)
        elif reason != "interrupt":
            self._interrupted_instead = True
            ptrace.signal_thread(self._tree.root, self._tree.root, signal.SIGINT)

    def _limit_reached(self) -> StopReason | None:
        reason = super()._limit_reached()
        if (
            self._recorder.is_at_ceiling
            and self._standbys.all
            and (reason or time.monotonic() > self._audit_due)
        ):
            self._audit_due = time.monotonic() + 0.05
            if self._standbys.private_size() > self._margin:
                self._standbys.give_up()
                self.observer.notices.append(Notice("standby-dropped", (), _STANDBY_DROPPED))
        unprotected = not self._standbys.all
        if self._interrupted_instead or (
            unprotected and reason == "memory-limit" and self._recorder.is_at_ceiling
        ):
            return None
        return reason


class KernelService:
    """The child kernel calls the public methods by name. An OSError from one is its answer."""

    def __init__(
        self,
        proxy: PacketLink,
        channels: Channels,
        stops: Stops,
        ceiling: Ceiling,
        handle_stops: Callable[[], None],
    ) -> None:
        self.proxy = proxy
        self.observer: Peeker | None = None
        self.session: Session | None = None
        self._channels, self._stops, self._ceiling, self._handle_stops = (
            channels,
            stops,
            ceiling,
            handle_stops,
        )
        self._freezer = Freezer(stops, handle_stops)
        self.standbys = Standbys(os.getppid(), proxy.send, self._pause)
        self._kernel = self._group = 0
        self._returncode: int | None = None
        self._culprit: int | None = None
        self._may_rewind = True
        self._interrupts = 0
        self._answer_due = float("inf")
        self._oom_score = ""

    def begin(self, pid: int, limits: Limits, workers: Collection[int], ignored: Collection[int]) -> None:
        """`workers` were started by earlier cells, and `ignored` are ipytriage's own processes."""
        self._kernel, self._returncode, self._culprit, self._may_rewind = pid, None, None, True
        self._interrupts, self._answer_due = 0, float("inf")
        self._channels.allocator_readings()
        tree = _CellTree(pid, ignored)
        self._group = tree.members[pid].group if tree.members else 0
        self._oom_score = self._oom_score or read_text(f"/proc/{pid}/oom_score_adj")
        self.observer = observe(tree, self._channels, limits, self._stops)
        for worker in workers:
            tree.add(worker)
            for tid in thread_ids(worker) if isinstance(self.observer, Tracer) else ():
                with contextlib.suppress(OSError):
                    ptrace.seize(tid)
        self.session = _CellSession(limits, self.observer, self._ceiling, self.standbys)
        if isinstance(self.observer, Tracer):
            self.observer.before_exit = self.session.end

    def snapshot(self, request: SnapshotRequest, first: bool) -> None:
        try:
            self.standbys.take(self._freezer, request, first)
        finally:
            self._stop_tracing_unless_asked(request.pid)
        self._note_standby()

    def adopt(self, pid: int, first: bool) -> None:
        """The child kernel has forked a standby for itself."""
        self.standbys.add(Standby(pid, processes.existing()), first)
        self._note_standby()

    def start(self) -> None:
        if self.session:
            self.session.start()
            # If the system must kill for memory, let it be the process whose death is survived.
            _set_oom_score(self._kernel, "1000")

    def pause(self, paused: bool) -> None:
        if self.session:
            self.session.pause(paused)

    def finish(self) -> tuple[int, Findings] | None:
        """The attempt has ended, or died and been taken over. Returns its pid and what was seen of it."""
        session, observer, self.session, self.observer = self.session, self.observer, None, None
        self._answer_due = float("inf")
        if session is None or observer is None:
            return None
        observer.running = False  # The last sample needs no line, which is dear to find the first time.
        with contextlib.closing(observer):
            return observer.tree.root, session.finish(self._returncode)

    def fall_back(self) -> None:
        """Keep only the standby from before the cell."""
        self.standbys.keep(self.standbys.all[:1])
        self._may_rewind = False

    def release(self) -> int:
        """Drop the standbys, and answer with the monitor's pid.

        Between cells nothing is traced, so set-uid programs keep their rights and a debugger can attach.
        """
        self.finish()
        self._freezer.release(self._kernel)
        _set_oom_score(self._kernel, self._oom_score)
        self._oom_score = ""
        self.standbys.keep([])
        return os.getpid()

    def has_standby(self) -> bool:
        return bool(self.standbys.all)

    def copy(self, request: SnapshotRequest) -> int:
        try:
            return standbys.make_throwaway_copy(self._freezer, request)
        finally:
            self._stop_tracing_unless_asked(request.pid)

    def hand_over(self, request: SnapshotRequest) -> int:
        try:
            return standbys.hand_over(self._freezer, request)
        finally:
            self._freezer.release(request.pid)

    @property
    def due(self) -> float:
        return min(self.session.due if self.session else float("inf"), self._answer_due)

    def tick(self) -> None:
        for message in self.proxy.waiting():
            match message:
                case Reaped(pid, returncode) if pid == self._kernel:
                    self._take_over(returncode)
                case Stop(delivered):
                    self._interrupt(delivered)
                case Touch() if self.session:
                    self.session.touch()
        if self.session is None:
            return
        if time.monotonic() >= self._answer_due:
            self._answer_due = float("inf")
            self._channels.drain()
            if self._channels.stop_answered:
                self.proxy.send(Status(HANDLING_STOP))
            else:
                self.session.stop("interrupt")
        for event in self.session.tick():
            self.proxy.send(event)

    def close(self, proxy_is_gone: bool) -> None:
        """The child kernel and its standbys outlive the monitor, but nothing of a cell outlives the proxy."""
        if self.observer and proxy_is_gone:
            for pid in self.observer.tree.pids:
                send_signal(pid, signal.SIGKILL)
        elif self._kernel:
            _set_oom_score(self._kernel, self._oom_score)

    def _note_standby(self) -> None:
        newest = self.standbys.all[-1]
        if len(self.standbys.all) > 1:
            _set_oom_score(newest.pid, self._oom_score)
        if self.observer and isinstance(tree := self.observer.tree, _CellTree):
            tree.ignore([newest.pid])
            tree.origin, tree.earlier = self.standbys.all[0].pid, tree.earlier or newest.earlier

    def _stop_tracing_unless_asked(self, pid: int) -> None:
        if not isinstance(self.observer, Tracer):
            self._freezer.release(pid)

    def _take_over(self, returncode: int) -> None:
        if self.session and self._returncode is None:
            self._returncode, self._answer_due = returncode, float("inf")
            self.session.end()
            observer = self.session.observer
            observer.killing = True
            own = (death for death in observer.deaths if death.pid == self._kernel)
            self._culprit = next((t.tid for death in own for t in death.scene.threads if t.culprit), None)
        self._kernel = self.standbys.take_over(self._culprit, self._may_rewind and not self._interrupts) or 0

    def _interrupt(self, delivered: bool) -> None:
        session = self.session
        if session is None or not session.observer.running:
            if not delivered and self._group:
                send_signal(-self._group, signal.SIGINT)
            return
        self._interrupts += 1
        if self._returncode is not None:
            return
        if self._interrupts > 1 and self.standbys.all:
            session.stop("interrupt")
            return
        self._channels.drain()
        if not delivered:
            session.snapshot()
            self._handle_stops()
        self._channels.stop_answered, self._answer_due = False, time.monotonic() + ANSWER_SECONDS
        # Python answers SIGURG as soon as it can run any handler, whatever the cell does about SIGINT. Both
        # go to the main thread itself, since another thread that took them would not wake it.
        ptrace.signal_thread(self._kernel, self._kernel, signal.SIGURG)
        if not delivered:
            ptrace.signal_thread(self._kernel, self._kernel, signal.SIGINT)
            for pid, entry in session.observer.tree.members.items():
                if pid != self._kernel and entry.group == self._group:
                    send_signal(pid, signal.SIGINT)

    def _pause(self) -> None:
        time.sleep(0.002)
        self._handle_stops()


def _set_oom_score(pid: int, score: str) -> None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/oom_score_adj", "wb", buffering=0) as file:
        file.write(os.fsencode(score))
