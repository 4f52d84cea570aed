"""What the child kernel, the proxy and the monitor say to each other.

    child kernel ── calls of `monitor.service.KernelService`, by name ──> monitor
    child kernel <── the messages below, on one packet link ───────────> proxy
    monitor      <── the messages below, on another ───────────────────> proxy

Messages hold only built-in types and ipytriage's dataclasses, so that the proxy runs none of the user's code.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..report import Notice, Report

# The mailbox is memory of the child kernel's that the monitor writes to. It starts with the idents of the
# threads that are to get an exception. The rest holds the arguments of injected calls, and then a Revival.
MAILBOX_SIZE, MAILBOX_SLOTS = 2**19, 1024
MAILBOX_BODY = 8 * MAILBOX_SLOTS
REVIVED = 2  # What poll() returns in a revived copy. It cannot return this for one descriptor.

# What the descriptors that come on the monitor's control socket are for: one child, or a child kernel's cells.
WATCH, SERVE = b"w", b"k"


@dataclass(frozen=True)
class SnapshotRequest:
    """The thread `tid` sends this, and waits in poll() for the answer, holding the GIL."""

    pid: int
    tid: int
    poll_address: int
    mailbox: int
    runtime: range  # The addresses of CPython's own state, where the GIL is.
    python_threads: frozenset[int]
    kept: frozenset[int]  # The descriptors that are never fenced.
    left_out: frozenset[int] = frozenset()  # The threads that are not revived.
    workers: frozenset[int] = frozenset()  # The processes of pools, which end at a takeover.
    rewind: bool = False  # A retry follows a takeover, so what the dead attempt wrote is taken back.
    most_saved: int | None = None  # The bytes of shared memory that can be rolled back, if fewer than usual.
    own_threads: frozenset[int] = frozenset()  # The kernel's, which are not ended on mere suspicion.
    repeats: int = 0  # The deaths in a row that led to this snapshot, and whose cause is still there.


@dataclass
class Losses:
    """What could not be put back as it was at the snapshot."""

    fenced: dict[int, str] = field(default_factory=dict)  # What each descriptor named.
    written: dict[int, int] = field(default_factory=dict)  # The old size of each log that has grown.
    still_shared: int = 0  # Bytes of unnamed shared memory that were not rolled back.
    unmapped: int = 0  # Bytes that a library had excluded from forks.


@dataclass(frozen=True)
class Revival:
    """What a copy is told as it comes to life. Threads are given by `threading.get_ident`."""

    losses: Losses = field(default_factory=Losses)
    absent: frozenset[int] = frozenset()  # The threads that do not exist in it.
    crashed: frozenset[int] = frozenset()  # Those that were ended because they may crash again.
    forked_away: frozenset[int] = frozenset()  # The user's threads that a plain fork left behind.
    repeats: int = 0  # How often a copy of this standby has died while taking over.


@dataclass(frozen=True)
class Heirs:
    """To the proxy: the standbys, of which the last takes over. A forked one waits for the proxy's signal."""

    pids: tuple[int, ...]
    monitor: int | None = None  # The one that took them, unless they are forked.
    newest: bytes | None = None  # What it takes to revive a new one, for if that monitor dies.


@dataclass(frozen=True)
class DropOrphans:
    """To the proxy: the standbys that these monitors have left at their death are no longer needed."""

    monitors: frozenset[int]


@dataclass(frozen=True)
class Succeeded:
    """To the proxy: this process is the child kernel now."""

    pid: int


@dataclass(frozen=True)
class Reaped:
    """To the monitor: the child kernel has ended."""

    pid: int
    returncode: int


@dataclass(frozen=True)
class Stop:
    """To the monitor: the user has interrupted. From a terminal, the child kernel has the signal already."""

    delivered: bool


@dataclass(frozen=True)
class Touch:
    """To the monitor: the cell has shown some output."""


@dataclass(frozen=True)
class Status:
    """To the proxy: a line for the gauge."""

    text: str


@dataclass(frozen=True)
class Begin:
    """To the proxy: an attempt at an isolated cell starts."""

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
    number: int = 0  # It rises from one to the next.

    @property
    def id(self) -> str:
        return str(self.header.get("msg_id"))


@dataclass(frozen=True)
class Protecting:
    """To the proxy: this request starts under protection, or with None, the time until the next one does."""

    monitor: int | None
    request: Request | None


@dataclass(frozen=True)
class Alongside:
    """To the proxy: this request starts under protection on a subshell, or while a cell awaits something."""

    request: Request


@dataclass(frozen=True)
class Compiled:
    """To the proxy: the protected cell's statements are about to run, and have this file name."""

    file: str


@dataclass(frozen=True)
class Renewed:
    """To the proxy: there is a new standby, which has all that has happened so far."""


@dataclass(frozen=True)
class Leaving:
    """To the proxy: the child kernel is about to end on purpose, so no standby may take over."""


@dataclass(frozen=True)
class Sources:
    """To the proxy: the text of compiled code, by file name. A death would otherwise lose it."""

    texts: dict[str, str]


@dataclass(frozen=True)
class Testament:
    """To the proxy, for the next child kernel: the report of a death that the monitor does not hold."""

    report: Report
    final: bool = False  # No retry may follow.


@dataclass(frozen=True)
class End:
    """Asks the proxy for a Summary of the attempt."""


@dataclass(frozen=True)
class Summary:
    errors: tuple[str, ...] = ()  # The last lines of stderr.
    notices: tuple[Notice, ...] = ()
    interrupts: int = 0
    comms: frozenset[str] = frozenset()  # Those on which the attempt sent something.
    sources: dict[str, str] = field(default_factory=dict)
    returncode: int | None = None  # If it died.
    testament: Testament | None = None
    requests: tuple[Request, ...] = ()  # The protected ones since the standby was taken.
    finished: frozenset[str] = frozenset()  # After a death, the ids of the latest requests that have ended.


@dataclass(frozen=True)
class Hello:
    """To the proxy, from a new child kernel: it has had the deliveries up to this one."""

    pid: int
    delivered: int


@dataclass(frozen=True)
class Restarted:
    """Asks the proxy, for a child kernel that is a new interpreter, for the requests that have not started.

    With `replay` an unfinished cell is sent again before them, and its id is the answer.
    """

    pid: int
    replay: bool


@dataclass(frozen=True)
class StartMonitor:
    """Asks the proxy to start the monitor on the attached socket, and for its pid."""

    environment: dict[str, str]


@dataclass(frozen=True)
class HistoryRows:
    """To the proxy: rows for IPython's history file. As a question, it is answered once they are written."""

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
    """To the child kernel: something from the front end. `pid` is the kernel that it is meant for."""

    pid: int
    number: int
    channel: str
    body: Any
    subshell: str | None = None


@dataclass(frozen=True)
class Frames:
    """To the proxy: a whole Jupyter message, signed and ready for this channel's socket."""

    channel: str
    frames: list[bytes]


@dataclass(frozen=True)
class MarkQueue:
    """To the proxy: a cell has failed, and the requests that are waiting now are to be aborted."""

    subshell: str | None


# Text for stdout or stderr is a plain tuple, since there is one for each write: the stream's name, the text
# or None for a flush, and the pickled header of the request that it belongs to.
Text = tuple[str, str | None, bytes]
