"""The messages between the child kernel, the proxy and the monitor.

    child kernel ── calls of `monitor.service.KernelService`, by name ──> monitor
    child kernel <── the messages below, on one packet link ───────────> proxy
    monitor      <── the messages below, on another ───────────────────> proxy

Messages hold only built-in types and ipytriage's dataclasses, so that the proxy runs none of the user's code.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..report import Notice, Report

# The mailbox is a region of the child kernel's memory that the monitor writes to. It starts with the idents of the
# threads that are to get an exception. The rest holds the arguments of injected calls, and then a Revival.
MAILBOX_SIZE, MAILBOX_SLOTS = 2**19, 1024
MAILBOX_BODY = 8 * MAILBOX_SLOTS
REVIVED = 2  # poll() returns this in a revived copy. A real poll() of one descriptor never does.

# These bytes come with descriptors on the monitor's control socket. WATCH asks it to watch one child, and SERVE asks
# it to serve a child kernel.
WATCH, SERVE = b"w", b"k"


@dataclass(frozen=True)
class SnapshotRequest:
    """The thread `tid` sends this, and waits in poll() for the answer, holding the GIL."""

    pid: int
    tid: int
    poll_address: int
    mailbox: int
    runtime: range  # The addresses of CPython's runtime state, which holds the GIL.
    python_threads: frozenset[int]
    kept: frozenset[int]  # The descriptors that are never fenced.
    left_out: frozenset[int] = frozenset()  # The threads that are not revived.
    workers: frozenset[int] = frozenset()  # The processes of pools, which end at a takeover.
    rewind: bool = False  # A retry follows a takeover, so what the dead attempt wrote is taken back.
    # The most bytes of shared memory to roll back, if that is fewer than usual.
    most_saved: int | None = None
    # The kernel's own threads. They are not ended on suspicion alone.
    own_threads: frozenset[int] = frozenset()
    repeats: int = 0  # How many deaths in a row led to this snapshot without their cause being removed.


@dataclass
class Losses:
    """What could not be put back as it was at the snapshot."""

    fenced: dict[int, str] = field(default_factory=dict)  # What each descriptor named.
    written: dict[int, int] = field(default_factory=dict)  # The old size of each log that has grown.
    still_shared: int = 0  # Bytes of unnamed shared memory that were not rolled back.
    unmapped: int = 0  # Bytes that a library had excluded from forks.


@dataclass(frozen=True)
class Revival:
    """The monitor gives this to a copy as it starts to run. It names threads by `threading.get_ident`."""

    losses: Losses = field(default_factory=Losses)
    absent: frozenset[int] = frozenset()  # The threads that do not exist in the copy.
    crashed: frozenset[int] = frozenset()  # The threads that were ended because they may crash again.
    forked_away: frozenset[int] = frozenset()  # The user's threads that a plain fork left behind.
    repeats: int = 0  # How often a copy of this standby has died while taking over.


@dataclass(frozen=True)
class Heirs:
    """Tells the proxy which standbys exist. The last takes over, and if it is a fork, at the proxy's signal."""

    pids: tuple[int, ...]
    monitor: int | None = None  # The monitor that took them, or None if they are plain forks.
    newest: bytes | None = None  # The data with which the proxy can revive the newest, if that monitor dies.


@dataclass(frozen=True)
class DropOrphans:
    """Tells the proxy to end the standbys that these monitors left behind when they died."""

    monitors: frozenset[int]


@dataclass(frozen=True)
class Succeeded:
    """Tells the proxy that this process is the child kernel now."""

    pid: int


@dataclass(frozen=True)
class Reaped:
    """Tells the monitor that the child kernel has ended."""

    pid: int
    returncode: int


@dataclass(frozen=True)
class Stop:
    """Tells the monitor that the user has pressed Stop."""

    delivered: bool  # Whether the child kernel has had SIGINT already, as it has from a terminal.


@dataclass(frozen=True)
class Touch:
    """Tells the monitor that the cell has shown some output, and so has not hung."""


@dataclass(frozen=True)
class Status:
    """Asks the proxy to show this line in the gauge."""

    text: str


@dataclass(frozen=True)
class Begin:
    """Tells the proxy that an attempt at an isolated cell starts."""

    output_limit: int
    monitor: int | None


