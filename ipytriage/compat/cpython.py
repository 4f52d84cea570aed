"""What CPython keeps by process id or by thread, and a copy of the process has to put right."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from types import CodeType
from typing import Any

from .cpython_layout import tid_offset

_RUNTIME_SPAN = 2**19  # More than `_PyRuntime` takes in any version. It holds the GIL.
_LOOP_KEY = "__asyncio_running_event_loop__"
_tid_offset = functools.cache(tid_offset)


class Parked(BaseException):
    """Raised in a thread that must not go on in this process. Making it never ends, so no handler runs."""

    def __init__(self) -> None:
        threading.Event().wait()


def runtime_addresses() -> range:
    start = ctypes.addressof(ctypes.c_char.in_dll(ctypes.pythonapi, "_PyRuntime"))
    return range(start, start + _RUNTIME_SPAN)


def raise_in_thread(ident: ctypes.c_ulong, error: type[BaseException]) -> functools.partial[Any]:
    """A call that reads `ident` only when it is made, and that runs no bytecode."""
    return functools.partial(ctypes.pythonapi.PyThreadState_SetAsyncExc, ident, ctypes.py_object(error))


def start_hidden_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """It takes no signals, and debugpy does not stop it at a breakpoint."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    if not hasattr(signal, "pthread_sigmask"):
        thread.start()
        return thread
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, set(range(1, signal.SIGSYS)) - faults)
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread


def all_threads() -> tuple[threading.Thread, ...]:
    """As `threading.enumerate`, from which debugpy hides its own threads, ipykernel's and ipytriage's."""
    return tuple(vars(threading)["_active"].copy().values())


def is_foreign(thread: threading.Thread) -> bool:
    """Whether native code started it, and it has only called into Python."""
    return isinstance(thread, vars(threading)["_DummyThread"])


def fork_as_is() -> int:
    """`os.fork`, less what Python does to make the child a new program: it goes on as this one."""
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

    def api(name: str, *arguments: int) -> Any:
        call = ctypes.PYFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * len(arguments))(
            (name, ctypes.pythonapi)
        )
        return call(*arguments)

    state = api("PyInterpreterState_ThreadHead", api("PyInterpreterState_Get"))
    while state:
        values: Any = ctypes.cast(api("_PyThreadState_GetDict", state), ctypes.py_object).value
        if type(holder := values.get(_LOOP_KEY)).__name__ == "_RunningLoopHolder":
            pid = ctypes.c_int.from_address(
                id(holder) + object.__basicsize__ + ctypes.sizeof(ctypes.c_void_p)
            )
            if pid.value == old_pid:
                pid.value = os.getpid()
        state = api("PyThreadState_Next", state)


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


def read_timers() -> dict[int, tuple[float, float]]:
    timers = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
    return {timer: left for timer in timers if (left := signal.getitimer(timer))[0]}


def scheduled_work() -> Iterator[tuple[CodeType, Any]]:
    """The tasks and timers of this thread's event loop, each with the code that it would run. All have `cancel`."""
    asyncio = sys.modules.get("asyncio")
    if not asyncio or not (loop := asyncio._get_running_loop()):
        return
    for task in asyncio.all_tasks(loop) - {asyncio.current_task()}:
        if code := getattr(task.get_coro(), "cr_code", None):
            yield code, task
    for handle in (*getattr(loop, "_ready", ()), *getattr(loop, "_scheduled", ())):
        if code := getattr(handle._callback, "__code__", None):
            yield code, handle


def discard_native_stdout() -> None:
    """Forget what waits in the C library's buffer."""
    libc = ctypes.CDLL(None)
    libc["__fpurge"](ctypes.c_void_p.in_dll(libc, "stdout"))
