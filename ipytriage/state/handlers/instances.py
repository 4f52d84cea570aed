"""Instances of classes written in Python: a native base, with a `__dict__` and slots on top.

They are copied as they are laid out, not as `__getstate__` would have them, because that is what running
in place leaves behind: an optimiser keeps its hooks, and a figure its canvas.
"""

import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from ...common.logs import suppress
from ...compat.cpython_objects import POINTER_SIZE, force_dictionary
from ..scope import UNSET
from .base import Column, Handler, Parts, WalkContext, flatten, pairs

HEAP_TYPE = 1 << 9
NATIVE_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


T = TypeVar("T")


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a function of a class. mypy does not accept a class as an argument of a plain `lru_cache`."""
    return functools.lru_cache(maxsize=2048)(function)


def _is_native(cls: type) -> bool:
    if not cls.__flags__ & HEAP_TYPE or cls.__base__ is None:
        return True
    members = vars(cls).copy()
    if getattr(members.get("__new__"), "__self__", None) is cls:
        return True
    if any(type(value) in NATIVE_METHODS and value.__objclass__ is cls for value in members.values()):
        return True
    slots = sum(type(value) is types.MemberDescriptorType for value in members.values())
    room = slots + ("__dict__" in members) + ("__weakref__" in members)
    return cls.__basicsize__ - cls.__base__.__basicsize__ > room * POINTER_SIZE


@per_class
def native_base(cls: Any) -> Any:
    """The class that decides how an instance is laid out in memory."""
    return cls if _is_native(cls) or cls.__base__ is None else native_base(cls.__base__)


@dataclass(frozen=True)
class InstanceLayout:
    dictionary: Any  # The descriptor for `__dict__`, if there is one.
    slots: tuple[Any, ...]


@per_class
def layout_of(cls: Any) -> InstanceLayout:
    # The members of an exception or a defaultdict are read and written as slots are.
    owners = [owner for owner in cls.__mro__ if not _is_native(owner) or _has_plain_members(owner)]
    slots = [
        member
        for owner in owners
        for name, member in sorted(vars(owner).items(), key=lambda item: str(item[0]))
        if type(member) is types.MemberDescriptorType
        and member.__objclass__ is owner
        and name not in ("__weakref__", "__dict__")
    ]
    found = (vars(owner).get("__dict__") for owner in cls.__mro__)
    descriptors = (types.GetSetDescriptorType, types.MemberDescriptorType)
    return InstanceLayout(next((each for each in found if type(each) in descriptors), None), tuple(slots))


def _has_plain_members(cls: type) -> bool:
    return issubclass(cls, BaseException) or cls.__name__ == "defaultdict"


def _slot_value(slot: Any, obj: object) -> object:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return UNSET


def attributes_of(obj: object) -> list[Any]:
    """An object's `__dict__`, or None, and then the values of its slots."""
    layout = layout_of(type(obj))
    dictionary = layout.dictionary.__get__(obj) if layout.dictionary else None
    return [dictionary, *[_slot_value(slot, obj) for slot in layout.slots]]


def set_dictionary(obj: object, dictionary: dict[str, Any]) -> None:
    try:
        layout_of(type(obj)).dictionary.__set__(obj, dictionary)
    except AttributeError:  # Some native bases, such as streams, only let it be read.
        force_dictionary(obj, dictionary)


def set_slots(obj: object, values: Parts) -> None:
    for slot, value in zip(layout_of(type(obj)).slots, values, strict=True):
        if _slot_value(slot, obj) is value:
            continue
        if value is UNSET:
            slot.__delete__(obj)
        elif not (slot.__name__ in ("message", "exceptions") and isinstance(obj, BaseException)):
            slot.__set__(obj, value)


@dataclass(frozen=True)
class Bare(Handler):
    """The part of an instance that `object` provides."""

    def make(self, *recipe: Any) -> object:
        return object.__new__(*recipe)


