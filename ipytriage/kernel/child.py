"""The child kernel's connection to the proxy: one link, and a thread that reads it."""

from __future__ import annotations

import contextlib
import linecache
import os
import queue
import secrets
import signal
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

from ..common import protocol
from ..common.logs import log, set_role, suppress
from ..common.packets import PacketLink
from ..compat import cpython
from ..compat.ipykernel_parts import loop_descriptors
from ..compat.ipython_shell import prompt_loop
from ..monitor import is_user_file
from ..monitor.watch import Monitor
from ..report import Report
from .monitor_line import MonitorLine


class ChildFrontEnd(Protocol):
    @property
    def descriptors(self) -> list[int]: ...
    def deliver(self, delivery: protocol.Delivery) -> None: ...
    def adopt(self) -> None: ...
    def resend_widgets(self, comms: Collection[str]) -> None: ...


class ChildTerminal:
    @property
    def descriptors(self) -> list[int]:
        """The descriptors that wake the loop in which the prompt waits."""
        return loop_descriptors(prompt_loop())[-2:]

    def _nothing(self, *_: Any) -> None:
        pass

    deliver = adopt = resend_widgets = _nothing


@dataclass(frozen=True)
class ProxyDescriptors:
    """The descriptors that lead to the proxy. Every child kernel has them under the same numbers."""

    proxy: int
    link: int
    monitor_link: int
    lifeline: (
        int  # In Jupyter, Linux kills the child kernel's group when the proxy's end of this pipe closes.
    )
    pipes: Mapping[int, int]  # The pipes for what C code prints, by the number of their standard stream.

    @property
    def descriptors(self) -> list[int]:
        return [self.link, self.monitor_link, self.lifeline, *self.pipes.values()]


class ChildKernel:
    _current: ChildKernel | None = None

    def __init__(
        self,
        proxy_fds: ProxyDescriptors,
        link: PacketLink,
        line: MonitorLine,
        front: ChildFrontEnd,
        kept: Collection[int],
    ) -> None:
        """The new object can send at once. It receives nothing until `listen` is called."""
        self.proxy_fds, self.proxy, self.line, self.front = proxy_fds, proxy_fds.proxy, line, front
        self.pid = os.getpid()
        self._link, self._pipes, self._kept = link, proxy_fds.pipes, kept
        self._displaced: dict[int, int] = {}  # Copies of the standard streams that `capturing` has replaced.
        self._originals = {number: os.fstat(number) for number in proxy_fds.pipes}
        self._delivered = 0
        # This holds the size of each file that the proxy has been sent. Isolating a cell can add lines to its file.
        self._known_sources: dict[str, object] = {}
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        self._reader: threading.Thread | None = None
        line.monitor.start = self._start_monitor
        ChildKernel._current = self

    @classmethod
    def here(cls) -> ChildKernel | None:
        """Return the ChildKernel. There is none before the handover, in a worker or in a throwaway copy."""
        return cls._current if cls._current and cls._current.pid == os.getpid() else None

    @property
    def monitor(self) -> Monitor:
        return self.line.monitor

    @property
    def descriptors(self) -> list[int]:
        """The descriptors that stay in use through any takeover."""
        own = (*self.proxy_fds.descriptors, *self._kept, *self._displaced.values())
        return [0, 1, 2, *own, *self.line.descriptors, *self.front.descriptors]

    def first_stream(self, number: int) -> int:
        """Return the descriptor to which stdout or stderr led when the kernel was started."""
        logs = parts.logs if (parts := getattr(self.front, "parts", None)) else {}
        return int(logs.get("stdout" if number == 1 else "stderr", self._displaced.get(number, number)))

    def listen(self) -> None:
        if self._reader is None or not self._reader.is_alive():
            self._reader = cpython.start_hidden_thread("ipytriage link", self._read)

    def tell(self, message: object) -> None:
        self._link.send(message)

    def ask(self, question: Any, descriptors: Sequence[int] = ()) -> Any:
        if self.pid != os.getpid() or self._reader is None:
            return None
        token = secrets.randbits(62)
        self._answers[token] = answer = queue.SimpleQueue[Any]()
        try:
            return answer.get() if self._link.send(protocol.Question(token, question), descriptors) else None
        finally:
            del self._answers[token]

    def send_sources(self) -> None:
        """Send the proxy any new code. It shows where a stalled cell waits, and keeps what a death would lose."""
        new = {name: e for name, e in linecache.cache.copy().items() if self._known_sources.get(name) != e[0]}
        self._known_sources.update({name: e[0] for name, e in new.items() if not name.startswith("<timed")})
        entries = {name: entry for name, entry in new.items() if is_user_file(name)}
        if texts := {name: "".join(e[2]) for name, e in entries.items() if len(e) == 4 and e[1] is None}:
            self.tell(protocol.Sources(texts))

    def die_with(self, report: Report) -> NoReturn:  # type: ignore[misc]
        """End this process so that its standby takes over, and leave the report for that standby."""
        log("the child kernel ends itself, so that its standby takes over")
        self.tell(protocol.DeathReport(report))
        os.kill(os.getpid(), signal.SIGKILL)

    def take_over(self) -> None:
        """Make this standby the child kernel. The proxy then sends the requests that have not started again."""
        set_role("child kernel")
        log("this standby has taken over from process %d", self.pid)
        self.pid = os.getpid()
        self.line.reset()
        self.front.adopt()
        for answer in list(self._answers.values()):
            answer.put(None)
        self.listen()
        self.tell(protocol.Hello(self.pid, self._delivered))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Send what C code prints through the proxy, unless it goes there already, so that a report can quote it."""
        saved = {}
        for number, pipe in self._pipes.items():
            with suppress(OSError):  # The user may have closed it.
                now = os.fstat(number)
                is_original = os.path.samestat(now, self._originals[number])
                if is_original and not os.path.samestat(now, os.fstat(pipe)):
                    saved[number] = os.dup(number)
                    os.dup2(pipe, number)
        displaced, self._displaced = self._displaced, self._displaced | saved
        try:
            yield
        finally:
            self._displaced = displaced
            for number, original in saved.items():
                with suppress(OSError):
                    if os.path.sameopenfile(number, self._pipes[number]):
                        os.dup2(original, number)
                os.close(original)

    def _start_monitor(self, control: int, environment: Mapping[str, str]) -> int:
        """Have the proxy start the monitor, so that it is no child of the user's process and outlives it."""
        pid = self.ask(protocol.StartMonitor(dict(environment)), [control])
        if not isinstance(pid, int):
            raise pid or ConnectionError("the proxy did not answer")
        return pid

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message = self._link.receive()
                if isinstance(message, protocol.Answer):
                    if answer := self._answers.get(message.token):
                        answer.put(message.value)
                elif message.pid == os.getpid() and message.number > self._delivered:
                    self._delivered = message.number
                    self.front.deliver(message)


def kernel_threads() -> frozenset[int]:
    """Return the native ids of the other threads that serve the kernel, and not the user's code."""
    owners = ("IPython", "ipykernel", "ipytriage", "zmq")
    others = (thread for thread in cpython.all_threads() if thread is not threading.current_thread())
    return frozenset(thread.native_id or 0 for thread in others if cpython.package_of(thread) in owners)
