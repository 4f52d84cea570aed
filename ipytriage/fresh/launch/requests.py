"""What a kernel and its spare say to each other."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Prepare:
    """Catch up with the kernel. It has no answer."""

    environment: dict[str, str]
    path: list[str]
    directory: str | None
    modules: list[str]
    extensions: list[str]
    own: frozenset[str]  # The packages among these that the user wrote.


@dataclass(frozen=True)
class Start:
    """Start a child on the attached descriptors: the wires, then the monitor's."""

    ticket: Any


@dataclass(frozen=True)
class Started:
    pid: int  # The spare's own if it becomes the child itself: it cannot fork safely, or holds too much to stay.
    large: frozenset[str] = frozenset()  # The user's packages that took much memory to import.


@dataclass(frozen=True)
class Exited:
    returncode: int | None
