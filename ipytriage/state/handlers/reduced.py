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
from typing import Any

from ...common.logs import log_exception
from ..origins import resolve
from .base import ATOMS, CannotTravelError, Column, Handler, Parts, WalkContext
from .instances import attributes_of, native_base, set_slots
from .opaque import HandleHolder


def reduce(obj: object) -> str | tuple[Any, ...]:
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
    """Reduce a counter by its repr, since nothing in `itertools` pickles from Python 3.14."""
    return itertools.count, ast.literal_eval(repr(counter).removeprefix("count").replace(")", ",)"))


class Reduced(Handler):
    """A native object. If the cell changes it, it is replaced wherever it is held.

    Calling `__setstate__` on a native object that is in use is not safe in general: on an array with a
    live view, it frees the memory under the view.
    """

    eager = True
    sealed = True

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        recipes, contents = zip(*[self.recipe_and_contents(obj, context) for obj in objects], strict=True)
        return Column.of(recipes), Column.of(contents)

    def recipe_and_contents(self, obj: object, context: WalkContext) -> tuple[Parts, Parts]:
        reduction = reduce(obj)
        if isinstance(reduction, str):
            address = context.origins.address(obj, reduction) or context.origins.anywhere(obj)
            if address is None:
                raise CannotTravelError
            return (resolve, *address), ()
        maker, arguments, state, items, entries, setter = reduction
        if not self.constant and context.holds_handle(obj, (arguments, state)):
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

    def fingerprint(self, obj: object, context: WalkContext) -> object:
        try:
            return _Fingerprinter(context).digest(self.recipe_and_contents(obj, context))
        except Exception as error:
            log_exception(error)
            return type(error)


class Constant(Reduced):
    """A value that never changes, such as a date, a path or a dtype."""

    constant = True
    sealed = False


class Restorable(Reduced):
    """A native object whose `__setstate__` is known to replace its whole state safely."""

    def renew(self, obj: object, *recipe: Any) -> object:
        return obj


class OwnPickling(Reduced):
    """An instance of a Python class that has its own way of being pickled. It keeps its identity."""

    def renew(self, obj: object, *recipe: Any) -> object:
        rebuilt = self.make(*recipe)
        if rebuilt is obj or type(rebuilt) is not type(obj) or native_base(type(obj)) is not object:
            return rebuilt
        (ours, *our_slots), (theirs, *their_slots) = attributes_of(obj), attributes_of(rebuilt)
        blank = recipe[0] in (copyreg.__newobj__, copyreg.__newobj_ex__)  # type: ignore[attr-defined]
        if blank and not theirs:
            # What `__getstate__` leaves out is left as it is, rather than lost.
            return obj
        # The two trade attributes, so that a finaliser on the new object frees the old native handle, if any.
        if ours is not None:
            old = ours.copy()
            ours.clear()
            ours.update(theirs)
            theirs.clear()
            theirs.update(old)
        set_slots(obj, their_slots)
        set_slots(rebuilt, our_slots)
        return obj


class ContainerIterator(Reduced):
    """An iterator over a container. Its recipe ends with the number of items that are left."""

    def recipe_and_contents(self, obj: object, context: WalkContext) -> tuple[Parts, Parts]:
        recipe, contents = super().recipe_and_contents(obj, context)
        return (*recipe, operator.length_hint(obj) if _is_steppable(obj) else None), contents

    def make(self, *recipe: Any) -> object:
        return super().make(*recipe[:-1])

    def fill(self, obj: object, contents: Parts) -> None:
        # A dict's iterator has none, but the child had a list's iterator in its place.
        if hasattr(obj, "__setstate__"):
            super().fill(obj, contents)

    def renew(self, obj: Any, *recipe: Any) -> object:
        old, (_, *new, left) = reduce(obj)[1], recipe
        if len(old) == 1 == len(new) and (
            old[0] is new[0] or (type(old[0]) in (str, bytes, range) and old[0] == new[0])
        ):
            return obj
        if left is None:
            return self.make(*recipe)
        # An iterator that has run out, or that pickles only its remaining items, is advanced by stepping it.
        steps = operator.length_hint(obj) - left + (not left)
        next(itertools.islice(obj, steps, steps), None)
        return obj


def _is_steppable(iterator: object) -> bool:
    """Whether an iterator can be stepped without running the user's code."""
    return bool(re.fullmatch(r"(?!callable)\w+iterator", type(iterator).__name__))


class _Fingerprinter(pickle.Pickler):
    """Hashes a pickle in which each known object stands for itself, since it is watched separately."""

    def __init__(self, context: WalkContext) -> None:
        self._hash = hashlib.sha1(usedforsecurity=False)
        super().__init__(types.SimpleNamespace(write=self._hash.update), protocol=5)
        self._is_numbered = context.is_numbered

    def persistent_id(self, obj: object) -> object:
        if type(obj) in ATOMS:
            # Pickle notes which strings are the same object, and that differs from call to call.
            return obj.encode(errors="surrogatepass") + b"." if type(obj) is str else None
        by_identity = isinstance(obj, type | types.FunctionType | types.ModuleType)
        return id(obj) if by_identity or self._is_numbered(obj) else None

    def digest(self, parts: object) -> bytes:
        self.dump(parts)
        return self._hash.digest()
