"""Stand-ins, inside a message, for what travels beside it."""

import marshal
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .packing import Cargo


@dataclass(frozen=True)
class Outgoing:
    """Bytes to send. They are read only while the parcel is written, and arrive as `Stored`."""

    size: int
    chunks: Callable[[], Iterable[memoryview]]
    address: int | None = None  # Where they lie, if the receiver may fetch them itself.


@dataclass(frozen=True)
class Bulk:
    """Containers of plain values. They are read only while the parcel is written, and arrive as a list."""

    objects: list[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return marshal.loads, (marshal.dumps(self.objects),)  # Four times as quick as pickle.
        except ValueError:  # It takes no string of 2 GiB.
            return list, (self.objects,)


@dataclass(frozen=True)
class Stored:
    """Bytes that have arrived."""

    cargo: "Cargo"
    offset: int
    size: int

    def view(self) -> memoryview:
        return self.cargo.view[self.offset : self.offset + self.size]


@dataclass(frozen=True)
class DescriptorToken:
    """An open file descriptor, or -1 if it could not be carried. The parcel owns the one that arrives."""

    fd: int
