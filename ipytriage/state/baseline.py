"""The known objects as they were when the cell started, and which of them differ now."""

import gc
from collections.abc import Iterator
from dataclasses import dataclass

from .compare import changed_rows
from .graph import Graph, Group
from .handlers.base import Column, Kind
from .handlers.opaque import HandleHolder, Opaque
from .handlers.reduced import Reduced
from .payloads import Comparer, InKernel, Payload, Pieces
from .tokens import Stored

Originals = dict[int, Stored | InKernel]  # Where the untouched bytes of each block are, by number.


@dataclass(frozen=True)
class Patch:
    """Changed objects of one kind, and the bytes that changed in each."""

    group: Group
    payloads: list[Payload] | None = None

    def recorded(self, graph: Graph) -> list["Patch"]:
        """With their new parts. One that can no longer be taken apart is sent as opaque."""
        kind, objects = self.group.kind, self.group.objects
        try:
            if kind.sealed:
                recipes, contents = kind.take_apart(objects, graph)
            else:
                recipes, contents = Column([], [0] * len(objects)), kind.read(objects)
        except Exception as error:
            if len(objects) == 1:
                return Patch(Group(Opaque.because(error), objects)).recorded(graph)
            return [patch for index in range(len(objects)) for patch in self._single(index).recorded(graph)]
        graph.walk(recipes.parts + contents.parts)
        return [Patch(Group(kind, objects, recipes, contents), self.payloads)]

    def _single(self, index: int) -> "Patch":
        return Patch(
            Group(self.group.kind, [self.group.objects[index]]), self.payloads and [self.payloads[index]]
        )


class InitialState:
    def __init__(self, graph: Graph, originals: Originals, comparer: Comparer) -> None:
        self.graph, self._originals, self._comparer = graph, originals, comparer
        self._prints = {
            kind: self._fingerprints(group) for kind, group in graph.groups.items() if kind.sealed
        }

    def patches(self) -> list[Patch]:
        groups = self.graph.groups
        rows = {kind: self._differing(group) for kind, group in groups.items() if not kind.constant}
        self._spread_to_sealed_holders(rows)
        # The kernel may have to replace these, and must then refill whatever holds them.
        sealed = {id(groups[kind].objects[index]) for kind in rows if kind.sealed for index in rows[kind]}
        # An object that has got a handle of this process stays as it was, with the parts that lead to that.
        instances = (group.objects for kind, group in groups.items() if kind.copies_attributes)
        holders = [holder for objects in instances for holder in self.graph.handles.holders(objects)]
        withheld = {id(part) for obj, trail in holders for part in (obj, *trail)}
        found = [Patch(Group(HandleHolder(), [obj for obj, _ in holders]))] if holders else []
        for kind, places in rows.items():
            group = groups[kind]
            if sealed and not kind.sealed and not sealed.isdisjoint(map(id, group.contents.parts)):
                places.update(
                    i for i, row in enumerate(group.contents.rows()) if not sealed.isdisjoint(map(id, row))
                )
            written = dict(self._written(group)) if kind.defines("block") else {}
            if chosen := sorted(i for i in places | written.keys() if id(group.objects[i]) not in withheld):
                changed = Group(kind.once_changed(), [group.objects[index] for index in chosen])
                found.append(Patch(changed, [written.get(index) for index in chosen] if written else None))
        return found

    def _fingerprints(self, group: Group) -> list[object]:
        return [group.kind.fingerprint(obj, self.graph) for obj in group.objects]

    def _differing(self, group: Group) -> set[int]:
        if not group.kind.sealed:
            return set(changed_rows(group))
        pairs = zip(self._prints[group.kind], self._fingerprints(group), strict=True)
        return {index for index, (old, new) in enumerate(pairs) if old != new}

    def _spread_to_sealed_holders(self, rows: dict[Kind, set[int]]) -> None:
        """What cannot be refilled must be replaced along with its part, as a `zip` is with its iterator."""
        group = self.graph.groups.get(Reduced())
        while group and (places := rows[group.kind]):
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
            block = group.kind.block(obj) if number in self._originals else None
            if block and (pieces := self._comparer.changes(block, self._originals[number])):
                yield index, pieces


def _held_by(obj: object) -> list[object]:
    return gc.get_referents(obj, *(part for part in gc.get_referents(obj) if type(part) is tuple))
