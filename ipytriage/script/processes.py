"""Keeps the watcher's processes and descriptors out of the script's way."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable

from ..common.logs import log_exception, suppress

_FIRST_OWN_DESCRIPTOR = 900  # select() takes none above 1023, so the table is seldom smaller than that.


def fork(work: Callable[[], object]) -> int:
    """Do the work in a fork, which then ends. Returns its pid."""
    if pid := os.fork():
        return pid
    try:
        work()
        os._exit(0)
    except Exception as error:
        log_exception(error)
        traceback.print_exc()
    finally:
        os._exit(1)


def detach(work: Callable[[], object]) -> None:
    """Do the work in a process that is no child of this one, and that no terminal or process group reaches."""

    def leave() -> None:
        os.setsid()
        fork(work)

    if os.waitpid(fork(leave), 0)[1]:
        raise OSError("No process could be started to watch the script. Raise `ulimit -u`.")


def move_to_high_number(fd: int) -> int:
    """Make a descriptor inheritable, at a number that the script's own files and `dup2` calls will not want."""
    if sys.platform == "win32":
        os.set_handle_inheritable(fd, True)
        return fd
    import fcntl

    moved = fcntl.fcntl(fd, fcntl.F_DUPFD, min(_FIRST_OWN_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") * 3 // 4))
    os.close(fd)
    return moved


def close_all_but(*kept: int | None) -> None:
    """Close all descriptors but these and stderr, so that a pipe really ends when the script closes it."""
    if sys.platform == "win32":
        return
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    listed = os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
    for fd in set(map(int, listed)) - {0, 1, 2, *kept}:
        with suppress(OSError):  # The descriptor that listed the folder is closed already.
            os.close(fd)
