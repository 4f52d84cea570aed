"""Classes that cannot be imported.

The class statement has already run on the other side, so it is not run again: a class is made empty,
without its metaclass's Python code or the user's `__init_subclass__`, and is then given its attributes.
"""

import abc
import contextlib
import ctypes
import types
from collections.abc import Iterator
from typing import Any

from ...common.logs import log_exception
from ...compat.cpython_ctypes import is_derived_type
from ...compat.cpython_objects import CLASS_BOOKKEEPING, initialise_abstract_class, virtual_subclasses
from ..origins import is_users_home
from ..scope import UNSET
from .base import ChoosingHandler, Handler, Parts, WalkContext, flatten, pairs
from .instances import HEAP_TYPE, native_base
from .named import Named
from .stdlib_ctypes import DerivedType

IMMUTABLE_TYPE = 1 << 8
INTERPRETER_TYPES = {id(cls): name for name, cls in vars(types).items() if isinstance(cls, type)}


def class_attributes(cls: type) -> dict[str, Any]:
    """The attributes that a class's body and later assignments gave it."""
    generated = (types.MemberDescriptorType, types.GetSetDescriptorType)
    # From Python 3.15, all classes share the descriptors of `__dict__` and `__weakref__`, which name `object`.
    return {
        name: value
        for name, value in vars(cls).copy().items()
        if name not in CLASS_BOOKKEEPING
        and not (type(value) in generated and (value.__objclass__ is cls or value.__objclass__ is object))
        and type(value).__name__ != "CField"
    }


def set_class_attribute(cls: type, name: str, value: object) -> None:
    """Set or delete an attribute, past a metaclass that would refuse, as an enum's does."""
    metaclass: Any = native_base(type(cls))
    if value is UNSET:
        metaclass.__delattr__(cls, name)
    elif vars(cls).get(name, UNSET) is not value:
        metaclass.__setattr__(cls, name, value)


class NativeClass(Named):
    def recipe(self, obj: object, context: WalkContext) -> Parts:
        if id(obj) in INTERPRETER_TYPES:
            return "types", INTERPRETER_TYPES[id(obj)]
        for name in ("Structure", "Union", "Array"):
            if obj is type(getattr(ctypes, name)):
                return "ctypes", f"{name}.__class__"
        return super().recipe(obj, context)


class Class(ChoosingHandler):
    leads_on = True

    def choose(self, obj: type, context: WalkContext) -> Handler:
        if context.origins.address(obj):
            return Named()
        if native_base(type(obj)).__name__.startswith("PyC") and is_derived_type(obj):
            return DerivedType()
        in_python = obj.__flags__ & HEAP_TYPE and not obj.__flags__ & IMMUTABLE_TYPE
        return self if in_python and native_base(obj) is not obj else NativeClass()

    def recipe(self, obj: type, context: WalkContext) -> Parts:
        slots = vars(obj).get("__slots__")
        if slots is not None and not isinstance(slots, str):
            slots = tuple(slots)
        return (type(obj), obj.__name__, obj.__module__, slots, *obj.__bases__)

    def make(self, *recipe: Any) -> object:
        metaclass, name, module, slots, *bases = recipe
        # `Generic` refuses a subclass without `__orig_bases__`. The real one comes with the attributes.
        body = {"__module__": module, "__orig_bases__": (), **({} if slots is None else {"__slots__": slots})}
        try:
            # A library's hook may register the class somewhere that does not travel.
            with _subclass_hooks_muted(bases, libraries_too=False):
                return _empty_class(metaclass, name, tuple(bases), body)
        except Exception as error:
            log_exception(error)
            with _subclass_hooks_muted(bases, libraries_too=True):
                return _empty_class(metaclass, name, tuple(bases), body)

    def contents(self, obj: type) -> Parts:
        registered = virtual_subclasses(obj)
        return [obj.__name__, obj.__qualname__, obj.__bases__, registered, *flatten(class_attributes(obj))]

    def fill(self, obj: Any, contents: Parts) -> None:
        name, qualified_name, bases, registered = contents[:4]
        attributes = dict(pairs(contents[4:]))
        for field, value in (("__name__", name), ("__qualname__", qualified_name), ("__bases__", bases)):
            if getattr(obj, field) != value:
                vars(type)[field].__set__(obj, value)
        gone = dict.fromkeys(class_attributes(obj).keys() - attributes.keys(), UNSET)
        # ctypes lays a structure out when `_fields_` is set, by what the other attributes say.
        for key, value in sorted({**gone, **attributes}.items(), key=lambda item: item[0] == "_fields_"):
            set_class_attribute(obj, key, value)
        for subclass in registered:
            abc.ABCMeta.register(obj, subclass)

    def hashes(self, contents: Parts) -> bool:
        # ctypes reads `_fields_` as soon as it is set, so its parts must be complete by then, as a dict's keys must.
        return any(part == "_fields_" for part in contents if type(part) is str)


def _empty_class(metaclass: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    native: Any = native_base(metaclass)
    cls: type = native.__new__(metaclass, name, bases, body)
    native.__init__(cls, name, bases, body)
    if isinstance(cls, abc.ABCMeta):
        initialise_abstract_class(cls)
    return cls


@contextlib.contextmanager
def _subclass_hooks_muted(bases: list[type], libraries_too: bool) -> Iterator[None]:
    hooks = {
        owner: vars(owner)["__init_subclass__"]
        for base in bases
        for owner in base.__mro__
        if isinstance(vars(owner).get("__init_subclass__"), classmethod)
        and (libraries_too or is_users_home(owner.__module__))
    }
    try:
        for owner in hooks:
            set_class_attribute(owner, "__init_subclass__", classmethod(lambda cls: None))
        yield
    finally:
        for owner, hook in hooks.items():
            set_class_attribute(owner, "__init_subclass__", hook)
