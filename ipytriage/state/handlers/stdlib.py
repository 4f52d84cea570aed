"""Objects of the standard library that pickle refuses, or would copy where there should be only one."""

import contextlib
import contextvars
import ctypes
import gc
import re
import sys
import types
import typing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...common.logs import suppress
from ..memory import address_of
from ..origins import resolve
from .base import UNSET, CannotTravelError, Kind, Parts, Varied
from .opaque import Disposable

if TYPE_CHECKING:
    from ..graph import Graph


@dataclass(frozen=True)
class Logger(Kind):
    """Its level and handlers are settings of the process."""

    constant = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (obj.name,)

    def make(self, *recipe: Any) -> Any:
        import logging

        return logging.getLogger(recipe[0])


@dataclass(frozen=True)
class Member(Kind):
    """Of an enum that can be imported."""

    constant = True
    eager = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        named = obj._name_ in type(obj).__members__
        return type(obj), named, obj._name_ if named else obj._value_

    def make(self, *recipe: Any) -> Any:
        cls, named, key = recipe
        return cls[key] if named else cls(key)


@dataclass(frozen=True)
class Struct(Kind):
    constant = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj.format

    def make(self, *recipe: Any) -> Any:
        return recipe[0](recipe[1])


@dataclass(frozen=True)
class Match(Kind):
    constant = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return obj.re.pattern, obj.re.flags, obj.string, obj.pos, obj.endpos, *obj.span()

    def make(self, *recipe: Any) -> Any:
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


@dataclass(frozen=True)
class TypeVariable(Kind):
    """From Python 3.12 these are compiled, and are pickled only by name."""

    constant = True
    eager = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        if address := graph.origins.address(obj, obj.__name__):
            return None, *address
        options = {
            name: getattr(obj, f"__{name}__", None) for name in ("bound", "covariant", "contravariant")
        }
        options = {name: value for name, value in options.items() if value}
        return type(obj).__name__, obj.__name__, options, *getattr(obj, "__constraints__", ())

    def make(self, *recipe: Any) -> Any:
        form, name, options, *constraints = recipe
        return getattr(typing, form)(name, *constraints, **options) if form else resolve(name, options)


@dataclass(frozen=True)
class MemoryView(Kind):
    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        start = address_of(obj) - address_of(obj.obj)
        return (obj.obj, start, obj.nbytes, obj.readonly, obj.format, *obj.shape)

    def make(self, *recipe: Any) -> Any:
        owner, start, size, readonly, form, *shape = recipe
        made = memoryview(owner).cast("B")[start : start + size].cast(form, shape)
        return made.toreadonly() if readonly else made


@dataclass(frozen=True)
class Database(Varied):
    """A SQLite connection: a file is opened again, and a database in memory travels as its bytes."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        return self if _path(obj) is not None else Disposable()

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), _path(obj)

    def make(self, *recipe: Any) -> Any:
        return recipe[0](recipe[1] or ":memory:")

    def contents(self, obj: Any) -> Parts:
        if (path := _path(obj)) is None:
            return ()
        empty = path or not obj.execute("pragma page_count").fetchall()[0][0]
        return obj.row_factory, obj.isolation_level, None if empty else _image(obj)

    def fill(self, obj: Any, contents: Parts) -> None:
        if not contents:
            obj.close()
            return
        obj.row_factory, obj.isolation_level, image = contents
        if image:
            obj.commit()
            with contextlib.closing(sys.modules["sqlite3"].connect(":memory:")) as loaded:
                loaded.executescript(image) if isinstance(image, str) else loaded.deserialize(image)
                loaded.backup(obj)

    def caution(self, obj: Any) -> CannotTravelError | None:
        if _path(obj) and obj.in_transaction:
            return CannotTravelError(
                "a database with an open transaction", "Commit in the same cell.", "not-updated"
            )
        return None


def _image(connection: Any) -> bytes | str:
    # Python 3.10 can only write a database out as SQL.
    return connection.serialize() if hasattr(connection, "serialize") else "\n".join(connection.iterdump())


def _path(connection: Any) -> str | None:
    """Empty for a database in memory, and None once it is closed."""
    import sqlite3

    with suppress(sqlite3.Error):
        cursor = connection.cursor()
        cursor.row_factory = None
        return str(cursor.execute("pragma database_list").fetchall()[0][2])
    return None


@dataclass(frozen=True)
class SqliteCursor(Kind):
    """Without the rows that it has not given yet."""

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return type(obj), obj.connection

    def make(self, *recipe: Any) -> Any:
        return recipe[0](recipe[1])


@dataclass(frozen=True)
class Csv(Kind):
    """A reader with the lines that it reads, or a writer with the method that it writes through."""

    eager = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        names = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "strict")
        dialect = {name: getattr(obj.dialect, name) for name in (*names, "skipinitialspace")}
        held = [part for part in gc.get_referents(obj) if part is not obj.dialect]
        return type(obj).__name__, held[0], dialect

    def make(self, *recipe: Any) -> Any:
        import csv

        name, stream, dialect = recipe
        return getattr(csv, name)(
            stream if name == "reader" else types.SimpleNamespace(write=stream), **dialect
        )

    def contents(self, obj: Any) -> Parts:
        return (obj.line_num,) if hasattr(obj, "line_num") else ()

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents:  # It is read-only, and the reader's last field.
            field = ctypes.c_ulong.from_address(
                id(obj) + type(obj).__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
            )
            if field.value == obj.line_num:
                field.value = contents[0]


@dataclass(frozen=True)
class ContextVariable(Kind):
    """With its value in the running context."""

    exact = True

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        try:
            return obj.name, contextvars.Context().run(obj.get)
        except LookupError:
            return (obj.name,)

    def make(self, *recipe: Any) -> Any:
        name, *default = recipe
        return contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)

    def contents(self, obj: Any) -> Parts:
        return (obj.get(UNSET),)

    def fill(self, obj: Any, contents: Parts) -> None:
        if contents[0] is not UNSET:
            obj.set(contents[0])
