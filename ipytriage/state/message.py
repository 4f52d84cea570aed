"""Objects as plain data: each is a number, with a recipe and contents made of atoms and other numbers."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, compress, count, repeat
from typing import Any

from .handlers.base import ATOMS, CannotTravelError, Column, Kind
from .notices import StateNotice
from .payloads import Payload

_INVERT = bytes.maketrans(b"\0\1", b"\1\0")


@dataclass(frozen=True)
class _Words:
    """Many different short strings, as one. Pickle would spend most of its time remembering each."""

    text: str

    @classmethod
    def of(cls, atoms: list[Any]) -> "_Words | None":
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
    is_atom: bytes = b""  # For each part. Empty if all are.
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
        return Packed, (self.lengths, _Words.of(self.atoms) or self.atoms, self.is_atom, self.numbers)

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
        """Each of these rows by itself, or each of all."""
        if not (rows := range(len(self.lengths)) if rows is None else rows):
            return
        places, starts = self._places(), list(accumulate(self.lengths, initial=0))
        for row in rows:
            start, end = starts[row], starts[row + 1]
            first, last = bisect_left(places, start), bisect_left(places, end)
            atoms = self.atoms[start - first : end - last]
            yield Packed([end - start], atoms, self.is_atom[start:end], self.numbers[first:last])

    def rows_holding(self, numbers: set[int] | None = None) -> set[int]:
        """Those that hold any of these objects, or any object at all."""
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
    """Objects of one kind. Those with numbers that the receiver knows are patched, and the rest are made."""

    kind: Kind
    numbers: list[int]
    recipes: Packed
    contents: Packed
    payloads: list[Payload] | None = None


@dataclass
class Message:
    count: int  # Of all the numbers.
    batches: list[Batch]
    bindings: Packed  # One row for each variable, attribute, setting and extra. See `bindings`.
    groundwork: list[tuple[str, Any, Any]] = field(default_factory=list)  # Settings that imports depend on.
    imports: list[str] = field(default_factory=list)
    homes: dict[int, tuple[str, str]] = field(default_factory=dict)  # Where a module may have its own copy.
    cautions: dict[int, CannotTravelError] = field(default_factory=dict)
    notices: list[StateNotice] = field(default_factory=list)
