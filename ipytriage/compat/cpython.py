"""CPython's private state: threads, event loops and frames. A copy of a process has to correct much of it."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType
from typing import Any

from ..common.signals import FAULT_SIGNALS
from .checks import UnsupportedVersionError, private, require
from .cpython_layout import c_api, tid_offset

_RUNTIME_SPAN = 2**19  # This is more than `_PyRuntime`, which holds the GIL, takes in any version.
_LOOP_KEY = "__asyncio_running_event_loop__"
# In Python 3.15 `PyThreadState._whence` has this offset, and these values for a thread that `threading` started.
_WHENCE, _WHENCE_THREADING, _WHENCE_THREADING_DAEMON = 44, 3, 6
_tid_offset = functools.cache(tid_offset)


class Parked(BaseException):
    """This is raised in a thread that must not go on in this process. It blocks as it is made, so no handler runs."""

    def __init__(self) -> None:
        threading.Event().wait()


def check_for_takeover() -> None:
    """Check the parts that a standby needs as it takes over, since it would then be too late to refuse."""
    import asyncio

    require("Python", asyncio, "_get_running_loop", "_set_running_loop", "_enter_task", "_leave_task")
    require("Python", threading, "_active", "_DummyThread")
    require("Python", _thread, "_count")
    require("Python", ctypes.pythonapi, "_PyRuntime", "PyThreadState_SetAsyncExc")
    # These names belong to 3.14, to 3.13 and to earlier versions.
    names = ("_os_thread_handle", "_handle", "_tstate_lock")
    if not any(hasattr(threading.main_thread(), name) for name in names):
        raise UnsupportedVersionError.of("Python", "a thread has no `_os_thread_handle` to mark it as ended")


def interpreter_flags() -> list[str]:
    """Return the command-line options that give a new interpreter the settings of this one."""
    return list(private("Python", subprocess, "_args_from_interpreter_flags")())


def runtime_addresses() -> range:
    start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    return range(start, start + _RUNTIME_SPAN)


def raise_in_thread(ident: ctypes.c_ulong, error: type[BaseException]) -> functools.partial[Any]:
    """Return a call that raises `error` in a thread. It reads `ident` only when it is made, and runs no bytecode."""
    return functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, ident, ctypes.py_object(error))


def start_hidden_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread that takes no signal but a fault, and that debugpy does not stop at a breakpoint."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    faults = {signal.Signals[name] for name in FAULT_SIGNALS}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, set(range(1, signal.SIGSYS)) - faults)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def all_threads() -> tuple[threading.Thread, ...]:
    """Return what `threading.enumerate` would if debugpy did not hide its own threads, ipykernel's and ours."""
    return tuple(vars(threading)["_active"].copy().values())


def thread_count() -> int:
    """Return how many threads Python has started that are still running, the main thread included."""
    return _thread._count() + 1


def target_of(worker: object) -> object:
    """Return the function that a Thread or a Process runs, or its class if it overrides `run`."""
    return getattr(worker, "_target", None) or type(worker)


def package_of(thread: threading.Thread) -> str:
    """Return the top-level package whose code the thread was started to run."""
    return (getattr(target_of(thread), "__module__", None) or type(thread).__module__).partition(".")[0]


def is_foreign(thread: threading.Thread) -> bool:
    """Whether native code started the thread, which has only called into Python."""
    return isinstance(thread, vars(threading)["_DummyThread"])


def fork_as_is() -> int:
    """Fork, and undo the at-fork handlers of asyncio and `random`, so that the child goes on as this program."""
    asyncio, random = sys.modules.get("asyncio"), sys.modules.get("random")
    loop = asyncio and asyncio._get_running_loop()
    task = asyncio and loop and asyncio.current_task()
    numbers = random and random.getstate()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of any fork beside threads.
        pid = os.fork()
    if not pid and random:
        random.setstate(numbers)
    if not pid and asyncio and loop:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        if task and asyncio.current_task() is None:
            asyncio._enter_task(loop, task)
    return pid


@contextlib.contextmanager
def outside_event_loop() -> Iterator[None]:
    """Let this thread run another asyncio loop, while the one that it is in waits."""
    import asyncio

    loop = asyncio._get_running_loop()
    task = loop and asyncio.current_task()
    if loop and task:
        asyncio._leave_task(loop, task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)
        if loop and task:
            asyncio._enter_task(loop, task)


def adopt_running_loops(old_pid: int) -> None:
    """Up to Python 3.11 each thread's running loop is kept with a pid, and is ignored in another process.

    A thread may be in the middle of a callback, so it cannot be asked to set its loop again.
    """
    if sys.version_info >= (3, 12):
        return
    for state in _thread_states():
        values: Any = ctypes.cast(
            c_api("_PyThreadState_GetDict", ctypes.c_void_p)(state), ctypes.py_object
        ).value
        if type(holder := values.get(_LOOP_KEY)).__name__ == "_RunningLoopHolder":
            pid = ctypes.c_int.from_address(
                id(holder) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
            )
            if pid.value == old_pid:
                pid.value = os.getpid()


