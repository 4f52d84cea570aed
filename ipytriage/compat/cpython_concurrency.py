"""The private state of the standard library's threads, processes, futures, executors and shared values."""

import threading
from typing import Any

from .checks import UnsupportedVersionError, private, require

SHARED_MEMORY_DESCRIPTOR = "_fd"  # The attribute that `SharedMemory.close` closes.
_THREAD_ARGUMENTS = ("_target", "_args", "_kwargs", "_name", "_daemonic")


def _part(owner: object, path: str) -> Any:
    return private("Python", owner, path)


def thread_attributes(thread: threading.Thread) -> dict[str, Any]:
    """A thread's arguments and the user's attributes, without those that tie it to this process."""
    machinery = vars(threading.main_thread()).keys() - _THREAD_ARGUMENTS
    return {name: value for name, value in vars(thread).items() if name not in machinery}


def popen_of(process: object) -> Any:
    """What can be polled for a Popen or a multiprocessing Process, or None if it has not started."""
    return process if hasattr(process, "returncode") else _part(process, "_popen")


def future_outcome(future: object) -> tuple[BaseException | None, object]:
    """An asyncio future's exception and result. Its own methods would mark the exception as retrieved."""
    return _part(future, "_exception"), _part(future, "_result")


def executor_arguments(executor: object) -> tuple[object, ...]:
    """The positional arguments that a ThreadPoolExecutor or a ProcessPoolExecutor was made with."""
    setting = _part(executor, "_thread_name_prefix" if hasattr(executor, "_threads") else "_mp_context")
    if hasattr(executor, "_initializer"):
        initializer = _part(executor, "_initializer"), _part(executor, "_initargs")
    else:  # From Python 3.14, a thread pool keeps these in the context that it makes for each worker.
        context = _part(executor, "_create_worker_context")()
        initializer = getattr(context, "initializer", None), getattr(context, "initargs", ())
    return _part(executor, "_max_workers"), setting, *initializer


def executor_is_shut_down(executor: object) -> bool:
    return bool(_part(executor, "_shutdown" if hasattr(executor, "_threads") else "_shutdown_thread"))


def pool_is_closed(pool: object) -> bool:
    return bool(vars(pool).get("_state", "RUN") != "RUN")


def is_shared_value(data: object) -> bool:
    """Whether ctypes data came from `RawValue` or `RawArray`."""
    return type(getattr(data, "__dict__", {}).get("_wrapper")).__name__ == "BufferWrapper"


def new_shared_value(cls: type) -> object:
    from multiprocessing import sharedctypes

    return _part(sharedctypes, "_new_value")(cls)


def is_anonymous_lock(lock: object) -> bool:
    """Whether a multiprocessing lock has no named semaphore behind it, as with the `fork` start method."""
    return getattr(getattr(lock, "_semlock", None), "name", "") is None


def manager_is_shut_down(manager: object) -> bool:
    state = _part(manager, "_state")
    return bool(state.value == state.SHUTDOWN)


def manager_of(proxy: object) -> object:
    """The manager of a manager's object, or None if another process started it."""
    return _part(proxy, "_manager")


def authkey_of(proxy: object) -> bytes:
    return bytes(_part(proxy, "_authkey"))


def self_test() -> None:
    import asyncio
    import contextlib
    import ctypes
    from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
    from multiprocessing import get_context, managers, pool, shared_memory

    context = get_context("fork")
    require("Python", shared_memory.SharedMemory, SHARED_MEMORY_DESCRIPTOR)
    with contextlib.closing(asyncio.BaseEventLoop()) as loop:
        future = loop.create_future()
    future.set_result(1)
    manager = managers.BaseManager(authkey=b"key", ctx=context)
    proxy = managers.BaseProxy(managers.Token("", "", 0), "pickle", manager, incref=False)
    with (
        ThreadPoolExecutor(1, "name", print, (2,)) as threads,
        ProcessPoolExecutor(1, context, print, (2,)) as processes,
        pool.ThreadPool(1) as workers,
    ):
        were_open = not (
            executor_is_shut_down(threads) or executor_is_shut_down(processes) or pool_is_closed(workers)
        )
    if not (
        thread_attributes(threading.Thread()).keys() == set(_THREAD_ARGUMENTS)
        and popen_of(context.Process()) is None
        and future_outcome(future) == (None, 1)
        and executor_arguments(threads) == (1, "name", print, (2,))
        and executor_arguments(processes) == (1, context, print, (2,))
        and were_open
        and pool_is_closed(workers)
        and is_shared_value(new_shared_value(ctypes.c_int))
        and is_anonymous_lock(context.Lock())
        and not manager_is_shut_down(manager_of(proxy))
        and authkey_of(proxy) == b"key"
    ):
        raise UnsupportedVersionError.of("Python", "its threads, pools or shared values keep other state")
