"""The sessions that watch a child kernel: closely during an isolated cell, and lightly at any other time."""

from __future__ import annotations

import signal
import time
from collections.abc import Collection

from ..common.logs import log
from ..common.processes import process_table
from ..common.processes.base import ProcessEntry
from ..common.processes.tree import ProcessTree, send_signal
from ..report import Notice, StopReason
from .findings import Event, Stalled
from .limits import ANSWER_SECONDS, Limits
from .memory.ceiling import Ceiling
from .memory.gpu import GpuMeter, has_driver
from .session import Session
from .tracer import ptrace
from .tracer.line_sampler import LineSampler
from .tracer.standbys import StandbyStore

_STANDBY_DROPPED = (
    "Memory ran short, so the standby was given up to free what it held. From then on the cell ran "
    "unprotected. Delete what you no longer need to make room for it."
)
_INTERRUPTED_FOR_MEMORY = (
    "Memory has run out, so the cell was interrupted. With no standby, what it had changed so far stays."
)
_MEASURING_GAP = 0.05
_DOUBLE_CLICK = 0.3  # Two Stops within this many seconds count as one.
_IDLE_INTERVAL = 2.0
_IDLE_GROWTH = 2 * 2**30  # Between cells, a thread is assumed to write at most this many bytes a second.


class KernelTree(ProcessTree):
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

    def _belongs(self, entry: ProcessEntry) -> bool:
        return entry.parent in self.members


class KernelSession(Session):
    def __init__(
        self, limits: Limits, observer: LineSampler, ceiling: Ceiling, standbys: StandbyStore, gpu: bool
    ) -> None:
        super().__init__(limits, observer, ceiling, GpuMeter(0, gpu and has_driver(), limits.visible_gpus))
        self._standbys, self._ceiling = standbys, ceiling
        self._interrupted_instead = False
        self._measuring_due = 0.0
        self._standbys_size = 0

    def close(self) -> None:
        """End the session without collecting its findings."""
        self._recorder.gpu.close()

    def stop(self, reason: StopReason) -> None:
        """End the cell. If there is no standby that would end the kernel, so the cell is interrupted instead."""
        if self._standbys.all:
            super().stop(reason)
        elif reason != "interrupt":
            self._interrupted_instead = True
            ptrace.signal_thread(self._tree.root, self._tree.root, signal.SIGINT)

    def _make_room(self, urgent: bool) -> None:
        """At the memory ceiling, give up the standbys if that frees enough."""
        is_due = urgent or time.monotonic() > self._measuring_due
        if self._recorder.is_at_ceiling and self._standbys.all and is_due:
            self._standbys_size = self._standbys.private_size()
            self._measuring_due = time.monotonic() + _MEASURING_GAP
            if self._standbys_size > self._ceiling.margin:
                self._give_up()

    def _give_up(self) -> None:
        log("giving up the standbys, which hold %s bytes, because memory is short", self._standbys_size)
        self._standbys.give_up()
        self.observer.notices.append(Notice("standby-dropped", (), _STANDBY_DROPPED))


class IsolatedSession(KernelSession):
    def _limit_reached(self) -> StopReason | None:
        reason = super()._limit_reached()
        self._make_room(urgent=reason is not None)
        is_out_of_room = reason == "memory-limit" and self._recorder.is_at_ceiling
        return None if self._interrupted_instead or (is_out_of_room and not self._standbys.all) else reason


class OrdinarySession(KernelSession):
    """Watches an ordinary request, and acts only at the memory ceiling or on a Stop that goes unanswered."""

    def __init__(
        self, limits: Limits, observer: LineSampler, ceiling: Ceiling, standbys: StandbyStore, is_busy: bool
    ) -> None:
        super().__init__(limits, observer, ceiling, standbys, gpu=is_busy)
        self.is_busy = is_busy
        self._stops: list[float] = []  # The times of the Stops that have not been answered.
        self._warned = False
        self._given_up: list[int] = []

    def note_stop(self) -> None:
        """Record a Stop, and send SIGURG, which Python answers as soon as it can run any signal handler."""
        channels = self.observer.channels
        if not self.is_busy or self._ended is not None:
            return
        channels.drain()
        if channels.stop_answered or not self._stops:
            channels.stop_answered, self._stops = False, []
            ptrace.signal_thread(self._tree.root, self._tree.root, signal.SIGURG)
        self._stops.append(time.monotonic())
        self.due = 0.0

    def tick(self) -> list[Event]:
        if time.monotonic() < self.due:
            return []
        super().tick()
        events = self._follow_stops() if self._stops and self._ended is None else []
        if not self.is_busy and self._ended is None:
            slack = ((self._ceiling.room() or 0) - self._ceiling.margin) / _IDLE_GROWTH
            self.due = time.monotonic() + min(max(slack, _MEASURING_GAP), _IDLE_INTERVAL)
        return events

    def _follow_stops(self) -> list[Event]:
        self.observer.channels.drain()
        if self.observer.channels.stop_answered:
            warned, self._warned, self._stops = self._warned, False, []
            return [Stalled(0, ())] if warned else []
        waited = time.monotonic() - self._stops[0]
        if waited < ANSWER_SECONDS or not self._standbys.all:
            return []
        if self._stops[-1] - self._stops[0] > _DOUBLE_CLICK:
            self.stop("interrupt")
        elif not self._warned:
            self._warned = True
            return [Stalled(waited, self.observer.look().threads, unanswered=True)]
        return []

    def _limit_reached(self) -> StopReason | None:
        """A cell is to blame only if it has grown by half the margin, not counting what the standby holds."""
        is_over = self._recorder.is_over_limit()
        self._given_up = [standby.pid for standby in self._standbys.all] or self._given_up
        self._make_room(urgent=is_over and not self._standbys_size)
        if not self._recorder.is_at_ceiling or self._interrupted_instead:
            return None
        used = self._recorder.timeline.last.host if self._recorder.timeline.last else 0
        is_own_work = self.is_busy and self._running_since is not None
        if not is_own_work or used - self._standbys_size < self._ceiling.margin // 2:
            is_worth_freeing = self._standbys_size > max(self._ceiling.room() or 0, self._ceiling.margin // 2)
            if self._standbys.all and is_worth_freeing:
                self._give_up()
            return None
        if not self._standbys.all:
            # A dropped standby's memory is still being freed.
            if any(map(self._tree.table.entry, self._given_up)):
                return None
            self.observer.notices.append(Notice("interrupted-for-memory", (), _INTERRUPTED_FOR_MEMORY))
        return "memory-limit"