def _thread_states() -> Iterator[int]:
    """Yield the address of each thread's `PyThreadState`."""
    state = c_api("PyInterpreterState_ThreadHead", ctypes.c_void_p)(c_api("PyInterpreterState_Get")())
    while state:
        yield state
        state = c_api("PyThreadState_Next", ctypes.c_void_p)(state)


def _origins_of_threads() -> Iterator[ctypes.c_int]:
    return (ctypes.c_int.from_address(state + _WHENCE) for state in _thread_states())


def adopt_threads(absent: Collection[int]) -> None:
    """Give each revived thread its new id, and let those that are absent count as ended."""
    running = sys._current_frames()
    for thread in all_threads():
        if thread.ident in absent:
            _mark_ended(thread)
        elif thread.ident in running:
            vars(thread)["_native_id"] = ctypes.c_int.from_address(thread.ident + _tid_offset()).value


def _mark_ended(thread: Any) -> None:
    if handle := getattr(thread, "_os_thread_handle", None) or getattr(thread, "_handle", None):
        handle._set_done()
        # From Python 3.13, a list in C names the threads to wait for at exit, and only a thread can leave it.
        vars(threading)["_thread_shutdown"] = _join_remaining_threads
    elif lock := getattr(thread, "_tstate_lock", None):
        lock.release()
        thread._stop()
    vars(threading)["_active"].pop(thread.ident, None)


def _join_remaining_threads() -> None:
    own = (threading.current_thread(), threading.main_thread())
    while left := [one for one in all_threads() if not one.daemon and one not in own and one.is_alive()]:
        left[0].join()
    if sys.version_info >= (3, 15):
        # Python calls this again until every thread's state is a daemon's, and an absent thread keeps its state.
        for origin in _origins_of_threads():
            if origin.value == _WHENCE_THREADING:
                origin.value = _WHENCE_THREADING_DAEMON


def read_timers() -> dict[int, tuple[float, float]]:
    timers = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    return {timer: left for timer in timers if (left := signal.getitimer(timer))[0]}


def scheduled_work() -> Iterator[tuple[CodeType, Any]]:
    """Yield the tasks and timers of this thread's event loop, each with its code. All of them have `cancel`."""
    asyncio = sys.modules.get("asyncio")
    if not asyncio or not (loop := asyncio._get_running_loop()):
        return
    for task in asyncio.all_tasks(loop) - {asyncio.current_task()}:
        if code := getattr(task.get_coro(), "cr_code", None):
            yield code, task
    for handle in (*getattr(loop, "_ready", ()), *getattr(loop, "_scheduled", ())):
        if code := getattr(handle._callback, "__code__", None):
            yield code, handle


def store_locals(frame: FrameType) -> None:
    """Make changes to `frame.f_locals` reach the frame's variables. From Python 3.13 they do so by themselves."""
    if sys.version_info < (3, 13):
        private("Python", ctypes.pythonapi, "PyFrame_LocalsToFast")(ctypes.py_object(frame), 0)


def advance_count(counter: enumerate[Any], amount: int) -> bool:
    """Add to the count of an `enumerate`, and return whether that was possible.

    It has no `__setstate__`. The count is its first field, which is compared with its pickle before it is written.
    """
    if sys.implementation.name != "cpython":
        return False
    field = ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)
    if field.value != counter.__reduce__()[1][1]:
        return False
    field.value += amount
    return True


def discard_native_stdout() -> None:
    """Drop the text that waits in the C library's buffer for stdout."""
    libc = ctypes.CDLL(None)
    libc["__fpurge"](ctypes.c_void_p.in_dll(libc, "stdout"))


def self_test() -> None:
    check_for_takeover()
    interpreter_flags()
    with outside_event_loop():
        adopt_running_loops(os.getpid())
    list(scheduled_work())
    finish = threading.Event()
    thread = start_hidden_thread("ipytriage self-test", finish.wait)
    native_id = thread.native_id
    adopt_threads(absent=())
    is_known = thread in all_threads() and thread_count() > 1 and target_of(thread) == finish.wait
    if sys.version_info >= (3, 15):
        is_known = is_known and next(_origins_of_threads()).value == _WHENCE_THREADING_DAEMON
    finish.set()
    if not is_known or is_foreign(thread) or thread.native_id != native_id:
        raise UnsupportedVersionError.of("Python", "its threads are not kept where they used to be")
    counter = enumerate("a")
    if not advance_count(counter, 2) or next(counter) != (2, "a"):
        raise UnsupportedVersionError.of("Python", "the count of an `enumerate` cannot be set")
    frame = sys._getframe()
    frame.f_locals["is_known"] = False
    store_locals(frame)
    if is_known:
        raise UnsupportedVersionError.of("Python", "a frame's variables cannot be set")
