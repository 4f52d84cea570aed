"""The first thing that a revived copy does: it corrects Python's own state, and names what was lost."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..common.logs import log, suppress
from ..common.protocol import Revival
from ..common.syscalls import OwnSyscalls, libc, memory_file
from ..common.units import size_text
from ..compat import cpython, dataloader, pools
from ..fencing.descriptors import main_file
from ..monitor import is_user_file
from ..report import Notice
from . import databases, references

_AFTER_DEATH = "belonged to the kernel as it was before it died. Make it anew."
_IN_COPY = "belongs to the kernel, and cannot be used in a cell whose changes are discarded."
_PROCESSES, _CONNECTION = "processes", "connection"
_TEXTS = {
    _PROCESSES: "The processes of {names} belonged to the kernel that died, so using them raises. Start them again.",
    _CONNECTION: "The dead cell may have used or closed the connection of {names}, so it was cut. Reconnect.",
    "file": (
        "The dead cell changed or closed {path}. An old picture of the file could damage it, so {names} no "
        "longer reaches it. Open it again."
    ),
    f"{_PROCESSES} in a copy": "A discarded cell cannot use the processes of {names}. Start its own in the cell.",
    f"{_CONNECTION} in a copy": "A discarded cell cannot use the connection of {names}. Open its own in the cell.",
    "file in a copy": "The kernel is writing to {path}, so a discarded cell cannot use it through {names}.",
    "thread-ended": "The thread {} was ended, since it would crash again. Start it anew once that is fixed.",
    "threads-lost": "Without ptrace a standby has no threads, so these are gone: {}. Start them again.",
    "threads-rewound": "These threads went back with your variables, and may repeat what they did meanwhile: {}.",
    "workers-restarted": (
        "A DataLoader's persistent workers are started anew. The order of the batches is the same, but any "
        "random numbers that the dataset itself draws are not. With persistent_workers=False they are."
    ),
    "shared-memory": (
        "{} of shared memory was not rolled back, because it is large or another process uses it. Shared "
        "tensors keep what the dead cell wrote to them."
    ),
    "memory-lost": (
        "A library had excluded {} of its memory from copies of the process, so that is gone. Run `%triage restart` "
        "before you use that library again."
    ),
}


@dataclass(frozen=True)
class BeforeSnapshot:
    """What has to be read before a snapshot, since the copy cannot find it out."""

    pid: int = field(default_factory=os.getpid)
    timers: dict[int, tuple[float, float]] = field(default_factory=cpython.read_timers)
    pools: pools.Pools = field(default_factory=pools.Pools.find)
    has_children: bool = field(default_factory=lambda: _has_children())
    threads: tuple[threading.Thread, ...] = field(default_factory=cpython.all_threads)


class Recovery:
    def __init__(self, shell: Any, before: BeforeSnapshot, revival: Revival, is_copy: bool) -> None:
        """Do the urgent part. It does no I/O, so that it is done before the other threads get far."""
        self._shell, self._before, self._revival, self._is_copy = shell, before, revival, is_copy
        self._why = _IN_COPY if is_copy else _AFTER_DEATH
        self._labels: dict[int, str] = {}  # The key is the id of an object that was lost.
        self._busy = threads_in_users_code()
        self.logs: list[Any] = []
        self._executors: list[object] = []  # The executors that start new processes by themselves.
        cpython.adopt_running_loops(before.pid)
        cpython.adopt_threads(revival.absent)
        self._loaders = dataloader.restart_when_used()

    @property
    def has_ended_thread(self) -> bool:
        return bool(self._revival.crashed)

    def finish(self, own: Collection[object] = ()) -> tuple[Notice, ...]:
        """Do the rest, and return the notices. `own` are ipytriage's processes, which it starts again by itself."""
        before, losses = self._before, self._revival.losses
        log(
            "the copy recovers: %d descriptors were fenced, and %d threads are absent",
            len(losses.fenced),
            len(self._revival.absent),
        )
        lost, self._executors = before.pools.lose(self._why)
        if before.has_children:
            pools.forget_reused_pools()
        if not self._is_copy:
            pools.adopt_finalizers(before.pid)
            for timer, left in before.timers.items():
                signal.setitimer(timer, *left)
        has_files = any(target.startswith("/") for target in losses.fenced.values())
        objects = list(references.all_objects()) if has_files or losses.written or before.has_children else []
        self._drop_written_buffers(objects)
        for program in pools.running_programs(objects):
            if program.pid not in own:
                pools.lose_process(program, self._why)
                lost.append(program)
        self._labels = dict.fromkeys(map(id, lost), _PROCESSES)
        # If closing them is what killed the last copy, they stay open on their dead descriptors.
        closed = databases.close_stale(objects, losses.fenced) if self._revival.repeats < 2 else {}
        self._labels |= {id(owner): path for path, owners in closed.items() for owner in owners}
        objects.clear()  # The list holds itself, and so would keep everything alive until a full collection.
        return (*self._lost_notices(), *(() if self._is_copy else self._other_notices()))

    def _drop_written_buffers(self, objects: Iterable[Any]) -> None:
        """Drop what waited in a log's buffer at the snapshot, if the process that died has written it since."""
        written = self._revival.losses.written
        kinds = (io.TextIOWrapper, io.BufferedWriter)
        self.logs = [
            file for file in objects if issubclass(type(file), kinds) and _number_of(file) in written
        ]
        with contextlib.ExitStack() as stack:
            sinks = {}
            for number in written:
                sinks[number] = sink = stack.enter_context(open(memory_file(OwnSyscalls()), "r+b"))
                real, inheritable = os.dup(number), os.get_inheritable(number)
                stack.callback(os.close, real)
                stack.callback(self._write_rest, number, real, sink)
                stack.callback(os.dup2, real, number, inheritable)
                os.dup2(sink.fileno(), number, inheritable)
            self.flush_logs()

    def flush_logs(self) -> None:
        for file in self.logs:
            with suppress(OSError, ValueError):
                file.flush()
        if self._revival.losses.written:
            libc().fflush(None)

    def _write_rest(self, number: int, real: int, sink: Any) -> None:
        sink.seek(0)
        pending, done = sink.read(), b""
        if self._is_copy or not pending:
            return
        with suppress(OSError), open(f"/proc/self/fd/{real}", "rb") as file:
            file.seek(self._revival.losses.written[number])
            done = file.read(len(pending))
        with suppress(OSError):
            os.write(real, pending.removeprefix(done))

    def _label(self, found: Any) -> str | None:
        if label := self._labels.get(id(found)):
            return label
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", ())
        is_file = issubclass(type(found), (socket.socket, io.FileIO, connection))
        if is_file and (target := self._revival.losses.fenced.get(_number_of(found))):
            return main_file(target) if target.startswith("/") else _CONNECTION
        return None

    def _lost_notices(self) -> list[Notice]:
        fenced = self._revival.losses.fenced
        namespace, hidden = self._shell.user_ns, self._shell.user_ns_hidden
        if not fenced and not self._labels:
            return []
        variables = {
            name: value
            for name, value in list(namespace.items())
            if not name.startswith("_") and not (name in hidden and hidden[name] is value)
        }
        owners = references.holders(
            variables, namespace, self._label, stop=set(map(id, (*self._loaders, *self._executors)))
        )
        files = {main_file(target) for target in fenced.values() if target.startswith("/")}
        labels = [*owners, *sorted(path for path in files - owners.keys() if os.path.isfile(path))]
        return [
            Notice("lost", tuple(owners.get(label, ())), self._lost_text(label, owners.get(label)))
            for label in labels
        ]

    def _lost_text(self, label: str, names: list[str] | None) -> str:
        kind = label if label in (_PROCESSES, _CONNECTION) else "file"
        text = _TEXTS[f"{kind} in a copy" if self._is_copy else kind]
        return text.format(names=_quoted(names) if names else "what had it open", path=label)

    def _other_notices(self) -> Iterator[Notice]:
        revival, losses, served = self._revival, self._revival.losses, self._before.pools.threads
        names = {t.ident: t.name for t in self._before.threads if t.native_id not in served}
        rewound = self._busy - revival.crashed - revival.absent
        found = {
            "thread-ended": _quoted(names.get(ident, "a native thread") for ident in revival.crashed),
            "threads-lost": _quoted(names[ident] for ident in revival.forked_away if ident in names),
            "threads-rewound": _quoted(names[ident] for ident in rewound if ident in names),
            "workers-restarted": any(map(dataloader.is_persistent, self._loaders)),
            # Less than this is a lock or a queue's count, whose owner has a notice of its own.
            "shared-memory": losses.still_shared >= 2**16 and size_text(losses.still_shared),
            "memory-lost": losses.unmapped and size_text(losses.unmapped),
        }
        return (Notice(code, (), _TEXTS[code].format(what)) for code, what in found.items() if what)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def threads_in_users_code() -> set[int]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = {ident: traceback.walk_stack(top) for ident, top in frames.items()}
    return {
        ident for ident, stack in stacks.items() if any(is_user_file(f.f_code.co_filename) for f, _ in stack)
    }


def _number_of(file: Any) -> int:
    """Return a file's descriptor, or -1. Only the standard library's classes are asked, so no user's code runs."""
    try:
        while issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter)):
            file = file.buffer if issubclass(type(file), io.TextIOWrapper) else file.raw
        kind = type(file)
        is_plain = issubclass(kind, (io.FileIO, socket.socket)) or kind.__module__.startswith(
            "multiprocessing"
        )
        return int(file.fileno()) if is_plain else -1
    except (OSError, ValueError):
        return -1


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(sorted({f"`{name}`" for name in names}))
