"""Process pools and subprocesses, as a copy of their parent process finds them. They are not the copy's children."""

from __future__ import annotations

import functools
import importlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..common.logs import suppress
from ..common.processes.procfs import ProcTable
from .checks import UnsupportedVersionError, private, require

_LOKY = ("loky", "joblib.externals.loky")
_EXECUTORS = ("concurrent.futures.process", *(f"{package}.process_executor" for package in _LOKY))
_TRACKERS = (
    "multiprocessing.resource_tracker",
    *(f"{package}.backend.resource_tracker" for package in _LOKY),
)
# Replaced executors are kept alive here, since their finalisers would stop the old workers.
_REPLACED: list[object] = []
_POOL_PARTS = ("_worker_handler", "_task_handler", "_result_handler", "_state", "_cache", "_check_running")
_MANAGER_PARTS = ("processes", "executor_reference", "pending_work_items", "thread_wakeup")


class LostError(RuntimeError):
    """An object was used whose processes belonged to a child kernel that has died."""


@dataclass(frozen=True)
class Pools:
    """The worker processes, pools and executors that are running just before a snapshot."""

    children: tuple[Any, ...] = ()
    pools: tuple[Any, ...] = ()
    managers: tuple[Any, ...] = ()  # Each executor's managing thread.

    @classmethod
    def find(cls) -> Pools:
        """Find them, and check their private parts now, since a standby that has taken over cannot refuse."""
        children = tuple(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
        if not children:
            return cls()
        owners = (getattr(finalizer, "_weakref", lambda: None)() for finalizer in _finalizers())
        pools = [pool for pool in owners if _is_instance(pool, "multiprocessing.pool", "Pool")]
        managers = (
            t for name in _EXECUTORS for t in list(getattr(sys.modules.get(name), "_threads_wakeups", ()))
        )
        found = cls(
            children,
            tuple(pool for pool in pools if not _is_instance(pool, "multiprocessing.pool", "ThreadPool")),
            tuple(thread for thread in managers if thread.is_alive()),
        )
        for pool in found.pools:
            require("Python", pool, *_POOL_PARTS)
        for manager in found.managers:
            require("joblib" if "loky" in type(manager).__module__ else "Python", manager, *_MANAGER_PARTS)
        return found

    @property
    def workers(self) -> frozenset[int]:
        """The processes that serve only this one. A daemonic one is meant to end with its parent."""
        managed = (pid for thread in self.managers for pid in list(thread.processes))
        return frozenset({*managed, *(child.pid for child in self.children if child.daemon)})

    @property
    def threads(self) -> frozenset[int]:
        """The threads that talk to the workers. If revived, they would take silence for a death and act on it."""
        handlers = (t for p in self.pools for t in (p._worker_handler, p._task_handler, p._result_handler))
        return frozenset(thread.native_id for thread in (*handlers, *self.managers))

    def lose(self, why: str) -> tuple[list[object], list[object]]:
        """Make every use raise instead of waiting. Return the objects that now raise, and those that restart."""
        lost: list[object] = []
        restarted: list[object] = []
        for child in self.children:
            sys.modules["multiprocessing.process"]._children.discard(child)
            if child._popen is not None and child._popen.returncode is None:
                lose_process(child._popen, why)
                lost.append(child)
        for pool in self.pools:
            _lose_pool(pool, why)
            lost.append(pool)
        for thread in self.managers:
            if (executor := thread.executor_reference()) is not None:
                (restarted if _replace_executor(executor, why) else lost).append(executor)
            _fail_pending_work(thread, why)
        return lost, restarted


def lose_process(process: Any, why: str) -> None:
    """Make waiting for the process raise, since it would seem to exit with 0. It can still be ended."""
    entry = ProcTable().entry(process.pid)

    def send_signal(number: int) -> None:
        now = ProcTable().entry(process.pid)
        if entry and now and entry.started == now.started:
            os.kill(process.pid, number)

    refuse = functools.partial(_refuse, f"Process {process.pid} {why}")
    vars(process).update(poll=refuse, wait=refuse, communicate=refuse, send_signal=send_signal)
    vars(process).update(
        terminate=functools.partial(send_signal, signal.SIGTERM),
        kill=functools.partial(send_signal, signal.SIGKILL),
    )


def running_programs(objects: Iterable[object]) -> Iterator[Any]:
    for found in objects:
        if issubclass(type(found), subprocess.Popen):
            facts = vars(found)
            if facts.get("pid") and facts.get("returncode") is None and "poll" not in facts:
                yield found


def abandoned_programs() -> list[subprocess.Popen[bytes]]:
    """Return the programs whose Popen object was dropped while they ran."""
    return list(getattr(subprocess, "_active", None) or ())


def run_finalizers() -> None:
    """Unlink the named semaphores and stop the pools, as a normal exit would."""
    private("Python", importlib.import_module("multiprocessing.util"), "_run_finalizers")(0)


def set_temporary_folder(make_folder: Callable[[], str]) -> None:
    """Make multiprocessing keep its sockets and files in the folder that this function returns."""
    vars(importlib.import_module("multiprocessing.util"))["get_temp_dir"] = make_folder


def forget_reused_pools() -> None:
    """Make libraries forget the helper processes that they keep for reuse, so that they start new ones."""
    if forkserver := sys.modules.get("multiprocessing.forkserver"):
        server = forkserver._forkserver
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None
    for package in _LOKY:
        if loky := sys.modules.get(f"{package}.reusable_executor"):
            _REPLACED.append(vars(loky).copy())
            # Newer versions of loky keep one pool for each thread.
            held = {name: type(old)() for name, old in vars(loky).items() if isinstance(old, threading.local)}
            vars(loky).update(held, _executor=None, _executor_kwargs=None)
    if restart := getattr(sys.modules.get("torch._inductor.async_compile"), "after_fork", None):
        restart()


def stop_reused_pools() -> None:
    """End loky's idle pools. It starts new ones when they are next asked for."""
    for thread in Pools.find().managers:
        executor = thread.executor_reference()
        if (
            type(executor).__module__.startswith(("loky.reusable", "joblib."))
            and not thread.pending_work_items
        ):
            executor.shutdown(wait=True)


def tracker_descriptors() -> list[int]:
    """Return the pipes to the resource trackers. If one were closed, its tracker would unlink all shared memory."""
    return list(trackers().values())


def trackers() -> dict[str, int]:
    found = {name: getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS}
    return {name: tracker._fd for name, tracker in found.items() if tracker and tracker._fd is not None}


def adopt_trackers(inherited: dict[str, int]) -> None:
    """Give a new interpreter these resource trackers, as multiprocessing does for one that it has spawned."""
    for name, descriptor in inherited.items():
        with suppress(ImportError):
            importlib.import_module(name)._resource_tracker._fd = descriptor


def adopt_finalizers(old_pid: int) -> None:
    """Adopt the old process's finalisers. multiprocessing runs one only in the process that registered it."""
    for finalizer in _finalizers():
        if finalizer._pid == old_pid:
            finalizer._pid = os.getpid()
    if (heap := sys.modules.get("multiprocessing.heap")) and heap.BufferWrapper._heap._lastpid == old_pid:
        heap.BufferWrapper._heap._lastpid = os.getpid()


def _finalizers() -> list[Any]:
    return list(getattr(sys.modules.get("multiprocessing.util"), "_finalizer_registry", {}).values())


def _is_instance(value: object, module: str, name: str) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(module), name, ()))


