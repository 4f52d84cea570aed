"""Follows the child's whole tree with ptrace, and records each death while its memory is still there."""

from __future__ import annotations

import os
import signal
import stat
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from ...common.faulthandler_dump import FATAL, parse_dump
from ...common.logs import log, suppress
from ...common.processes.procfs import number_after, read_text, thread_ids
from ...common.processes.tree import ProcessTree
from ...common.user_code import is_user_file
from ...fencing import devices
from ...report import Notice
from ..agent.channels import ANSWERED_SIGNAL, QUERY_SIGNAL, Channels, Query
from ..agent.query_handler import QueryAnswer
from ..findings import Death, Observation
from ..limits import Limits
from ..native.machine import THIS
from . import ptrace
from .blocking import system_call, untraced_writer
from .inject import has_handler
from .line_sampler import LineSampler
from .process_stacks import FaultSignal, ProcessStacks, read_stacks
from .query import observation_of, repair_interpreter, run_query, save_devices
from .threads import FAULTS, PtraceStop, Stops

_MOST_DEATHS = 4  # A pool that replaces its workers can lose them without end.
_QUERY_TIME = 0.7  # The workers of a tree share this many seconds for their answers.
_UNKNOWN_PYTHON = (
    "This Python's frames could not be read from its memory, so those shown are faulthandler's, "
    "which has none for workers. A standard build of Python 3.10 to 3.15 gives them all."
)


