"""What the notebook has registered with libraries: a model class, an environment, a colour map, a log level.

The tables that a `register` function writes to are found from its code, without running any.
Entries are merged and not replaced, since each side has its own copies of those that the library made itself.
"""

import abc
import collections
import inspect
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ...common.logs import suppress
from ...compat.cpython_objects import virtual_subclasses
from ..history import HISTORY, Path
from ..origins import Address, instance_attributes, is_users_home, module_vars, resolve
from .setting import Setting, Values

_MOST_ENTRIES = 5000
_NONE = ...  # This stands for an entry of None, since a setting of None means that the entry has gone.

_DEPTH = 3  # The most calls that are followed from the function to the code that writes to a table.
_TABLE_TYPES = (dict, collections.OrderedDict, collections.defaultdict)
# What these packages register belongs to the process, or travels in another way.
_NOT_FOLLOWED = (
    *("IPython", "ipywidgets", "multiprocessing", "os", "pandas"),
    *("torch.nn", "torch.optim", "torch.library", "torch._library"),
)

_namespaces: list[Mapping[str, Any]] = [{}]
_followed: set[Path] = set()
_tables: set[Address] = set()


def look_in(namespace: Mapping[str, Any]) -> None:
    _namespaces[0] = namespace


def _read(_: Collection[str]) -> Values:
    for path in HISTORY.registrars - _followed:
        if (tables := _tables_of(path, _namespaces[0])) is not None:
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


def _write(place: tuple[str, str, Any], value: object) -> None:
    module, path, key = place
    table = resolve(module, path)
    _tables.add((module, path))
    if isinstance(table, abc.ABCMeta):
        abc.ABCMeta.register(table, key)
    elif value is not None and (key not in table or _is_users(value)):
        table[key] = None if value is _NONE else value


def _is_users(value: object) -> bool:
    """Whether a value is the user's code, or holds some, as the entry point of a gym specification does."""
    parts = value if isinstance(value, tuple) else instance_attributes(value).values()
    return any(is_users_home(_home(part)) for part in (value, *parts))


def _home(value: object) -> str:
    return str((value if issubclass(type(value), (type, types.FunctionType)) else type(value)).__module__)


def _tables_of(path: Path, namespace: Mapping[str, Any]) -> list[Address] | None:
    """The tables that the function at this path writes to, or None while nothing is at the path."""
    chain = [namespace.get(path[0], sys.modules.get(path[0]))]
    for name in path[1:]:
        chain.append(inspect.getattr_static(chain[-1], name, None))
    owner, found = (None, *chain)[-2:]
    if isinstance(owner, abc.ABCMeta) and found is vars(abc.ABCMeta)["register"]:
        return [(owner.__module__, owner.__qualname__)] if _is_followed(owner.__module__) else []
    if type(found) is types.MethodType:
        owner, found = found.__self__, found.__func__
    function = _function(found)
    if function is None or not _is_followed(function.__module__):
        return None if found is None else []
    return list(_tables_used(function, owner, _address(owner) if path[-1] == "register" else None))


def _tables_used(first: types.FunctionType, owner: object, address: Address | None) -> Iterator[Address]:
    pending, seen = [(first, 0)], {first}
    for function, depth in pending:
        home = str(function.__globals__.get("__name__"))
        for name in _names(function.__code__) if _is_followed(home) else ():
            places = [(function.__globals__.get(name), home, name)]
            if address:
                places.append((inspect.getattr_static(owner, name, None), address[0], f"{address[1]}.{name}"))
            for value, module, path in places:
                if not name.startswith("__"):
                    yield from ((module, path + inner) for inner in _tables_in(value))
                called = _function(value) if depth < _DEPTH else None
                if called and called not in seen and _package(called.__module__) == _package(home):
                    seen.add(called)
                    pending.append((called, depth + 1))


def _tables_in(value: object) -> list[str]:
    """The paths from a value to its tables: the value itself, or the attributes of a registry object."""
    if type(value) in _TABLE_TYPES:
        return [""]
    held = instance_attributes(value) if hasattr(type(value), "register") else {}
    return [f".{name}" for name, part in held.items() if type(part) in _TABLE_TYPES]


def _address(owner: Any) -> Address | None:
    """The address of a library's class, or of an instance that the library keeps at the top of a module."""
    if issubclass(type(owner), type):
        return (owner.__module__, owner.__qualname__) if _is_followed(owner.__module__) else None
    package = _package(type(owner).__module__)
    for home, module in sys.modules.copy().items() if instance_attributes(owner) else ():
        if _package(home) == package and _is_followed(home):
            for name, value in module_vars(module).copy().items():
                if value is owner:
                    return home, name
    return None


def _function(value: Any) -> types.FunctionType | None:
    found = inspect.unwrap(value) if type(value) in (types.FunctionType, classmethod, staticmethod) else None
    return found if type(found) is types.FunctionType else None


def _is_followed(module: str) -> bool:
    if any(f"{module}.".startswith(f"{name}.") for name in _NOT_FOLLOWED):
        return False
    return module in sys.modules and not is_users_home(module)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _names(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names, inner))


TABLES = [Setting("registered", "sys", _read, _write, holds_objects=True)]
