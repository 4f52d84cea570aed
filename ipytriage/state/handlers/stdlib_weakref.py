"""Weak references and finalisers."""

import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .base import Kind, Parts
from .opaque import HandleHolder

if TYPE_CHECKING:
    from ..graph import Graph


@dataclass(frozen=True)
class WeakReference(Kind):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), weakref.ref.__call__(obj), obj.__callback__

    def make(self, *recipe: Any) -> Any:
        cls, referent, callback = recipe
        return weakref.ref.__new__(cls, set() if referent is None else referent, callback)


@dataclass(frozen=True)
class WeakProxy(Kind):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        try:
            return (obj.__repr__.__self__,)
        except ReferenceError:
            return (None,)

    def make(self, *recipe: Any) -> Any:
        return weakref.proxy(set() if recipe[0] is None else recipe[0])


@dataclass(frozen=True)
class Finalizer(Kind):
    """It moves with its object, so that a TemporaryDirectory made in a cell is still removed in the end."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if (pending := obj.peek()) and graph.handles.are_among(pending[1:], pending[0]):
            raise HandleHolder().error()
        return super().recipe(obj, graph)

    def make(self, *recipe: Any) -> Any:
        return object.__new__(*recipe)

    def contents(self, obj: Any) -> Parts:
        return (obj.atexit, *pending) if (pending := obj.peek()) else ()

    def complete(self, obj: Any, contents: Parts) -> None:
        obj.detach()
        if contents:
            at_exit, watched, function, arguments, keywords = contents
            weakref.finalize.__init__(obj, watched, function, *arguments, **keywords)
            obj.atexit = at_exit
