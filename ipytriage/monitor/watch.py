"""The kernel's side of monitoring: a handle on the monitor process, and a watch over one child."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..common.channel import Channel
from ..common.commands import python_command
from ..common.debugger import not_followed
from ..common.logs import log, suppress
from ..common.processes import process_table
from ..common.processes.tree import ProcessTree, send_signal
from ..common.protocol import WATCH
from ..report import Report, StopReason
from .agent.channels import Channels, Ticket, open_channels
from .conclusion import Evidence, conclude_safely
from .findings import Event, Findings, Progress, Raised, Stalled
from .limits import Limits
from .memory.ceiling import Ceiling
from .memory.gpu import GpuMeter
from .observer import Observer
from .session import Session
from .stacks.tidy import sample_with_source, stuck_threads

PATIENCE = 30.0  # A monitor that is silent for this many seconds is assumed to be dead.
_TOUCH_GAP = 0.05
NO_MONITOR = "they need Linux. The frames shown are Python's own."
MONITOR_DIED = "the monitor process ended. It starts again with the next cell, so run this one again."
# The monitor must not run under the allocators, hooks and search paths that are meant for the user's code.
_NOT_FOR_MONITOR = ("PYTHONPATH", "PYTHONMALLOC", "PYTHONINSPECT", "PYTHONWARNINGS", "PYTHONDEVMODE")


def start_monitor(control: int, environment: Mapping[str, str]) -> int:
    """Start the monitor as a child of this process, and return its pid."""
    with not_followed():
        process = subprocess.Popen(
            python_command("monitor.server", control, "-S"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[control],
            cwd="/",
            env={name: value for name, value in environment.items() if name not in _NOT_FOR_MONITOR},
            start_new_session=True,
        )
    log("started monitor %s", process.pid)
    process.returncode = 0  # The process is reaped by its pid, so Popen must not wait for it.
    return process.pid


class Monitor:
    """Starts its process on first use, and again if it has died. The process ends when its parent does."""

    def __init__(self) -> None:
        self.start: Callable[[int, Mapping[str, str]], int] = start_monitor
        self._pid = 0
        self._control: socket.socket | None = None
        self._lock = threading.RLock()

    @property
    def pid(self) -> int | None:
        return self._pid if self._control and not self._has_ended(0) else None

    @property
    def descriptors(self) -> list[int]:
        return [self._control.fileno()] if self._control else []

    def watch(self, limits: Limits) -> Watch:
        channels, fds, dump_path = open_channels()
        link = None
        if sys.platform == "linux":
            with suppress(OSError):
                link = self.connect(WATCH, [channels.dump, channels.pipe or 0])
        ticket = Ticket(self.pid if link else None, dump_path)
        return Watch(self, limits, link, channels, ticket, fds)

    def ensure_started(self) -> socket.socket:
        """Returns the control socket, without waiting for the process to be ready."""
        with self._lock:
            return self._control if self._control and self.pid else self._launch()

    def connect(self, kind: bytes, descriptors: Sequence[int]) -> Channel:
        with self._lock:
            control = self.ensure_started()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(control, [kind], [theirs.fileno(), *descriptors])
            return Channel(ours)

    def close(self) -> None:
        with self._lock:
            if self.pid:
                send_signal(self._pid, signal.SIGTERM)
                self._has_ended(1)
            self.kill()

    def kill(self) -> None:
        """Unlike `close`, this leaves the children running."""
        if self.pid:
            send_signal(self._pid, signal.SIGKILL)
        if self._control:
            self._control.close()
            self._control = None
            with suppress(ChildProcessError):  # The proxy may be its parent.
                os.waitpid(self._pid, 0)

    def _has_ended(self, patience: float) -> bool:
        """The monitor never writes to the control socket, which is therefore readable only once it has ended."""
        assert self._control
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        return bool(poller.poll(1000 * patience))

    def _launch(self) -> socket.socket:
        self.kill()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            self._pid = self.start(theirs.fileno(), os.environ)
            on_failure.pop_all()
        self._control = ours
        return ours


def for_user(event: Event, child: int | None) -> Event:
    """Add source lines and a culprit to an event. The monitor cannot, since it lacks the cells' source."""
    if isinstance(event, Progress):
        return replace(event, sample=sample_with_source(event.sample))
    return replace(event, threads=stuck_threads(event.threads, child))


