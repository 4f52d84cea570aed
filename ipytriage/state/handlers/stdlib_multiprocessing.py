"""What multiprocessing shares with a cell's own workers: values in shared memory, and a manager's objects."""

import ctypes
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..memory import Block
from .base import CannotTravelError, Division, Kind, Parts, Varied
from .instances import Attributes
from .opaque import Disposable, External
from .reduced import Reduced
from .stdlib_ctypes import Data

if TYPE_CHECKING:
    from ..graph import Graph

CONNECT = "Open and close it within one cell, or run that cell without %%isolate."
SHARED = External("an object that multiprocessing shares between processes", CONNECT)


@dataclass(frozen=True)
class MaybeShared(Varied):
    """ctypes data. A `RawValue` or `RawArray` gets shared memory again, or workers would write to copies."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        kind = Data().choose(obj, graph)
        wrapper = getattr(obj, "__dict__", {}).get("_wrapper")
        return SharedData() if kind == Data() and type(wrapper).__name__ == "BufferWrapper" else kind


@dataclass(frozen=True)
class SharedData(Kind):
    def make(self, *recipe: Any) -> Any:
        from multiprocessing import sharedctypes

        return sharedctypes._new_value(recipe[0])  # type: ignore[attr-defined]

    def block(self, obj: Any) -> Block:
        return Block(ctypes.addressof(obj), ctypes.sizeof(obj), shared=True)


@dataclass(frozen=True)
class Synchronized(Varied):
    """A `Value` or `Array`. Each side has its own lock, which a child that dies cannot leave held."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        # A lock for spawned workers has a name, which would outlive the child.
        return self if getattr(getattr(obj._lock, "_semlock", None), "name", "") is None else SHARED

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (obj._obj,)

    def make(self, *recipe: Any) -> Any:
        from multiprocessing import get_context, sharedctypes

        return sharedctypes.synchronized(recipe[0], ctx=get_context("fork"))


@dataclass(frozen=True)
class NamedMemory(Attributes):
    """A `SharedMemory`, without the descriptor that it would close. Its mapping has one of its own."""

    def attributes(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name != "_fd"}


@dataclass(frozen=True)
class Manager(External):
    what: str = "a multiprocessing manager"
    remedy: str = CONNECT

    def is_spent(self, obj: Any) -> bool:
        return bool(obj._state.value == obj._state.SHUTDOWN)


@dataclass(frozen=True)
class ManagerProxy(Reduced):
    """Each side connects to the manager. What a cell writes to it stays written, as with a file."""

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        for obj in objects:
            yield (Disposable() if obj._manager and Manager().is_spent(obj._manager) else self), [obj]

    def _halves(self, obj: Any, graph: "Graph") -> tuple[Parts, Parts]:
        rebuild, (maker, token, serializer, options) = obj.__reduce__()
        fields = (token.typeid, token.address, token.id)
        return (
            rebuild,
            maker,
            type(token),
            fields,
            serializer,
            options.get("exposed"),
            bytes(obj._authkey),
        ), ()

    def make(self, *recipe: Any) -> Any:
        rebuild, maker, token, fields, serializer, exposed, key = recipe
        options = {"authkey": key} | ({} if exposed is None else {"exposed": exposed})
        try:
            return rebuild(maker, token(*fields), serializer, options)
        except (OSError, EOFError):
            raise CannotTravelError(
                "an object of a multiprocessing manager that has ended",
                "Start the manager in a cell that is not isolated.",
            ) from None

    def fingerprint(self, obj: Any, graph: "Graph") -> object:
        return None
