"""The report: what was seen and what is inferred, as frozen dataclasses with a JSON form.

Sizes are bytes and times are seconds. What is unknown is None.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

FORMAT_VERSION = 1
FULL_PIPE = "writing to a full pipe"  # `Wait.detail` of a thread that is blocked in this way.

Outcome = Literal["finished", "raised", "crashed", "killed", "exited", "hung", "interrupted", "unknown"]
State = Literal["committed", "rolled-back", "checkpoint"]
Confidence = Literal["certain", "likely", "possible"]
Effect = Literal["fixes", "avoids", "reveals"]
Phase = Literal["receiving", "running", "sending", "exiting"]
StopReason = Literal["timeout", "hang", "memory-limit", "interrupt"]
CauseKind = Literal["heap", "refcount", "buffer", "value", "item", "memory"]
FlawKind = Literal[
    "stale", "not-inherited", "callback", "cut-pointer", "read-only", "strides", "sparse", "nan", "empty"
]


class ReportFormatError(ValueError):
    """The data is not a report that this version can read."""


@dataclass(frozen=True)
class Frame:
    kind: Literal["python", "native"]
    function: str | None = None
    file: str | None = None
    line: int | None = None
    source: str | None = None  # The line's text, without indentation.
    library: str | None = None
    offset: int | None = None  # The distance from the library's load address.
    build_id: str | None = None
    user: bool = False  # Whether it is in a cell, the script or the user's own module.
    locals: dict[str, str] = field(default_factory=dict)
    address: int | None = None
    context: tuple[str, ...] = ()  # The lines around a user frame, with indentation.
    context_start: int | None = None  # The number of context's first line.
    repeats: int = 0  # The `period` frames that end with this one come this many more times.
    period: int = 1


@dataclass(frozen=True)
class Wait:
    """What a thread is blocked on."""

    kind: str  # lock, join, barrier, pipe, collective, gil, sleep, process, openmp ...
    detail: str | None = None
    tid: int | None = None  # The thread that it waits for.


@dataclass(frozen=True)
class Thread:
    name: str | None = None
    pid: int | None = None
    tid: int | None = None
    culprit: bool = False
    frames: tuple[Frame, ...] = ()  # The innermost frame comes first.
    role: Literal["child", "worker"] | None = None  # The role of the thread's process.
    rank: int | None = None
    holds_gil: bool | None = None
    wait: Wait | None = None


@dataclass(frozen=True)
class Fault:
    address: int | None = None
    kind: str | None = None  # null, unmapped, guard-page, truncated-mapping, protected ...
    mapping: str | None = None  # The file mapped at the address.


@dataclass(frozen=True)
class ExceptionInfo:
    type: str
    message: str = ""
    causes: tuple[str, ...] = ()  # "Type: message" of each chained exception, the first cause last.


@dataclass(frozen=True)
class Library:
    """A native library that was loaded."""

    path: str
    build_id: str | None = None


@dataclass(frozen=True)
class Variable:
    """A notebook variable that the cell can reach, as it was before the cell."""

    name: str
    types: tuple[str, ...] = ()  # Qualified names of its class and the bases, most derived first.
    facts: dict[str, Any] = field(default_factory=dict)  # Plain attributes: num_workers, batch_size ...
    source: str | None = None  # Its source, if it is a function or class defined in the notebook.


@dataclass(frozen=True)
class Flaw:
    """Something wrong with a value that reached the call which crashed or hung."""

    kind: FlawKind
    name: str  # A variable, or an expression such as `self.weight`.
    detail: str  # The rest of a sentence that starts with the name, such as "holds NaN".
    at_fault: bool = False  # The address that faulted belongs to this value.
    made_by: Frame | None = None  # The line that made it, where the source leaves no doubt.


@dataclass(frozen=True)
class BadItem:
    index: int  # The item's index in the dataset, or its number in the loop, counted from 0.
    dataset: str | None = None  # The name of its class, or None for an item of a loop.


@dataclass(frozen=True)
class Cause:
    """Where the damage was done, which is often not where the process died."""

    kind: CauseKind
    file: str | None = None
    line: int | None = None
    source: str | None = None
    locals: dict[str, str] = field(default_factory=dict)
    detail: str = ""
    found_by: Literal["inspection", "re-run", "check"] = "inspection"
    item: BadItem | None = None

    @property
    def frame(self) -> Frame:
        return Frame("python", None, self.file, self.line, self.source, user=True, locals=self.locals)


@dataclass(frozen=True)
class Baseline:
    runs: int
    failed: int


@dataclass(frozen=True)
class Verified:
    runs: int
    passed: int
    verdict: Literal["proven", "failed", "unclear"] = "unclear"
    detail: str | None = None  # How the runs that did not pass ended, or why the counts tell nothing.
    baseline: Baseline | None = None  # The unchanged cell's runs in the same trial.


@dataclass(frozen=True)
class Workaround:
    id: str
    title: str
    cell: str | None = None  # A whole cell, its %%isolate line included.
    shell: str | None = None
    verified: Verified | None = None
    effect: Effect = "avoids"  # "reveals" turns the death into a clear error, or moves it to its cause.
    cost: str | None = None
    unsafe: bool = False


@dataclass(frozen=True)
class Diagnosis:
    code: str
    family: str
    title: str
    confidence: Confidence = "possible"
    evidence: tuple[str, ...] = ()
    workarounds: tuple[Workaround, ...] = ()
    explanation: str = ""
    next_step: str | None = None
    source: str | None = None  # The address of a public account of this failure.


@dataclass(frozen=True)
class GpuUse:
    used: int | None = None  # The memory in use on the whole device, from NVML.
    process: int | None = None  # The share of the child and its workers, from NVML.
    allocated: int | None = None  # This and `reserved` are torch's own counts.
    reserved: int | None = None
    kernel: int | None = None  # The kernel's own share, from NVML.


@dataclass(frozen=True)
class Sample:
    t: float
    host: int  # The memory of the child and its workers, with shared pages counted once.
    gpu: dict[str, GpuUse] | None = None  # The keys are values of `Device.id`.
    workers: dict[str, int] = field(default_factory=dict)  # Host memory by pid.
    shm: int | None = None
    descriptors: int | None = None
    file: str | None = None  # The innermost line of the user's code at that moment.
    line: int | None = None
    source: str | None = None
    requested: int | None = None  # The private memory that the child has asked for, whether touched or not.


@dataclass(frozen=True)
class Device:
    id: str
    name: str | None = None
    uuid: str | None = None
    total: int | None = None


@dataclass(frozen=True)
class LiveTensor:
    name: str
    size: int
    summary: str


@dataclass(frozen=True)
class Holder:
    """A variable, and the memory that it keeps alive."""

    name: str
    size: int
    summary: str = ""
    graph: int = 0  # The part of `size` that autograd graphs have saved.
    largest: int = 0  # Its largest single buffer.
    filled_by: Frame | None = None
    before: int | None = None  # What its variable held before the cell, where the cell was rolled back.

    @property
    def variable(self) -> str:
        """The variable's own name, such as `trainer` for a holder named `trainer.history`."""
        return self.name.partition(".")[0].partition("[")[0]

    @property
    def is_mostly_graph(self) -> bool:
        return self.graph >= self.size / 2