@dataclass(frozen=True)
class Instance(Handler):
    """An instance's contents are its class, its `__dict__` itself, each slot, and its native base's contents."""

    base: Handler = Bare()
    copies_attributes = True

    @property
    def eager(self) -> bool:  # type: ignore[override]
        return self.base.eager

    @property
    def exact(self) -> bool:  # type: ignore[override]
        return self.base.exact or self.base == Bare()

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        if self.base == Bare():
            return Column(list(map(type, objects)), [1] * len(objects)), self.read(objects)
        return super().take_apart(objects, context)

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return self.base.recipe(obj, context)

    def make(self, *recipe: Any) -> object:
        return self.base.make(*recipe)

    def contents(self, obj: object) -> Parts:
        return [type(obj), *attributes_of(obj), *self.base.contents(obj)]

    def read(self, objects: list[Any]) -> Column:
        classes = list(map(type, objects))
        if self.base == Bare() and len(set(classes)) == 1:
            layout = layout_of(classes[0])
            if layout.dictionary and not layout.slots:
                rows = zip(classes, map(layout.dictionary.__get__, objects), strict=True)
                return Column(list(chain.from_iterable(rows)), [2] * len(objects))
        return super().read(objects)

    def hashes(self, contents: Parts) -> bool:
        return self.base.defines("hashes") and self.base.hashes(contents[self._width(contents[0]) :])

    def fill(self, obj: object, contents: Parts) -> None:
        cls, dictionary = contents[:2]
        if type(obj) is not cls:
            vars(object)["__class__"].__set__(obj, cls)
        layout, width = layout_of(cls), self._width(cls)
        if layout.dictionary and layout.dictionary.__get__(obj) is not dictionary:
            set_dictionary(obj, dictionary)
        if layout.slots:
            set_slots(obj, contents[2:width])
        self.base.fill(obj, contents[width:])

    def complete(self, obj: object, contents: Parts) -> None:
        self.base.complete(obj, contents[self._width(contents[0]) :])

    def defines(self, method: str) -> bool:
        return self.base.defines(method)

    @staticmethod
    def _width(cls: type) -> int:
        return 2 + len(layout_of(cls).slots)


@dataclass(frozen=True)
class Attributes(Handler):
    """An instance whose attributes are copied one by one, so that some can be left out.

    It also serves where `__dict__` cannot be replaced, as on a SimpleNamespace.
    """

    # These attributes are caches, which do not travel and are emptied when the object is filled.
    caches: tuple[str, ...] = ()

    def make(self, *recipe: Any) -> object:
        base: Any = native_base(recipe[0])
        return base.__new__(*recipe)

    def attributes(self, obj: object) -> dict[str, Any]:
        """The attributes that travel."""
        return {name: value for name, value in self._dict(obj).items() if name not in self.caches}

    def contents(self, obj: object) -> Parts:
        return [*attributes_of(obj)[1:], *flatten(self.attributes(obj))]

    def fill(self, obj: object, contents: Parts) -> None:
        slots = len(layout_of(type(obj)).slots)
        set_slots(obj, contents[:slots])
        dictionary, attributes = self._dict(obj), dict(pairs(contents[slots:]))
        for name in self.attributes(obj).keys() - attributes.keys():
            dictionary.pop(name, None)
        dictionary.update(attributes)
        dictionary.update({name: {} for name in self.caches})

    @staticmethod
    def _dict(obj: object) -> dict[str, Any]:
        # A thread-local object hands out the current thread's attributes from its own `__getattribute__`.
        dictionary: dict[str, Any] = native_base(type(obj)).__getattribute__(obj, "__dict__")
        return dictionary


class ExceptionObject(Handler):
    """An exception. Its traceback holds frames, which stay behind."""

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        grouped = native_base(type(obj)).__name__ == "BaseExceptionGroup"
        return (type(obj), obj.message, obj.exceptions) if grouped else (type(obj),)

    def make(self, *recipe: Any) -> object:
        base: Any = native_base(recipe[0])
        return base.__new__(*recipe)

    def contents(self, obj: object) -> Parts:
        return [self._field(name).__get__(obj) for name in ("args", "__context__", "__cause__")]

    def fill(self, obj: Any, contents: Parts) -> None:
        suppressed = obj.__suppress_context__
        for name, value in zip(("args", "__context__", "__cause__"), contents, strict=True):
            # A cause that could not travel has become a placeholder, which is not an exception.
            with suppress(TypeError):
                self._field(name).__set__(obj, value)
        self._field("__suppress_context__").__set__(obj, suppressed)

    @staticmethod
    def _field(name: str) -> Any:
        return vars(BaseException)[name]
