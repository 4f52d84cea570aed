"""Objects that only their own pickling methods can take apart."""

import ast
import copyreg
import hashlib
import itertools
import operator
import pickle
import re
import types
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..origins import resolve
from .base import ATOMS, CannotTravelError, Column, Kind, Parts
from .instances import attributes_of, native_base, set_slots
from .opaque import HandleHolder

if TYPE_CHECKING:
    from ..graph import Graph


def reduce(obj: Any) -> str | tuple[Any, ...]:
    """The pickle protocol's description of an object, with its six fields all present."""
    cls: Any = type(obj)
    reducer = copyreg.dispatch_table.get(cls)
    if cls is itertools.count and "__reduce__" not in vars(cls):
        reducer = _reduce_counter
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        reduction = reducer(obj) if reducer else cls.__reduce_ex__(obj, 4)
    return reduction if isinstance(reduction, str) else (*reduction, None, None, None, None)[:6]


def _reduce_counter(counter: object) -> tuple[Any, ...]:
    """From Python 3.14 nothing in `itertools` pickles. A counter's repr gives its whole state."""
    return itertools.count, ast.literal_eval(repr(counter).removeprefix("count").replace(")", ",)"))


@dataclass(frozen=True)
class Reduced(Kind):
    """A native object. If the cell changes it, it is replaced wherever it is held.

    Calling `__setstate__` on a native object that is in use is not safe in general: on an array with a
    live view, it frees the memory under the view.
    """

    eager = True
    sealed = True

    def take_apart(self, objects: list[Any], graph: "Graph") -> tuple[Column, Column]:
        recipes, contents = zip(*[self._halves(obj, graph) for obj in objects], strict=True)
        return Column.of(recipes), Column.of(contents)

    def _halves(self, obj: Any, graph: "Graph") -> tuple[Parts, Parts]:
        reduction = reduce(obj)
        if isinstance(reduction, str):
            address = graph.origins.address(obj, reduction) or graph.origins.anywhere(obj)
            if address is None:
                raise CannotTravelError
            return (resolve, *address), ()
        maker, arguments, state, items, entries, setter = reduction
        if not self.constant and graph.handles.are_among((arguments, state), obj):
            raise HandleHolder().error()
        if state is None and items is None and entries is None:
            return (maker, *arguments), ()
        return (maker, *arguments), (state, items and list(items), entries and list(entries), setter)

    def make(self, *recipe: Any) -> Any:
        return recipe[0](*recipe[1:])

    def fill(self, obj: Any, contents: Parts) -> None:
        if not contents:
            return
        state, items, entries, setter = contents
        for item in items or ():
            obj.append(item)
        for key, value in entries or ():
            obj[key] = value
        if setter:
            setter(obj, state)
        elif state is not None and hasattr(type(obj), "__setstate__"):
            obj.__setstate__(state)
        elif state is not None:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            for name, value in (attributes or {}).items():
                vars(obj)[name] = value
            for name, value in slots.items():
                object.__setattr__(obj, name, value)

    def fingerprint(self, obj: Any, graph: "Graph") -> object:
        try:
            return _Fingerprinter(graph).digest(self._halves(obj, graph))
        except Exception as error:
            return type(error)


@dataclass(frozen=True)
class Constant(Reduced):
    """A value that never changes, such as a date, a path or a dtype."""

    constant = True
    sealed = False


@dataclass(frozen=True)
class Restorable(Reduced):
    """A native object whose `__setstate__` is known to replace its whole state safely."""

    def renew(self, obj: Any, *recipe: Any) -> Any:
        return obj


@dataclass(frozen=True)
class Managed(Reduced):
    """An instance of a Python class that has its own way of being pickled. It keeps its identity."""

    def renew(self, obj: Any, *recipe: Any) -> Any:
        twin = self.make(*recipe)
        if twin is obj or type(twin) is not type(obj) or native_base(type(obj)) is not object:
            return twin
        (ours, *our_slots), (theirs, *their_slots) = attributes_of(obj), attributes_of(twin)
        blank = recipe[0] in (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]
        if blank and not theirs:
            # What `__getstate__` leaves out is left as it is, rather than lost.
            return obj
        # The two trade places, so that a finaliser on the twin frees the old native handle, if any.
        if ours is not None:
            old = ours.copy()
            ours.clear()
            ours.update(theirs)
            theirs.clear()
            theirs.update(old)
        set_slots(obj, their_slots)
        set_slots(twin, our_slots)
        return obj


@dataclass(frozen=True)
class Iterator(Reduced):
    """An iterator over a container. Its recipe ends with the number of items that are left."""

    def _halves(self, obj: Any, graph: "Graph") -> tuple[Parts, Parts]:
        recipe, contents = super()._halves(obj, graph)
        return (*recipe, operator.length_hint(obj) if _is_steppable(obj) else None), contents

    def make(self, *recipe: Any) -> Any:
        return super().make(*recipe[:-1])

    def fill(self, obj: Any, contents: Parts) -> None:
        if hasattr(obj, "__setstate__"):  # A dict's has none. A fresh child has a list's in its place.
            super().fill(obj, contents)

    def renew(self, obj: Any, *recipe: Any) -> Any:
        old, (_, *new, left) = reduce(obj)[1], recipe
        if len(old) == 1 == len(new) and (
            old[0] is new[0] or (type(old[0]) in (str, bytes, range) and old[0] == new[0])
        ):
            return obj
        if left is None:
            return self.make(*recipe)
        # One that has run out, or that tells only what remains, is moved on by stepping it.
        steps = operator.length_hint(obj) - left + (not left)
        next(itertools.islice(obj, steps, steps), None)
        return obj


def _is_steppable(iterator: object) -> bool:
    """Whether it can be stepped without running the user's code."""
    return bool(re.fullmatch(r"(?!callable)\w+iterator", type(iterator).__name__))


class _Fingerprinter(pickle.Pickler):
    """Hashes a pickle in which each known object stands for itself, since it is watched separately."""

    def __init__(self, graph: "Graph") -> None:
        self._hash = hashlib.sha1(usedforsecurity=False)
        super().__init__(types.SimpleNamespace(write=self._hash.update), protocol=5)
        self._numbers = graph.table.numbers

    def persistent_id(self, obj: object) -> object:
        if type(obj) in ATOMS:
            # Pickle notes which strings are the same object, and that differs from call to call.
            return obj.encode(errors="surrogatepass") + b"." if type(obj) is str else None
        by_identity = isinstance(obj, type | types.FunctionType | types.ModuleType)
        return id(obj) if by_identity or id(obj) in self._numbers else None

    def digest(self, parts: object) -> bytes:
        self.dump(parts)
        return self._hash.digest()