@dataclass(frozen=True)
class Memory:
    samples: tuple[Sample, ...] = ()
    limit: int | None = None
    limit_source: Literal["option", "cgroup", "machine"] | None = None
    devices: tuple[Device, ...] = ()
    shm_limit: int | None = None
    descriptor_limit: int | None = None
    oom_killed: bool | None = None  # Whether the system's counter of OOM kills rose.
    tensors: tuple[LiveTensor, ...] = ()  # The largest ones at a GPU out-of-memory error.
    holders: tuple[Holder, ...] = ()  # What holds the host or GPU memory that ran out, largest first.


@dataclass(frozen=True)
class Notice:
    code: str
    names: tuple[str, ...] = ()
    text: str = ""


@dataclass(frozen=True)
class Attempt:
    """An earlier run of the cell under --retry."""

    outcome: Outcome
    signal: str | None = None
    source: str | None = None
    checkpoints: int = 0


@dataclass(frozen=True)
class Report:
    """How a cell, a script or the program behind a pasted trace ended."""

    outcome: Outcome = "unknown"
    state: State | None = None
    cell: str | None = None  # The cell's source, without its %%isolate line.
    signal: str | None = None
    exit_code: int | None = None
    message: str | None = None
    exception: ExceptionInfo | None = None
    threads: tuple[Thread, ...] = ()
    diagnoses: tuple[Diagnosis, ...] = ()
    baseline: Baseline | None = None
    memory: Memory = field(default_factory=Memory)
    # This holds the platform and the versions of python, torch and others, by name.
    # Its key "variables" holds the relevant environment variables.
    environment: dict[str, Any] = field(default_factory=dict)
    notices: tuple[Notice, ...] = ()
    backend: Literal["fork", "fresh"] | None = None
    minimal_cell: str | None = None  # A whole cell, its %%isolate line included.
    origin: Literal["cell", "script", "trace", "black-box"] = "cell"
    backend_reason: str | None = None
    cell_file: str | None = None  # The `file` of the cell's own frames, whose lines count within `cell`.
    cell_offset: int = 0  # Lines above `cell` in the editor; add it to show a line of the cell.
    options: tuple[str, ...] = ()  # The words of the %%isolate line.
    command: tuple[str, ...] = ()  # The script and its arguments.
    duration: float | None = None
    phase: Phase | None = None  # What the child was doing when it died.
    stopped_by: StopReason | None = None  # Why ipytriage itself ended it.
    fault: Fault | None = None
    native_exception: ExceptionInfo | None = None  # An uncaught C++ exception.
    output: tuple[str, ...] = ()  # The last lines of stderr, or the relevant lines of a pasted trace.
    libraries: tuple[Library, ...] = ()
    variables: tuple[Variable, ...] = ()
    rank: int | None = None
    formats: tuple[str, ...] = ()  # The kinds of trace recognised in pasted text.
    minimal_needs: tuple[str, ...] = ()  # The notebook variables that minimal_cell reads.
    attempts: tuple[Attempt, ...] = ()
    activity: str | None = None  # What the kernel was doing, if no cell was running: "in a widget callback".
    restored: str | None = None  # When the variables are from, if not the cell's start: "after cell [4]".
    cause: Cause | None = None
    flaws: tuple[Flaw, ...] = ()
    # Summaries of what is worth `%triage keep`, by name.
    keepable: dict[str, str] = field(default_factory=dict)

    @property
    def culprit(self) -> Thread | None:
        return next((thread for thread in self.threads if thread.culprit), None)

    @property
    def user_frame(self) -> Frame | None:
        """The innermost frame of the user's code: the culprit's, else the nearest other thread's."""
        pid = self.culprit.pid if self.culprit else None
        threads = sorted(self.threads, key=lambda thread: (not thread.culprit, thread.pid != pid))
        return next((frame for thread in threads for frame in thread.frames if frame.user), None)

    @property
    def blamed_frame(self) -> Frame | None:
        """The line to show first. If memory ran out, it is the one that filled memory, not the last to run."""
        if self.cause and self.cause.kind == "memory" and self.cause.line:
            return self.cause.frame
        return self.user_frame

    @property
    def workarounds(self) -> tuple[Workaround, ...]:
        """Each workaround once, best first. Users know them by their place here, counted from 1."""
        by_id: dict[str, Workaround] = {}
        for diagnosis in self.diagnoses:
            for workaround in diagnosis.workarounds:
                by_id.setdefault(workaround.id, workaround)
        return tuple(by_id.values())

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **to_json(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Report:
        """Read what `to_dict` wrote. Unknown keys are ignored, and missing ones take their defaults."""
        if not isinstance(data, Mapping) or "version" not in data:
            raise ReportFormatError(
                "This is not an ipytriage report: it has no 'version'. Save one with `%triage export r.json`."
            )
        if data["version"] != FORMAT_VERSION:
            raise ReportFormatError(
                f"The report has format version {data['version']!r}, and this ipytriage reads "
                f"version {FORMAT_VERSION}. Upgrade ipytriage to open it."
            )
        report: Report = from_json(cls, data, "report")
        return report

    def __repr__(self) -> str:
        frame = self.user_frame
        facts = [self.outcome, self.signal, frame and frame.source and f"at {frame.source!r}"]
        return f"<Report: {' '.join(fact for fact in facts if fact)}>"


class Latest:
    """What `ipytriage.last()` returns."""

    report: Report | None = None


def to_json(value: Any) -> Any:
    """Turn any of this module's dataclasses into lists, dicts and scalars."""
    if isinstance(value, (tuple, list)):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {item.name: to_json(getattr(value, item.name)) for item in dataclasses.fields(value)}
    return value


def from_json(kind: Any, value: Any, path: str) -> Any:
    """Build a `kind` from what `to_json` gave. `path` names the value in errors."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (typing.Union, types.UnionType):
        return None if value is None else from_json(arguments[0], value, path)
    if origin is Literal:
        _require(value in arguments, path, "one of " + ", ".join(arguments), value)
        return value
    if origin is tuple:
        _require(isinstance(value, (list, tuple)), path, "a list", value)
        return tuple(from_json(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value))
    if origin is dict:
        _require(isinstance(value, Mapping), path, "an object", value)
        return {str(key): from_json(arguments[1], item, f"{path}.{key}") for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return _dataclass_from_json(kind, value, path)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    _require(isinstance(value, (int, float) if kind is float else kind), path, kind.__name__, value)
    return value


def _dataclass_from_json(kind: Any, value: Any, path: str) -> Any:
    _require(isinstance(value, Mapping), path, "an object", value)
    known = {}
    for item in dataclasses.fields(kind):
        required = item.default is item.default_factory is dataclasses.MISSING
        if required or value.get(item.name) is not None:
            field_type = _field_types(kind)[item.name]
            known[item.name] = from_json(field_type, value.get(item.name), f"{path}.{item.name}")
    return kind(**known)


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _require(holds: bool, path: str, expected: str, value: Any) -> None:
    if not holds:
        raise ReportFormatError(
            f"The report is damaged: {path} should be {expected}, not {value!r:.60}. Export it again."
        )
