"""The interface of a handler, and what a handler may ask of the walk that calls it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Any, ClassVar, Protocol

from ..memory import Block
from ..origins import Origins
from ..packing import Bulk, DescriptorToken, Outgoing
from ..scope import Scope

Parts = Sequence[Any]
Division = Iterable[tuple["Handler", list[Any]]]

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
# Atoms are written into a message as they are. Every other object is numbered.
ATOMS = PLAIN | {Bulk, Outgoing, DescriptorToken}


class CannotTravelError(Exception):
    """Why an object stayed behind, in words that follow "`name` holds".

    If `what` is empty there is no notice, as for a closed socket, which is of no use in either process.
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


class WalkContext(Protocol):
    """All that a handler may ask of the walk that has met its objects."""

    scope: Scope
    origins: Origins

    def handler_for(self, cls: type) -> "Handler": ...

    def is_numbered(self, obj: object) -> bool:
        """Whether the walk has met this object."""

    def handle_holders(self, objects: list[Any]) -> dict[int, object]:
        """The instances that keep a native address or a file descriptor as a number, by id."""

    def holds_handle(self, owner: object, parts: Iterable[object]) -> bool:
        """Whether the parts that would stand for an object in a message include such a number."""


@dataclass(frozen=True)
class Handler:
    """Says how one sort of object is taken apart, made again, and patched in place.

    An object has a *recipe*, which is fixed and needed to make it, and *contents*, which can change.
    Both are sequences of other objects. A new object is made and then filled; a known object whose
    contents differ after the cell is filled again, so that it keeps its identity.

    Handlers are values: they are compared, used as keys, and pickled into messages. A subclass that adds a
    field must be a frozen dataclass too.
    """

    # `make` looks inside the recipe, or `fill` inside the contents, so these are completed first.
    eager: ClassVar[bool] = False
    # The object cannot change and holds nothing that can, so it is never compared after the cell.
    constant: ClassVar[bool] = False
    # Contents are compared by identity alone. Otherwise numbers, strings and tuples are compared by value.
    exact: ClassVar[bool] = False
    # The object names variables or has attributes that the cell may reach.
    leads_on: ClassVar[bool] = False
    # A change is found by `fingerprint`, and applied by `renew`.
    sealed: ClassVar[bool] = False
    # The object calls a native library, whose own state does not travel.
    native: ClassVar[bool] = False
    # The object's attributes are copied as they are, even a number that is an address.
    copies_attributes: ClassVar[bool] = False

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        """Group objects of one type by handler, where the type alone does not decide it."""
        return [(self, objects)]

    def take_apart(self, objects: list[Any], context: WalkContext) -> tuple[Column, Column]:
        return Column.of([self.recipe(obj, context) for obj in objects]), self.read(objects)

    def recipe(self, obj: Any, context: WalkContext) -> Parts:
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

    def once_changed(self) -> "Handler":
        """The handler that patches one of these objects after it has changed."""
        return self

    def hashes(self, contents: Parts) -> bool:
        """Whether `fill` hashes objects, which must then have been filled themselves."""
        return False

    def complete(self, obj: Any, contents: Parts) -> None:
        """Finish an object that was filled, once all the others have been."""

    def fingerprint(self, obj: Any, context: WalkContext) -> object:
        """Return a value that differs once the object has changed. Only a sealed handler needs this."""
        raise NotImplementedError

    def renew(self, obj: Any, *recipe: Any) -> Any:
        """Prepare a changed object for `fill`, or return its replacement. Only a sealed handler needs this."""
        return self.make(*recipe)

    def block(self, obj: Any) -> Block | None:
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

    def make_inside(self, memory: Any, *recipe: Any) -> Any:
        """Make an object whose block lies inside another object's. `memory` is a buffer over that place."""
        raise NotImplementedError

    def caution(self, obj: Any) -> CannotTravelError | None:
        """What the object loses on its way back to the kernel, if that deserves a notice."""
        return None

    def flush(self, obj: Any) -> None:
        """Write out what the object has buffered, before the child exits."""

    def defines(self, method: str) -> bool:
        """Whether the handler overrides a method, so that a million objects are not each asked in vain."""
        return getattr(type(self), method) is not getattr(Handler, method)


class ChoosingHandler(Handler):
    """Serves a type whose instances need different handlers, and chooses one for each instance."""

    def choose(self, obj: Any, context: WalkContext) -> Handler:
        return self

    def divide(self, objects: list[Any], context: WalkContext) -> Division:
        chosen: dict[Handler, list[Any]] = {}
        for obj in objects:
            chosen.setdefault(self.choose(obj, context), []).append(obj)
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
