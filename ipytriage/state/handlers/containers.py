"""The built-in containers.

Each handler uses its base type's own methods, never the object's, so it also serves for subclasses.
"""

import array
import collections
import gc
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, compress, islice, repeat, starmap
from operator import add, floordiv, not_
from types import MappingProxyType
from typing import Any

from ..packing import Bulk
from .base import ATOMS, PLAIN, Column, Division, Handler, Parts, WalkContext, pairs

MANY = 200
LONG = 2000


def has_objects(parts: Parts) -> bool:
    return not ATOMS.issuperset(map(type, parts))


def _at_once(sizes: Iterable[int], rows: Iterable[Iterable[Any]], count: int) -> tuple[list[Any], list[int]]:
    """Read in one call into C, so that no other thread can change a container between its size and its items."""
    parts = list(chain.from_iterable(chain([sizes], rows)))
    lengths = parts[:count]
    del parts[:count]
    return parts, lengths


@dataclass(frozen=True)
class Container(Handler):
    """A mutable container, which is made empty."""

    base: Any = None
    exact = True

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        # The recipe is empty for the built-in type itself, which saves a part for each object.
        if type(objects[0]) is self.base:
            return Column([], [0] * len(objects)), self.read(objects)
        return super().take_apart(objects, context)

    def make(self, *recipe: Any) -> object:
        return self.base.__new__(*recipe) if recipe else self.base()

    def make_all(self, recipes: Parts, count: int) -> Iterable[Any] | None:
        """Make a whole batch at once, or return None if these recipes do not allow it."""
        return None if recipes else starmap(self.base, repeat((), count))


@dataclass(frozen=True)
class List(Container):
    base: Any = list

    def contents(self, obj: list[object]) -> Parts:
        return list.copy(obj)

    def read(self, objects: list[Any]) -> Column:
        if len(objects) == 1:
            parts = list.copy(objects[0])
            return Column(parts, [len(parts)])
        return Column(*_at_once(map(list.__len__, objects), map(list.__iter__, objects), len(objects)))

    def fill(self, obj: list[object], contents: Parts) -> None:
        list.__setitem__(obj, slice(None), contents)


