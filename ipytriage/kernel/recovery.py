"""The first thing that a revived copy does: put Python's own state in step, and name what was lost."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from ..capture import is_user_file
from ..compat import cpython, databases, dataloader, pools
from ..report import Notice
from . import references
from .descriptors import main_file
from .protocol import Revival
from .syscalls import libc

_AFTER_DEATH = "belonged to the kernel as it was before an isolated cell died. Make it anew."
_IN_COPY = "belongs to the kernel, and cannot be used in a cell whose changes are discarded."
_PROCESSES, _CONNECTION = "processes", "connection"


@dataclass(frozen=True)
class Before:
    """What has to be read before a snapshot, since the copy cannot find it out."""

    pid: int = field(default_factory=os.getpid)
    timers: dict[int, tuple[float, float]] = field(default_factory=cpython.read_timers)
    pools: pools.Pools = field(default_factory=pools.Pools.find)
    has_children: bool = field(default_factory=lambda: _has_children())
    threads: tuple[threading.Thread, ...] = field(default_factory=lambda: tuple(threading.enumerate()))


class Recovery:
    def __init__(self, shell: Any, before: Before, revival: Revival, is_copy: bool) -> None:
        """This part comes first and does no I/O, so that it is done before the other threads get far."""
        self._shell, self._before, self._revival, self._is_copy = shell, before, revival, is_copy
        self._why = _IN_COPY if is_copy else _AFTER_DEATH
        self._labels: dict[int, str] = {}  # By the object that was lost.
        self._busy = _threads_in_users_code()
        self.logs: list[Any] = []
        cpython.adopt_running_loops(before.pid)
        cpython.adopt_threads(revival.absent)
        self._loaders = dataloader.restart_when_used()

    def finish(self, own: Collection[object] = ()) -> tuple[Notice, ...]:
        """`own` are ipytriage's processes, which it starts again by itself."""
        before, losses = self._before, self._revival.losses
        lost = before.pools.lose(self._why)
        pools.forget_reused_pools() if before.has_children else None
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
        return (
            *self._lost_notices(),
            *(() if self._is_copy else (*self._thread_notices(), *self._memory_notices())),
        )

    def _drop_written_buffers(self, objects: Iterable[Any]) -> None:
        """What waited in a log's buffer at the snapshot may have been written since."""
        written = self._revival.losses.written
        kinds = (io.TextIOWrapper, io.BufferedWriter)
        self.logs = [
            file for file in objects if issubclass(type(file), kinds) and _number_of(file) in written
        ]
        with contextlib.ExitStack() as stack:
            sinks = {}
            for number in written:
                sinks[number] = sink = stack.enter_context(open(os.memfd_create("ipytriage"), "r+b"))
                real, inheritable = os.dup(number), os.get_inheritable(number)
                stack.callback(os.close, real)
                stack.callback(self._write_rest, number, real, sink)
                stack.callback(os.dup2, real, number, inheritable)
                os.dup2(sink.fileno(), number, inheritable)
            self.flush_logs()

    def flush_logs(self) -> None:
        for file in self.logs:
            with contextlib.suppress(OSError, ValueError):
                file.flush()
        if self._revival.losses.written:
            libc().fflush(None)

    def _write_rest(self, number: int, real: int, sink: Any) -> None:
        sink.seek(0)
        pending, done = sink.read(), b""
        if self._is_copy or not pending:
            return
        with contextlib.suppress(OSError), open(f"/proc/self/fd/{real}", "rb") as file:
            file.seek(self._revival.losses.written[number])
            done = file.read(len(pending))
        with contextlib.suppress(OSError):
            os.write(real, pending.removeprefix(done))

    def _label(self, found: Any) -> str | None:
        if label := self._labels.get(id(found)):
            return label
        connection = getattr(sys.modules.get("multiprocessing.connection"), "Connection", ())
        if issubclass(type(found), (socket.socket, io.FileIO, connection)):
            if target := self._revival.losses.fenced.get(_number_of(found)):
                return main_file(target) if target.startswith("/") else _CONNECTION
        return None

    def _lost_notices(self) -> list[Notice]:
        fenced, namespace, hidden = (
            self._revival.losses.fenced,
            self._shell.user_ns,
            self._shell.user_ns_hidden,
        )
        if not fenced and not self._labels:
            return []
        variables = {
            name: value
            for name, value in list(namespace.items())
            if not name.startswith("_") and not (name in hidden and hidden[name] is value)
        }
        owners = references.holders(variables, namespace, self._label, stop=set(map(id, self._loaders)))
        files = {main_file(target) for target in fenced.values() if target.startswith("/")}
        labels = [*owners, *sorted(path for path in files - owners.keys() if os.path.isfile(path))]
        return [
            Notice("lost", tuple(owners.get(label, ())), self._tell(label, owners.get(label)))
            for label in labels
        ]

    def _tell(self, label: str, names: list[str] | None) -> str:
        listed = ", ".join(f"`{name}`" for name in names or ())
        if self._is_copy:
            what = {_PROCESSES: "processes", _CONNECTION: "outside connections"}.get(
                label, f"hold on {label}"
            )
            return f"A discarded cell cannot use the kernel's {what}{listed and f' ({listed})'}. Make its own in the cell."
        if label == _PROCESSES:
            return f"The processes of {listed} belonged to the kernel that died, so using them raises. Start them again."
        if label == _CONNECTION:
            return (
                f"The dead cell may have used or closed the connection of {listed}, so it was cut. Reconnect."
            )
        return (
            f"The dead cell changed or closed {label}. So that an old picture of the file cannot damage it, "
            f"{listed or 'what had it open'} no longer reaches it. Open it again."
        )

    def _thread_notices(self) -> list[Notice]:
        revival, served = self._revival, self._before.pools.threads
        names = {thread.ident: thread.name for thread in self._before.threads}
        notices = []
        if revival.crashed:
            text = f"The thread {_quoted(names.get(i, 'of a native library') for i in revival.crashed)} was ended, since it would crash again. Start it anew once that is fixed."
            notices.append(Notice("thread-ended", (), text))
        gone = [
            t.name
            for t in self._before.threads
            if t.ident in revival.forked_away and t.native_id not in served
        ]
        if gone:
            text = f"Without ptrace a standby has no threads, so these are gone: {_quoted(gone)}. Start them again."
            notices.append(Notice("threads-lost", (), text))
        if busy := [names[i] for i in self._busy - revival.crashed - revival.absent if i in names]:
            text = f"The thread {_quoted(busy)} went back with your variables, and does again what it did meanwhile."
            notices.append(Notice("threads-rewound", (), text))
        if any(iterator._persistent_workers for iterator in self._loaders):
            text = (
                "A DataLoader's persistent workers are started anew. The order of the batches is the same, but any "
                "random numbers that the dataset itself draws are not. With persistent_workers=False they are."
            )
            notices.append(Notice("workers-restarted", (), text))
        return notices

    def _memory_notices(self) -> list[Notice]:
        losses, notices = self._revival.losses, []
        if losses.still_shared >= 2**16:  # Less is a lock or a queue's count, whose owner has its own notice.
            text = (
                f"{losses.still_shared / 2**20:.3g} MiB of shared memory was not rolled back, because it is large or "
                "another process uses it. Shared tensors keep what the dead cell wrote to them."
            )
            notices.append(Notice("shared-memory", (), text))
        if losses.unmapped:
            text = (
                f"A library had excluded {losses.unmapped / 2**20:.3g} MiB of its memory from copies of the process, "
                "so that is gone. Save your work and restart the kernel before you use that library again."
            )
            notices.append(Notice("memory-lost", (), text))
        return notices


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _threads_in_users_code() -> set[int]:
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    stacks = {ident: traceback.walk_stack(top) for ident, top in frames.items()}
    return {
        ident for ident, stack in stacks.items() if any(is_user_file(f.f_code.co_filename) for f, _ in stack)
    }


def _number_of(file: Any) -> int:
    """It asks only the standard library's own classes."""
    try:
        while issubclass(type(file), (io.TextIOWrapper, io.BufferedWriter)):
            file = file.buffer if issubclass(type(file), io.TextIOWrapper) else file.raw
        is_plain = issubclass(type(file), (io.FileIO, socket.socket)) or type(file).__module__.startswith(
            "multipro"
        )
        return int(file.fileno()) if is_plain else -1
    except (OSError, ValueError):
        return -1


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(sorted({f"`{name}`" for name in names}))
