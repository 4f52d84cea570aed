"""Closes the connections to a file that has been fenced.

A dead descriptor is not enough. A database also opens its journal by name, and shares its cached state of the file
with any new connection in this process. So the stale connections have to be closed before the user reconnects.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from ..common.logs import suppress
from ..common.syscalls import OwnSyscalls, memory_file
from ..fencing.descriptors import COMPANIONS, main_file


def close_stale(objects: Iterable[object], fenced: Mapping[int, str]) -> dict[str, list[object]]:
    """Close each of the objects that is connected to a fenced file, and return them by that file."""
    paths = {main_file(path) for path in fenced.values() if path.startswith("/")}
    kinds = {"sqlite3": ("Connection", "Cursor"), "duckdb": ("DuckDBPyConnection",), "h5py": ("HLObject",)}
    wanted = tuple(
        kind
        for module, names in kinds.items()
        for name in names
        if (kind := _class(module, name)) is not None
    )
    stale: dict[str, list[Any]] = {}
    for found in objects if paths and wanted else ():
        if issubclass(type(found), wanted):
            for path in paths.intersection(map(os.path.realpath, _files_of(found))):
                stale.setdefault(path, []).append(found)
    for path, owners in stale.items():
        with _journals_kept(path):
            _close(owners, [number for number, target in fenced.items() if target == path])
    return stale


def _class(module: str, name: str) -> type | None:
    found: type | None = getattr(sys.modules.get(module), name, None)
    return found


def _is(found: object, module: str, name: str) -> bool:
    return issubclass(type(found), _class(module, name) or ())


def _errors() -> tuple[type[Exception], ...]:
    """Return the errors of a connection that is closed already, or that belongs to another thread."""
    own = (_class(module, "Error") for module in ("sqlite3", "duckdb"))
    return (*filter(None, own), OSError, RuntimeError, ValueError)


def _files_of(found: Any) -> list[str]:
    """Return the paths of a connection's files. Each library answers from memory, without reading the file."""
    with suppress(*_errors()):
        if _is(found, "h5py", "HLObject"):
            return [found.file.filename]
        if _is(found, "duckdb", "DuckDBPyConnection"):
            # A cursor has a transaction of its own, so it answers even if the connection's has failed.
            with found.cursor() as cursor:
                return [
                    path
                    for (path,) in cursor.execute("SELECT path FROM duckdb_databases()").fetchall()
                    if path
                ]
        sqlite3 = sys.modules["sqlite3"]
        cursor = sqlite3.Cursor(found.connection if _is(found, "sqlite3", "Cursor") else found)
        return [os.fsdecode(row[2]) for row in cursor.execute("PRAGMA database_list").fetchall() if row[2]]
    return []


def _close(owners: list[Any], numbers: Collection[int]) -> None:
    # SQLite keeps a closed connection's locks for as long as one of its cursors is open.
    for owner in sorted(owners, key=lambda owner: not _is(owner, "sqlite3", "Cursor")):
        if _is(owner, "h5py", "HLObject"):
            # HDF5 stays half open if its last writes fail, so they go to an empty file in memory.
            with suppress(*_errors()), open(memory_file(OwnSyscalls()), "r+b") as sink:
                file = owner.file
                for number in numbers:
                    os.dup2(sink.fileno(), number, inheritable=False)
                numbers = ()
                file.close()
            continue
        if _is(owner, "duckdb", "DuckDBPyConnection"):
            with suppress(*_errors()), owner.cursor() as cursor:
                cursor.execute("PRAGMA disable_checkpoint_on_shutdown")
        with suppress(*_errors()):
            owner.close()


@contextlib.contextmanager
def _journals_kept(path: str) -> Iterator[None]:
    """Restore any journal that a stale connection deletes as it closes. It holds the dead cell's commits."""
    spares = {}
    for name in filter(os.path.exists, (path + ending for ending in COMPANIONS)):
        spares[name] = spare = f"{name}.kept-{os.getpid()}"
        try:
            os.link(name, spare)
        except OSError:  # This file system has no hard links.
            shutil.copy2(name, spare)
    try:
        yield
    finally:
        for name, spare in spares.items():
            if os.path.exists(name):
                os.remove(spare)
            else:
                os.rename(spare, name)
