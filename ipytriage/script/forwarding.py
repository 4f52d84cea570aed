"""Lets a watcher that is the script's parent stand in for it: it forwards signals, and stops and exits alike."""

from __future__ import annotations

import os
import signal
import socket
import sys
import time
from typing import NoReturn

from ..common.logs import suppress
from ..common.processes.tree import send_signal
from .processes import close_all_but, fork

_SPREAD = 0.2  # A sender that signals every process of a job is given this many seconds to reach them all.


class Forwarder:
    """Forwards the signals that the script has not also received. A sentinel process shows which those are.

    A signal does not say whether it was sent to one process or to many. The sentinel is an idle process in the same
    group, whose pid nobody knows. A signal that is pending there too went to the whole group or job.
    """

    def __init__(self, script: int) -> None:
        self._script = script
        self._waiting: list[tuple[float, int]] = []  # The time at which each signal is due, and its number.
        self._asked_to_stop = False
        self.line, theirs = socket.socketpair()
        with theirs:
            self._sentinel = fork(lambda: _sentinel(theirs))

    def tick(self) -> None:
        self._collect()
        while self._waiting and self._waiting[0][0] <= time.monotonic():
            _, number = self._waiting.pop(0)
            if self._script_has_had(number):
                self._forget(number)
            else:
                send_signal(self._script, number)

    def stop_like(self, number: int) -> None:
        """Stop this process as the script was stopped, for the shell to see. Returns when it is continued."""
        self._collect()
        # Whoever sent SIGSTOP to the script alone will also continue it alone.
        if number != signal.SIGSTOP or self._asked_to_stop:
            self._forget(signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
            self._asked_to_stop = False
            _take_default_action(number)

    def close(self) -> None:
        self.line.close()
        send_signal(self._sentinel, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(self._sentinel, 0)

    def _collect(self) -> None:
        while pending := signal.sigpending() - {signal.SIGCHLD}:
            number = signal.sigwait(pending)
            self._asked_to_stop |= number == signal.SIGTSTP
            self._waiting.append((time.monotonic() + _SPREAD, number))

    def _forget(self, *numbers: int) -> None:
        self._collect()
        self._waiting = [entry for entry in self._waiting if entry[1] not in numbers]

    def _script_has_had(self, number: int) -> bool:
        with suppress(OSError):
            self.line.send(bytes([number]))
            return self.line.recv(1) == b"\1" and os.getpgid(self._script) == os.getpgrp()
        return False


def _sentinel(line: socket.socket) -> None:
    close_all_but(line.fileno())
    os.closerange(1, 3)
    while asked := line.recv(1):
        was_pending = False
        while asked[0] in signal.sigpending():
            was_pending = bool(signal.sigwait([asked[0]]))
        line.send(bytes([was_pending]))


def exit_like(returncode: int) -> NoReturn:
    """End this process with a status as subprocess gives it, so that a shell or a launcher sees no difference."""
    if returncode < 0 and sys.platform != "win32":
        import resource

        # This process's core dump would overwrite the script's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _take_default_action(-returncode)
        returncode = 128 - returncode  # The first process of a container cannot signal itself.
    os._exit(returncode if returncode < 2**31 else returncode - 2**32)  # Windows has 32 bits of status.


def _take_default_action(number: int) -> None:
    if number not in (signal.SIGKILL, signal.SIGSTOP):
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, [number]))
