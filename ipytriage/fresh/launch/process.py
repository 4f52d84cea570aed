"""A child process as the kernel holds it: its descriptors, its end, and how to fork one safely."""

import ctypes
import os
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import NoReturn

from ...common.channel import Channel
from ...common.logs import log_exception, suppress
from ...common.processes.procfs import read_text, thread_ids
from ...common.signal_handlers import drain
from ...compat.cpython import package_of
from ...state import cuda_fork_hazard
from ..child.streams import flush_native_streams
from . import openmp

PR_SET_PDEATHSIG = 1
# A child has no use for these threads, and they hold no lock that it needs.
HARMLESS_THREAD_OWNERS = (
    *("IPython", "_pydev_bundle", "_pydevd_bundle", "debugpy", "ipykernel", "ipytriage", "pydevd"),
    *("pytest_timeout", "tqdm", "zmq"),
)
HARMLESS_THREAD_NAMES = ("ZMQbg", "asyncio_", "jemalloc", "iou-")


class Child:
    """A child of this process. It makes its own session, and so its own process group."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self._ended = False
        self._end = self._open_end()

    def fileno(self) -> int | None:
        """Return a descriptor that becomes readable when the child ends, if the system has one."""
        return self._end

    def has_ended(self, wait: bool = False) -> bool:
        if not self._ended:
            self._ended = self._reap(wait)
        return self._ended

    def kill(self) -> None:
        """End the child and its process group."""
        with suppress(ProcessLookupError, PermissionError):
            if not self._ended:
                os.kill(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.has_ended(wait=True)
        if self._end is not None:
            os.close(self._end)
            self._end = None

    def _open_end(self) -> int | None:
        try:
            return os.pidfd_open(self.pid)
        except (AttributeError, OSError):
            return None

    def _reap(self, wait: bool) -> bool:
        try:
            pid, status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
        except ChildProcessError:  # Something in the notebook reaps all children, or ignores SIGCHLD.
            return True
        if pid:
            self.returncode = os.waitstatus_to_exitcode(status)
        return bool(pid)


class ChildDescriptors:
    """Both ends of the channel, stdout, stderr and the pipe for answers to Stop, between a kernel and one child."""

    def __init__(self) -> None:
        self._ours: list[int] = []
        self.theirs: list[int] = []
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours)
        self.theirs.append(theirs.detach())
        try:
            for _ in range(3):
                read, write = os.pipe()
                self._ours.append(read)
                self.theirs.append(write)
        except OSError:
            self.close()
            raise
        *self.outputs, self._answers = self._ours
        os.set_blocking(self._answers, False)

    def take_answer(self) -> bool:
        return drain(self._answers)

    def close_theirs(self) -> None:
        """Close the child's ends, of which it has its own copies now."""
        while self.theirs:
            os.close(self.theirs.pop())

    def close(self) -> None:
        self.close_theirs()
        self.channel.close()
        while self._ours:
            os.close(self._ours.pop())


def fork_child(serve: Callable[[], None]) -> Child:
    """Run `serve` in a fork of this process. The fork never returns from here."""
    runtimes = openmp.gnu_runtimes()
    openmp.pause(runtimes)
    flush_native_streams()
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside threads.
        pid = os.fork()
    if not pid:
        for runtime in runtimes:
            if not openmp.can_pause(runtime):
                runtime.omp_set_num_threads(1)
        run_as_child(parent, serve)
    return Child(pid)


def run_as_child(parent: int, serve: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        os.setsid()
        end_with_parent(parent)
        serve()
        status = 0
    except BaseException as error:
        log_exception(error)
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(status)


def end_with_parent(parent: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def idle_fork_hazard() -> str | None:
    """Say why a spare, which has only imported its libraries, cannot fork safely. Return None if it can."""
    if sys.platform != "linux":
        return "a fork is safe only on Linux"
    if thread := foreign_thread():
        return f"the thread {thread!r} is running, and a fork would leave it behind"
    return cuda_fork_hazard()


def foreign_thread() -> str | None:
    """Return the name of a thread that a fork would miss, if there is one."""
    threads = threading.enumerate()
    for thread in threads:
        if thread in (threading.current_thread(), threading.main_thread()):
            continue
        harmless = package_of(thread) in HARMLESS_THREAD_OWNERS
        if not (harmless or thread.name.startswith(HARMLESS_THREAD_NAMES)):
            return thread.name
    # A native thread that was given no name has the process's name, as OpenMP's and OpenBLAS's do.
    unnamed = _native_name(os.getpid())
    native = set(thread_ids(os.getpid())) - {thread.native_id for thread in threads}
    names = (name for name in map(_native_name, native) if name and name != unnamed)
    return next((name for name in names if not name.startswith(HARMLESS_THREAD_NAMES)), None)


def _native_name(tid: int) -> str:
    return read_text(f"/proc/self/task/{tid}/comm").strip()
