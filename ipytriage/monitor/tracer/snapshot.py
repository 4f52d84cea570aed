"""Copies a process with all its threads. It makes a stopped clone at once, and recreates the threads at revival."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import pickle
import signal
import struct
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

from ...common.logs import suppress
from ...common.processes.procfs import read_text, thread_ids
from ...common.protocol import MAILBOX_BODY, MAILBOX_SLOTS, REVIVED, Revival, SnapshotRequest
from ...common.syscalls import PR_SET_NAME, PR_SET_PDEATHSIG, PR_SET_PTRACER, libc
from ...compat.cpython_layout import tid_offset
from ..native.machine import X86_64
from . import ptrace, registers
from .inject import Tracee
from .registers import SYSCALL_SIZE, UserRegisters
from .threads import Stops

CLONE_VM, CLONE_FS, CLONE_FILES, CLONE_SIGHAND, CLONE_PARENT = 0x100, 0x200, 0x400, 0x800, 0x8000
CLONE_THREAD, CLONE_SYSVSEM, CLONE_SETTLS, CLONE_CHILD_CLEARTID = 0x10000, 0x40000, 0x80000, 0x200000
_THREAD = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_SETTLS
_POLL, _FUTEX, _GET_ROBUST_LIST = (X86_64.calls[name] for name in ("poll", "futex", "get_robust_list"))
SS_ONSTACK, SS_DISABLE = 1, 2
_STACK_T, _RSEQ, _POLLFD = struct.Struct("Pi4xN"), struct.Struct("QII8x"), struct.Struct("i4x")
_PATIENCE = 5.0
_tid_offset = functools.cache(tid_offset)


@dataclass(frozen=True)
class ThreadSettings:
    """What Linux keeps for a thread besides its registers."""

    name: bytes
    signal_stack: tuple[int, int, int]
    robust_list: tuple[int, int]
    rseq: tuple[int, int, int]
    processors: frozenset[int]
    tid_address: int  # Where the C library keeps the thread's id, or 0 if it did not start the thread.


@dataclass(frozen=True)
class SavedThread:
    tid: int
    registers: UserRegisters
    call: int | None  # The system call in which it waits.
    vector_state: bytes
    signal_mask: int
    settings: ThreadSettings

    @property
    def ident(self) -> int:
        """The value of `threading.get_ident()` in this thread."""
        return int(self.registers.fs_base)

    @property
    def sleeps(self) -> bool:
        return X86_64.call_kind(self.call) == "sleep"


@dataclass(frozen=True)
class Snapshot:
    request: SnapshotRequest
    threads: tuple[SavedThread, ...]  # The main thread is the first.

    def seize(self, pid: int, stops: Stops) -> Tracee:
        """Attach to a parked copy whose tracer has died."""
        ptrace.seize(pid)
        ptrace.request(ptrace.PTRACE_INTERRUPT, pid)
        stops.wait_for(pid)
        caller = next(thread for thread in self.threads if thread.tid == self.request.tid)
        return Tracee(
            pid, stops, self.threads[0].registers, caller.registers.rip - SYSCALL_SIZE, self.request.mailbox
        )

    def waits_for_gil(self, thread: SavedThread) -> bool:
        return thread.registers.orig_rax >= 0 and (
            thread.call in (_FUTEX, None) and thread.registers.rdi in self.request.runtime
        )

    def is_timer(self, thread: SavedThread) -> bool:
        """Whether it is a Python thread that will wake by itself. A pool's idle thread waits with no time limit."""
        is_timed = thread.call == _FUTEX and thread.registers.r10 != 0 and not self.waits_for_gil(thread)
        return is_timed and thread.tid in self.request.python_threads

    def awaited(self, process: Tracee, left_out: Collection[int]) -> set[int]:
        """The descriptors on which the other threads are blocked."""
        found: set[int] = set()
        for thread in self.threads:
            first, second = thread.registers.rdi, thread.registers.rsi
            if thread.tid in left_out or thread.call is None:
                continue
            if thread.call == _POLL and second:
                found.update(fd for (fd,) in _POLLFD.iter_unpack(process.read(first, second * _POLLFD.size)))
            elif X86_64.call_kind(thread.call) == "io":
                found.add(first)
        return found

    def clone(self, process: Tracee, flags: int, meanwhile: Callable[[], object] | None = None) -> Tracee:
        """Make a stopped copy of the main thread. It dies with its parent and, until parked, with the monitor."""
        main = self.threads[0]
        address = main.settings.tid_address
        flags |= signal.SIGCHLD | (CLONE_CHILD_CLEARTID if address else 0)
        copy = process.clone(main.registers, flags, 0, 0, address, meanwhile=meanwhile)
        copy.unpark()
        copy("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
        return copy

    def revive(self, process: Tracee, revival: Revival, left_out: Collection[int]) -> None:
        """Recreate a copy's threads and detach. Its `poll` for this snapshot then returns REVIVED.

        A thread that waits for the GIL cannot be left out, since the others would wait for it to take its
        turn. It is revived, and gets an exception before it runs any Python code.
        """
        main, *others = self.threads
        unwanted = [thread for thread in others if thread.tid in left_out]
        raising = [thread for thread in unwanted if self.waits_for_gil(thread)]
        absent = {thread.tid: thread for thread in unwanted if not self.waits_for_gil(thread)}
        made = [(process, main)]
        for thread in others:
            address = thread.settings.tid_address
            if thread.tid not in absent:
                flags = _THREAD | (CLONE_CHILD_CLEARTID if address else 0)
                arguments = thread.registers.rsp, 0, address, thread.registers.fs_base
                made.append((process.clone(thread.registers, flags, *arguments), thread))
            elif address:
                process.write(address, bytes(4))  # A thread that joins this one will find that it has ended.
        process("prctl", PR_SET_PTRACER, os.getpid())
        for tracee, thread in made:
            _apply(tracee, thread.settings)
        self.raise_in(process, raising)
        revival = replace(revival, absent=frozenset(thread.ident for thread in absent.values()))
        process.write(self.request.mailbox + MAILBOX_BODY, pickle.dumps(revival))
        for tracee, thread in made:
            start = registers.for_new_thread(thread.registers, thread.call)
            if thread.tid == self.request.tid:
                start.rip, start.rax = thread.registers.rip, REVIVED
            registers.write(tracee.pid, start)
            registers.write_vector_state(tracee.pid, thread.vector_state)
            registers.write_signal_mask(tracee.pid, thread.signal_mask)
        for tracee, _ in reversed(made):
            ptrace.request(ptrace.PTRACE_DETACH, tracee.pid)

    def raise_in(self, process: Tracee, threads: list[SavedThread]) -> None:
        idents = [thread.ident for thread in threads[:MAILBOX_SLOTS]]
        process.write(self.request.mailbox, struct.pack(f"{len(idents)}Q", *idents))


def _apply(tracee: Tracee, settings: ThreadSettings) -> None:
    if settings.tid_address:
        tracee.write(settings.tid_address, struct.pack("i", tracee.pid))
    tracee("prctl", PR_SET_NAME, settings.name + b"\0")
    tracee("set_robust_list", *settings.robust_list)
    start, flags, size = settings.signal_stack
    if not flags & SS_DISABLE:
        tracee("sigaltstack", _STACK_T.pack(start, flags & ~SS_ONSTACK, size), 0)
    address, size, signature = settings.rseq
    if address:  # The call fails harmlessly in the main thread, which has inherited its registration.
        tracee("rseq", address, size, 0, signature)
    with suppress(OSError):
        os.sched_setaffinity(tracee.pid, settings.processors)


class Freezer:
    """Stops all of a process's threads at a moment from which each can be started again."""

    def __init__(self, stops: Stops, handle_stops: Callable[[], None]) -> None:
        self._stops, self._handle_stops = stops, handle_stops
        self.options = ptrace.WHOLE_TREE  # The ptrace options with which the threads resume.
        # A thread's settings are cached, and are read again only when it is stopped at another place.
        self._settings: dict[int, tuple[tuple[int, ...], ThreadSettings]] = {}

    @contextlib.contextmanager
    def frozen(
        self, request: SnapshotRequest, idle: Callable[[int], bool] = lambda _: False
    ) -> Iterator[tuple[Snapshot, dict[int, Tracee]]]:
        """Stop the threads for the block. Only the main one can make calls, and all stay traced after they resume.

        This waits a little for the threads that should be `idle`, since one that runs may hold a lock.
        """
        if not registers.SUPPORTED:
            raise OSError(errno.ENOSYS, "this processor is not supported")
        stopped = self._stop_all(request, idle)
        instruction = stopped[request.tid].rip - SYSCALL_SIZE
        tracees = {
            tid: Tracee(tid, self._stops, now, instruction, request.mailbox) for tid, now in stopped.items()
        }
        try:
            order = sorted(stopped, key=lambda tid: tid != request.pid)
            snapshot = Snapshot(
                request, tuple(self._save(tracees[tid], stopped[tid], request) for tid in order)
            )
            ptrace.request(ptrace.PTRACE_SETOPTIONS, request.pid, ptrace.WHOLE_TREE)
            with tracees[request.pid].borrowed():
                yield snapshot, tracees
        finally:
            for tid in stopped:
                # If the thread was killed meanwhile, the tracer handles its stop.
                if not self._stops.is_queued(tid):
                    ptrace.request(ptrace.PTRACE_SETOPTIONS, tid, self.options)
                    ptrace.request(ptrace.PTRACE_CONT, tid)
            self._settings = {tid: known for tid, known in self._settings.items() if tid in stopped}
            registers.forget_threads_but(set(stopped))

    def release(self, pid: int) -> None:
        """Stop tracing a process."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline and (held := self._stops.hold(thread_ids(pid), patience=0.05)):
            for tid, stop in held.items():
                if stop.event == ptrace.PTRACE_EVENT_STOP and self._stops.take(tid):
                    stop.resume(ptrace.PTRACE_DETACH)
            self._handle_stops()

    def _stop_all(self, request: SnapshotRequest, idle: Callable[[int], bool]) -> dict[int, UserRegisters]:
        began, pause = time.monotonic(), 0.00005
        while (waited := time.monotonic() - began) < _PATIENCE:
            if not self._stops.is_queued(request.tid) and not ptrace.request(
                ptrace.PTRACE_INTERRUPT, request.tid
            ):
                # This raises if ptrace is forbidden, or the process has gone.
                ptrace.seize(request.tid, self.options)
            caller = self._hold([request.tid], 0.5).get(request.tid)
            if caller is not None and caller.is_waiting and caller.rdi == request.poll_address:
                stopped = self._hold_rest(request.pid, {request.tid: caller}, 0.02 + waited)
                if stopped and (
                    waited > 0.5 or all(now.is_waiting for tid, now in stopped.items() if idle(tid))
                ):
                    self._stops.take_all(stopped)
                    return stopped
            self._handle_stops()
            time.sleep(pause)
            pause = min(2 * pause, 0.005)
        raise TimeoutError("a thread could not be stopped")

    def _hold_rest(
        self, pid: int, stopped: dict[int, UserRegisters], patience: float
    ) -> dict[int, UserRegisters]:
        while new := [tid for tid in thread_ids(pid) if tid not in stopped]:
            held = self._hold(new, patience)
            stopped.update(held)
            # Linux's own helper threads for io_uring cannot be traced, and are started again when needed.
            if missing := [tid for tid in new if tid not in held]:
                return stopped if all(_name(tid).startswith(b"iou-") for tid in missing) else {}
        return stopped

    def _hold(self, tids: list[int], patience: float) -> dict[int, UserRegisters]:
        """Stop these threads, leaving out any that has another kind of stop for the tracer to handle first."""
        held = self._stops.hold(tids, patience)
        if untraced := [tid for tid in tids if tid not in held and not self._stops.is_queued(tid)]:
            for tid in untraced:
                with suppress(OSError):
                    ptrace.seize(tid, self.options)
            held |= self._stops.hold(untraced, patience)
        return {tid: registers.read_unnoticed(tid) for tid, stop in held.items() if stop.is_interrupt}

    def _save(self, tracee: Tracee, now: UserRegisters, request: SnapshotRequest) -> SavedThread:
        tid, place = tracee.pid, (now.fs_base, now.rip, now.rsp)
        if self._settings.get(tid, (None,))[0] != place:
            self._settings[tid] = place, _read_settings(tracee, now, tid not in request.python_threads)
        call, vectors = registers.call_of(tid, now), registers.read_vector_state(tid)
        return SavedThread(tid, now, call, vectors, registers.read_signal_mask(tid), self._settings[tid][1])


def _name(tid: int) -> bytes:
    return os.fsencode(read_text(f"/proc/{tid}/comm").removesuffix("\n"))


def _read_settings(tracee: Tracee, now: UserRegisters, is_native: bool) -> ThreadSettings:
    tid, rseq = tracee.pid, ctypes.create_string_buffer(_RSEQ.size)
    stack = bytearray(_STACK_T.pack(0, SS_DISABLE, 0))
    if is_native:  # Python gives its threads no signal stack, and a copy inherits the main thread's.
        with tracee.borrowed():
            tracee("sigaltstack", 0, stack)
    ptrace.request(ptrace.PTRACE_GET_RSEQ_CONFIGURATION, tid, rseq, _RSEQ.size)
    head, size = ctypes.c_size_t(), ctypes.c_size_t()
    libc().syscall(*map(ctypes.c_long, (_GET_ROBUST_LIST, tid)), ctypes.byref(head), ctypes.byref(size))
    address = 0
    with suppress(OSError):
        if tracee.read(now.fs_base + _tid_offset(), 4) == struct.pack("i", tid):
            address = now.fs_base + _tid_offset()
    return ThreadSettings(
        _name(tid),
        _STACK_T.unpack(stack),
        (head.value, size.value),
        _RSEQ.unpack(rseq.raw),
        frozenset(os.sched_getaffinity(tid)),
        address,
    )
