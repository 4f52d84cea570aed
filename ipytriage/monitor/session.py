"""Watches one child: takes the samples, notices stalls and enforces the limits.

A session lives in the monitor. Where there is no monitor, the kernel runs the session and ticks it a few times a
second.
"""

from __future__ import annotations

import re
import time
from dataclasses import replace

from ..common.logs import log
from ..report import StopReason, Thread
from .agent.channels import Query
from .findings import Event, Findings, Observation, Progress, Stalled
from .limits import Limits
from .memory.ceiling import Ceiling
from .memory.gpu import GpuMeter
from .memory.recorder import Recorder
from .observer import Observer
from .stall import StallClock

_REFRESH_GAP = 0.5
_FIRST_PROGRESS = 2.0
_PROGRESS_GAP = 1.0
_SIGKILL = 9
_POOL_PROCESS = re.compile(r"multiprocessing|loky")


class Session:
    def __init__(self, limits: Limits, observer: Observer, ceiling: Ceiling, gpu: GpuMeter) -> None:
        self.observer = observer
        self._limits = limits
        self._tree = observer.tree
        self._command = self._tree.table.command(self._tree.root)
        self._recorder = Recorder(self._tree, ceiling, gpu, limits.memory)
        self._stall = StallClock(self._tree, observer.pollers)
        self._observation = Observation()
        self._stopped_by: StopReason | None = None
        self.is_started = self._stall_shown = False
        self._running_since: float | None = None
        self._time_spent = 0.0
        self._ended: float | None = None
        now = self._recorder.began
        self._refresh_due, self._progress_due = now + _REFRESH_GAP, now + _FIRST_PROGRESS
        self.due = now + self._recorder.interval  # The time of the next tick.
        self._recorder.sample()

    def start(self) -> None:
        self.is_started = True
        self.pause(False)

    def pause(self, paused: bool) -> None:
        self._time_spent = self._running_time()
        self._running_since = None if paused or not self.is_started else time.monotonic()
        self.touch()

    def touch(self) -> None:
        self._stall.reset()

    def lift_limits(self) -> None:
        """Lift the user's limits once the cell's code has ended. The hang limit and the memory ceiling remain."""
        self._limits = replace(self._limits, timeout=None)
        self._recorder.enforces_option = False
        self.touch()

    def expect_exit(self) -> None:
        """Note that the cell has ended by itself, so that the child's exit is not recorded as a death."""
        self.observer.exit_expected = True
        self.end()

    def snapshot(self) -> None:
        if self._ended is None:
            self._tree.refresh()
            self._observation = self.observer.look(Query())

    def stop(self, reason: StopReason) -> None:
        if self._ended is None:
            log("stopping process %s: %s", self._tree.root, reason)
            self._stopped_by = reason
            self._tree.refresh()
            self.end()
            is_memory = reason == "memory-limit"
            question = Query(
                is_final=True,
                flaws=not is_memory,
                holders=is_memory,
                wants_copy=not self._recorder.is_at_ceiling,
                save_devices=reason != "interrupt",
            )
            observation = self.observer.look(question)
            self._observation = observation if observation.threads else self._observation
        self.kill()

    def kill(self) -> list[str]:
        self.observer.killing = True
        return self._tree.kill()

    def end(self) -> None:
        """Take the last sample, because the child is about to end."""
        if self._ended is None:
            self.sample()
            self._ended, self.due = time.monotonic(), float("inf")

    def sample(self) -> None:
        for reading in self.observer.channels.allocator_readings():
            self._recorder.gpu.record(reading)
        self._recorder.sample(self.observer.user_line)

    def tick(self) -> list[Event]:
        now = time.monotonic()
        if now < self.due:
            return []
        if now >= self._refresh_due:
            self._refresh_due = now + _REFRESH_GAP
            self._tree.refresh()
            self._stall.check(self._recorder.gpu.is_busy(self._tree.pids), self.observer.positions())
        self.sample()
        if reason := self._limit_reached():
            self.stop(reason)
            return []
        self.due = now + (self._recorder.interval if self._tree.table.quick else _REFRESH_GAP / 2)
        return [*self._progress(now), *self._stall_note()]

    def finish(self, returncode: int | None) -> Findings:
        self.end()
        self._recorder.gpu.close()
        deaths = tuple(self.observer.deaths)
        codes = {None if self._stopped_by else returncode, *(death.returncode for death in deaths)}
        killed = self.kill() if self._tree.has_survivors() else []
        driver = self._recorder.gpu.driver
        return Findings(
            memory=self._recorder.memory(killed=-_SIGKILL in codes or bool(self.observer.untraced)),
            duration=round((self._ended or 0) - self._recorder.began, 4),
            stopped_by=self._stopped_by,
            observation=self._observation,
            deaths=deaths,
            notices=(*self.observer.notices, *self._recorder.notices()),
            untraced=self.observer.untraced,
            leftovers=tuple(c for c in killed if c != self._command and not _POOL_PROCESS.search(c)),
            versions={"driver": driver} if driver else {},
        )

    def _running_time(self) -> float:
        return self._time_spent + (time.monotonic() - self._running_since if self._running_since else 0)

    def _stalled_for(self) -> float:
        return self._stall.seconds if self._running_since else 0.0

    def _limit_reached(self) -> StopReason | None:
        timeout, hang = self._limits.timeout, self._limits.hang
        if self._recorder.is_over_limit():
            return "memory-limit"
        if timeout is not None and self._running_since and self._running_time() >= timeout:
            return "timeout"
        # If the system gives no facts about the child's work, a silent cell may well be healthy.
        if hang is not None and self._tree.members and self._stalled_for() >= max(hang, 1e-3):
            return "hang"
        return None

    def _progress(self, now: float) -> list[Event]:
        sample = self._recorder.timeline.last
        if now < self._progress_due or sample is None:
            return []
        self._progress_due = now + _PROGRESS_GAP
        return [Progress(sample, self._recorder.limit)]

    def _stall_note(self) -> list[Event]:
        seconds, patience = self._stalled_for(), self._limits.stall_note
        stalled = bool(patience and seconds >= patience)
        if stalled == self._stall_shown:
            return []
        self._stall_shown = stalled
        return [Stalled(seconds, self._stalled_threads() if stalled else ())]

    def _stalled_threads(self) -> tuple[Thread, ...]:
        return self.observer.look().threads
