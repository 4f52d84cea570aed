"""Finds what a stopped thread was waiting for, from the system call that it is in."""

from __future__ import annotations

import os
from collections.abc import Collection

from ...common.logs import suppress
from ...common.processes.procfs import read_text
from ...report import FULL_PIPE, Thread, Wait
from ..native.machine import THIS
from ..native.memory import RemoteMemory

_MUTEX_OWNER = 8  # The offset of `__owner` in glibc's `pthread_mutex_t`.


def system_call(pid: int, tid: int) -> tuple[str | None, list[int]]:
    """The kind of call that a thread is blocked in, as `Machine.call_kind` names it, and its arguments."""
    number, arguments = _read_call(pid, tid)
    return THIS.call_kind(number) if THIS else None, arguments


def _read_call(pid: int, tid: int) -> tuple[int | None, list[int]]:
    number, *arguments = read_text(f"/proc/{pid}/task/{tid}/syscall").split() or [""]
    return int(number) if number.isdigit() else None, [int(argument, 16) for argument in arguments]


def wait_of(
    pid: int, tid: int, names: Collection[str], tids: Collection[int], memory: RemoteMemory
) -> Wait | None:
    """`names` are those of the thread's innermost native functions."""
    call, arguments = system_call(pid, tid)
    # An earlier stop interrupted a wait with a timeout, and Linux no longer says which call it was.
    if call == "restart":
        call = next((kind for kind in ("sleep", "poll") if any(kind in name for name in names)), "futex")
    if call == "futex":
        if any("pthread_mutex_" in name for name in names):
            owner = memory.word(arguments[0] + _MUTEX_OWNER, 4)
            return Wait("lock", "a native mutex", owner if owner in tids else None)
        if any("PyThread_acquire_lock" in name or "_PyMutex_Lock" in name for name in names):
            return Wait("lock")
        # pthread_join waits on a word that holds the other thread's id until that thread ends.
        joined = arguments[2] in tids and memory.word(arguments[0], 4) == arguments[2]
        return Wait("join", tid=arguments[2]) if joined else Wait("futex")
    if call == "io":
        with suppress(OSError):
            target = os.readlink(f"/proc/{pid}/fd/{arguments[0]}")
            if target.startswith("pipe:") and _writes_to_pipe(pid, tid):
                return Wait("pipe", FULL_PIPE)
            return Wait("pipe") if target.startswith(("pipe:", "socket:")) else Wait("file", target)
    return Wait(call) if call in ("poll", "sleep", "process") else None


def untraced_writer(pid: int) -> list[Thread]:
    """Describe a program that is not Python, and so is not traced, but only if it is blocked on its output."""
    name = read_text(f"/proc/{pid}/comm").strip()
    return [Thread(name, pid, pid, wait=Wait("pipe", FULL_PIPE))] if _writes_to_pipe(pid, pid) else []


def _writes_to_pipe(pid: int, tid: int) -> bool:
    """Whether a thread is blocked writing to a pipe. /proc gives a tracee's system call, and another's `wchan`."""
    number, arguments = _read_call(pid, tid)
    if THIS and THIS.call_name(number) in ("write", "writev"):
        with suppress(OSError):
            return os.readlink(f"/proc/{pid}/fd/{arguments[0]}").startswith("pipe:")
    return read_text(f"/proc/{pid}/task/{tid}/wchan").endswith("pipe_write")
