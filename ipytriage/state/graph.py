"""The walk that numbers objects and records their parts.

It goes level by level, so depth costs no stack, and it treats all the objects of one type together, so
the work for each element of a large container stays in C.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, count, repeat
from operator import is_
from typing import Any

from .handlers.base import ATOMS, Column, Kind, Parts
from .handlers.opaque import HandleHolder, Opaque
from .handlers.table import kind_of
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
    """Objects of one kind, with the parts that each had when it was seen."""

    kind: Kind
    objects: list[Any] = field(default_factory=list)
    recipes: Column = field(default_factory=Column)
    contents: Column = field(default_factory=Column)

    def rows(self) -> Iterator[tuple[Any, Parts]]:
        return zip(self.objects, self.contents.rows(), strict=True)


class Graph:
    def __init__(self, scope: Scope, table: Table, origins: Origins) -> None:
        self.scope, self.table, self.origins = scope, table, origins
        self.handles = Handles(origins)
        self.groups: dict[Kind, Group] = {}
        # Objects that lead on to variables or to modules' attributes, for `reach` to follow.
        self.leads: list[Any] = []
        self.holds_namespace = False
        self._kinds: dict[type, Kind] = {}
        self._postponed: list[tuple[Kind, list[Any]]] = []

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
                for kind, members in self.kind_of(cls).divide(objects, self):
                    level += self._child_side(kind, members)

    def finish(self) -> None:
        """Record the values that matter only to a process that has to make them."""
        while self._postponed:
            kind, objects = self._postponed.pop()
            self.walk(self.record(kind, objects))

    def watch(self, kind: Kind, objects: list[Any]) -> None:
        """Record the contents of objects that have their numbers already."""
        nothing = Column([], [0] * len(objects))
        self.groups[kind] = Group(
            kind, objects, nothing, nothing if kind.sealed or kind.constant else kind.read(objects)
        )

    def members(self, hook: str) -> list[tuple[Kind, Any]]:
        """The objects whose kinds have this hook."""
        return [
            (kind, obj) for kind, group in self.groups.items() if kind.defines(hook) for obj in group.objects
        ]

    def clear(self) -> None:
        self.table, self.groups, self.leads, self._postponed = Table(()), {}, [], []

    def kind_of(self, cls: type) -> Kind:
        if cls not in self._kinds:
            self._kinds[cls] = kind_of(cls, self.origins)
        return self._kinds[cls]

    def record(self, kind: Kind, objects: list[Any]) -> list[Any]:
        """Take objects apart, and return the parts."""
        try:
            if kind.defines("block"):
                for obj in objects:
                    kind.check_memory(obj)
            recipes, contents = kind.take_apart(objects, self)
            reached = [*recipes.parts, *kind.reaches(objects)]
        except Exception as error:
            if half := len(objects) // 2:
                return self.record(kind, objects[:half]) + self.record(kind, objects[half:])
            if isinstance(kind, Opaque):
                raise
            return self.record(Opaque.because(error), objects)
        group = self.groups.get(kind) or self.groups.setdefault(kind, Group(kind))
        group.objects += objects
        group.recipes.extend(recipes)
        group.contents.extend(contents)
        return reached + contents.parts if reached else contents.parts

    def _child_side(self, kind: Kind, objects: list[Any]) -> list[Any]:
        if kind.leads_on:
            self.leads += objects
        if kind.constant:
            self._postponed.append((kind, objects))
            return []
        if kind.copies_attributes and (holders := {id(obj): obj for obj, _ in self.handles.holders(objects)}):
            self.record(HandleHolder(), list(holders.values()))
            objects = [obj for obj in objects if id(obj) not in holders]
        return self.record(kind, objects) if objects else []


def _by_type(objects: list[Any], types: set[type]) -> Iterable[tuple[type, list[Any]]]:
    if objects and len(types) == 1:
        return [(type(objects[0]), objects)]
    sorted_out = defaultdict(list)
    for obj in objects:
        sorted_out[type(obj)].append(obj)
    return sorted_out.items()
