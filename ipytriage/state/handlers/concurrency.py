"""Locks, threads, pools and processes. What runs stays in its process, and what is at rest travels."""

import collections
import contextlib
import threading
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from ...common.logs import suppress
from .base import Kind, Parts, Varied
from .instances import Attributes, Instance, native_base
from .opaque import External

if TYPE_CHECKING:
    from ..graph import Graph

WAIT = "Wait for it in the same cell, or start it in a cell that is not isolated."


@dataclass(frozen=True)
class Lock(Kind):
    """Made anew, since its holder does not come along."""

    reentrant: bool

    def make(self, *recipe: Any) -> Any:
        return threading.RLock() if self.reentrant else threading.Lock()


@dataclass(frozen=True)
class SimpleQueue(Kind):
    def make(self, *recipe: Any) -> Any:
        return recipe[0].__new__(recipe[0])

    def contents(self, obj: Any) -> Parts:
        items: list[Any] = []
        _exchange(obj, items, items)
        return items

    def fill(self, obj: Any, contents: Parts) -> None:
        _exchange(obj, [], contents)


def _exchange(live: Any, taken: list[Any], given: Parts) -> None:
    """Empty a queue into `taken` and put `given` in, in one call into C, so that no thread acts in between."""
    base: Any = native_base(type(live))
    once_an_item = chain.from_iterable(map(repeat, [live], map(base.qsize, [live])))
    steps = chain(map(taken.append, map(base.get_nowait, once_an_item)), map(base.put, repeat(live), given))
    collections.deque(steps, maxlen=0)


@dataclass(frozen=True)
class RunningWorker(External):
    remedy: str = WAIT

    def is_spent(self, obj: Any) -> bool:
        return False


@dataclass(frozen=True)
class IdleThread(Attributes):
    """One that has not started, or has ended."""

    def divide(self, objects: list[Any], graph: "Graph") -> Any:
        return [(RunningWorker("a running thread") if obj.is_alive() else self, [obj]) for obj in objects]

    def make(self, *recipe: Any) -> Any:
        made = object.__new__(recipe[0])
        threading.Thread.__init__(made)
        return made

    def attributes(self, obj: Any) -> dict[str, Any]:
        travelling = ("_target", "_args", "_kwargs", "_name", "_daemonic")
        machinery = vars(threading.main_thread()).keys() - travelling
        return {name: value for name, value in vars(obj).items() if name not in machinery}

    def contents(self, obj: Any) -> Parts:
        return [obj.ident is not None, *super().contents(obj)]

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents[0] and obj.ident is None:  # Only by running does a thread come to have ended.
            obj.run = int
            threading.Thread.start(obj)
            threading.Thread.join(obj)
        super().fill(obj, contents[1:])


@dataclass(frozen=True)
class Process(Varied):
    def choose(self, obj: Any, graph: "Graph") -> Kind:
        handle = obj if hasattr(obj, "returncode") else obj._popen
        with suppress(OSError):
            if handle is not None and handle.poll() is None:
                return RunningWorker("a running process")
        return Instance()


@dataclass(frozen=True)
class Future(Varied):
    """An asyncio future or task. A finished one travels as its outcome."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        return (
            self if obj.done() else RunningWorker("an unfinished asyncio task", "Await it in the same cell.")
        )

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return obj.cancelled(), obj._exception, obj._result

    def make(self, *recipe: Any) -> Any:
        import asyncio

        cancelled, error, result = recipe
        with contextlib.closing(asyncio.BaseEventLoop()) as loop:
            made = loop.create_future()
        if cancelled:
            made.cancel()
        elif error:
            made.set_exception(error)
            made.exception()  # Or it would be logged as never retrieved.
        else:
            made.set_result(result)
        return made


@dataclass(frozen=True)
class Executor(Kind):
    """A pool of `concurrent.futures`. Each side starts its own workers when it needs them."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        setting = obj._thread_name_prefix if hasattr(obj, "_threads") else obj._mp_context
        return (
            type(obj),
            obj._max_workers,
            setting,
            getattr(obj, "_initializer", None),
            getattr(obj, "_initargs", ()),
        )

    def make(self, *recipe: Any) -> Any:
        return recipe[0](*recipe[1:])

    def contents(self, obj: Any) -> Parts:
        return (obj._shutdown if hasattr(obj, "_threads") else obj._shutdown_thread,)

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents[0]:
            obj.shutdown(wait=False)


@dataclass(frozen=True)
class Pool(External):
    """Something whose workers answer to the process that started them."""

    remedy: str = "Make it and finish with it in one cell."

    def is_spent(self, obj: Any) -> bool:
        return vars(obj).get("_state", "RUN") != "RUN" or vars(obj).get("_shutdown") is True


@dataclass(frozen=True)
class Loader(Attributes):
    """A DataLoader, without its persistent workers. It starts new ones when it is next iterated over."""

    def attributes(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name != "_iterator"}

    def fill(self, obj: Any, contents: Parts) -> None:
        super().fill(obj, contents)
        vars(obj).setdefault("_iterator", None)
