"""The messages between the kernel and a child, and between the kernel and a spare.

    kernel                                child
                     <── Armed ──
                     ── Job ──>
                     <── Running ──
                     <── Display, Result, Traceback, Published, Input, Checkpoint ... ──
                     <── Sending ──
                     <── Ended ──

From `Running` on, the child numbers each message and waits for its `Reply`. The kernel empties the output
pipes before it handles one, so that streams and displays keep their order. Messages hold only built-in
types and our own dataclasses. The user's objects travel in messages that `state` has packed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..monitor import Raised
from ..report import Notice, Report
from .settings import ShellSettings

Bundle = dict[str, Any]


@dataclass(frozen=True)
class Position:
    """How far the cell's `resumable` loops had come at a checkpoint."""

    line: int  # The first line of the cell's statement that was running.
    numbers: tuple[int, ...]  # Which loop it was at each depth, where several follow each other.
    finished: tuple[int, ...]  # The finished items of each loop, outermost first.
    seeds: tuple[bytes, ...]  # The random generators at each loop's start, pickled.
    lost: frozenset[str] = frozenset()  # Variables that the checkpoint could not carry.

    def without(self, notices: Iterable[Notice]) -> "Position":
        """Return this position, with the variables that these notices name added to the lost ones."""
        return replace(self, lost=self.lost.union(*(notice.names for notice in notices)))


@dataclass(frozen=True)
class Job:
    body: str
    file: str
    number: int  # The cell's execution count.
    terminals: tuple[bool, bool]  # Whether the kernel's stdout and stderr are terminals.
    scratch: str  # A folder for the child's temporary files. The kernel removes it.
    discard: bool
    header: str = ""  # The editor's lines above the body.
    descriptor_limit: int | None = None  # The user's own limit, if the kernel has raised it for this run.
    position: Position | None = None
    keeper: int | None = None  # The kernel's first pid, if a post-mortem copy is to be kept for it.
    probe: Callable[[Any], None] | None = None  # It is called with the shell just before the cell runs.
    last_report: Report | None = None
    settings: ShellSettings | None = None  # Only a fresh child gets these and `packed`.
    packed: bytes | None = None


@dataclass(frozen=True)
class Armed:
    """The child is ready to be traced, and waits for its Job."""


@dataclass(frozen=True)
class Running:
    """The cell is about to start."""


@dataclass(frozen=True)
class Sync:
    """Asks only that the kernel take the output so far."""


@dataclass(frozen=True)
class Source:
    """Code that a magic compiled in the child. A report needs it for its frames."""

    file: str
    text: str


@dataclass(frozen=True)
class Display:
    data: Bundle
    metadata: Bundle
    transient: Bundle
    update: bool


@dataclass(frozen=True)
class Clear:
    wait: bool


@dataclass(frozen=True)
class Result:
    data: Bundle
    metadata: Bundle


@dataclass(frozen=True)
class Traceback:
    name: str
    text: str
    lines: list[str]
    ends_cell: bool = False


@dataclass(frozen=True)
class Published:
    """Any other Jupyter message, such as a widget's."""

    kind: str
    content: Bundle
    metadata: Bundle
    buffers: list[bytes]


@dataclass(frozen=True)
class Input:
    prompt: str
    password: bool


@dataclass(frozen=True)
class ReadAnswer:
    """Asks for the front end's next message on the stdin channel, if one has come."""


@dataclass(frozen=True)
class ShellCall:
    """A method of the shell that speaks to the front end."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class MagicCall:
    """A line magic that changes the shell, and so must run in the kernel too."""

    name: str
    line: str
    shown: bool  # Whether the child has shown its output.


@dataclass(frozen=True)
class Checkpoint:
    packed: bytes
    position: Position | None


@dataclass(frozen=True)
class Sending:
    """The cell has ended, and the child is packing its changes."""


@dataclass(frozen=True)
class Ended:
    packed: bytes | None  # This is None under --discard, and after a fatal error.
    raised: Raised | None = None
    fatal: bool = False  # The cell's error left CUDA unusable.
    results: int = 0
    magics: tuple[MagicCall, ...] = ()
    payloads: list[Bundle] = field(default_factory=list)
    inline_plots: bool = False
    compiler_flags: int = 0  # The flags that `from __future__` imports have set.
    notices: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Failed:
    """The child could not take or send the variables."""

    reason: str


@dataclass(frozen=True)
class Reply:
    number: int
    value: Any = None  # The text for an `Input`, or the message for a `ReadAnswer`.
    error: BaseException | None = None


# The rest are the messages between a kernel and its spare.


@dataclass(frozen=True)
class Prepare:
    """Tells the spare to catch up with the kernel's environment and imports. It has no answer."""

    environment: dict[str, str]
    path: list[str]
    directory: str | None
    modules: list[str]
    extensions: list[str]
    own: frozenset[str]  # The packages among these that the user wrote.


@dataclass(frozen=True)
class Start:
    """Tells the spare to start a child on the attached descriptors: the child's own, and then the monitor's."""

    ticket: Any


@dataclass(frozen=True)
class Started:
    # This is the spare's own pid if it has become the child, because it cannot fork safely or holds too much memory
    # to stay.
    pid: int
    large: frozenset[str] = frozenset()  # The user's packages that took much memory to import.


@dataclass(frozen=True)
class Exited:
    returncode: int | None