@dataclass(frozen=True)
class Dict(Container):
    base: Any = dict

    def contents(self, obj: object) -> Parts:
        return list(chain(self.base.keys(obj), self.base.values(obj)))

    def read(self, objects: list[Any]) -> Column:
        if self.base is not dict or set(map(type, objects)) != {dict}:
            return super().read(objects)
        views = chain.from_iterable(zip(objects, map(dict.values, objects), strict=True))
        parts, sizes = _at_once(map(len, objects), views, len(objects))
        return Column(parts, list(map(add, sizes, sizes)))

    def fill_all(self, objects: list[Any], column: Column) -> None:
        if self.base is not dict or any(objects):
            super().fill_all(objects, column)
            return
        # Each dict takes its keys, and then as many values, from one iterator.
        parts, sizes = iter(column.parts), map(floordiv, column.lengths, repeat(2))
        keys = map(tuple, map(islice, repeat(parts), sizes))
        collections.deque(map(dict.update, objects, map(zip, keys, repeat(parts))), maxlen=0)

    def hashes(self, contents: Parts) -> bool:
        return has_objects(contents[: len(contents) // 2])

    def fill(self, obj: Any, contents: Parts) -> None:
        items = pairs(contents)
        if type(obj) is dict and not obj:
            obj.update(items)
            return
        if self.base is dict:
            items = dict(items)
        # Another thread may be reading an object's attributes, so they are not cleared without need.
        old = list(self.base.keys(obj))
        new = list(contents[: min(len(old), len(contents) // 2)])
        if old and not (set(map(type, old + new)) == {str} and old == new):
            self.base.clear(obj)
        if self.base is dict:
            dict.update(obj, items)
        else:
            for key, value in items:
                self.base.__setitem__(obj, key, value)


@dataclass(frozen=True)
class OrderedDict(Dict):
    base: Any = collections.OrderedDict


@dataclass(frozen=True)
class Set(Container):
    base: Any = set

    def contents(self, obj: set[object]) -> Parts:
        return list(set.__iter__(obj))

    def hashes(self, contents: Parts) -> bool:
        return has_objects(contents)

    def fill(self, obj: set[object], contents: Parts) -> None:
        set.clear(obj)
        set.update(obj, contents)


@dataclass(frozen=True)
class Deque(Container):
    base: Any = collections.deque

    def contents(self, obj: object) -> Parts:
        return [*self.base.__iter__(obj), self.base.maxlen.__get__(obj)]

    def fill(self, obj: object, contents: Parts) -> None:
        self.base.__init__(obj, contents[:-1], contents[-1])


class Tuple(Handler):
    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        return Column.of(objects), Column([], [0] * len(objects))

    def make(self, *recipe: Any) -> object:
        return recipe


@dataclass(frozen=True)
class Immutable(Handler):
    """An instance of a subclass of tuple, str, int and the like, such as a named tuple or an IntEnum."""

    base: Any = None

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        return (type(obj), *self.base.__getnewargs__(obj))

    def make(self, *recipe: Any) -> object:
        return self.base.__new__(*recipe)


class FrozenSet(Handler):
    eager = True

    def recipe(self, obj: frozenset[object], context: WalkContext) -> Parts:
        return (type(obj), *frozenset.__iter__(obj))

    def make(self, *recipe: Any) -> object:
        return frozenset.__new__(recipe[0], recipe[1:])


@dataclass(frozen=True)
class ByteArray(Container):
    base: Any = bytearray
    exact = False

    def recipe(self, obj: bytearray, context: WalkContext) -> Parts:
        return type(obj), len(obj)

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        return Handler.take_apart(self, objects, context)

    def make(self, *recipe: Any) -> object:
        # Give it its length from the start, because it cannot grow once an array has been laid over it.
        made = bytearray.__new__(recipe[0])
        bytearray.__init__(made, recipe[1])
        return made

    def contents(self, obj: bytearray) -> Parts:
        return (bytes(memoryview(obj)),)

    def fill(self, obj: bytearray, contents: Parts) -> None:
        bytearray.__setitem__(obj, slice(None), contents[0])


class TypedArray(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.typecode, len(obj) * obj.itemsize

    def make(self, *recipe: Any) -> object:
        cls, typecode, size = recipe
        return array.array.__new__(cls, typecode, bytes(size))

    def contents(self, obj: Any) -> Parts:
        return (array.array.tobytes(obj),)

    def fill(self, obj: Any, contents: Parts) -> None:
        array.array.__setitem__(obj, slice(None), array.array(obj.typecode, contents[0]))


class View(Handler):
    """`d.keys()`, `d.values()`, `d.items()` or a mapping proxy, which stays a live view of its mapping."""

    def recipe(self, obj: object, context: WalkContext) -> Parts:
        (mapping,) = gc.get_referents(obj)
        return mapping, type(obj).__name__

    def make(self, *recipe: Any) -> object:
        mapping, name = recipe
        if name == "mappingproxy":
            return MappingProxyType(mapping)
        owner, _, method = name.partition("_")
        return getattr(dict if owner == "dict" else collections.OrderedDict, method)(mapping)


class PlainList(List):
    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        if max(map(len, objects)) < LONG:
            return [(self, objects)]
        long, short = ([one for one in objects if (len(one) >= LONG) == side] for side in (True, False))
        return [(handler, members) for handler, members in ((LongList(), long), (self, short)) if members]


class LongList(List):
    """Long lists get a batch of their own, since one that holds only atoms is packed much more quickly."""


class PlainDict(Dict):
    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        if len(objects) < MANY:
            return [(self, objects)]
        # The garbage collector does not track a dict that holds no container.
        tracked = list(map(gc.is_tracked, objects))
        flat = list(compress(objects, map(not_, tracked))) if any(tracked) else objects
        if len(flat) < MANY or not _hold_plain_values(flat):
            return [(self, objects)]
        return [
            (Records(), flat),
            *([(self, list(compress(objects, tracked)))] if flat is not objects else []),
        ]


class Records(Dict):
    """Many dicts of plain values. They travel by `marshal`, so the sender does not record their contents."""

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        return Column([Bulk(objects)], [1] + [0] * (len(objects) - 1)), Column([], [0] * len(objects))

    def make_all(self, recipes: Parts, count: int) -> Iterable[Any]:
        return chain.from_iterable(recipes)

    def fill_all(self, objects: list[Any], column: Column) -> None:
        pass

    def once_changed(self) -> Handler:
        return PlainDict()


def _hold_plain_values(dicts: list[Any]) -> bool:
    parts = chain(chain.from_iterable(dicts), chain.from_iterable(map(dict.values, dicts)))
    # This is one call into C, so no other thread can resize a dict.
    return PLAIN.issuperset(map(type, parts))
