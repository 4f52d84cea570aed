"""The proxy: the process that was started as the kernel, once it has handed over to a child kernel.

It passes on signals and output, adopts the child kernel's orphans, and lives for as long as the child kernel
or a standby does. Then it ends as the last child kernel did.
"""

from __future__ import annotations

import codecs
import os
import queue
import resource
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Protocol

from ..common import protocol
from ..common.logs import log, log_exception, suppress
from ..common.packets import PacketLink
from ..common.processes.tree import send_signal
from ..common.signal_handlers import drain
from ..compat.cpython import start_hidden_thread
from ..compat.history import HistoryFile
from ..fresh.scope import cache_sources
from ..fresh.streams import PIPE_SIZE, Streams
from ..monitor.findings import Progress, Stalled
from ..monitor.watch import for_user, start_monitor
from ..report import Notice
from ..views import Gauge, show_notices
from .succession import Succession

_ENDING = (signal.SIGTERM, signal.SIGHUP)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)
_TOUCH_GAP = 0.05
_CLOSING_TIME = 2.0


class ProxyFrontEnd(Protocol):
    interrupts_all: bool  # Whether its interrupt reaches the child kernel without the proxy's help.
    comms: set[str]  # The comms on which something has been sent.
    finished: dict[str, None]  # The ids of the latest requests that have ended.

    def wait(self, descriptors: Iterable[int]) -> None: ...
    def write(self, name: str, text: str, parent: bytes | None = None) -> None: ...
    def echo(self, name: str, data: bytes) -> None: ...
    def flush(self, only: str | None = None) -> None: ...
    def handle(self, message: Any) -> None: ...
    def resend(self, hello: protocol.Hello, taken_care_of: Collection[str]) -> None: ...
    def start_over(self, restarted: protocol.Restarted) -> str | None: ...
    def close(self) -> None: ...


class ProxyTerminal:
    """The proxy's front end in a terminal. The child kernel uses the terminal itself, except for a cell's stderr."""

    interrupts_all = True

    def __init__(self) -> None:
        self.comms: set[str] = set()
        self.finished: dict[str, None] = {}

    def wait(self, descriptors: Iterable[int]) -> None:
        poller = select.poll()
        for descriptor in descriptors:
            poller.register(descriptor, select.POLLIN)
        poller.poll()

    def echo(self, name: str, data: bytes) -> None:
        with suppress(OSError):
            while data:
                data = data[os.write(2, data) :]

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    write = flush = handle = resend = start_over = close = _nothing


class _RequestNotes:
    """What the proxy records during an isolated cell, another request, or the idle time between two."""

    def __init__(self, begin: protocol.Begin | protocol.Protecting, front: ProxyFrontEnd) -> None:
        self.monitor = begin.monitor
        self.is_isolated = isinstance(begin, protocol.Begin)
        limit = begin.output_limit if isinstance(begin, protocol.Begin) else sys.maxsize
        self.parent: bytes | None = None  # The header of the request whose text is being written.
        self.streams = Streams((), limit, False, lambda name, text: front.write(name, text, self.parent))
        self.gauge = Gauge()
        self.interrupts = 0


