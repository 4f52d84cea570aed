"""Objects of the standard library that pickle refuses, or would copy where there should be only one."""

import contextvars
import gc
import random
import re
import types
import typing
import weakref
from typing import Any

from ..memory import address_of
from ..origins import resolve
from ..scope import UNSET
from .base import CannotTravelError, Handler, Parts, WalkContext
from .opaque import HandleHolder

TWISTER: Any = random.Random.__base__  # The native Mersenne Twister.


class Logger(Handler):
    """A logger travels by name. Its level and log handlers travel as settings of the process."""

    constant = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return (obj.name,)

    def make(self, *recipe: Any) -> object:
        import logging

        return logging.getLogger(recipe[0])


class Member(Handler):
    """A member of an enum that can be imported."""

    constant = True
    eager = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        named = obj._name_ in type(obj).__members__
        return type(obj), named, obj._name_ if named else obj._value_

    def make(self, *recipe: Any) -> object:
        cls, named, key = recipe
        return cls[key] if named else cls(key)


class Struct(Handler):
    constant = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.format

    def make(self, *recipe: Any) -> object:
        return recipe[0](recipe[1])


class Match(Handler):
    constant = True

    def recipe(self, obj: re.Match[Any], context: WalkContext) -> Parts:
        return obj.re.pattern, obj.re.flags, obj.string, obj.pos, obj.endpos, *obj.span()

    def make(self, *recipe: Any) -> object:
        pattern, flags, text, start, end, *span = recipe
        compiled = re.compile(pattern, flags)
        tries = (
            compiled.search(text, start, end),
            compiled.match(text, span[0], end),
            compiled.fullmatch(text, start, end),
        )
        for found in tries:
            if found and list(found.span()) == span:
                return found
        raise CannotTravelError("a match of a regular expression", "Keep its groups instead.")


class TypeVariable(Handler):
    """A TypeVar or the like. From Python 3.12 these are native objects, which pickle only by name."""

    constant = True
    eager = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        if address := context.origins.address(obj, obj.__name__):
            return None, *address
        options = {
            name: getattr(obj, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")
        }
        options = {name: value for name, value in options.items() if value}
        return type(obj).__name__, obj.__name__, options, *getattr(obj, "__constraints__", ())

    def make(self, *recipe: Any) -> object:
        form, name, options, *constraints = recipe
        return getattr(typing, form)(name, *constraints, **options) if form else resolve(name, options)


class MemoryView(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        start = address_of(obj) - address_of(obj.obj)
        return (obj.obj, start, obj.nbytes, obj.readonly, obj.format, *obj.shape)

    def make(self, *recipe: Any) -> object:
        owner, start, size, readonly, form, *shape = recipe
        made = memoryview(owner).cast("B")[start : start + size].cast(form, shape)
        return made.toreadonly() if readonly else made


class Csv(Handler):
    """A reader with its source of lines, or a writer with its `write` method. `line_num` starts again at 0."""

    eager = True

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        names = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "strict")
        dialect = {name: getattr(obj.dialect, name) for name in (*names, "skipinitialspace")}
        held = [part for part in gc.get_referents(obj) if part is not obj.dialect]
        return type(obj).__name__, held[0], dialect

    def make(self, *recipe: Any) -> object:
        import csv

        name, stream, dialect = recipe
        return getattr(csv, name)(
            stream if name == "reader" else types.SimpleNamespace(write=stream), **dialect
        )


class ContextVariable(Handler):
    """A context variable travels with its value in the running context."""

    exact = True

    def recipe(self, obj: contextvars.ContextVar[Any], context: WalkContext) -> Parts:
        try:
            return obj.name, contextvars.Context().run(obj.get)
        except LookupError:
            return (obj.name,)

    def make(self, *recipe: Any) -> object:
        name, *default = recipe
        return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)

    def contents(self, obj: contextvars.ContextVar[Any]) -> Parts:
        return (obj.get(UNSET),)

    def fill(self, obj: contextvars.ContextVar[Any], contents: Parts) -> None:
        if contents[0] is not UNSET:
            obj.set(contents[0])


class PythonRandom(Handler):
    def make(self, *recipe: Any) -> object:
        return TWISTER.__new__(*recipe)

    def contents(self, obj: object) -> Parts:
        return TWISTER.getstate(obj)  # type: ignore[no-any-return]

    def fill(self, obj: object, contents: Parts) -> None:
        TWISTER.setstate(obj, tuple(contents))


class WeakReference(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), weakref.ref.__call__(obj), obj.__callback__

    def make(self, *recipe: Any) -> object:
        cls, referent, callback = recipe
        return weakref.ref.__new__(cls, set() if referent is None else referent, callback)


class WeakProxy(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        try:
            return (obj.__repr__.__self__,)
        except ReferenceError:
            return (None,)

    def make(self, *recipe: Any) -> object:
        return weakref.proxy(set() if recipe[0] is None else recipe[0])


class Finalizer(Handler):
    """A finaliser moves with its object, so that a TemporaryDirectory made in a cell is still removed in the end."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        if (pending := obj.peek()) and context.holds_handle(pending[0], pending[1:]):
            raise HandleHolder().error()
        return super().recipe(obj, context)

    def make(self, *recipe: Any) -> object:
        return object.__new__(*recipe)

    def contents(self, obj: Any) -> Parts:
        return (obj.atexit, *pending) if (pending := obj.peek()) else ()

    def complete(self, obj: Any, contents: Parts) -> None:
        obj.detach()
        if contents:
            at_exit, watched, function, arguments, keywords = contents
            weakref.finalize.__init__(obj, watched, function, *arguments, **keywords)
            obj.atexit = at_exit
