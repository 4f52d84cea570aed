"""Process pools and programs, in a copy of the process that started them. They are not the copy's children."""

from __future__ import annotations

import functools
import importlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

from ..common.logs import suppress
from ..common.processes.procfs import ProcTable

_LOKY = ("loky", "joblib.externals.loky")
_EXECUTORS = ("concurrent.futures.process", *(f"{package}.process_executor" for package in _LOKY))
_TRACKERS = (
    "multiprocessing.resource_tracker",
    *(f"{package}.backend.resource_tracker" for package in _LOKY),
)
_REPLACED: list[object] = []  # They are kept alive, since their finalisers would stop the old workers.


class LostError(RuntimeError):
    """An object was used whose processes belonged to a child kernel that has died."""


@dataclass(frozen=True)
class Pools:
    """Those that are running, as found just before a snapshot."""

    children: tuple[Any, ...] = ()
    pools: tuple[Any, ...] = ()
    managers: tuple[Any, ...] = ()  # Each executor's managing thread.

    @classmethod
    def find(cls) -> Pools:
        children = tuple(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
        if not children:
            return cls()
        owners = (getattr(finalizer, "_weakref", lambda: None)() for finalizer in _finalizers())
        pools = [pool for pool in owners if _is_instance(pool, "multiprocessing.pool", "Pool")]
        managers = (
            t for name in _EXECUTORS for t in list(getattr(sys.modules.get(name), "_threads_wakeups", ()))
        )
        return cls(
            children,
            tuple(pool for pool in pools if not _is_instance(pool, "multiprocessing.pool", "ThreadPool")),
            tuple(thread for thread in managers if thread.is_alive()),
        )

    @property
    def workers(self) -> frozenset[int]:
        """The processes that serve only this one. A daemonic one is meant to end with its parent."""
        managed = (pid for thread in self.managers for pid in list(thread.processes))
        return frozenset({*managed, *(child.pid for child in self.children if child.daemon)})

    @property
    def threads(self) -> frozenset[int]:
        """Those that talk to the workers. They would take silence for a death, and start or kill processes."""
        handlers = (t for p in self.pools for t in (p._worker_handler, p._task_handler, p._result_handler))
        return frozenset(thread.native_id for thread in (*handlers, *self.managers))

    def lose(self, why: str) -> tuple[list[object], list[object]]:
        """Make every use raise instead of waiting. Returns the objects that do so, and those that restart."""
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
    """Waiting for a process that is no child would give the status 0. It can still be ended."""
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


def forget_reused_pools() -> None:
    """Libraries keep some helper processes for reuse. After this they start new ones."""
    if forkserver := sys.modules.get("multiprocessing.forkserver"):
        server = forkserver._forkserver
        server._forkserver_address = server._forkserver_alive_fd = server._forkserver_pid = None
    for package in _LOKY:
        if loky := sys.modules.get(f"{package}.reusable_executor"):
            _REPLACED.append(vars(loky).copy())
            # Newer versions keep one pool for each thread.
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
    """The pipes on which shared memory is registered. Closing one would have it all unlinked."""
    return list(trackers().values())


def trackers() -> dict[str, int]:
    found = {name: getattr(sys.modules.get(name), "_resource_tracker", None) for name in _TRACKERS}
    return {name: tracker._fd for name, tracker in found.items() if tracker and tracker._fd is not None}


def adopt_trackers(inherited: dict[str, int]) -> None:
    """In a new interpreter, as multiprocessing does in one that it has spawned."""
    for name, descriptor in inherited.items():
        with suppress(ImportError):
            importlib.import_module(name)._resource_tracker._fd = descriptor


def adopt_finalizers(old_pid: int) -> None:
    """multiprocessing cleans up only in the process that made a thing, and this process has its place now."""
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
        else:  # The iterator of an `imap`.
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
    """Returns whether it goes on working, with new processes."""
    vars(executor)["shutdown"] = lambda *_, **__: None
    if (settings := _reuse_settings(executor)) is None:
        vars(executor)["submit"] = functools.partial(_refuse, f"This executor {why}")
        return False
    successor = functools.partial(type(executor).get_reusable_executor, executor._max_workers, **settings)
    vars(executor)["submit"] = lambda *arguments, **named: successor()[0].submit(*arguments, **named)
    return True


def _reuse_settings(executor: Any) -> dict[str, Any] | None:
    """Those of the executor that loky keeps for reuse. Its users expect it to be replaced at any time."""
    for package in _LOKY:
        held = getattr(sys.modules.get(f"{package}.reusable_executor"), "__dict__", {})
        if own := held.get("_executor_storage"):
            held = {"_executor": own.executor, "_executor_kwargs": own.executor_kwargs}
        if held.get("_executor") is executor:
            return dict(held["_executor_kwargs"])
    return None
