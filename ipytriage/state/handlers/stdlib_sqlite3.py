"""SQLite's connections and cursors."""

import contextlib
import sys
from typing import Any

from ...common.logs import suppress
from .base import CannotTravelError, ChoosingHandler, Handler, Parts, WalkContext
from .opaque import Disposable


class Database(ChoosingHandler):
    """A SQLite connection: a file is opened again, and a database in memory travels as its bytes."""

    def choose(self, obj: object, context: WalkContext) -> Handler:
        return self if _path(obj) is not None else Disposable()

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return type(obj), _path(obj)

    def make(self, *recipe: Any) -> object:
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
    """The database's path, which is empty for a database in memory and None once it is closed."""
    import sqlite3

    with suppress(sqlite3.Error):
        cursor = connection.cursor()
        cursor.row_factory = None
        return str(cursor.execute("pragma database_list").fetchall()[0][2])
    return None


class SqliteCursor(Handler):
    """A cursor is made anew on its connection, and loses the rows that were not yet fetched."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.connection

    def make(self, *recipe: Any) -> object:
        return recipe[0](recipe[1])
