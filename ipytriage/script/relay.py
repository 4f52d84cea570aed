"""The process that passes a script's stderr on to a pipe or a terminal, and keeps the end of it.

It lasts as long as anything can write, so a job that outlives the script loses no output.
"""

from __future__ import annotations

import os
import select
import sys

from ..common.channel import Channel
from ..common.logs import set_role, suppress
from ..common.terminal import terminal_like
from .processes import close_all_but

if sys.platform != "win32":
    import fcntl
    import termios

KEPT_BYTES = 64 * 1024
_MOST_WAITING = 2**20  # No pipe holds more, unless root has allowed it.
_TERMINAL_POLL = 100  # The terminals are compared every this many milliseconds.
_OUTPUT_MODES = 1  # The index of `oflag` in what `tcgetattr` returns.


def open_ends() -> tuple[int, int]:
    """Return the end to read and the script's end. If stderr is a terminal, they are a terminal with its modes."""
    if not os.isatty(2):
        return os.pipe()
    outlet, inlet = terminal_like(2)
    termios.tcsetattr(inlet, termios.TCSANOW, termios.tcgetattr(2))
    # No input comes from here. A pager that cannot open it for reading uses /dev/tty.
    os.fchmod(inlet, 0o200)
    return outlet, inlet


class StderrRelay:
    def __init__(self, outlet: int, watcher: Channel) -> None:
        self._outlet, self._watcher = outlet, watcher
        self._tail = b""
        self._is_open = True
        self._modes = termios.tcgetattr(outlet) if os.isatty(2) else None

    def run(self) -> None:
        set_role("relay")
        close_all_but(self._outlet, self._watcher.fileno())
        os.set_blocking(self._outlet, False)
        poller = select.poll()
        poller.register(self._outlet, select.POLLIN)
        poller.register(self._watcher, select.POLLIN)
        poller.register(2, 0)  # This reports only that the reader has gone.
        while self._is_open:
            ready = dict(poller.poll(_TERMINAL_POLL if self._modes else None))
            self._copy()
            self._is_open &= 2 not in ready
            if self._watcher.fileno() in ready and not self._answer():
                poller.unregister(self._watcher)
        # The script's next write now fails as it would have, and the reader sees the end.
        for fd in (self._outlet, 1, 2):
            os.close(fd)
        while self._answer():
            pass

    def _answer(self) -> bool:
        """Send the watcher the tail of the output when it asks. Returns False once the watcher has gone."""
        try:
            self._watcher.receive()
            self._copy()
            self._watcher.send(self._tail)
        except EOFError:
            return False
        return True

    def _copy(self) -> None:
        """Pass on what is waiting. A writer that never pauses does not keep this from returning."""
        copied = 0
        while self._is_open and copied < _MOST_WAITING:
            try:
                data = self._read_terminal() if self._modes else os.read(self._outlet, KEPT_BYTES)
                self._is_open, self._tail = bool(data), (self._tail + data)[-KEPT_BYTES:]
                copied += len(data)
                _write_all(data)
            except BlockingIOError:
                return
            except (OSError, termios.error):
                self._is_open = False

    def _read_terminal(self) -> bytes:
        """Read output, and undo the script's terminal's CRLF translation if the real terminal will do it again."""
        try:
            data = os.read(self._outlet, KEPT_BYTES)
            with suppress(OSError):
                while data.endswith(b"\r") and (more := os.read(self._outlet, 1)):
                    data += more
        finally:
            self._match_terminals()
        translation = termios.OPOST | termios.ONLCR
        translates = termios.tcgetattr(2)[_OUTPUT_MODES] & translation == translation
        return data.replace(b"\r\n", b"\n") if translates else data

    def _match_terminals(self) -> None:
        """Copy the real terminal's size to the script's, and copy back the modes that curses, say, has set."""
        with suppress(OSError, termios.error):
            fcntl.ioctl(self._outlet, termios.TIOCSWINSZ, fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8)))
            if (modes := termios.tcgetattr(self._outlet)) != self._modes:
                self._modes = modes
                termios.tcsetattr(2, termios.TCSANOW, modes)


def _write_all(data: bytes) -> None:
    """Write whole lines in atomic pieces of at most PIPE_BUF bytes, so that other writers cannot split them."""
    start = 0
    while start < len(data):
        end = start + select.PIPE_BUF
        end = data.rfind(b"\n", start, end) + 1 or end
        try:
            start += os.write(2, data[start:end])
        except BlockingIOError:
            select.select([], [2], [])
