"""Describes the variables that a failed cell could reach, so that workarounds can be written against them."""

import inspect
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from ..report import Variable

MAX_VARIABLES = 200
MAX_FACTS = 40
MAX_SOURCE = 20_000


def describe_variables(namespace: Mapping[str, Any], names: Iterable[str]) -> tuple[Variable, ...]:
    known = sorted(name for name in names if name in namespace and not name.startswith("_"))
    return tuple(_describe(name, namespace[name]) for name in known[:MAX_VARIABLES])


def _describe(name: str, value: object) -> Variable:
    kinds = tuple(_qualified(kind) for kind in type(value).__mro__[:-1])
    return Variable(name, kinds, _facts(value), _source(value))


def _facts(value: object) -> dict[str, Any]:
    """Read an object's attributes without running its code, since this is the kernel and it may be the culprit."""
    if type(value) in (bool, int, float):
        return {"value": _fact(value)}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if issubclass(type(value), types.ModuleType):
        return {"__name__": attributes.get("__name__")}
    public = ((key, item) for key, item in attributes.items() if type(key) is str and key[:1] != "_")
    return {key: _fact(item) for key, item in itertools.islice(public, MAX_FACTS)}


def _fact(value: Any) -> Any:
    if value is None or type(value) is bool or (type(value) in (int, float) and abs(value) < 2**63):
        return value
    return value[:200] if type(value) is str else f"<type {_qualified(type(value))}>"


def _source(value: Any) -> str | None:
    if type(value) is types.FunctionType:
        functions = [value]
    elif issubclass(type(value), type):
        functions = [member for member in vars(value).values() if type(member) is types.FunctionType]
    else:
        return None
    if value.__module__ != "__main__":
        return None
    try:
        # `inspect` cannot find a notebook's class, but it can find each method.
        source = "\n".join(inspect.getsource(function.__code__) for function in functions)
    except (OSError, SyntaxError):
        return None
    header = f"class {value.__name__}:\n" if functions != [value] else ""
    return (header + source)[:MAX_SOURCE] if source else None


def _qualified(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
