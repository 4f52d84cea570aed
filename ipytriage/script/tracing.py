"""Follows the script on Linux, where the watcher traces it if the system allows that."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import time

from ..common.logs import suppress
from ..common.maps import read_maps
from ..common.processes.procfs import process_of, thread_ids
from ..common.syscalls import PR_GET_CHILD_SUBREAPER, libc
from ..monitor.agent.arming import allow_tracing
from ..monitor.agent.channels import Channels
from ..monitor.limits import Limits
from ..monitor.observer import Observer
from ..monitor.stacks.python_reader import checked_layout
from ..monitor.tracer import ptrace, registers
from ..monitor.tracer.inject import EVERY_SIGNAL, Tracee, syscall_instruction
from ..monitor.tracer.threads import PtraceStop, Stops
from ..monitor.tracer.tree_tracer import Tracer, observe
from .forwarding import Forwarder
from .output import ScriptOutput
from .processes import fork
from .watcher import ScriptProcess, ScriptSession, ScriptTree, exit_status

_SNAPSHOT_GAP = 1.0


def can_detach_watcher() -> bool:
    """Whether this process can become the script, with a watcher that is neither its parent nor its child."""
    adopts_orphans, pid = ctypes.c_int(), os.getpid()
    libc().prctl(PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts_orphans), 0, 0, 0)
    if pid == 1 or adopts_orphans or not registers.SUPPORTED:
        return False
    allow_tracing(pid)  # Yama extends this permission to the named process's descendants.
    trial = fork(lambda: os._exit(not ptrace.request(ptrace.PTRACE_SEIZE, pid)))
    return os.waitpid(trial, 0)[1] == 0


class _ScriptStops(Stops):
    """Sees the script's end without reaping it, so that its parent learns of it only when the watcher has exited."""

    def __init__(self, script: int) -> None:
        super().__init__()
        self._script = script
        self.returncode: int | None = None

    def _wait(self, options: int) -> PtraceStop | None:
        options |= ptrace.WALL
        found = os.waitid(os.P_ALL, 0, options | os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        if found is None:
            return None
        if found.si_pid == self._script and found.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED):
            self.returncode = found.si_status if found.si_code == os.CLD_EXITED else -found.si_status
            raise ChildProcessError("the script has ended")
        # SIGKILL may have ended it since, so ask only for the kind of event that was seen.
        wanted = os.WSTOPPED if found.si_code in (os.CLD_TRAPPED, os.CLD_STOPPED) else os.WEXITED
        if not (taken := os.waitid(os.P_PID, found.si_pid, ptrace.WALL | os.WNOHANG | wanted)):
            return self._wait(options)
        return PtraceStop(taken.si_pid, taken.si_status << 8 | 0x7F if wanted == os.WSTOPPED else 0)


class _TracedTree(ScriptTree):
    """Ends the script by injecting `exit_group`, since the watcher is not its parent and cannot set its status."""

    session: ScriptSession

    def __init__(self, root: int, stops: Stops) -> None:
        super().__init__(root)
        self._stops = stops

    def _kill_one(self, pid: int) -> None:
        if pid == self.root:
            with suppress(OSError):
                self._make_exit(exit_status(self.session.stopping_for, 1))
        super()._kill_one(pid)

    def _make_exit(self, status: int) -> None:
        instruction = syscall_instruction(self.root, read_maps(self.root))
        held = self._stops.hold(thread_ids(self.root))
        if instruction is None:
            return
        for tid in thread_ids(self.root):
            # A thread that is stopped inside a system call would overwrite our call's number with its result.
            if tid in held and held[tid].event not in (0, ptrace.PTRACE_EVENT_STOP):
                continue
            with suppress(OSError):
                Tracee(tid, self._stops, registers.read(tid), instruction, 0).prepare("exit_group", [status])
                registers.write_signal_mask(tid, EVERY_SIGNAL)
                self._stops.take(tid)
                ptrace.request(ptrace.PTRACE_CONT, tid)
                self._stops.await_exit(tid, patience=5)
                return


class LinuxProcess(ScriptProcess):
    def __init__(self, script: int | subprocess.Popen[bytes], forwarder: Forwarder | None) -> None:
        super().__init__(script, forwarder)
        self._stops = _ScriptStops(self.pid)
        self._tracer: Tracer | None = None
        self._is_suspended = False
        self._snapshot_due = 0.0
        self._delayed: int | None = None  # The thread whose delayed SIGINT has been sent again.
        checked_layout()

    def observe(self, channels: Channels, limits: Limits) -> Observer:
        tree = ScriptTree(self.pid) if self.forwarder else _TracedTree(self.pid, self._stops)
        return observe(tree, channels, limits, self._stops)

    def attach(self, session: ScriptSession) -> None:
        if isinstance(session.observer.tree, _TracedTree):
            session.observer.tree.session = session
        if isinstance(session.observer, Tracer):
            self._tracer = session.observer
            self._tracer.before_exit, self._tracer.keeps_root = session.end, True
        elif not self.forwarder:
            os.write(2, b"ipytriage: the script could not be traced, so it gets no report. Add --no-trace.\n")
            os._exit(1)

    def follow(self, session: ScriptSession, output: ScriptOutput, seconds: float) -> None:
        if not self._stops.has_any():
            signal.sigtimedwait([signal.SIGCHLD], seconds)
        deadline = time.monotonic() + seconds
        for stop in self._stops:
            self._handle(stop, session, output)
            if time.monotonic() > deadline and self._stops.returncode is None:
                break
        self.returncode = self._stops.returncode

    def _handle(self, stop: PtraceStop, session: ScriptSession, output: ScriptOutput) -> None:
        if not self._tracer:
            if stop.tid == self.pid and not stop.is_end:
                self._suspended(os.WSTOPSIG(stop.status), session)
            return
        pid = stop.tid
        if not stop.is_end:
            pid = process_of(stop.tid)
            # A new process's first stop may arrive before its parent's fork event.
            if pid not in self._tracer.tree.members:
                self._tracer.tree.add(pid)
        if pid == self.pid and stop.signal == signal.SIGINT and self._delay_interrupt(stop, session):
            return
        if stop.signal == signal.SIGWINCH:
            output.catch_up()  # The relay's terminal must have the new size before the script asks for it.
        self._tracer.handle(stop, pid)
        if stop.tid == self.pid and stop.event == ptrace.PTRACE_EVENT_STOP:
            was_suspended, self._is_suspended = self._is_suspended, not stop.is_interrupt
            if self._is_suspended and not was_suspended:
                self._suspended(os.WSTOPSIG(stop.status), session)
            elif was_suspended and not self._is_suspended:
                session.pause(False)

    def _delay_interrupt(self, stop: PtraceStop, session: ScriptSession) -> bool:
        """Delay Ctrl-C until the stacks are read, in case it ends the script. Returns whether it was delayed."""
        if stop.tid == self._delayed:
            self._delayed = None
            return False
        if time.monotonic() < self._snapshot_due or not registers.SUPPORTED:
            return False
        with suppress(OSError):
            registers.read_unnoticed(stop.tid)
        ptrace.request(ptrace.PTRACE_CONT, stop.tid)
        session.snapshot()
        ptrace.signal_thread(self.pid, stop.tid, signal.SIGINT)
        self._delayed, self._snapshot_due = stop.tid, time.monotonic() + _SNAPSHOT_GAP
        return True
