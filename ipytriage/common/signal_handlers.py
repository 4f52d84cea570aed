"""Keeps Python's signal handlers from raising in ipytriage's own work around a cell.

Stop raises KeyboardInterrupt, and torch's SIGCHLD handler raises whenever one more DataLoader worker dies. Either
does so in whatever code is then running.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


def in_main_thread() -> bool:
    """Whether this is the main thread, which alone runs signal handlers and may set them."""
    return threading.current_thread() is threading.main_thread()


def ignore(*_: object) -> None:
    """Do nothing. Unlike SIG_IGN, this handler leaves dead workers to be reaped, and no new program inherits it."""


def drain(pipe: int) -> bool:
    """Empty a non-blocking pipe by which a handler or a thread wakes a loop, and return whether it held anything."""
    try:
        return bool(os.read(pipe, 2**16))
    except BlockingIOError:
        return False


@contextlib.contextmanager
def handled_by(handler: Callable[..., Any], *numbers: int) -> Iterator[None]:
    """Replace the Python handlers of these signals for a while. A handler that is set meanwhile stays."""
    handled = [number for number in numbers if in_main_thread() and callable(signal.getsignal(number))]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, old in previous.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, old)


def show_undisturbed(show: Callable[..., None], *arguments: Any, **named: Any) -> None:
    """Call `shell.showtraceback` with SIGCHLD ignored, since IPython gives up if anything is raised meanwhile."""
    with handled_by(ignore, signal.SIGCHLD):
        show(*arguments, **named)


class HeldSignals:
    """Between `hold` and `release`, SIGINT and SIGCHLD are only recorded."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._received: set[int] = set()

    @property
    def has_stop(self) -> bool:
        return signal.SIGINT in self._received

    @property
    def has_ended_child(self) -> bool:
        return signal.SIGCHLD in self._received

    def hold(self) -> None:
        self._stack.enter_context(
            handled_by(lambda number, _: self._received.add(number), signal.SIGINT, signal.SIGCHLD)
        )

    def release(self, deliver: bool = True) -> None:
        self._stack.close()
        received, self._received = self._received, set()
        for number in received if deliver else ():
            signal.raise_signal(number)
