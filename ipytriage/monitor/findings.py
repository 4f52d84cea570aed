"""The data that the monitor and the child send to the kernel, from which it makes a report."""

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
    threads: tuple[Thread, ...]  # This is empty once the cell is making progress again.
    unanswered: bool = False  # The cell has not answered Stop.


Event = Progress | Stalled


@dataclass(frozen=True)
class Observation:
    """What was read from one or more processes at one moment."""

    threads: tuple[Thread, ...] = ()
    libraries: tuple[Library, ...] = ()
    variables: dict[str, str] | None = None  # The environment variables, if a process could be asked.
    flaws: tuple[Flaw, ...] = ()
    holders: tuple[Holder, ...] = ()
    keepable: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Death:
    """An abnormal end of the child or a worker."""

    pid: int
    returncode: int  # As in `subprocess`, a negative status is a signal.
    time: float  # The value of `time.monotonic()`.
    observation: Observation = Observation()
    fault: Fault | None = None
    message: str | None = None


@dataclass(frozen=True)
class Findings:
    """Everything that the monitor saw of one attempt."""

    memory: Memory = field(default_factory=Memory)
    duration: float | None = None
    stopped_by: StopReason | None = None
    # It was read when the cell was stopped, or at the last interrupt.
    observation: Observation = Observation()
    deaths: tuple[Death, ...] = ()
    notices: tuple[Notice, ...] = ()
    untraced: str | None = None  # Why there are no native frames, and what to do about it.
    leftovers: tuple[str, ...] = ()  # The command lines of programs that were still running at the end.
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
