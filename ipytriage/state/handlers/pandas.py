"""pandas' compiled parts. A DataFrame itself is an ordinary instance that holds a manager of blocks."""

import weakref
from dataclasses import dataclass
from typing import Any

from .base import Handler, Parts, WalkContext
from .instances import Attributes, native_base


class BlockManager(Handler):
    def make(self, *recipe: Any) -> object:
        return native_base(recipe[0]).__new__(*recipe)

    def contents(self, obj: Any) -> Parts:
        return [obj.axes, *obj.blocks]

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.axes, obj.blocks = contents[0], tuple(contents[1:])
        if obj.ndim == 2:
            obj._known_consolidated = obj._is_consolidated = False
            obj._blknos = obj._blklocs = None
        else:
            getattr(obj, "_cache", {}).clear()


class FrameBlock(Handler):
    def recipe(self, obj: Any, context: WalkContext) -> Parts:
        return type(obj), obj.values, obj.ndim, obj.refs

    def make(self, *recipe: Any) -> object:
        cls, values, dimensions, references = recipe
        return cls(values, _placement([]), dimensions, references)

    def contents(self, obj: Any) -> Parts:
        return [obj.values, obj.refs, *obj.mgr_locs.as_array.tolist()]

    def fill(self, obj: Any, contents: Parts) -> None:
        obj.values, references, *places = contents
        obj.mgr_locs = _placement(places)
        getattr(obj, "_cache", {}).clear()
        if obj.refs is not references:
            obj.refs = references
            references.add_reference(obj)


def _placement(places: list[int]) -> Any:
    import numpy
    from pandas._libs.internals import BlockPlacement

    return BlockPlacement(numpy.array(places, numpy.intp))


class BlockReferences(Handler):
    """The blocks and indexes that share memory. pandas copies before a write only if it knows of them."""

    def make(self, *recipe: Any) -> object:
        return recipe[0]()

    def contents(self, obj: Any) -> Parts:
        return [sharer for reference in obj.referenced_blocks if (sharer := reference()) is not None]

    def complete(self, obj: Any, contents: Parts) -> None:
        listed = set(map(id, self.contents(obj)))
        obj.referenced_blocks.extend(weakref.ref(sharer) for sharer in contents if id(sharer) not in listed)


@dataclass(frozen=True)
class BackedArray(Attributes):
    """Dates, categories and strings: an ndarray and a dtype that gives it meaning."""

    caches: tuple[str, ...] = ("_cache",)

    def contents(self, obj: Any) -> Parts:
        return [obj._ndarray, obj._dtype, *super().contents(obj)]

    def fill(self, obj: object, contents: Parts) -> None:
        native_base(type(obj)).__init__(obj, *contents[:2])
        super().fill(obj, contents[2:])
