"""What multiprocessing shares with a cell's own workers: values in shared memory, and a manager's objects."""

from dataclasses import dataclass
from typing import Any

from ...compat import cpython_concurrency
from .base import CannotTravelError, ChoosingHandler, Division, Handler, Parts, WalkContext
from .instances import Attributes
from .opaque import Disposable, Opaque
from .reduced import Reduced

CONNECT = "Open and close it within one cell, or run that cell without %%isolate."
SHARED = Opaque("an object that multiprocessing shares between processes", CONNECT)


class Synchronized(ChoosingHandler):
    """A `Value` or `Array`. Each side has its own lock, which a child that dies cannot leave held."""

    def choose(self, obj: Any, context: WalkContext) -> Handler:
        # A lock for spawned workers has a name, which would outlive the child.
        return self if cpython_concurrency.is_anonymous_lock(obj.get_lock()) else SHARED

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return (obj.get_obj(),)

    def make(self, *recipe: Any) -> object:
        from multiprocessing import get_context, sharedctypes

        return sharedctypes.synchronized(recipe[0], ctx=get_context("fork"))


class NamedMemory(Attributes):
    """A `SharedMemory` travels without the descriptor that it would close. Its mmap has one of its own."""

    def attributes(self, obj: object) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(obj).items()
            if name != cpython_concurrency.SHARED_MEMORY_DESCRIPTOR
        }


@dataclass(frozen=True)
class Manager(Opaque):
    what: str = "a multiprocessing manager"
    remedy: str = CONNECT

    def is_spent(self, obj: object) -> bool:
        return cpython_concurrency.manager_is_shut_down(obj)


class ManagerProxy(Reduced):
    """Each side connects to the manager. What a cell writes to it stays written, as with a file."""

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        for obj in objects:
            manager = cpython_concurrency.manager_of(obj)
            yield (Disposable() if manager and Manager().is_spent(manager) else self), [obj]

    def recipe_and_contents(self, obj: Any, context: WalkContext) -> tuple[Parts, Parts]:
        rebuild, (maker, token, serializer, options) = obj.__reduce__()
        fields, key = (token.typeid, token.address, token.id), cpython_concurrency.authkey_of(obj)
        return (rebuild, maker, type(token), fields, serializer, options.get("exposed"), key), ()

    def make(self, *recipe: Any) -> object:
        rebuild, maker, token, fields, serializer, exposed, key = recipe
        options = {"authkey": key} | ({} if exposed is None else {"exposed": exposed})
        try:
            return rebuild(maker, token(*fields), serializer, options)
        except (OSError, EOFError):
            raise CannotTravelError(
                "an object of a multiprocessing manager that has ended",
                "Start the manager in a cell that is not isolated.",
            ) from None

    def fingerprint(self, obj: object, context: WalkContext) -> object:
        return None
