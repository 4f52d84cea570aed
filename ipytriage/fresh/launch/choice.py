"""The back end that was chosen for a cell, and whether a spare can fork its fresh children."""

import os
import sys
import threading
from dataclasses import dataclass
from typing import Literal

from ...state import cuda_fork_hazard

# A child has no use for these threads, and they hold no lock that it needs.
HARMLESS_THREAD_OWNERS = (
    *("IPython", "_pydev_bundle", "_pydevd_bundle", "debugpy", "ipykernel", "ipytriage", "pydevd"),
    *("pytest_timeout", "tqdm", "zmq"),
)
HARMLESS_THREAD_NAMES = ("ZMQbg", "asyncio_", "jemalloc", "iou-")


@dataclass(frozen=True)
class Choice:
    backend: Literal["fork", "fresh"]
    reason: str
    ignored_hazard: str | None = None  # Why the fork that the user asked for may misbehave.


def idle_fork_hazard() -> str | None:
    """The hazards of a process that has only imported its libraries, and run nothing."""
    if sys.platform != "linux":
        return "a fork is safe only on Linux"
    if thread := foreign_thread():
        return f"the thread {thread!r} is running, and a fork would leave it behind"
    return cuda_fork_hazard()


def foreign_thread() -> str | None:
    threads = threading.enumerate()
    for thread in threads:
        if thread in (threading.current_thread(), threading.main_thread()):
            continue
        owner = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        harmless = owner.partition(".")[0] in HARMLESS_THREAD_OWNERS
        if not (harmless or thread.name.startswith(HARMLESS_THREAD_NAMES)):
            return thread.name
    # A native thread that was given no name has the process's, as OpenMP's and OpenBLAS's do.
    unnamed = _native_name(str(os.getpid()))
    try:
        native = set(os.listdir("/proc/self/task")) - {str(thread.native_id) for thread in threads}
    except OSError:
        return None
    names = (name for name in map(_native_name, native) if name and name != unnamed)
    return next((name for name in names if not name.startswith(HARMLESS_THREAD_NAMES)), None)


def _native_name(tid: str) -> str | None:
    try:
        with open(f"/proc/self/task/{tid}/comm", "rb", buffering=0) as name:
            return name.read(64).decode(errors="replace").strip()
    except OSError:  # It has ended.
        return None