class Tracer(LineSampler):
    def __init__(self, tree: ProcessTree, channels: Channels, stops: Stops, options: int) -> None:
        """Raises OSError if the system does not allow it."""
        if not stops.is_queued(tree.root) and not ptrace.request(ptrace.PTRACE_INTERRUPT, tree.root):
            ptrace.seize(tree.root, options)  # A child kernel may be traced already.
        super().__init__(tree, channels, None)
        self.saves_devices = False  # Only a child kernel can be asked to copy its GPU's memory to the host.
        self.before_exit: Callable[[], None] = lambda: None
        self.keeps_root = False  # Whether the root is still traced once it runs a program other than Python.
        self._stops = stops
        self._faults: dict[int, deque[FaultSignal]] = defaultdict(lambda: deque(maxlen=4))
        self._recorded: set[int] = set()  # The processes whose death has been recorded.
        # These are the signals by which each worker may end unreported.
        self._harmless: dict[int, set[int]] = defaultdict(set)
        self._vforked: set[int] = set()  # The children of vfork that still share their parent's memory.
        self._options = options
        self.seize(tree.root)

    def seize(self, pid: int) -> None:
        """Trace those of a process's threads that are not traced yet, as far as the system allows."""
        for tid in thread_ids(pid):
            with suppress(OSError):
                ptrace.seize(tid, self._options)

    def handle(self, stop: PtraceStop, pid: int) -> None:
        if stop.is_end:
            self._faults.pop(stop.tid, None)
            self._recorded.discard(stop.tid)
            self._harmless.pop(stop.tid, None)
        elif stop.event in (ptrace.PTRACE_EVENT_FORK, ptrace.PTRACE_EVENT_VFORK):
            child = ptrace.event_message(stop.tid)
            self.tree.add(child)
            if stop.event == ptrace.PTRACE_EVENT_VFORK and _is_before_exec(child, pid):
                self._vforked.add(child)
        elif stop.event == ptrace.PTRACE_EVENT_EXEC:
            self._vforked.discard(pid)
            self._note_lost_rights(pid)
            if not _runs_python(pid) and not (self.keeps_root and pid == self.tree.root):
                ptrace.request(ptrace.PTRACE_DETACH, stop.tid)
                return
        elif stop.event == ptrace.PTRACE_EVENT_EXIT:
            self._on_exit(stop, pid)
        elif stop.signal in FAULTS and self._on_fault(stop, pid):
            return
        elif stop.signal in (signal.SIGTERM, signal.SIGINT, signal.SIGPIPE) and pid != self.tree.root:
            # A pool ends its workers in this way, and Stop reaches them all.
            is_expected = (
                stop.signal != signal.SIGTERM or ptrace.signal_info(stop.tid).sender in self.tree.members
            )
            if is_expected:
                self._harmless[pid].add(stop.signal)
        stop.resume()

    def look(self, question: Query | None = None) -> Observation:
        observations: list[Observation] = []
        time_left = _QUERY_TIME
        for pid in self.tree.pids:
            if question and question.is_final and self._options == ptrace.THREADS_ONLY and _runs_python(pid):
                self.seize(pid)
            held = self._stops.hold(thread_ids(pid))
            if not held:
                observations += (
                    [Observation((thread,)) for thread in untraced_writer(pid)] if observations else []
                )
                continue
            stacks, answer, began = read_stacks(pid, list(held), {}, None), None, time.monotonic()
            if question and question.is_final and time_left > 0:
                asked = replace(
                    question, wants_copy=question.wants_copy and len(observations) <= _MOST_DEATHS
                )
                answer = self._ask_finally(pid, stacks, held, asked)
                time_left -= time.monotonic() - began if observations else 0
            elif question and not observations and _waits_for_lock(stacks):
                answer = self._ask_while_waiting(pid, held, question)
            observations.append(observation_of(stacks, answer))
        if not observations:
            return Observation()
        holders = sorted(
            (one for observation in observations for one in observation.holders), key=lambda one: -one.size
        )
        return replace(
            observations[0],
            threads=tuple(thread for observation in observations for thread in observation.threads),
            flaws=next((observation.flaws for observation in observations if observation.flaws), ()),
            holders=tuple({one.name: one for one in reversed(holders)}.values())[::-1],
        )

    def _ask_finally(
        self, pid: int, stacks: ProcessStacks, held: dict[int, PtraceStop], question: Query
    ) -> QueryAnswer | None:
        """Query a process that is about to be killed. Only a running thread's values can explain a hang."""
        running = (
            t.tid for t in stacks.threads if not t.wait and any(is_user_file(f.file) for f in t.frames)
        )
        busy, is_root = next(running, None), pid == self.tree.root
        question = replace(
            question,
            ident=_ident(stacks, busy or pid),
            flaws=question.flaws and busy is not None,
            is_first=is_root and not self.deaths,
        )
        may_save = question.save_devices and question.wants_copy and is_root and self.saves_devices
        if may_save and devices.is_holder(pid):
            save_devices(pid, self._stops, self.channels)
            held = self._stops.hold(thread_ids(pid))
            stacks = read_stacks(pid, list(held), {}, None)
        if not (answering := self._answering_thread(pid, stacks, held, pid)):
            return None
        repair_interpreter(pid, stacks.has_gil_waiters)
        stop = self._stops.take(answering) or held[answering]
        return run_query(pid, stop, self._stops, self.channels, replace(question, save_devices=False))[0]

    def _ask_while_waiting(
        self, pid: int, held: dict[int, PtraceStop], question: Query
    ) -> QueryAnswer | None:
        """Query a process that will go on. Its main thread waits for a lock, so it can safely run Python."""
        if not (pid in held and held[pid].is_interrupt and self._catches(pid, held[pid], QUERY_SIGNAL)):
            return None
        for tid, stop in held.items():
            if tid != pid and stop.is_interrupt and self._stops.take(tid):
                stop.resume()
        answer, after = run_query(
            pid, self._stops.take(pid) or held[pid], self._stops, self.channels, question
        )
        if after and after.signal == ANSWERED_SIGNAL:
            ptrace.request(ptrace.PTRACE_CONT, pid)
            # Wait until the thread blocks again, because a SIGINT that came before then would not wake it.
            deadline = time.monotonic() + _QUERY_TIME
            while system_call(pid, pid)[0] != "futex" and time.monotonic() < deadline:
                os.sched_yield()
        elif after and not after.is_end:
            self.handle(after, pid)
        return answer

    def _on_fault(self, stop: PtraceStop, pid: int) -> bool:
        """Handle a fault signal, and return whether it was fatal. While a handler may recover, it is only noted."""
        if registers := ptrace.registers(stop.tid):
            faults, info = self._faults[stop.tid], ptrace.signal_info(stop.tid)
            if faults and faults[-1].info.number != info.number and info.code <= 0:
                faults.clear()  # A runtime that gives up on a fault aborts.
            faults.append(FaultSignal(info, registers))
        # If it is unknown whether there is a handler, the signal is delivered, and `_on_exit` records it if it is
        # fatal.
        if not self._should_record(pid) or self._catches(pid, stop, stop.signal) is not False:
            return False
        held = self._hold_others(stop, pid)
        stacks, answer, last = read_stacks(pid, list(held), self._faults, stop.tid), None, stop
        answering = self._answering_thread(pid, stacks, held, stop.tid)
        question = Query(
            is_final=True,
            ident=_ident(stacks, next((thread.tid for thread in stacks.threads if thread.culprit), None)),
            flaws=True,
            # A bus error is about the file behind an address, and says nothing against the value that is there.
            address=stacks.fault.address if stacks.fault and stacks.signal == signal.SIGSEGV else None,
            wants_copy=True,
            is_first=not self.deaths,
        )
        if answering:
            repair_interpreter(pid, stacks.has_gil_waiters)
        if answering == stop.tid:
            answer, after = run_query(pid, stop, self._stops, self.channels, question)
            last = after or PtraceStop(stop.tid, 0)
        elif answering:
            theirs = self._stops.take(answering) or held[answering]
            answer, _ = run_query(pid, theirs, self._stops, self.channels, question)
        self._record(pid, -stop.signal, stacks, observation_of(stacks, answer))
        if not last.signal:
            ptrace.signal_thread(pid, stop.tid, stop.signal)
        ptrace.request(ptrace.PTRACE_CONT, stop.tid, stop.signal if last.signal else 0)
        self._stops.await_exit(stop.tid)
        return True

    def _on_exit(self, stop: PtraceStop, pid: int) -> None:
        status, is_root = ptrace.event_message(stop.tid), pid == self.tree.root
        if not status and (not is_root or self.exit_expected or system_call(pid, stop.tid)[0] != "exit"):
            return  # Only one thread is ending, or the process is exiting as expected.
        returncode = os.waitstatus_to_exitcode(status)
        if not self._should_record(pid) or -returncode in self._harmless.get(pid, ()):
            return
        held = self._hold_others(stop, pid)
        callers = (tid for tid in held if returncode >= 0 and system_call(pid, tid)[0] == "exit")
        # A fault that was let through is fatal after all if another thread takes the handler away first.
        stacks = read_stacks(
            pid, list(held), self._faults if -returncode in FAULTS else {}, next(callers, None)
        )
        self._record(pid, returncode, stacks, observation_of(stacks, None))

    def _should_record(self, pid: int) -> bool:
        if self.killing or pid in self._recorded or pid in self._vforked:
            return False
        return pid == self.tree.root or (len(self.deaths) < _MOST_DEATHS and not self.exit_expected)

    def _hold_others(self, stop: PtraceStop, pid: int) -> dict[int, PtraceStop]:
        held = {**self._stops.hold(set(thread_ids(pid)) - {stop.tid}), stop.tid: stop}
        if pid == self.tree.root:
            self.before_exit()
        return held

    def _answering_thread(
        self, pid: int, stacks: ProcessStacks, held: dict[int, PtraceStop], otherwise: int
    ) -> int | None:
        """Choose the thread in which Python can run while the others are held."""
        tid = next((thread.tid for thread in stacks.threads if thread.holds_gil), otherwise)
        if tid not in held or held[tid].event == ptrace.PTRACE_EVENT_EXIT or not stacks.has_python:
            return None
        return tid if self._catches(pid, held[tid], QUERY_SIGNAL) else None

    def _catches(self, pid: int, stop: PtraceStop, number: int) -> bool | None:
        """Whether the process has a handler for a signal. `stop` is that of any of its threads."""
        known = self.tree.table.catches(pid, number)
        return has_handler(pid, stop, self._stops, number) if known is None else known

    def _record(self, pid: int, returncode: int, stacks: ProcessStacks, observation: Observation) -> None:
        self._recorded.add(pid)
        returncode = -stacks.signal if stacks.signal else returncode
        log("process %s is dying with status %s; %s threads were read", pid, returncode, len(stacks.threads))
        if not stacks.has_python and pid == self.tree.root:
            self.notices.append(Notice("unknown-python", text=_UNKNOWN_PYTHON))
            dumped = parse_dump(self.channels.read_dump().rpartition(FATAL)[2], pid, crashed=True)
            python = next((thread.frames for thread in dumped if thread.culprit), ())
            threads = (replace(t, frames=t.frames + python) if t.culprit else t for t in observation.threads)
            observation = replace(observation, threads=tuple(threads))
        self.deaths.append(
            Death(pid, returncode, time.monotonic(), observation, stacks.fault, stacks.message)
        )

    def _note_lost_rights(self, pid: int) -> None:
        with suppress(OSError):
            path = os.readlink(f"/proc/{pid}/exe")
            if os.stat(path).st_mode & (stat.S_ISUID | stat.S_ISGID) and os.geteuid():
                text = f"`{path}` ran without its special rights, because it was traced. Add --no-trace."
                self.notices.append(Notice("setuid-ignored", text=text))