@dataclass(frozen=True)
class Request:
    """Something that the child kernel does for the front end: a cell, a widget's message, a completion."""

    kind: str  # Jupyter's type of message.
    header: dict[str, Any] = field(default_factory=dict)
    idents: tuple[bytes, ...] = ()
    code: str | None = None  # A cell's text. Code that the front end runs silently is no cell.
    count: int | None = None  # A cell's number, if it has one.
    aborts: bool = False  # Whether its failure cancels the cells that wait behind it.
    file: str | None = None  # The name under which the cell was compiled.
    number: int = 0  # The child kernel numbers its requests in order.

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))


@dataclass(frozen=True)
class Protecting:
    """Tells the proxy that a protected request starts. If `request` is None, protected idle time starts."""

    monitor: int | None
    request: Request | None


@dataclass(frozen=True)
class Alongside:
    """Tells the proxy that a protected request starts on a subshell, or while a cell awaits something."""

    request: Request


@dataclass(frozen=True)
class Compiled:
    """Tells the proxy under which file name the protected cell's statements are about to run."""

    file: str


@dataclass(frozen=True)
class Renewed:
    """Tells the proxy that a new standby has been taken, so that nothing earlier can be lost."""


@dataclass(frozen=True)
class Leaving:
    """Tells the proxy that the child kernel is about to end on purpose, so that no standby takes over."""


@dataclass(frozen=True)
class Sources:
    """Gives the proxy the text of compiled code, by file name. A death would otherwise lose it."""

    texts: dict[str, str]


@dataclass(frozen=True)
class DeathReport:
    """The report of a death that the monitor did not see. The proxy keeps it for the next child kernel."""

    report: Report
    final: bool = False  # No retry may follow.


@dataclass(frozen=True)
class End:
    """Asks the proxy for a Summary of the attempt."""


@dataclass(frozen=True)
class Summary:
    """What the proxy saw of an attempt, or of the time since the last standby was taken."""

    errors: tuple[str, ...] = ()  # The last lines of stderr.
    notices: tuple[Notice, ...] = ()
    interrupts: int = 0
    comms: frozenset[str] = frozenset()  # The comms on which the attempt sent something.
    sources: dict[str, str] = field(default_factory=dict)
    returncode: int | None = None  # The child kernel's return code, if it died.
    death_report: DeathReport | None = None
    requests: tuple[Request, ...] = ()  # The protected requests since the standby was taken.
    finished: frozenset[str] = frozenset()  # After a death, the ids of the latest requests that have ended.


@dataclass(frozen=True)
class Hello:
    """Tells the proxy that a standby has taken over, and which Delivery was the last that it received."""

    pid: int
    delivered: int


@dataclass(frozen=True)
class Restarted:
    """Asks the proxy to send a restarted child kernel the requests that have not started.

    With `replay`, an unfinished cell is sent again before them, and its id is the answer.
    """

    pid: int
    replay: bool


@dataclass(frozen=True)
class StartMonitor:
    """Asks the proxy to start the monitor on the attached socket. The answer is the monitor's pid."""

    environment: dict[str, str]


@dataclass(frozen=True)
class HistoryRows:
    """Gives the proxy rows for IPython's history file. In a Question, it is answered once they are written."""

    session: int
    inputs: list[Any]
    outputs: list[Any]


@dataclass(frozen=True)
class Question:
    token: int
    body: End | Restarted | StartMonitor | HistoryRows


@dataclass(frozen=True)
class Answer:
    token: int
    value: Any


@dataclass(frozen=True)
class Delivery:
    """Gives the child kernel a message from the front end. Only the process `pid` may act on it."""

    pid: int
    number: int
    channel: str
    body: Any
    subshell: str | None = None


@dataclass(frozen=True)
class Frames:
    """Gives the proxy a whole Jupyter message, signed and ready for this channel's socket."""

    channel: str
    frames: list[bytes]


@dataclass(frozen=True)
class MarkQueue:
    """Asks the proxy to mark the end of the waiting requests, which are aborted because a cell has failed."""

    subshell: str | None


# Text for stdout or stderr travels as a plain tuple, which is quicker to pickle, since each write sends one. It
# holds the stream's name, the text or None for a flush, and the pickled header of the request that wrote it.