def _refuse(text: str, *_: object, **__: object) -> NoReturn:
    raise LostError(text)


def _lose_pool(pool: Any, why: str) -> None:
    error = LostError(f"This pool {why}")
    pool._terminate.cancel()
    pool._state = "TERMINATE"
    vars(pool).update(_check_running=functools.partial(_refuse, str(error)), join=lambda: None)
    for job in list(pool._cache.values()):
        if hasattr(job, "_event"):
            job._success, job._value = False, error
            job._event.set()
        else:  # This job is the iterator of an `imap`.
            with job._cond:
                job._items.append((False, error))
                job._length = job._index
                job._cond.notify_all()


def _fail_pending_work(thread: Any, why: str) -> None:
    for name in _EXECUTORS:
        getattr(sys.modules.get(name), "_threads_wakeups", {}).pop(thread, None)
    thread.thread_wakeup._closed = True
    for item in list(thread.pending_work_items.values()):
        with suppress(sys.modules["concurrent.futures"].InvalidStateError):
            item.future.set_exception(LostError(f"The worker that had this task {why}"))


def _replace_executor(executor: Any, why: str) -> bool:
    """Disconnect an executor from its workers, and return whether it goes on working with new ones."""
    vars(executor)["shutdown"] = lambda *_, **__: None
    if (settings := _reuse_settings(executor)) is None:
        vars(executor)["submit"] = functools.partial(_refuse, f"This executor {why}")
        return False
    successor = functools.partial(type(executor).get_reusable_executor, executor._max_workers, **settings)
    vars(executor)["submit"] = lambda *arguments, **named: successor()[0].submit(*arguments, **named)
    return True


def _reuse_settings(executor: Any) -> dict[str, Any] | None:
    """Return the executor's settings if loky keeps it for reuse. Its users then expect it to be replaced."""
    for package in _LOKY:
        held = getattr(sys.modules.get(f"{package}.reusable_executor"), "__dict__", {})
        if own := held.get("_executor_storage"):
            held = {"_executor": own.executor, "_executor_kwargs": own.executor_kwargs}
        if held.get("_executor") is executor:
            return dict(held["_executor_kwargs"])
    return None


def self_test() -> None:
    import multiprocessing.forkserver
    from concurrent.futures import ProcessPoolExecutor

    require("Python", multiprocessing, "util._run_finalizers", "util.get_temp_dir")
    require("Python", multiprocessing, "forkserver._forkserver._forkserver_pid")
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        executor.submit(int).result()
        require("Python", pool, "_terminate.cancel")
        require("Python", pool.apply_async(int), "_event")
        require("Python", pool.imap(int, ()), "_cond", "_items", "_length", "_index")
        found = Pools.find()
        adopt_finalizers(os.getpid())
        if pool not in found.pools or len(found.workers) < 2 or len(found.threads) < 4 or not trackers():
            raise UnsupportedVersionError.of("Python", "its process pools cannot be found")
