"""Receives Stop in the kernel while a child runs."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType

from ..common.logs import suppress
from ..common.signal_handlers import drain, in_main_thread


class Interrupts:
    """Counts interrupts instead of raising them, so that none can land in the middle of a commit."""

    def __init__(self) -> None:
        self.count = 0
        self._raising = False

    def __enter__(self) -> "Interrupts":
        self._read, self._write = os.pipe()
        os.set_blocking(self._read, False)
        os.set_blocking(self._write, False)
        self._installed = in_main_thread()
        if self._installed:
            self._previous = signal.signal(signal.SIGINT, self._note) or signal.default_int_handler
        return self

    def __exit__(self, *_: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, self._previous)
        os.close(self._read)
        os.close(self._write)

    def fileno(self) -> int:
        """Return a descriptor that is readable from an interrupt until `clear`."""
        return self._read

    def clear(self) -> None:
        drain(self._read)

    @contextlib.contextmanager
    def raising(self) -> Iterator[None]:
        """Raise each interrupt as well as counting it. This is for work that is safe to abandon."""
        self._raising = True
        try:
            yield
        finally:
            self._raising = False

    def check(self) -> None:
        if self.count:
            raise KeyboardInterrupt

    def _note(self, _number: int, _frame: FrameType | None) -> None:
        self.count += 1
        with suppress(BlockingIOError):
            os.write(self._write, b"!")
        if self._raising:
            self._raising = False
            raise KeyboardInterrupt
