"""The interface of a process table. The base class knows nothing about any process, and serves on Windows."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ProcessEntry:
    parent: int
    group: int
    started: str  # The start time tells a process from a later one with the same pid.
    cpu: float  # The seconds that it and its reaped children have used.
    zombie: bool = False


@dataclass(frozen=True)
class Resident:
    """Memory that the system cannot simply drop: anonymous and shared memory, but no mapped files."""

    size: int
    peak: int = 0  # The highest total so far, mapped files included.
    files: int = 0
    page_tables: int = 0
    requested: int | None = None  # Private writable memory, whether it has been touched or not.


@dataclass(frozen=True)
class Shares:
    """How much of a process's resident memory is its own."""

    resident: int
    proportional: int  # Each page divided by the number of processes that map it.
    private: int


class ProcessTable:
    quick = False  # Whether the table is cheap enough to read many times a second.

    def pids(self) -> set[int]:
        return set()

    def entry(self, pid: int) -> ProcessEntry | None:
        return None

    def resident(self, pid: int) -> Resident | None:
        return None

    def shares(self, pid: int) -> Shares | None:
        return None

    def command(self, pid: int) -> str:
        return ""

    def descriptors(self, pid: int) -> int | None:
        return None

    def descriptor_limit(self, pid: int) -> int | None:
        return None

    def transferred(self, pid: int) -> int:
        """The number of bytes that the process has read and written."""
        return 0

    def catches(self, pid: int, number: int) -> bool | None:
        """Whether the process has a handler for this signal. None means that the system does not say."""
        return None
