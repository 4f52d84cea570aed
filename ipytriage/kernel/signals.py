"""Keeps Python's signal handlers out of ipytriage's own work around a cell."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator
from typing import Any

from ..common.threads import in_main_thread


@contextlib.contextmanager
def handled_by(handler: Any, *numbers: int) -> Iterator[None]:
    """Only the main thread runs handlers, or may set them. One that is set meanwhile stays."""
    in_main = in_main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, old in previous.items():
            if signal.getsignal(number) is handler:
                signal.signal(number, signal.SIG_DFL if old is None else old)


class HeldSignals:
    """While these are held, Stop and torch's handler for a dead worker cannot raise in the running code."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._came: set[int] = set()

    @property
    def has_stop(self) -> bool:
        return signal.SIGINT in self._came

    @property
    def has_ended_child(self) -> bool:
        return signal.SIGCHLD in self._came

    def hold(self) -> None:
        numbers = [number for number in (signal.SIGINT, signal.SIGCHLD) if callable(signal.getsignal(number))]
        self._stack.enter_context(handled_by(lambda number, _: self._came.add(number), *numbers))

    def release(self, deliver: bool = True) -> None:
        self._stack.close()
        came, self._came = self._came, set()
        for number in came if deliver else ():
            signal.raise_signal(number)
