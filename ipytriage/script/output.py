"""Tells the watcher when the script has written output, and what the last lines of its stderr were.

If stderr is a file, the script writes to it directly, so that a full disk fails that very write. A pipe or a terminal
cannot be read back, so there stderr goes through a relay. Stdout goes with it only if both lead to the same place,
which keeps their order.
"""

from __future__ import annotations

import ctypes
import os
import re
import socket
import stat
import sys

from ..common.channel import Channel
from ..common.fatal_lines import last_lines
from ..common.logs import suppress
from .processes import detach
from .relay import KEPT_BYTES, StderrRelay, open_ends

# The ranks of a job often share one log. These lines keep each rank's report out of the others' last lines.
REPORT_START, REPORT_END = "ipytriage: report of rank", "ipytriage: end of the report of rank"
_REPORT = re.compile(rf"^{REPORT_START} (\d+)$.*?(^{REPORT_END} \1$|\Z)", re.MULTILINE | re.DOTALL)
_KEPT_LINES = 200
IN_MODIFY = 2


class ScriptOutput:
    def __init__(self) -> None:
        self.inlets: dict[int, int] = {}  # The descriptors that replace the script's 1 and 2.
        self._relay: Channel | None = None
        self._writes: int | None = None
        self._stamps: list[tuple[int, int]] = []
        stderr = os.fstat(2)
        self._start = stderr.st_size
        self.is_file = stat.S_ISREG(stderr.st_mode)
        is_stream = stat.S_ISFIFO(stderr.st_mode) or stat.S_ISSOCK(stderr.st_mode) or os.isatty(2)
        is_null = os.path.samestat(stderr, os.stat(os.devnull)) and os.get_inheritable(2)
        if sys.platform != "win32" and (is_stream or is_null):
            self._start_relay((1, 2) if is_stream and os.path.sameopenfile(1, 2) else (2,))
        # On systems other than Linux, a write changes the time stamp of a pipe or a terminal too.
        self._stamped = [] if sys.platform == "linux" else [os.dup(1), os.dup(2)]

    @property
    def descriptors(self) -> list[int]:
        return [*self._stamped, *([self._relay.fileno()] if self._relay else [])]

    def notice_writes(self, pid: int) -> None:
        """Watch the script's stdout and stderr with inotify, which does not keep a pipe open as a duplicate would."""
        if sys.platform == "linux" and (fd := (libc := ctypes.CDLL(None)).inotify_init1(os.O_NONBLOCK)) >= 0:
            found = [libc.inotify_add_watch(fd, b"/proc/%d/fd/%d" % (pid, n), IN_MODIFY) for n in (1, 2)]
            self._writes = fd if max(found) >= 0 else None

    def may_have_grown(self) -> bool:
        """Whether anyone may have written to the script's stdout or stderr since the last call."""
        if self._stamped:
            stamps = [(found.st_size, found.st_mtime_ns) for found in map(os.fstat, self._stamped)]
            before, self._stamps = self._stamps, stamps
            return stamps != before
        try:
            return self._writes is None or bool(os.read(self._writes, 2**16))
        except BlockingIOError:
            return False

    def catch_up(self) -> bytes:
        """Wait until the relay has passed on everything written so far. Returns the last bytes of it."""
        with suppress(EOFError):
            if self._relay:
                self._relay.send(None)
                return bytes(self._relay.receive())
        return b""

    def last_lines(self, died: bool) -> list[str]:
        text = (self._read_back() if self.is_file else self.catch_up()).decode(errors="replace")
        return last_lines(_REPORT.sub("", text).splitlines(), _KEPT_LINES, died)

    def _start_relay(self, streams: tuple[int, ...]) -> None:
        outlet, inlet = open_ends()
        ours, theirs = socket.socketpair()
        with theirs:
            detach(lambda: StderrRelay(outlet, Channel(theirs)).run())
        os.close(outlet)
        self._relay, self.inlets = Channel(ours), dict.fromkeys(streams, inlet)

    def _read_back(self) -> bytes:
        with suppress(OSError), open(_path_of_stderr(), "rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - KEPT_BYTES, self._start if self._start <= size else 0))
            return file.read(KEPT_BYTES)
        return b""


def _path_of_stderr() -> bytes:
    if sys.platform == "darwin":
        import fcntl

        return fcntl.fcntl(2, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")
    return b"/proc/self/fd/2"
