"""Encodes objects as plain data: each has a number, and a recipe and contents of atoms and other numbers."""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, repeat
from typing import Any

from .graph import Graph, Group
from .handlers.base import ATOMS, CannotTravelError, Column, Handler
from .memory import Block
from .notices import StateNotice
from .payloads import Owners, Payload, pieces_of

_INVERT = bytes.maketrans(b"\0\1", b"\1\0")


@dataclass(frozen=True)
class _JoinedStrings:
    """Many different short strings joined into one, since pickle would spend its time memoising each."""

    text: str

    @classmethod
    def of(cls, atoms: list[Any]) -> "_JoinedStrings | None":
        sample = atoms[:: len(atoms) // 1000 + 1]
        if len(atoms) < 10_000 or set(map(type, sample)) != {str} or len(set(sample)) < 0.95 * len(sample):
            return None
        try:
            text = "\0".join(atoms) if sum(map(len, atoms)) < 500 * len(atoms) else ""
        except TypeError:
            return None
        return cls(text) if text.count("\0") == len(atoms) - 1 else None

    def __reduce__(self) -> tuple[Any, ...]:
        return str.split, (self.text, "\0")


@dataclass
class Packed:
    """A column, with its objects replaced by their numbers."""

    lengths: list[int]
    atoms: list[Any]
    is_atom: bytes = b""  # One flag for each part, or empty if all parts are atoms.
    numbers: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, column: Column, numbers: Mapping[int, int]) -> "Packed":
        if ATOMS.issuperset(map(type, column.parts)):
            return cls(column.lengths, column.parts)
        is_atom = bytes(map(ATOMS.__contains__, map(type, column.parts)))
        objects = compress(column.parts, is_atom.translate(_INVERT))
        atoms = list(compress(column.parts, is_atom))
        return cls(column.lengths, atoms, is_atom, list(map(numbers.__getitem__, map(id, objects))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.lengths, _JoinedStrings.of(self.atoms) or self.atoms, self.is_atom, self.numbers)

    def parts(self, objects: list[Any]) -> list[Any]:
        """All the rows end to end, once the objects in them exist."""
        if not self.numbers:
            return self.atoms
        if not self.atoms:
            return list(map(objects.__getitem__, self.numbers))
        sources = (map(objects.__getitem__, self.numbers), iter(self.atoms))
        return list(map(next, map(sources.__getitem__, self.is_atom)))

    def column(self, objects: list[Any]) -> Column:
        return Column(self.parts(objects), self.lengths)

    def split(self, rows: Sequence[int] | None = None) -> Iterator["Packed"]:
        """Yield each of the given rows, or each of all rows, as a column of its own."""
        if not (rows := range(len(self.lengths)) if rows is None else rows):
            return
        places, starts = self._places(), list(accumulate(self.lengths, initial=0))
        for row in rows:
            start, end = starts[row], starts[row + 1]
            first, last = bisect_left(places, start), bisect_left(places, end)
            atoms = self.atoms[start - first : end - last]
            yield Packed([end - start], atoms, self.is_atom[start:end], self.numbers[first:last])

    def rows_holding(self, numbers: set[int] | None = None) -> set[int]:
        """The rows that hold any of these objects, or any object at all if none is given."""
        if not self.numbers or (numbers is not None and numbers.isdisjoint(self.numbers)):
            return set()
        if len(self.lengths) == 1:
            return {0}
        places: Iterable[int] = self._places()
        if numbers is not None:
            places = compress(places, map(numbers.__contains__, self.numbers))
        return set(map(bisect_right, repeat(list(accumulate(self.lengths))), places))

    def _places(self) -> list[int]:
        return list(compress(count(), self.is_atom.translate(_INVERT)))


@dataclass
class Batch:
    """Objects with one handler. The receiver patches those whose numbers it knows, and makes the rest."""

    handler: Handler
    numbers: list[int]
    recipes: Packed
    contents: Packed
    payloads: list[Payload] | None = None


@dataclass
class Message:
    count: int  # How many objects have numbers.
    batches: list[Batch]
    bindings: Packed  # One row for each variable, attribute, setting and extra. See `bindings`.
    early_settings: list[tuple[str, Any, Any]] = field(default_factory=list)  # Imports depend on these.
    imports: list[str] = field(default_factory=list)
    # A module may have its own copy of an object at this address.
    homes: dict[int, tuple[str, str]] = field(default_factory=dict)
    cautions: dict[int, CannotTravelError] = field(default_factory=dict)
    notices: list[StateNotice] = field(default_factory=list)


def _blocks_of(groups: Iterable[Group], numbers: dict[int, int]) -> Iterator[tuple[int, Block]]:
    for group in groups:
        if group.handler.defines("block"):
            blocks = ((numbers[id(obj)], group.handler.block(obj)) for obj in group.objects)
            yield from ((number, block) for number, block in blocks if block)


def batch_of(group: Group, numbers: dict[int, int], payloads: list[Payload] | None) -> Batch:
    own = list(map(numbers.__getitem__, map(id, group.objects)))
    return Batch(
        group.handler, own, Packed.of(group.recipes, numbers), Packed.of(group.contents, numbers), payloads
    )


def encode(graph: Graph, bindings: Column, carry: Callable[[Block], Payload] = pieces_of) -> Message:
    """Finish a walk, and encode it for a process that knows none of its objects."""
    graph.walk(bindings.parts)
    graph.finish()
    table = graph.table
    return Message(len(table.objects), new_batches(graph, carry=carry), Packed.of(bindings, table.numbers))


def new_batches(
    graph: Graph, known: Iterable[Group] = (), carry: Callable[[Block], Payload] = pieces_of
) -> list[Batch]:
    """Encode every object of the graph by value. A borrowed block may lie inside a `known` object."""
    numbers, groups = graph.table.numbers, list(graph.groups.values())
    owners = functools.cache(lambda: Owners(_blocks_of([*known, *groups], numbers)))

    def payload(group: Group, obj: object) -> Payload:
        block = group.handler.block(obj)
        if block is None or block.external:
            return None
        return (owners().of(numbers[id(obj)], block) if block.borrowed else None) or carry(block)

    def payloads(group: Group) -> list[Payload] | None:
        return [payload(group, obj) for obj in group.objects] if group.handler.defines("block") else None

    return [batch_of(group, numbers, payloads(group)) for group in groups]
