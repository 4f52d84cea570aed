"""Notes what a run reaches, or ends the run before it reaches anything new.

What a run *reaches* is each line of the user's code that it starts, and each existing file that it sets out to
change through Python. Lines are seen with `sys.settrace`, and files with an audit hook, in every thread and
forked worker.
"""

from __future__ import annotations

import errno
import os
import re
import sys
import threading
import time
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from ...monitor import is_user_file
from ...report import ExceptionInfo
from ..scratch import Scratch, shared_memory_names
from .journal import Journal
from .steps import trace_all_threads, user_frames

Place = tuple[str, int]  # A file and its line. Line 0 stands for a change to the file.
CELL = ""  # The file of the cell's own lines, which are numbered as in its Outline.

_REFUSAL = re.compile(
    r"permission denied|read-?only (file|database)|cannot be opened|unable to open|cross-device", re.I
)
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Each audit event maps the position of each path to that of its `dir_fd`, and says whether it follows a link.
_CHANGES: dict[str, tuple[dict[int, int | None], bool]] = {
    "open": ({0: None}, True),
    "os.truncate": ({0: None}, True),
    "os.chmod": ({0: 2}, True),
    "os.chown": ({0: 3}, True),
    "os.utime": ({0: 3}, True),
    "os.remove": ({0: 1}, False),
    "os.rmdir": ({0: 1}, False),
    "os.rename": ({0: 2, 1: 3}, False),
}
_GRACE = 2.0  # When one thread comes to a line that it may not run, the others get this many seconds to fail.


def is_top_level(function: str | None) -> bool:
    """Early versions of IPython 8 name a cell's code after its line."""
    return (function or "").startswith(("<module>", "<cell line"))


class ReachProbe:
    def __init__(
        self,
        scratch: Scratch,
        origins: Sequence[int],
        beyond: Mapping[Place, tuple[Place, ...]],
        allowed: frozenset[Place] | None,
        failure: ExceptionInfo | None,
    ) -> None:
        """`origins` gives the Outline's number for each line of this run's cell, or 0 for an added `pass`.

        `beyond` has the lines after the point of failure, each with the callers from which it may not be run.
        With `allowed`, nothing else may be reached. Without it, what is reached is noted.
        """
        self.journal = Journal(scratch.root)
        self._scratch, self._origins, self._beyond, self._allowed = scratch, origins, beyond, allowed
        self._stops_at_refusal = scratch.confined and not (failure and _REFUSAL.search(failure.message))
        self._cleared: set[tuple[str, int]] = set()
        self._cell_file: str | None = None

    def __call__(self, shell: Any) -> None:
        self._threads_before, self._shared_before = set(threading.enumerate()), shared_memory_names()
        self.journal.open()
        try:
            self._scratch.enter()
        except OSError as error:
            self._stop("unsafe", str(error))
        sys.addaudithook(self._on_audit)
        trace_all_threads(self._on_call)

    def _on_call(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if not is_user_file(file):
            return None
        if self._cell_file is None and is_top_level(frame.f_code.co_name):
            self._cell_file = file
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if event == "line" and (key := (frame.f_code.co_filename, frame.f_lineno)) not in self._cleared:
            place = self._place(frame)
            if place in self._beyond and self._beyond[place] == self._stack(frame)[1:]:
                self._stop_going_further()
            # Code that the run has generated has no fixed file name, so two runs cannot be compared by it.
            if place[1] and not self._scratch.holds(place[0]):
                self._reach(place)
            if place not in self._beyond:
                self._cleared.add(key)
        elif event == "exception" and self._stops_at_refusal and _REFUSAL.search(text := _text(argument[1])):
            lines = [line for file, line in self._stack(frame) if file == CELL and line]
            self._stop("refused", [lines[0] if lines else 0, text])
        return self._on_line

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in _CHANGES or (event == "open" and not arguments[2] & _WRITING):
            return
        positions, follows_link = _CHANGES[event]
        for position, folder in positions.items():
            if isinstance(arguments[position], int):
                continue
            path = os.fsdecode(arguments[position])
            if folder is not None and arguments[folder] >= 0:
                path = os.path.join(f"/proc/self/fd/{arguments[folder]}", path)
            head, name = (path, "") if follows_link else os.path.split(path)
            path = os.path.normpath(os.path.join(os.path.realpath(head), name))
            if file := self._users_file(path):
                self._reach((file, 0))
                # Landlock does not check a change of mode or time, and shared memory is exempt from its rules.
                if self._scratch.confined and not self._scratch.holds(path):
                    raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)

    def _users_file(self, path: str) -> str | None:
        return self._scratch.users_file(path, self._shared_before)

    def _place(self, frame: types.FrameType) -> Place:
        file, line = frame.f_code.co_filename, frame.f_lineno or 0
        if file != self._cell_file:
            return (self._users_file(file) if self._scratch.holds(file) else None) or file, line
        return CELL, self._origins[line - 1] if 0 < line <= len(self._origins) else 0

    def _stack(self, frame: types.FrameType) -> tuple[Place, ...]:
        return tuple(map(self._place, user_frames(frame)))

    def _reach(self, place: Place) -> None:
        if self._allowed is None:
            self.journal.add("reached", place)
        elif place not in self._allowed:
            self._stop_going_further()

    def _stop_going_further(self) -> NoReturn:
        deadline = time.monotonic() + _GRACE
        for thread in set(threading.enumerate()) - self._threads_before - {threading.current_thread()}:
            if thread.is_alive() and not thread.daemon:
                thread.join(max(deadline - time.monotonic(), 0))
        self._stop("went-further", True)

    def _stop(self, key: str, value: Any) -> NoReturn:
        try:
            self.journal.put(key, value)
        finally:
            self.journal.end_run()


def _text(error: BaseException) -> str:
    """Return the error's message, without running a `__str__` of the user's."""
    return str(error) if isinstance(error, OSError) else " ".join(a for a in error.args if type(a) is str)
