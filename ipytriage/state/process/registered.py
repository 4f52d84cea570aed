"""What the notebook has registered with libraries: a model class, an environment, a colour map, a log level.

Entries are merged and not replaced, since each side has its own copies of those that the library made itself.
"""

import abc
import types
from collections.abc import Collection, Mapping
from typing import Any

from ...common.logs import suppress
from ..handlers.classes import virtual_subclasses
from ..history import HISTORY, Path
from ..origins import Address, instance_attributes, is_users_home, resolve
from ..registrars import tables_of
from .setting import Setting, Values

_MOST_ENTRIES = 5000
_NONE = ...  # To a setting, None means that the entry has gone.

_namespaces: list[Mapping[str, Any]] = [{}]
_followed: set[Path] = set()
_tables: set[Address] = set()


def look_in(namespace: Mapping[str, Any]) -> None:
    _namespaces[0] = namespace


def _read(_: Collection[str]) -> Values:
    for path in HISTORY.registrars - _followed:
        if (tables := tables_of(path, _namespaces[0])) is not None:
            _followed.add(path)
            _tables.update(tables)
    found: Values = {}
    for address in _tables:
        with suppress(AttributeError, ImportError):
            found |= {(*address, key): value for key, value in _entries(resolve(*address)).items()}
    return found


def _entries(table: Any) -> Values:
    if isinstance(table, abc.ABCMeta):
        return {cls: True for cls in virtual_subclasses(table) if _is_users(cls)}
    entries = dict(table) if len(table) <= _MOST_ENTRIES else {}
    return {key: _NONE if value is None else value for key, value in entries.items()}


def _write(place: tuple[str, str, Any], value: Any) -> None:
    module, path, key = place
    table = resolve(module, path)
    _tables.add((module, path))
    if isinstance(table, abc.ABCMeta):
        abc.ABCMeta.register(table, key)
    elif value is not None and (key not in table or _is_users(value)):
        table[key] = None if value is _NONE else value


def _is_users(value: Any) -> bool:
    """Whether it is the user's code, or holds some as a specification's entry point does."""
    parts = value if isinstance(value, tuple) else instance_attributes(value).values()
    return any(is_users_home(_home(part)) for part in (value, *parts))


def _home(value: Any) -> str:
    return str((value if issubclass(type(value), (type, types.FunctionType)) else type(value)).__module__)


TABLES = [Setting("registered", "sys", _read, _write, holds_objects=True)]
