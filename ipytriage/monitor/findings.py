"""What the watcher and the child tell the kernel."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..report import (
    ExceptionInfo,
    Fault,
    Flaw,
    Frame,
    Holder,
    Library,
    LiveTensor,
    Memory,
    Notice,
    Sample,
    StopReason,
    Thread,
)


@dataclass(frozen=True)
class Progress:
    sample: Sample
    limit: int | None


@dataclass(frozen=True)
class Stalled:
    seconds: float
    threads: tuple[Thread, ...]  # Empty when the cell is moving again.
    unanswered: bool = False  # It has not answered Stop.


Event = Progress | Stalled


@dataclass(frozen=True)
class Observation:
    """Processes at one moment."""

    threads: tuple[Thread, ...] = ()
    libraries: tuple[Library, ...] = ()
    variables: dict[str, str] | None = None  # Of the environment, where a process could be asked.
    flaws: tuple[Flaw, ...] = ()
    holders: tuple[Holder, ...] = ()
    keepable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Death:
    """An abnormal end of the child or a worker."""

    pid: int
    returncode: int  # As subprocess gives it.
    time: float  # On the monotonic clock.
    observation: Observation = Observation()
    fault: Fault | None = None
    message: str | None = None


@dataclass(frozen=True)
class Findings:
    """All that was seen from outside."""

    memory: Memory = field(default_factory=Memory)
    duration: float | None = None
    stopped_by: StopReason | None = None
    observation: Observation = Observation()  # At the stop, or at the last snapshot.
    deaths: tuple[Death, ...] = ()
    notices: tuple[Notice, ...] = ()
    untraced: str | None = None  # Why there are no native frames, and what to do about it.
    leftovers: tuple[str, ...] = ()  # Programs that were still running at the end.
    versions: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Raised:
    """An exception, as the child saw it."""

    exception: ExceptionInfo
    observation: Observation
    tensors: tuple[LiveTensor, ...] = ()
    descriptors: int | None = None
    descriptor_limit: int | None = None

    @property
    def frames(self) -> tuple[Frame, ...]:
        return self.observation.threads[0].frames