def _ident(stacks: ProcessStacks, tid: int | None) -> int | None:
    return next((ident for ident, own in stacks.idents.items() if own == tid), None)


def _waits_for_lock(stacks: ProcessStacks) -> bool:
    """Whether the main thread waits for one of Python's locks, and could get the GIL."""
    main = stacks.threads[0]
    frames = (frame.function or "" for frame in main.frames[:8])
    waiting = ("PyThread_acquire_lock", "_PyParkingLot", "_PySemaphore")
    is_gil_stuck = any(thread.holds_gil and thread.wait for thread in stacks.threads)
    return bool(main.wait) and any(name.startswith(waiting) for name in frames) and not is_gil_stuck


def _runs_python(pid: int) -> bool:
    try:
        path = os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return False
    return os.path.basename(path).startswith("python") or path == os.path.realpath(sys.executable)


def observe(
    tree: ProcessTree, channels: Channels, limits: Limits, stops: Stops, options: int = ptrace.WHOLE_TREE
) -> LineSampler:
    """Return a Tracer or, where tracing is impossible, an observer that says why."""
    if not limits.trace:
        if options == ptrace.THREADS_ONLY:
            return LineSampler(tree, channels, "`TriageMagics.trace` is False. Set it to True to get them.")
        return LineSampler(tree, channels, "--no-trace was given. Leave it out to get them.")
    if THIS is None:
        return LineSampler(tree, channels, "they need an x86-64 or aarch64 processor.")
    try:
        return Tracer(tree, channels, stops, options)
    except OSError as error:
        log("process %s cannot be traced, so it gets no native frames: %r", tree.root, error)
        return LineSampler(tree, channels, _why_refused(tree.root))


def _why_refused(pid: int) -> str:
    if number_after("TracerPid", read_text(f"/proc/{pid}/status")):
        return "a debugger is attached already. Detach it to get them."
    if (scope := read_text("/proc/sys/kernel/yama/ptrace_scope").strip()) in ("2", "3"):
        return f"kernel.yama.ptrace_scope is {scope}. Ask the machine's administrator to set it to 1."
    return "the system forbids ptrace. In a container, start it with `--cap-add SYS_PTRACE`."


def _is_before_exec(pid: int, parent: int) -> bool:
    """Whether a vfork child has yet to call exec. Its exec event may arrive before its parent's vfork event."""
    with (
        suppress(OSError),
        open(f"/proc/{pid}/auxv", "rb") as own,
        open(f"/proc/{parent}/auxv", "rb") as other,
    ):
        return own.read() == other.read()
    return False
