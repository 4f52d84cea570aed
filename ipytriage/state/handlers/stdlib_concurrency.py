"""Locks, threads, pools and processes. What runs stays in its process, and what is at rest travels."""

import collections
import contextlib
import threading
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from ...common.logs import suppress
from ...compat import cpython_concurrency
from .base import ChoosingHandler, Division, Handler, Parts, WalkContext
from .instances import Attributes, Instance, native_base
from .opaque import Opaque

WAIT = "Wait for it in the same cell, or start it in a cell that is not isolated."


@dataclass(frozen=True)
class Lock(Handler):
    """A lock is made anew and unlocked, since the thread that holds it does not travel."""

    reentrant: bool

    def make(self, *recipe: Any) -> object:
        return threading.RLock() if self.reentrant else threading.Lock()


class SimpleQueue(Handler):
    def make(self, *recipe: Any) -> object:
        return recipe[0].__new__(recipe[0])

    def contents(self, obj: object) -> Parts:
        items: list[Any] = []
        _exchange(obj, items, items)
        return items

    def fill(self, obj: object, contents: Parts) -> None:
        _exchange(obj, [], contents)


def _exchange(live: object, taken: list[Any], given: Parts) -> None:
    """Empty a queue into `taken` and put `given` in, in one call into C, so that no thread acts in between."""
    base: Any = native_base(type(live))
    once_an_item = chain.from_iterable(map(repeat, [live], map(base.qsize, [live])))
    steps = chain(map(taken.append, map(base.get_nowait, once_an_item)), map(base.put, repeat(live), given))
    collections.deque(steps, maxlen=0)


@dataclass(frozen=True)
class RunningWorker(Opaque):
    remedy: str = WAIT

    def is_spent(self, obj: object) -> bool:
        return False


class IdleThread(Attributes):
    """A thread that has not started, or that has ended."""

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        return [(RunningWorker("a running thread") if obj.is_alive() else self, [obj]) for obj in objects]

    def make(self, *recipe: Any) -> object:
        made = object.__new__(recipe[0])
        threading.Thread.__init__(made)
        return made

    def attributes(self, obj: Any) -> dict[str, Any]:
        return cpython_concurrency.thread_attributes(obj)

    def contents(self, obj: Any) -> Parts:
        return [obj.ident is not None, *super().contents(obj)]

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents[0] and obj.ident is None:  # A Thread counts as ended only once it has run.
            obj.run = int
            threading.Thread.start(obj)
            threading.Thread.join(obj)
        super().fill(obj, contents[1:])


class Process(ChoosingHandler):
    def choose(self, obj: object, context: WalkContext) -> Handler:
        handle = cpython_concurrency.popen_of(obj)
        with suppress(OSError):
            if handle is not None and handle.poll() is None:
                return RunningWorker("a running process")
        return Instance()


class Future(ChoosingHandler):
    """An asyncio future or task. A finished one travels as its outcome."""

    def choose(self, obj: Any, context: WalkContext) -> Handler:
        return (
            self if obj.done() else RunningWorker("an unfinished asyncio task", "Await it in the same cell.")
        )

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return obj.cancelled(), *cpython_concurrency.future_outcome(obj)

    def make(self, *recipe: Any) -> object:
        import asyncio

        cancelled, error, result = recipe
        with contextlib.closing(asyncio.BaseEventLoop()) as loop:
            made = loop.create_future()
        if cancelled:
            made.cancel()
        elif error:
            made.set_exception(error)
            made.exception()  # Retrieve it, or asyncio would log that it never was.
        else:
            made.set_result(result)
        return made


class Executor(Handler):
    """A pool of `concurrent.futures`. Each side starts its own workers when it needs them."""

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return type(obj), *cpython_concurrency.executor_arguments(obj)

    def make(self, *recipe: Any) -> object:
        return recipe[0](*recipe[1:])

    def contents(self, obj: object) -> Parts:
        return (cpython_concurrency.executor_is_shut_down(obj),)

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents[0]:
            obj.shutdown(wait=False)


@dataclass(frozen=True)
class Pool(Opaque):
    """A pool whose workers answer only to the process that started them."""

    what: str = "a multiprocessing pool"
    remedy: str = "Make it and finish with it in one cell."

    def is_spent(self, obj: object) -> bool:
        return cpython_concurrency.pool_is_closed(obj)