class Watch:
    """Passes each call to the session in the monitor, or to a session of its own if there is no monitor."""

    def __init__(
        self,
        monitor: Monitor,
        limits: Limits,
        link: Channel | None,
        channels: Channels,
        ticket: Ticket,
        fds: tuple[int, ...],
    ) -> None:
        self.ticket, self.fds = ticket, fds
        self._monitor, self._limits, self._link, self._channels = monitor, limits, link, channels
        self._session: Session | None = None
        self._child: int | None = None
        self._started: float | None = None
        self._paused = self._closed = False
        self._touched = 0.0
        self._events: list[Event] = []

    def attach(self, pid: int) -> None:
        """Returns once the child is traced, or once it is known that it cannot be."""
        self._child = pid
        if self._link:
            self._ask("attach", pid, self._limits, os.getpid())
        else:
            self._watch_locally()

    def start(self) -> None:
        self._started = time.monotonic()
        self._notify("start")

    def touch(self) -> None:
        if (now := time.monotonic()) - self._touched > _TOUCH_GAP:
            self._touched = now
            self._notify("touch")

    def pause(self, paused: bool) -> None:
        self._paused = paused
        self._notify("pause", paused)

    def lift_limits(self) -> None:
        """Returns once the session knows, since the child goes on to allocate at once."""
        self._limits = replace(self._limits, timeout=None, memory=None)
        self._ask("lift_limits")

    def expect_exit(self) -> None:
        self._notify("expect_exit")

    def snapshot(self) -> None:
        self._ask("snapshot")

    def stop(self, reason: StopReason) -> None:
        self._ask("stop", reason)

    def fileno(self) -> int:
        """A descriptor that is readable when `events` has something, or -1 if there is no monitor."""
        return self._link.fileno() if self._link else -1

    def events(self) -> list[Event]:
        try:
            while self._link:
                self._keep(self._link.receive(timeout=0))
        except TimeoutError:
            pass
        except EOFError:
            self._watch_locally()
        events, self._events = self._events + (self._session.tick() if self._session else []), []
        return [for_user(event, self._child) for event in events]

    def finish(
        self, returncode: int | None, completed: bool, raised: Raised | None, output: Sequence[str]
    ) -> Report:
        """Kill whatever the child left running, and make the report. Call this after the child has been reaped."""
        try:
            findings = self._ask("finish", returncode) or Findings()
            dump = self._channels.read_dump()
        finally:
            self._close()
        lines = tuple(line.rstrip("\r\n") for line in output)
        return conclude_safely(Evidence(self._child, returncode, completed, raised, lines, findings, dump))

    def abandon(self) -> None:
        if not self._closed:
            self._ask("finish", None)
            self._close()

    def _notify(self, method: str, *arguments: Any) -> None:
        if self._link:
            # If the channel is broken, the next call of `events` or `_ask` finds that out.
            with suppress(OSError):
                self._link.send((method, arguments, None))
        elif self._session:
            getattr(self._session, method)(*arguments)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._link:
            # Calls are numbered, since an interrupt can leave an earlier reply unread.
            number = time.monotonic_ns()
            try:
                self._link.send((method, arguments, number))
                while True:
                    message = self._link.receive(PATIENCE)
                    if isinstance(message, tuple) and message[0] == number:
                        return message[1]
                    self._keep(message)
            except TimeoutError:
                log("the monitor did not answer %s in time, so it is killed", method)
                self._monitor.kill()
                self._watch_locally()
            except (EOFError, OSError):
                self._watch_locally()
        return getattr(self._session, method)(*arguments) if self._session and method != "attach" else None

    def _keep(self, message: Any) -> None:
        if isinstance(message, (Progress, Stalled)):
            self._events.append(message)

    def _watch_locally(self) -> None:
        if self._link:
            self._link.close()
            self._link = None
        if self._child is None:
            return
        limits = self._limits
        if limits.timeout is not None and self._started is not None:
            limits = replace(limits, timeout=limits.timeout - (time.monotonic() - self._started))
        reason = MONITOR_DIED if sys.platform == "linux" else NO_MONITOR
        observer = Observer(ProcessTree(self._child, process_table()), self._channels, reason)
        log("watching process %s from here, since there is no monitor", self._child)
        gpu = GpuMeter(os.getpid(), True, limits.visible_gpus)
        self._session = Session(limits, observer, Ceiling.find(), gpu)
        if self._started is not None:
            self._session.start()
            self._session.pause(self._paused)

    def _close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._link:
            self._link.close()
        self._link = self._session = None
        self._channels.close()
        for fd in self.fds:
            os.close(fd)
        if self.ticket.dump_path:
            with suppress(OSError):
                os.remove(self.ticket.dump_path)
