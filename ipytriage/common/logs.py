"""ipytriage's own log. If IPYTRIAGE_LOG names a file, every process of ipytriage appends to it.

The `logging` module does not serve here. Its locks may be held when a process is copied or stopped, its open file
would be fenced at a takeover, and the user's own logging settings would apply to it. So each record opens the file,
writes once and closes it.
"""

import contextlib
import os
import sys
import time
from types import FrameType, TracebackType

VARIABLE = "IPYTRIAGE_LOG"
_MOST_FROM_ONE_PLACE = 20  # A loop that polls /proc would otherwise fill the log with the same exception.

_path = os.environ.get(VARIABLE)
if _path:
    # Processes that start later, in another folder, must find the same file.
    _path = os.environ[VARIABLE] = os.path.abspath(os.path.expanduser(_path))
_role = "kernel"
_counts: dict[str, int] = {}


def set_role(role: str) -> None:
    """Name this process in the log, by its name in docs/architecture.md."""
    global _role
    _role = role
    if _path:
        _write(sys._getframe(1), f"started by process {os.getppid()}")


def log(message: str, *values: object) -> None:
    """Record an event. `values` fill the message's % fields, and are formatted only if the log is on."""
    if _path:
        _write(sys._getframe(1), message % values if values else message)


def log_exception(error: BaseException) -> None:
    """Record an exception that the caller has caught and will not pass on."""
    if _path:
        _write_exception(sys._getframe(1), error, with_traceback=True)


def log_problem() -> str | None:
    """Why the log cannot be written, if it is on and cannot be."""
    try:
        _append("")
    except OSError as error:
        return f"{VARIABLE} names {_path}, which cannot be written: {error.strerror}. Name another file."
    return None


class suppress(contextlib.suppress):
    """`contextlib.suppress`, with each suppressed exception in the log."""

    def __init__(self, *kinds: type[BaseException]) -> None:
        super().__init__(*kinds)
        self._is_broad = Exception in kinds or BaseException in kinds

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        suppressed = bool(super().__exit__(kind, error, traceback))
        if _path and suppressed and error is not None:
            _write_exception(sys._getframe(1), error, with_traceback=self._is_broad)
        return suppressed


def _write_exception(caller: FrameType, error: BaseException, with_traceback: bool) -> None:
    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    _counts[place] = count = _counts.get(place, 0) + 1
    if count > _MOST_FROM_ONE_PLACE:
        return
    import traceback

    lines = traceback.format_exception(error) if with_traceback else traceback.format_exception_only(error)
    last = " (no more from this line)" if count == _MOST_FROM_ONE_PLACE else ""
    _write(caller, f"suppressed{last}: {''.join(lines).rstrip()}")


def _write(caller: FrameType, text: str) -> None:
    now = time.time()
    clock = f"{time.strftime('%H:%M:%S', time.localtime(now))}.{int(now % 1 * 1000):03}"
    module = str(caller.f_globals.get("__name__")).partition(".")[2]
    record = f"{clock} {_role}[{os.getpid()}] {module}:{caller.f_lineno} {text}"
    with contextlib.suppress(OSError):  # A full disk must not stop the work that is being logged.
        _append(record.replace("\n", "\n    ") + "\n")


def _append(text: str) -> None:
    if _path:
        file = os.open(_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, text.encode(errors="backslashreplace"))
        finally:
            os.close(file)
