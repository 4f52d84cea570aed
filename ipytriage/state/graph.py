"""The walk that numbers objects and records their parts.

It goes level by level, so depth costs no stack, and it treats all the objects of one type together, so
the work for each element of a large container stays in C.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from ..common.logs import log_exception
from .cuda import DeviceBlock
from .handlers.base import ATOMS, CannotTravelError, Column, Handler, Parts
from .handlers.opaque import HandleHolder, Opaque
from .handlers.table import handler_for
from .handles import Handles
from .origins import Origins
from .scope import Scope


class Table:
    """The objects that both sides know, by number. Holding them keeps their ids from being reused."""

    def __init__(self, objects: Iterable[object]) -> None:
        self.objects: list[Any] = list(objects)
        self.numbers = dict(zip(map(id, self.objects), count()))

    def __contains__(self, obj: object) -> bool:
        return id(obj) in self.numbers

    def add(self, candidates: list[Any]) -> list[Any]:
        """Number the candidates that have no number yet, and return them."""
        fresh = dict(zip(map(id, candidates), count(len(self.objects))))
        if len(fresh) == len(candidates) and fresh.keys().isdisjoint(self.numbers.keys()):
            if len(fresh) > len(self.numbers):
                fresh, self.numbers = self.numbers, fresh
            self.numbers.update(fresh)
            self.objects += candidates
            return candidates
        unique = dict(zip(map(id, candidates), candidates, strict=True))
        for known in unique.keys() & self.numbers.keys():
            del unique[known]
        self.numbers.update(zip(unique, count(len(self.objects))))
        self.objects += unique.values()
        return list(unique.values())

    def truncate(self, length: int) -> None:
        for obj in self.objects[length:]:
            del self.numbers[id(obj)]
        del self.objects[length:]


@dataclass
class Group:
    """Objects that have the same handler, with the parts that each had when it was seen."""

    handler: Handler
    objects: list[Any] = field(default_factory=list)
    recipes: Column = field(default_factory=Column)
    contents: Column = field(default_factory=Column)

    def rows(self) -> Iterator[tuple[Any, Parts]]:
        return zip(self.objects, self.contents.rows(), strict=True)


class Graph:
    """The objects that a walk has met, grouped by handler. Handlers see it only as a `WalkContext`."""

    def __init__(self, scope: Scope, table: Table | None = None, origins: Origins | None = None) -> None:
        self.scope, self.origins = scope, origins or Origins(scope)
        self.table = table or Table(scope.fixed_objects())
        self.handles = Handles(self.origins)
        self.groups: dict[Handler, Group] = {}
        # `reach` follows these objects on to variables and to modules' attributes.
        self.leads: list[Any] = []
        self.holds_namespace = False
        self._handlers: dict[type, Handler] = {}
        self._postponed: list[tuple[Handler, list[Any]]] = []

    def walk(self, roots: Iterable[object]) -> None:
        """Number and record everything that can be reached from the roots."""
        level = list(roots)
        while level:
            types = set(map(type, level))
            if not types.isdisjoint(ATOMS):
                types -= ATOMS
                level = list(compress(level, map(types.__contains__, map(type, level)))) if types else []
            if dict in types and not self.holds_namespace:
                self.holds_namespace = any(map(is_, level, repeat(self.scope.namespace)))
            found, level = self.table.add(level), []
            for cls, objects in _by_type(found, types):
                for handler, members in self.handler_for(cls).divide(objects, self):
                    level += self._record_or_postpone(handler, members)

    def finish(self) -> None:
        """Record the constants. They wait until `reach` is done, since a cell gets at nothing through them."""
        while self._postponed:
            handler, objects = self._postponed.pop()
            self.walk(self.record(handler, objects))

    def watch(self, handler: Handler, objects: list[Any]) -> None:
        """Record the contents of objects that have their numbers already."""
        nothing = Column([], [0] * len(objects))
        self.groups[handler] = Group(
            handler,
            objects,
            nothing,
            nothing if handler.sealed or handler.constant else handler.read(objects),
        )

    def members(self, method: str) -> list[tuple[Handler, Any]]:
        """The objects whose handlers define this method, each with its handler."""
        return [
            (handler, obj)
            for handler, group in self.groups.items()
            if handler.defines(method)
            for obj in group.objects
        ]

    def cautions(self) -> dict[int, CannotTravelError]:
        """What objects will lose on the way, by their numbers."""
        found = ((obj, handler.caution(obj)) for handler, obj in self.members("caution"))
        return {self.table.numbers[id(obj)]: caution for obj, caution in found if caution}

    def device_storages(self) -> list[Any]:
        members = self.members("block") if "torch" in sys.modules else []
        blocks = (handler.block(obj) for handler, obj in members)
        return [block.storage for block in blocks if isinstance(block, DeviceBlock)]

    def is_numbered(self, obj: object) -> bool:
        return id(obj) in self.table.numbers

    def handle_holders(self, objects: list[Any]) -> dict[int, object]:
        return {id(obj): obj for obj, _ in self.handles.holders(objects)}

    def holds_handle(self, owner: object, parts: Iterable[object]) -> bool:
        return self.handles.are_among(parts, owner)

    def clear(self) -> None:
        self.table, self.groups, self.leads, self._postponed = Table(()), {}, [], []

    def handler_for(self, cls: type) -> Handler:
        if cls not in self._handlers:
            self._handlers[cls] = handler_for(cls, self.origins)
        return self._handlers[cls]

    def record(self, handler: Handler, objects: list[Any]) -> list[Any]:
        """Take objects apart, and return the parts."""
        try:
            if handler.defines("block"):
                for obj in objects:
                    handler.check_memory(obj)
            recipes, contents = handler.take_apart(objects, self)
        except Exception as error:
            if half := len(objects) // 2:
                return self.record(handler, objects[:half]) + self.record(handler, objects[half:])
            if isinstance(handler, Opaque):
                raise
            log_exception(error)
            return self.record(Opaque.because(error), objects)
        group = self.groups.get(handler) or self.groups.setdefault(handler, Group(handler))
        group.objects += objects
        group.recipes.extend(recipes)
        group.contents.extend(contents)
        return recipes.parts + contents.parts if recipes.parts else contents.parts

    def _record_or_postpone(self, handler: Handler, objects: list[Any]) -> list[Any]:
        if handler.leads_on:
            self.leads += objects
        if handler.constant:
            self._postponed.append((handler, objects))
            return []
        if handler.copies_attributes and (holders := self.handle_holders(objects)):
            self.record(HandleHolder(), list(holders.values()))
            objects = [obj for obj in objects if id(obj) not in holders]
        return self.record(handler, objects) if objects else []


def _by_type(objects: list[Any], types: set[type]) -> Iterable[tuple[type, list[Any]]]:
    if objects and len(types) == 1:
        return [(type(objects[0]), objects)]
    sorted_out = defaultdict(list)
    for obj in objects:
        sorted_out[type(obj)].append(obj)
    return sorted_out.items()
