"""Tells a deliberate end of the kernel from a death, so that no standby takes over after one."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..common.logs import suppress
from ..monitor import is_user_file
from .program import replaced

_ENDING = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def announced(shell: Any, leave: Callable[[], None]) -> Iterator[None]:
    """Call `leave` before `exit()`, a shutdown, or `os._exit` or `os.kill` on a line of the user's ends the process.

    A library that exits is still a death, and so is a signal that stands for a fault.
    """

    def ends_us(pid: object, number: Any) -> bool:
        is_fatal = number in _ENDING and not signal.getsignal(number)  # SIG_DFL is 0.
        return is_fatal and pid == os.getpid()

    def wrap(function: Callable[..., Any], ends: Callable[..., bool]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*arguments: Any, **named: Any) -> Any:
            with suppress(TypeError, ValueError):  # If the arguments are wrong, the function itself says so.
                if is_user_file(sys._getframe(1).f_code.co_filename) and ends(*arguments, **named):
                    leave()
            try:
                return function(*arguments, **named)
            except BaseException as error:  # Keep this wrapper out of the user's traceback.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        call.__module__ = "os" if function.__module__ == "posix" else "signal"  # pickle looks for it there.
        return call

    def on_exit(change: Any) -> None:
        if change.new:
            leave()

    calls: list[tuple[Any, str, Callable[..., bool]]] = [
        (os, "_exit", lambda status: isinstance(status, int)),
        (os, "kill", ends_us),
        (signal, "raise_signal", lambda number: ends_us(os.getpid(), number)),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, ends in calls:
            stack.enter_context(replaced(module, name, wrap(getattr(module, name), ends)))
        shell.observe(on_exit, "exit_now")
        stack.callback(shell.unobserve, on_exit, "exit_now")
        atexit.register(leave)
        stack.callback(atexit.unregister, leave)
        yield
