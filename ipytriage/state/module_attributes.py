"""The attributes of modules and importable classes. Each process has its own copy, so they travel by name."""

import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .handlers.classes import class_attributes, set_class_attribute
from .history import ASSIGNED
from .mentions import Mentions
from .origins import is_users, module_vars
from .scope import UNSET, without_compiled

Change = tuple[Any, str, Any]  # The owner, a name, and its value or UNSET.
PLAIN = (type(None), bool, int, float, str)
# The attributes of these modules belong to the process or to its shell.
NOT_WATCHED = frozenset(
    {"sys", "builtins", "getpass", "ipytriage", "IPython", "ipykernel", "tempfile", "time"}
)


def is_owned(owner: object) -> bool:
    """Whether the user wrote a module or class. All its data is then followed, and a library's is not."""
    return is_users(sys.modules.get(owner.__module__) if issubclass(type(owner), type) else owner)


def attributes(owner: object) -> dict[str, Any]:
    found = snapshot(owner)
    return {name: value for name, value in found.items() if type(name) is str and not name.startswith("__")}


def snapshot(owner: Any) -> dict[str, Any]:
    if issubclass(type(owner), type):
        return class_attributes(owner)
    return without_compiled(module_vars(owner).copy()) if is_users(owner) else module_vars(owner).copy()


def without_baseline(owner: object, mentioned: Mentions, outward: bool) -> Iterator[Change]:
    """Yield the attributes that may differ from a new import's. `outward` means from the kernel to a child."""
    if outward and (names := ASSIGNED.names(owner)):
        now = snapshot(owner)
        yield from ((owner, name, now[name]) for name in names if name in now)
    if _is_unwatched(owner):
        stored = ((name, value) for name, value in snapshot(owner).items() if _is_notebooks(value))
        yield from ((owner, name, value) for name, value in stored if name != "_" and name[:5] != "last_")
        return
    owned = is_owned(owner)
    for name, value in snapshot(owner).items():
        if type(name) is not str:
            continue
        if (
            (owned and not name.startswith("__"))
            or (outward and type(value) in PLAIN and not name.startswith("_"))
            or _is_notebooks(value)
            or (not outward and name in mentioned.stored)
        ):
            yield owner, name, value


def changes(owner: object, before: dict[str, Any], mentioned: Mentions) -> Iterator[Change]:
    now, owned, unwatched = snapshot(owner), is_owned(owner), _is_unwatched(owner)
    differing = [name for name, value in now.items() if before.get(name, UNSET) is not value]
    for name in [*differing, *(before.keys() - now.keys())]:
        value = now.get(name, UNSET)
        if type(name) is not str or name in ("__warningregistry__", "__builtins__", "__loader__"):
            continue
        if name in mentioned.stored or owned:
            yield owner, name, value
        elif unwatched or issubclass(type(value), types.ModuleType):
            continue
        elif not name.startswith("_") or _is_notebooks(value):
            yield owner, name, value


def rebound(found: Iterable[Change]) -> list[tuple[str, str]]:
    """The addresses of these changes, at which the other process has something else."""
    return [
        (owner.__module__, f"{owner.__qualname__}.{name}")
        if issubclass(type(owner), type)
        else (owner.__name__, name)
        for owner, name, _ in found
    ]


def assign(owner: Any, name: str, value: object) -> None:
    ASSIGNED.note(owner, name)
    if issubclass(type(owner), type):
        old = vars(owner).get(name, UNSET)
        if old is not value and not (type(old) is type(value) and type(old) in PLAIN and old == value):
            set_class_attribute(owner, name, value)
    elif value is UNSET:
        module_vars(owner).pop(name, None)
    else:
        module_vars(owner)[name] = value


def _is_unwatched(owner: object) -> bool:
    name = owner.__module__ if issubclass(type(owner), type) else module_vars(owner).get("__name__")
    return str(name).partition(".")[0] in NOT_WATCHED


def _is_notebooks(value: Any) -> bool:
    if type(value) in (staticmethod, classmethod, property):
        value = value.fget if type(value) is property else value.__func__
    if type(value) is types.FunctionType:
        return bool(value.__globals__.get("__name__") == "__main__")
    return (value if issubclass(type(value), type) else type(value)).__module__ == "__main__"