class Proxy:
    def __init__(
        self,
        kernel: int,
        link: PacketLink,
        monitor: PacketLink,
        pipes: Mapping[int, str],
        history: HistoryFile,
        make_front_end: Callable[[Callable[[object], None]], ProxyFrontEnd],
    ) -> None:
        self._group, self._succession = kernel, Succession(kernel)
        self._link, self._monitor, self._history = link, monitor, history
        self._pipes = {
            fd: (name, codecs.getincrementaldecoder("utf-8")("replace")) for fd, name in pipes.items()
        }
        self._returncode: int | None = None  # The return code of the first death that has not been reported.
        self._last_returncode = 0
        self._testament: protocol.DeathReport | None = None
        self._attempt: _RequestNotes | None = None
        # This and `_sources` hold what came after the standby was taken.
        self._requests: list[protocol.Request] = []
        self._sources: dict[str, str] = {}
        self._touched = 0.0
        self._signals: list[int] = []
        self._ending = self._leaving = False
        # The child kernel may not read for a long time, and the proxy must never wait for it.
        self._outgoing: queue.SimpleQueue[object] = queue.SimpleQueue()
        start_hidden_thread("ipytriage link", self._send_all)
        self._front = make_front_end(self._outgoing.put)
        self._wakeup, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        for number in (signal.SIGINT, signal.SIGCHLD, signal.SIGQUIT, *_PASSED_ON):
            signal.signal(number, lambda number, _: self._signals.append(number))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for descriptor in pipes:
            os.set_blocking(descriptor, False)

    def run(self) -> NoReturn:
        self._reap()
        while self._has_kernel():
            links = [link.fileno() for link in (self._link, self._monitor) if not link.ended]
            self._front.wait([self._wakeup, *links, *self._pipes])
            drain(self._wakeup)
            self._take_output()
            while self._signals:
                self._take_signal(self._signals.pop(0))
        self._end()

    def _send_all(self) -> None:
        while True:
            self._link.send(self._outgoing.get())

    def _take_signal(self, number: int) -> None:
        if number == signal.SIGCHLD:
            self._reap()
        elif number == signal.SIGINT:
            self._interrupt(self._attempt)
        elif not (number == signal.SIGQUIT and self._front.interrupts_all):
            self._ending |= number in _ENDING
            send_signal(self._succession.kernel, number)

    def _interrupt(self, attempt: _RequestNotes | None) -> None:
        """Pass Stop on. During an isolated cell the monitor does so, once it has seen where the cell is."""
        log("the user has pressed Stop")
        delivered = self._front.interrupts_all
        if attempt:
            attempt.interrupts += 1
        if attempt and not attempt.is_isolated:  # Here the monitor only watches whether Stop is answered.
            if not delivered:
                send_signal(-self._group, signal.SIGINT)
            if attempt.monitor:
                self._monitor.send(protocol.Stop(delivered=True), wait=False)
        elif attempt and attempt.monitor:
            self._monitor.send(protocol.Stop(delivered), wait=False)
        elif attempt and attempt.interrupts > 1 and self._succession.standbys:
            send_signal(self._succession.kernel, signal.SIGKILL)
        elif not delivered:
            send_signal(-self._group, signal.SIGINT)

    def _reap(self) -> None:
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, returncode = ended[0], os.waitstatus_to_exitcode(ended[1])
                self._take_output()  # By now the monitor has sent the child kernel's pid.
                if pid == self._succession.kernel:
                    log("the child kernel, process %d, has ended with return code %d", pid, returncode)
                    self._succession.is_vacant, self._last_returncode = True, returncode
                    self._returncode = returncode if self._returncode is None else self._returncode
                    self._ending = self._leaving or (self._ending and -returncode in _ENDING)
                    if not self._ending:
                        self._monitor.send(protocol.Reaped(pid, returncode), wait=False)
                elif self._attempt and pid == self._attempt.monitor:
                    log("the monitor, process %d, has ended with return code %d", pid, returncode)
                    self._attempt.monitor = None

    def _has_kernel(self) -> bool:
        """Whether there is a child kernel, or will be one."""
        succession = self._succession
        if succession.is_vacant and not self._ending:
            self._take_output()
            if succession.is_vacant:
                succession.fill_vacancy()
            if succession.standbys:
                return True
            self._take_output()  # A new child kernel may have dropped the standbys meanwhile.
        return not succession.is_vacant

    def _take_output(self) -> None:
        """Take all that is waiting: first what Python printed, then the pipes' text, and then other messages."""
        for message in self._monitor.waiting():
            self._take_message(message)
        for message in self._link.waiting():
            if type(message) is tuple:
                self._write(*message)
            else:
                self._read_pipes()
                self._take_message(message)
        self._read_pipes()

    def _read_pipes(self) -> None:
        for descriptor, (name, decoder) in list(self._pipes.items()):
            try:
                data = os.read(descriptor, PIPE_SIZE)
            except BlockingIOError:
                continue
            except OSError:  # A pseudo-terminal gives EIO in the place of EOF.
                data = b""
            if not data:
                del self._pipes[descriptor]
                continue
            self._front.echo(name, data)
            self._write(name, decoder.decode(data), None)

    def _write(self, name: str, text: str | None, parent: bytes | None) -> None:
        if text is None:
            self._front.flush(name)
        elif self._attempt:
            self._attempt.parent = parent
            self._attempt.streams.take(name, text)
            self._touch()
        else:
            self._front.write(name, text, parent)

    def _touch(self) -> None:
        is_timed = self._attempt and self._attempt.is_isolated and self._attempt.monitor
        if is_timed and (now := time.monotonic()) - self._touched > _TOUCH_GAP:
            self._touched = now
            self._monitor.send(protocol.Touch(), wait=False)

    def _take_message(self, message: Any) -> None:
        attempt = self._attempt
        match message:
            case protocol.Heirs() | protocol.Succeeded():
                self._succession.note(message)
            case protocol.DropOrphans(monitors):
                self._succession.drop_those_of(monitors)
            case protocol.Begin():
                self._begin(message)
                self._renew()
            case protocol.Protecting(_, request):
                self._begin(message)
                self._requests += [request] if request else []
            case protocol.Alongside(request):
                self._requests.append(request)
            case protocol.Compiled(file):
                self._requests[-1:] = [replace(last, file=file) for last in self._requests[-1:]]
            case protocol.Renewed():
                self._renew()
            case protocol.Leaving():
                self._leaving = True
            case protocol.Hello():
                self._front.resend(message, {request.id for request in self._requests})
            case protocol.Sources(texts):
                cache_sources(texts)
                self._sources |= texts
            case protocol.DeathReport():
                self._testament = message
            case protocol.HistoryRows():
                self._history.write(message, lambda: None)
            case protocol.Question(token, body):
                self._answer(body, lambda value=None: self._outgoing.put(protocol.Answer(token, value)))
            case protocol.Touch():
                self._touch()
            case Progress() | Stalled() | protocol.Status() | Notice():
                try:
                    if attempt:
                        self._show(attempt.gauge, message)
                except (
                    Exception
                ) as error:  # The proxy's end would be the kernel's, and no gauge is worth that.
                    log_exception(error)
                    self._front.echo("stderr", traceback.format_exc().encode(errors="replace"))
            case _:
                self._touch()
                self._front.handle(message)

    def _begin(self, begin: protocol.Begin | protocol.Protecting) -> None:
        if self._attempt:
            self._attempt.gauge.close()
        self._attempt = _RequestNotes(begin, self._front)

    def _renew(self) -> None:
        self._returncode, self._requests, self._sources = None, [], {}
        self._front.comms.clear()

    def _answer(self, question: object, answer: Callable[..., None]) -> None:
        if isinstance(question, protocol.HistoryRows):
            self._history.write(question, answer)
        elif isinstance(question, protocol.StartMonitor):
            control = self._link.received_descriptors.pop()
            try:
                answer(start_monitor(control, question.environment))
            except OSError as error:
                answer(error)
            os.close(control)
        elif isinstance(question, protocol.Restarted):
            self._summarise()
            self._renew()
            answer(self._front.start_over(question))
        else:
            answer(self._summarise())

    def _summarise(self) -> protocol.Summary:
        attempt, returncode, death_report = self._attempt, self._returncode, self._testament
        self._attempt = self._returncode = self._testament = None
        summary = protocol.Summary(
            comms=frozenset(self._front.comms), returncode=returncode, death_report=death_report
        )
        if attempt:
            attempt.parent = None
            notices = attempt.streams.finish()
            errors = tuple(attempt.streams.last_errors(died=returncode is not None))
            summary = replace(summary, errors=errors, notices=notices, interrupts=attempt.interrupts)
        if returncode is not None:
            self._front.flush()
            requests, finished = tuple(self._requests), frozenset(self._front.finished)
            summary = replace(summary, sources=dict(self._sources), requests=requests, finished=finished)
        if attempt:
            attempt.gauge.close()
        return summary

    def _show(self, gauge: Gauge, event: Progress | Stalled | protocol.Status | Notice) -> None:
        if isinstance(event, protocol.Status):
            gauge.status(event.text)
        elif isinstance(event, Notice):
            show_notices([event])
        elif isinstance(shown := for_user(event, self._succession.kernel), Progress):
            gauge.memory(shown.sample, shown.limit)
        elif shown.unanswered:
            gauge.unanswered(shown.threads)
        else:
            gauge.stalled(shown.seconds, shown.threads)

    def _end(self) -> NoReturn:
        log("no child kernel is left, so the proxy ends with return code %d", self._last_returncode)
        self._succession.drop_all()
        timer = threading.Timer(_CLOSING_TIME, end_like, [self._last_returncode])
        timer.daemon = True
        if self._last_returncode < 0 and self._last_returncode != -signal.SIGKILL:
            signal.signal(-self._last_returncode, signal.SIG_DFL)
        timer.start()
        try:
            self._front.close()
        finally:
            end_like(self._last_returncode)


def end_like(returncode: int) -> NoReturn:
    if returncode < 0:
        # The proxy's core file would overwrite the child kernel's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.raise_signal(-returncode)
    os._exit(returncode if returncode >= 0 else 128 - returncode)
