"""The child kernel's ties to the proxy: one link, and a thread that reads it."""

from __future__ import annotations

import contextlib
import linecache
import os
import queue
import secrets
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..common import protocol
from ..common.logs import suppress
from ..common.packets import PacketLink
from ..compat import cpython
from ..compat.ipykernel_parts import loop_descriptors
from ..monitor import is_user_file
from ..monitor.watch import Monitor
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
        """Those of the loop that the prompt waits in."""
        helpers = sys.modules.get("IPython.core.async_helpers")
        return loop_descriptors(getattr(helpers, "_asyncio_event_loop", None))[-2:]

    def _nothing(self, *_: Any) -> None:
        pass

    deliver = adopt = resend_widgets = _nothing


@dataclass(frozen=True)
class Ties:
    """The descriptors that lead to the proxy. Every child kernel has them under the same numbers."""

    proxy: int
    link: int
    monitors_link: int
    lifeline: int
    pipes: Mapping[int, int]  # Each for the standard stream with that number.

    @property
    def descriptors(self) -> list[int]:
        return [self.link, self.monitors_link, self.lifeline, *self.pipes.values()]


class ChildKernel:
    _current: ChildKernel | None = None

    def __init__(
        self, ties: Ties, link: PacketLink, line: MonitorLine, front: ChildFrontEnd, kept: Collection[int]
    ) -> None:
        """It can send at once, and receives nothing until `listen`."""
        self.ties, self.proxy, self.line, self.front = ties, ties.proxy, line, front
        self.pid = os.getpid()
        self._link, self._pipes, self._kept = link, ties.pipes, kept
        self._displaced: dict[int, int] = {}  # Copies of the standard streams that `capturing` has replaced.
        self._originals = {number: os.fstat(number) for number in ties.pipes}
        self._delivered = 0
        # The sizes of the files that the proxy has been sent. Isolating a cell can add lines to its file.
        self._known_sources: dict[str, object] = {}
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        self._reader: threading.Thread | None = None
        line.monitor.start = self._start_monitor
        ChildKernel._current = self

    @classmethod
    def here(cls) -> ChildKernel | None:
        """None before the handover, and in a worker or a throwaway copy."""
        return cls._current if cls._current and cls._current.pid == os.getpid() else None

    @property
    def monitor(self) -> Monitor:
        return self.line.monitor

    @property
    def descriptors(self) -> list[int]:
        """Those that stay in use through any takeover."""
        own = (*self.ties.descriptors, *self._kept, *self._displaced.values())
        return [0, 1, 2, *own, *self.line.descriptors, *self.front.descriptors]

    def first_stream(self, number: int) -> int:
        """Where stdout or stderr led when the kernel was started."""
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
        """The proxy shows where a stalled cell waits, and keeps what a death would lose."""
        new = {name: e for name, e in linecache.cache.copy().items() if self._known_sources.get(name) != e[0]}
        self._known_sources.update({name: e[0] for name, e in new.items() if not name.startswith("<timed")})
        entries = {name: entry for name, entry in new.items() if is_user_file(name)}
        if texts := {name: "".join(e[2]) for name, e in entries.items() if len(e) == 4 and e[1] is None}:
            self.tell(protocol.Sources(texts))

    def take_over(self) -> None:
        """In a standby that has become the child kernel. The proxy sends again what is not dealt with."""
        self.pid = os.getpid()
        self.line.reset()
        self.front.adopt()
        for answer in list(self._answers.values()):
            answer.put(None)
        self.listen()
        self.tell(protocol.Hello(self.pid, self._delivered))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Send what C code prints through the proxy, where it does not go already. A report quotes it."""
        saved = {}
        for number, pipe in self._pipes.items():
            with suppress(OSError):  # The user may have closed it.
                now = os.fstat(number)
                if os.path.samestat(now, self._originals[number]) and not os.path.samestat(
                    now, os.fstat(pipe)
                ):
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
        """The proxy starts it, so that it is no child of the user's process and outlives that."""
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
    """The threads that serve the kernel or its debugger, and not the user's code."""
    owners = ("IPython", "ipykernel", "ipytriage", "zmq")
    found = set()
    for thread in cpython.all_threads():
        owner = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        if owner.partition(".")[0] in owners and thread is not threading.current_thread():
            found.add(thread.native_id or 0)
    return frozenset(found)
