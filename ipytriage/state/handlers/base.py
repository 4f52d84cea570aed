"""What a kind of object must say about itself in order to travel."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import TYPE_CHECKING, Any, ClassVar

from ..tokens import Bulk, DescriptorToken, Outgoing

if TYPE_CHECKING:
    from ..graph import Graph
    from ..memory import Block

Parts = Sequence[Any]
Division = Iterable[tuple["Kind", list[Any]]]

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
# Values that are written into a message as they are. Everything else is numbered.
ATOMS = PLAIN | {Bulk, Outgoing, DescriptorToken}


class _Unset:
    """The value of an empty slot or cell, or of a name that has been deleted."""


UNSET = _Unset()


class CannotTravelError(Exception):
    """Why an object stayed behind, in words that follow "`name` holds".

    With no words, it stays behind without a notice: a closed socket is of no use on either side.
    """

    def __init__(self, what: str = "", remedy: str = "", code: str = "left-behind") -> None:
        super().__init__(what, remedy, code)
        self.what, self.remedy, self.code = what, remedy, code


@dataclass
class Column:
    """The parts of many objects, end to end."""

    parts: list[Any] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, rows: Iterable[Parts]) -> "Column":
        rows = list(rows)
        return cls(list(chain.from_iterable(rows)), list(map(len, rows)))

    def rows(self) -> Iterator[Parts]:
        if len(self.lengths) == 1:
            return iter([self.parts])
        ends = list(accumulate(self.lengths))
        return map(self.parts.__getitem__, map(slice, [0, *ends], ends))

    def extend(self, other: "Column") -> None:
        if self.lengths:
            self.parts += other.parts
            self.lengths += other.lengths
        else:
            self.parts, self.lengths = other.parts, other.lengths


@dataclass(frozen=True)
class Kind:
    """How one sort of object is taken apart, made again, and patched in place.

    An object has a *recipe*, which is fixed and needed to make it, and *contents*, which can change.
    Both are sequences of other objects. A new object is made and then filled; a known object whose
    contents differ after the cell is filled again, so that it keeps its identity.
    """

    # `make` looks inside the recipe, or `fill` inside the contents, so these are completed first.
    eager: ClassVar[bool] = False
    # The object cannot change and holds nothing that can, so it is never compared after the cell.
    constant: ClassVar[bool] = False
    # Contents are compared by identity alone, as against by value for numbers, strings and tuples.
    exact: ClassVar[bool] = False
    # The object names variables or has attributes that the cell may reach.
    leads_on: ClassVar[bool] = False
    # A change is found by `fingerprint`, and applied by `renew`.
    sealed: ClassVar[bool] = False
    # It calls a native library, whose own state does not travel.
    native: ClassVar[bool] = False
    # Its attributes are copied as they are, even a number that is an address.
    copies_attributes: ClassVar[bool] = False

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        """Sort objects of one type by kind, where the type alone does not decide it."""
        return [(self, objects)]

    def take_apart(self, objects: list[Any], graph: "Graph") -> tuple[Column, Column]:
        return Column.of([self.recipe(obj, graph) for obj in objects]), self.read(objects)

    def recipe(self, obj: Any, graph: "Graph") -> Parts:
        return (type(obj),)

    def make(self, *recipe: Any) -> Any:
        raise NotImplementedError

    def contents(self, obj: Any) -> Parts:
        return ()

    def read(self, objects: list[Any]) -> Column:
        return Column.of(map(self.contents, objects))

    def fill(self, obj: Any, contents: Parts) -> None:
        """Give an object these contents."""

    def fill_all(self, objects: list[Any], column: Column) -> None:
        for obj, contents in zip(objects, column.rows(), strict=True):
            self.fill(obj, contents)

    def once_changed(self) -> "Kind":
        """The kind that patches such an object."""
        return self

    def hashes(self, contents: Parts) -> bool:
        """Whether `fill` hashes objects, which must then have been filled themselves."""
        return False

    def complete(self, obj: Any, contents: Parts) -> None:
        """Finish an object that was filled, once all the others have been."""

    def reaches(self, objects: list[Any]) -> Iterable[Any]:
        """What the cell can get at through these objects, besides their parts."""
        return ()

    def fingerprint(self, obj: Any, graph: "Graph") -> object:
        """For a sealed kind: a value that differs if the object has changed."""
        raise NotImplementedError

    def renew(self, obj: Any, *recipe: Any) -> Any:
        """For a sealed kind: prepare a changed object for `fill`, or return a replacement for it."""
        return self.make(*recipe)

    def block(self, obj: Any) -> "Block | None":
        """The raw memory that belongs to the object. It is written just after `fill`."""
        return None

    def check_memory(self, obj: Any) -> None:
        """Raise if reading or writing the block would crash, as it does past the end of a mapped file."""
        block = self.block(obj)
        if block and block.on_host and (block.borrowed or block.shared) and not block.is_readable():
            raise CannotTravelError(
                "memory that is no longer there, as when a mapped file has been shortened or overwritten",
                "Load it again, and copy it before you write to its file.",
            )

    def lodge(self, memory: Any, *recipe: Any) -> Any:
        """Like `make`, for an object whose block lies inside another's. `memory` is a buffer over it."""
        raise NotImplementedError

    def caution(self, obj: Any) -> CannotTravelError | None:
        """What the object loses on its way back to the kernel, if that deserves a notice."""
        return None

    def flush(self, obj: Any) -> None:
        """Write out what the object has buffered, before the child exits."""

    def defines(self, method: str) -> bool:
        """Whether a hook does anything, so that a million objects are not each asked in vain."""
        return getattr(type(self), method) is not getattr(Kind, method)


@dataclass(frozen=True)
class Varied(Kind):
    """A type whose instances are of different kinds."""

    def choose(self, obj: Any, graph: "Graph") -> Kind:
        return self

    def divide(self, objects: list[Any], graph: "Graph") -> Division:
        chosen: dict[Kind, list[Any]] = {}
        for obj in objects:
            chosen.setdefault(self.choose(obj, graph), []).append(obj)
        return chosen.items()


def type_name(cls: type) -> str:
    if cls.__name__.startswith("pybind11_detail_function_record"):
        return "a compiled function"
    module = str(cls.__module__).lstrip("_")
    return cls.__name__ if module in ("builtins", "main__") else f"{module}.{cls.__name__}"


def pairs(contents: Parts) -> Iterable[tuple[Any, Any]]:
    """Undo `flatten`."""
    half = len(contents) // 2
    return zip(contents[:half], contents[half:], strict=True)


def flatten(mapping: dict[Any, Any]) -> list[Any]:
    """A mapping's keys, then its values."""
    return [*mapping, *mapping.values()]
