"""Remembers the objects that a child was given, and finds those that the cell has changed."""

import bisect
import gc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, compress, count
from operator import is_not
from typing import Any

from ..common.logs import log_exception
from .graph import Graph, Group
from .handlers.base import ATOMS, Column, Handler, Parts
from .handlers.opaque import HandleHolder, Opaque
from .handlers.reduced import Reduced
from .packing import Stored
from .payloads import Comparer, InKernel, Payload, Pieces

Originals = dict[int, Stored | InKernel]  # The untouched bytes of each block, by its object's number.


@dataclass(frozen=True)
class Patch:
    """Changed objects that have the same handler, and the bytes that changed in each."""

    group: Group
    payloads: list[Payload] | None = None

    def recorded(self, graph: Graph) -> list["Patch"]:
        """Read the objects' new parts. An object that can no longer be taken apart is sent as opaque."""
        handler, objects = self.group.handler, self.group.objects
        try:
            if handler.sealed:
                recipes, contents = handler.take_apart(objects, graph)
            else:
                recipes, contents = Column([], [0] * len(objects)), handler.read(objects)
        except Exception as error:
            if len(objects) == 1:
                log_exception(error)
                return Patch(Group(Opaque.because(error), objects)).recorded(graph)
            return [patch for index in range(len(objects)) for patch in self._single(index).recorded(graph)]
        graph.walk(recipes.parts + contents.parts)
        return [Patch(Group(handler, objects, recipes, contents), self.payloads)]

    def _single(self, index: int) -> "Patch":
        return Patch(
            Group(self.group.handler, [self.group.objects[index]]), self.payloads and [self.payloads[index]]
        )


class InitialState:
    """The known objects as they were when the cell started."""

    def __init__(self, graph: Graph, originals: Originals, comparer: Comparer) -> None:
        self.graph, self._originals, self._comparer = graph, originals, comparer
        self._first_fingerprints = {
            handler: self._fingerprints(group) for handler, group in graph.groups.items() if handler.sealed
        }

    def patches(self) -> list[Patch]:
        groups = self.graph.groups
        rows = {handler: self._differing(group) for handler, group in groups.items() if not handler.constant}
        self._spread_to_sealed_holders(rows)
        # The kernel may have to replace a sealed object, and must then refill whatever holds it.
        sealed = {
            id(groups[handler].objects[index])
            for handler in rows
            if handler.sealed
            for index in rows[handler]
        }
        # An object that now holds a handle of this process is not patched, nor are the parts that lead to the handle.
        instances = (group.objects for handler, group in groups.items() if handler.copies_attributes)
        holders = [holder for objects in instances for holder in self.graph.handles.holders(objects)]
        withheld = {id(part) for obj, trail in holders for part in (obj, *trail)}
        found = [Patch(Group(HandleHolder(), [obj for obj, _ in holders]))] if holders else []
        for handler, places in rows.items():
            group = groups[handler]
            if sealed and not handler.sealed and not sealed.isdisjoint(map(id, group.contents.parts)):
                places.update(
                    i for i, row in enumerate(group.contents.rows()) if not sealed.isdisjoint(map(id, row))
                )
            written = dict(self._written(group)) if handler.defines("block") else {}
            if chosen := sorted(i for i in places | written.keys() if id(group.objects[i]) not in withheld):
                changed = Group(handler.once_changed(), [group.objects[index] for index in chosen])
                found.append(Patch(changed, [written.get(index) for index in chosen] if written else None))
        return found

    def _fingerprints(self, group: Group) -> list[object]:
        return [group.handler.fingerprint(obj, self.graph) for obj in group.objects]

    def _differing(self, group: Group) -> set[int]:
        if not group.handler.sealed:
            return set(changed_rows(group))
        pairs = zip(self._first_fingerprints[group.handler], self._fingerprints(group), strict=True)
        return {index for index, (old, new) in enumerate(pairs) if old != new}

    def _spread_to_sealed_holders(self, rows: dict[Handler, set[int]]) -> None:
        """Mark the holders that cannot be refilled.

        Each is replaced with its part, as a `zip` is with its iterator.
        """
        group = self.graph.groups.get(Reduced())
        while group and (places := rows[group.handler]):
            replaced = {id(group.objects[index]) for index in places}
            holders = {
                i for i, obj in enumerate(group.objects) if not replaced.isdisjoint(map(id, _held_by(obj)))
            }
            if holders <= places:
                return
            places |= holders

    def _written(self, group: Group) -> Iterator[tuple[int, Pieces]]:
        for index, obj in enumerate(group.objects):
            number = self.graph.table.numbers[id(obj)]
            block = group.handler.block(obj) if number in self._originals else None
            if block and (pieces := self._comparer.changes(block, self._originals[number])):
                yield index, pieces


def _held_by(obj: object) -> list[object]:
    return gc.get_referents(obj, *(part for part in gc.get_referents(obj) if type(part) is tuple))


def changed_rows(group: Group) -> list[int]:
    """The indexes of the group's objects whose contents have changed since they were recorded."""
    handler, before = group.handler, group.contents
    try:
        now = handler.read(group.objects)
    except Exception as error:  # One of them can no longer be read. Sending it will say why.
        log_exception(error)
        return [index for index, (obj, row) in enumerate(group.rows()) if _differs(group, obj, row)]
    if now.lengths != before.lengths:
        rows = zip(count(), before.rows(), now.rows())
        return [index for index, old, new in rows if not _same_row(old, new, handler.exact)]
    places: Iterable[int] = compress(count(), map(is_not, before.parts, now.parts))
    if len(before.lengths) == 1 and handler.exact:
        return [0] if any(map(is_not, before.parts, now.parts)) else []
    if not handler.exact:
        places = (place for place in places if not is_same(before.parts[place], now.parts[place]))
    if not (places := list(places)):
        return []
    ends = list(accumulate(before.lengths))
    return sorted({bisect.bisect_right(ends, place) for place in places})


def is_same(old: Any, new: Any) -> bool:
    """Whether these are the same object, or equal values of the plainest types."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return _same_row(old, new, exact=False)
    if type(old) in (float, complex):
        return repr(old) == repr(new)  # By its repr, NaN equals itself and 0.0 differs from -0.0.
    return type(old) in ATOMS and bool(old == new)


def _same_row(old: Parts, new: Parts, exact: bool) -> bool:
    if len(old) != len(new):
        return False
    return not any(map(is_not, old, new)) or (not exact and all(map(is_same, old, new)))


def _differs(group: Group, obj: object, row: Parts) -> bool:
    try:
        return not _same_row(row, group.handler.contents(obj), group.handler.exact)
    except Exception as error:
        log_exception(error)
        return True
