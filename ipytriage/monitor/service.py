"""The monitor's service to a child kernel, which watches it and keeps its standbys."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable, Collection

from ..common.logs import log
from ..common.packets import PacketLink
from ..common.processes.procfs import read_text, set_oom_score
from ..common.processes.tree import send_signal
from ..common.protocol import Reaped, SnapshotRequest, Status, Stop, Touch
from ..fencing import processes
from .agent.channels import Channels
from .findings import Findings
from .kernel_sessions import IsolatedSession, KernelSession, KernelTree, OrdinarySession
from .limits import ANSWER_SECONDS, HANDLING_STOP, Limits
from .memory.ceiling import Ceiling
from .tracer import ptrace, standbys
from .tracer.line_sampler import LineSampler
from .tracer.snapshot import Freezer
from .tracer.standbys import Standby, StandbyStore
from .tracer.threads import Stops
from .tracer.tree_tracer import Tracer, observe


class KernelService:
    """The child kernel calls the public methods by name. If one raises OSError, that is sent back as its result."""

    def __init__(
        self,
        proxy: PacketLink,
        channels: Channels,
        stops: Stops,
        ceiling: Ceiling,
        handle_stops: Callable[[], None],
    ) -> None:
        self.proxy = proxy
        self.observer: LineSampler | None = None
        self.session: KernelSession | None = None
        self._channels, self._ceiling = channels, ceiling
        self._stops, self._handle_stops = stops, handle_stops
        self._freezer = Freezer(stops, handle_stops)
        self.standbys = StandbyStore(os.getppid(), proxy.send, self._pause)
        self._kernel = self._group = 0
        self._returncode: int | None = None
        self._culprit: int | None = None
        self._may_rewind = self._traces = True
        self._interrupts = 0
        self._answer_due = float("inf")
        self._oom_score = ""

    def begin(self, pid: int, limits: Limits, workers: Collection[int], ignored: Collection[int]) -> None:
        """Watch an isolated cell. Earlier cells started the `workers`, and the `ignored` are ipytriage's own."""
        self._oom_score = self._oom_score or read_text(f"/proc/{pid}/oom_score_adj")
        observer = self._observe(pid, limits, ignored, ptrace.WHOLE_TREE)
        for worker in workers:
            observer.tree.add(worker)
            if isinstance(observer, Tracer):
                observer.seize(worker)
        self._open(IsolatedSession(limits, observer, self._ceiling, self.standbys, gpu=True))

    def protect(self, pid: int, limits: Limits, ignored: Collection[int], is_busy: bool) -> None:
        """Watch an ordinary request or, if the child kernel is not busy, the time until the next one."""
        observer, session = self.observer, self.session
        if self._has_died():
            return  # The child kernel has died since it sent this call.
        if session:
            session.close()
        is_unchanged = (pid, limits.trace) == (self._kernel, self._traces)
        if observer and isinstance(session, OrdinarySession) and is_unchanged:
            observer.deaths.clear()
        else:
            self._freezer.release(pid)
            observer = self._observe(pid, limits, ignored, ptrace.THREADS_ONLY)
        self._open(OrdinarySession(limits, observer, self._ceiling, self.standbys, is_busy))
        self._note_standby()
        assert self.session
        self.session.start()

    def snapshot(self, request: SnapshotRequest, first: bool) -> None:
        try:
            self.standbys.take(self._freezer, request, first)
        finally:
            self._stop_tracing_unless_asked(request.pid)
        self._note_standby()

    def adopt(self, pid: int, first: bool) -> None:
        """Record a standby that the child kernel has forked for itself."""
        self.standbys.add(Standby(pid, processes.existing()), first)
        self._note_standby()

    def start(self) -> None:
        if self.session:
            self.session.start()
            # Make the OOM killer choose the child kernel, whose death can be survived.
            set_oom_score(self._kernel, "1000")

    def pause(self, paused: bool) -> None:
        if self.session:
            self.session.pause(paused)

    def ignore(self, pids: Collection[int]) -> None:
        """Leave these processes, which are ipytriage's own, out of the tree."""
        if self.observer and isinstance(self.observer.tree, KernelTree):
            self.observer.tree.ignore(pids)

    def finish(self) -> tuple[int, Findings] | None:
        """End the session of an attempt that has finished or died. Returns its pid and its findings."""
        session, observer, self.session, self.observer = self.session, self.observer, None, None
        self._answer_due = float("inf")
        if session is None or observer is None:
            return None
        observer.reads_lines = False  # The last sample needs no line, and finding the first one is slow.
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
        set_oom_score(self._kernel, self._oom_score)
        self._oom_score = ""
        self.standbys.keep([])
        return os.getpid()

    def drop_standbys(self) -> None:
        self.standbys.keep([])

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
        # An ordinary cell that goes on has no report to carry its notices.
        if self.observer and isinstance(self.session, OrdinarySession) and not self._has_died():
            notices, self.observer.notices = self.observer.notices, []
            for notice in notices if self.session.is_busy else ():
                self.proxy.send(notice)

    def close(self, proxy_is_gone: bool) -> None:
        """The child kernel and its standbys outlive the monitor, but nothing of a cell outlives the proxy."""
        if self.observer and proxy_is_gone and isinstance(self.session, IsolatedSession):
            for pid in self.observer.tree.pids:
                send_signal(pid, signal.SIGKILL)
        elif self._kernel and self._oom_score:
            set_oom_score(self._kernel, self._oom_score)

    def _has_died(self) -> bool:
        """Whether the child kernel has died, and no successor has fetched the findings yet."""
        observer = self.observer
        return bool(observer and (observer.killing or self._kernel in (d.pid for d in observer.deaths)))

    def _observe(self, pid: int, limits: Limits, ignored: Collection[int], options: int) -> LineSampler:
        if self.observer:
            self.observer.close()
        self._kernel, self._returncode, self._culprit, self._may_rewind = pid, None, None, True
        self._interrupts, self._answer_due = 0, float("inf")
        self._traces, self._freezer.options = limits.trace, options
        self._channels.allocator_readings()
        tree = KernelTree(pid, ignored)
        self._group = tree.members[pid].group if tree.members else 0
        self.observer = observe(tree, self._channels, limits, self._stops, options)
        return self.observer

    def _open(self, session: KernelSession) -> None:
        self.session = session
        if isinstance(self.observer, Tracer):
            self.observer.before_exit, self.observer.saves_devices = session.end, True

    def _note_standby(self) -> None:
        if not self.standbys.all:
            return
        newest = self.standbys.all[-1]
        if len(self.standbys.all) > 1:
            set_oom_score(newest.pid, self._oom_score)
        if self.observer and isinstance(tree := self.observer.tree, KernelTree):
            tree.ignore([newest.pid])
            tree.origin, tree.earlier = self.standbys.all[0].pid, self.standbys.all[0].earlier

    def _stop_tracing_unless_asked(self, pid: int) -> None:
        if not isinstance(self.observer, Tracer):
            self._freezer.release(pid)

    def _take_over(self, returncode: int) -> None:
        log("child kernel %s has ended with status %s", self._kernel, returncode)
        if self.session and self._returncode is None:
            self._returncode, self._answer_due = returncode, float("inf")
            self.session.end()
            observer = self.session.observer
            observer.killing = True
            own = (death for death in observer.deaths if death.pid == self._kernel)
            self._culprit = next(
                (t.tid for death in own for t in death.observation.threads if t.culprit), None
            )
        self._kernel = self.standbys.take_over(self._culprit, self._may_rewind and not self._interrupts) or 0

    def _interrupt(self, delivered: bool) -> None:
        session = self.session
        if isinstance(session, OrdinarySession):
            session.note_stop()
            return
        if session is None or not session.is_started:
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
