"""Waits for the ptrace stops of traced threads, holds the threads still, and resumes them."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...common.logs import suppress
from ...common.signals import FAULT_SIGNALS
from . import ptrace, registers

FAULTS = frozenset(getattr(signal, name) for name in FAULT_SIGNALS)
_POLL = 0.0005
_EAGER = 0.002  # A thread that is asked to stop has usually done so within this time.
_JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


class PtraceStop(NamedTuple):
    tid: int
    status: int

    @property
    def is_end(self) -> bool:
        return not os.WIFSTOPPED(self.status)

    @property
    def is_ending(self) -> bool:
        return self.is_end or self.event == ptrace.PTRACE_EVENT_EXIT

    @property
    def event(self) -> int:
        return self.status >> 16

    @property
    def signal(self) -> int:
        """The signal that the thread is about to get, if that is why it stopped."""
        return 0 if self.is_end or self.event else os.WSTOPSIG(self.status)

    @property
    def is_interrupt(self) -> bool:
        """Whether the thread stopped only because of PTRACE_INTERRUPT."""
        return self.event == ptrace.PTRACE_EVENT_STOP and os.WSTOPSIG(self.status) not in _JOB_CONTROL

    def resume(self, request: int = ptrace.PTRACE_CONT) -> None:
        """Let the thread go on as if it were not traced."""
        if registers.SUPPORTED and (self.is_interrupt or self.signal):
            with suppress(OSError):
                registers.read_unnoticed(self.tid)
        if self.event == ptrace.PTRACE_EVENT_STOP and not self.is_interrupt and request == ptrace.PTRACE_CONT:
            ptrace.request(ptrace.PTRACE_LISTEN, self.tid)
        elif not self.is_end:
            ptrace.request(request, self.tid, self.signal)


class Stops:
    """A queue in which every stop is handled once and in order. Holding a thread only delays its stop's handling."""

    def __init__(self) -> None:
        self._queue: deque[PtraceStop] = deque()

    def __iter__(self) -> Iterator[PtraceStop]:
        while self.has_any():
            yield self._queue.popleft()

    def has_any(self) -> bool:
        return bool(self._queue) or self._collect()

    def hold(self, tids: Collection[int], patience: float = 0.5) -> dict[int, PtraceStop]:
        """Stop these threads. One that is in an uninterruptible sleep may not stop, and is then left out."""
        self._collect()
        left = set(tids) - {stop.tid for stop in self._queue}
        left = {tid for tid in left if ptrace.request(ptrace.PTRACE_INTERRUPT, tid)}
        began = time.monotonic()
        while left and (waited := time.monotonic() - began) < patience:
            if self._collect():
                left.difference_update(stop.tid for stop in self._queue)
            elif waited < _EAGER:
                os.sched_yield()
            else:
                time.sleep(_POLL)
        wanted = set(tids)
        latest = {stop.tid: stop for stop in self._queue if stop.tid in wanted}
        return {tid: stop for tid, stop in latest.items() if not stop.is_end}

    def take(self, tid: int) -> PtraceStop | None:
        """Remove a thread's next stop from the queue, for the caller to handle."""
        self._collect()
        stop = next((stop for stop in self._queue if stop.tid == tid), None)
        if stop and not stop.is_end:
            self._queue.remove(stop)
        return stop

    def take_all(self, tids: Collection[int]) -> None:
        """Remove the stops of these held threads from the queue, since the caller will resume them."""
        self._queue = deque(stop for stop in self._queue if stop.tid not in tids or not stop.is_interrupt)

    @contextlib.contextmanager
    def set_aside(self, tid: int) -> Iterator[None]:
        """Hide a held thread's stop from `wait_for`, while the caller runs the thread and stops it again."""
        own = [stop for stop in self._queue if stop.tid == tid]
        for stop in own:
            self._queue.remove(stop)
        try:
            yield
        finally:
            self._queue.extendleft(reversed(own))

    def is_queued(self, tid: int) -> bool:
        return any(stop.tid == tid for stop in self._queue)

    def wait_for(self, tid: int) -> PtraceStop:
        """Take a running thread's next stop. If that is its end, it stays in the queue, and this raises."""
        began = time.monotonic()
        while not (stop := next((stop for stop in self._queue if stop.tid == tid), None)):
            if not any(other.is_ending for other in self._queue):
                self._queue.extend(filter(None, [self._wait(0)]))
            elif not self._collect():
                # waitpid reports a main thread's end only after the other threads are reaped, so check /proc instead.
                if not os.path.exists(f"/proc/{tid}/exe"):
                    raise ProcessLookupError(f"thread {tid} has been killed")
                os.sched_yield() if time.monotonic() - began < _EAGER else time.sleep(_POLL)
        if stop.is_ending:
            raise ProcessLookupError(f"thread {tid} has been killed")
        self._queue.remove(stop)
        return stop

    def await_exit(self, tid: int, patience: float = 0.5) -> None:
        """Resume a thread until its fatal signal has taken effect, so that no other thread runs first."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            stop = self.take(tid)
            if stop is None:
                time.sleep(_POLL)
                continue
            stop.resume()
            if stop.is_ending:
                return

    def _collect(self) -> bool:
        before = len(self._queue)
        try:
            while stop := self._wait(os.WNOHANG):
                self._queue.append(stop)
        except ChildProcessError:  # Nothing is traced at the moment.
            pass
        return len(self._queue) > before

    def _wait(self, options: int) -> PtraceStop | None:
        tid, status = os.waitpid(-1, options | ptrace.WALL)
        return PtraceStop(tid, status) if tid else None
