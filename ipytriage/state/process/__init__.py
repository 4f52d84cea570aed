"""The state of a process that no variable leads to, as tables of keys and values."""

import importlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

from ...common.logs import log_exception
from ...compat import torch_settings
from ..notices import StateNotice
from ..scope import UNSET
from . import interpreter, libraries, registered, rng, torch
from .setting import Setting, Values

Change = tuple[str, Any, Any]  # A table's name, a key, and its value or UNSET.
TABLES = {
    table.name: table for part in (interpreter, rng, torch, libraries, registered) for table in part.TABLES
}


_unreadable: dict[str, StateNotice] = {}


def _loaded() -> Iterator[Setting]:
    return (table for table in TABLES.values() if table.module in sys.modules)


def _read(table: Setting, words: Collection[str]) -> Values:
    """Read a table. Tables use libraries' private parts, and an unknown version must not fail every cell."""
    try:
        return table.read(words)
    except Exception as error:
        log_exception(error)
        if table.module in words:  # Only a cell that names the library is likely to have changed them.
            text = (
                f"The global settings of {table.name} do not travel, since they could not be read ({error})."
            )
            _unreadable[table.name] = StateNotice(
                "setting-lost", (), f"{text} Change them without %%isolate."
            )
        return {}


def notices() -> list[StateNotice]:
    return list(_unreadable.values())


def objects(words: Collection[str]) -> list[Any]:
    """The objects that a cell may change through a setting, which both processes must therefore know."""
    tables = (table for table in _loaded() if table.holds_objects)
    return [value for table in tables for value in _read(table, words).values()]


def registries() -> list[tuple[str, str]]:
    """The addresses of libraries' private containers that any cell may use."""
    return torch_settings.hook_tables()


def outward(words: Collection[str]) -> list[Change]:
    """The settings that a fresh child must be given."""
    tables = (table for table in _loaded() if table.outward)
    return [(table.name, key, value) for table in tables for key, value in _read(table, words).items()]


def snapshot(words: Collection[str]) -> dict[str, Values]:
    _unreadable.clear()
    return {table.name: _read(table, words) for table in _loaded() if table.may_change(words)}


def changes(before: dict[str, Values], words: Collection[str]) -> tuple[list[Change], list[Change]]:
    """The changed settings that imports depend on, and then the other changed settings."""
    early: list[Change] = []
    late: list[Change] = []
    for name, now in snapshot(words).items():
        old, found = before.get(name, {}), early if TABLES[name].early else late
        found += [(name, key, value) for key, value in now.items() if not _equal(old.get(key, UNSET), value)]
        found += [(name, key, None if TABLES[name].early else UNSET) for key in old.keys() - now.keys()]
    return early, late


def assign(name: str, key: object, value: object) -> None:
    table = TABLES[name]
    # If the library is not loaded, nothing that the cell left needs it.
    if table.module.partition(".")[0] in sys.modules:
        importlib.import_module(table.module)
        table.write(key, None if value is UNSET else value)


def save_random() -> list[Change]:
    """The state of every global random generator."""
    tables = (table for table in rng.TABLES if table.module in sys.modules)
    return [(table.name, key, value) for table in tables for key, value in _read(table, ()).items()]


def restore_random(saved: Any) -> None:
    for change in saved:
        assign(*change)


def _equal(old: object, new: object) -> bool:
    try:
        return old is new or (type(old) is type(new) and bool(old == new))
    except (TypeError, ValueError, RuntimeError):  # Comparing arrays gives no single truth value.
        return False
