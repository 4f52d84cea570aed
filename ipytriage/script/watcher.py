"""Watches a script from its first line to its end, and concludes the report."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from ..common.channel import Channel
from ..common.logs import suppress
from ..common.processes import process_table
from ..common.processes.base import ProcessEntry
from ..common.processes.tree import ProcessTree
from ..monitor.agent.channels import DUMP_SIGNAL, Channels
from ..monitor.agent.script import GO, ScriptEnded, ScriptJob
from ..monitor.conclusion import Evidence, conclude_safely
from ..monitor.findings import Event, Findings
from ..monitor.limits import Limits
from ..monitor.memory.ceiling import Ceiling
from ..monitor.memory.gpu import GpuMeter, has_driver
from ..monitor.observer import Observer
from ..monitor.ranks import rank_from_environment
from ..monitor.session import Session
from ..monitor.watch import NO_MONITOR, for_user
from ..report import Notice, Report, StopReason, Thread
from .forwarding import Forwarder
from .output import ScriptOutput

_POLL = 0.05
_SUSPENSION = 2.0  # A watcher that has not run for this many seconds was suspended along with the script.
_FLUSH_FAILED = 120  # Python exits with this status if it cannot write the last of its output.
_JOB_SIZES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS")
_STOP_STATUS = {"timeout": 124, "hang": 124, "memory-limit": 137}  # timeout(1) gives 124 too.
_SHARED_LOG = (
    "All ranks may have written to this file, so the last output may not be this rank's. "
    "Give each rank its own stderr, or a pipe, to keep them apart."
)


def exit_status(stopped_by: StopReason | None, returncode: int) -> int:
    return _STOP_STATUS.get(stopped_by or "", returncode)


class ScriptTree(ProcessTree):
    """The script and what it starts. Its process group may hold others, such as the rest of a pipeline."""

    def __init__(self, root: int) -> None:
        super().__init__(root, process_table())
        self.origin = None
        # After a shell's `exec`, the script may have children that it did not start.
        self._outsiders = self.table.pids() - {root}

    def has_survivors(self) -> bool:
        """What the script leaves running goes on, as it does after `python`."""
        return False

    def _belongs(self, entry: ProcessEntry) -> bool:
        return entry.parent in self.members


class ScriptSession(Session):
    stopping_for: StopReason | None = None

    def stop(self, reason: StopReason) -> None:
        self.stopping_for = reason
        super().stop(reason)

    def _stalled_threads(self) -> tuple[Thread, ...]:
        """Without ptrace, give only the user's line. The signal that asks for stacks would interrupt a wait."""
        if not self.observer.untraced:
            return super()._stalled_threads()
        line, pid = self.observer.user_line(), self._tree.root
        return (Thread(pid=pid, tid=pid, frames=(line,) if line else ()),)


class ScriptProcess:
    """The script as its parent sees it. Linux has a subclass that sees more, and need not be the parent."""

    def __init__(self, script: int | subprocess.Popen[bytes], forwarder: Forwarder | None) -> None:
        self._child = None if isinstance(script, int) else script
        self.pid = script if isinstance(script, int) else script.pid
        self.forwarder = forwarder
        self.descriptors = [forwarder.line.fileno()] if forwarder else []
        self.returncode: int | None = None

    def observe(self, channels: Channels, limits: Limits) -> Observer:
        return Observer(ScriptTree(self.pid), channels, NO_MONITOR)

    def attach(self, session: ScriptSession) -> None:
        """Connect to the session, just before the script runs."""

    def follow(self, session: ScriptSession, output: ScriptOutput, seconds: float) -> None:
        """Handle the script's events for at most about this long."""
        assert self._child
        if sys.platform == "win32":
            with suppress(subprocess.TimeoutExpired):
                self.returncode = self._child.wait(seconds)
            return
        pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
        if not pid:
            time.sleep(seconds)
        elif os.WIFSTOPPED(status):
            self._suspended(os.WSTOPSIG(status), session)
        else:
            self.returncode = os.waitstatus_to_exitcode(status)

    def _suspended(self, number: int, session: Session) -> None:
        """The time that a job spends suspended counts towards no limit."""
        session.pause(True)
        if self.forwarder:
            self.forwarder.stop_like(number)
            session.pause(False)


class Watcher:
    def __init__(
        self, script: ScriptProcess, link: Channel, channels: Channels, output: ScriptOutput, limits: Limits
    ) -> None:
        self._script, self._link, self._channels = script, link, channels
        self._output, self._limits = output, limits
        self._ending: ScriptEnded | None = None
        self._transferred = 0
        self._ticked = time.monotonic()

    def run(self, job: ScriptJob, on_event: Callable[[Event], None]) -> tuple[Report, int]:
        """Returns the report, and the script's status as subprocess gives it."""
        script, session = self._script, self._start(job)
        while script.returncode is None:
            script.follow(session, self._output, min(max(session.due - time.monotonic(), 0), _POLL))
            with suppress(TimeoutError, EOFError):
                self._ending = self._link.receive(timeout=0)
            if script.returncode is None:
                self._tick(session, on_event)
        if script.forwarder:
            script.forwarder.close()
        returncode = -9 if session.stopping_for and script.returncode else script.returncode
        report = self._conclude(returncode, session.finish(returncode))
        return _of_script(report, job.argv, self._output.is_file), script.returncode

    def _start(self, job: ScriptJob) -> ScriptSession:
        with suppress(EOFError):  # The script died while starting, and the report will say so.
            self._link.send(job)
            self._link.receive()
        observer = self._script.observe(self._channels, self._limits)
        gpu = GpuMeter(os.getpid(), sys.platform != "linux" or has_driver(), self._limits.visible_gpus)
        session = ScriptSession(self._limits, observer, Ceiling.find(), gpu)
        self._script.attach(session)
        self._output.notice_writes(self._script.pid)
        session.start()
        self._link.send(GO)
        return session

    def _tick(self, session: Session, on_event: Callable[[Event], None]) -> None:
        if self._script.forwarder:
            self._script.forwarder.tick()
        last, self._ticked = self._ticked, time.monotonic()
        if self._ticked - last > _SUSPENSION:
            session.touch()
        if self._ticked < session.due:
            return
        if self._output.may_have_grown():
            # Others may write to the same place, so it counts only if the script has moved some data too.
            tree = session.observer.tree
            before, self._transferred = self._transferred, sum(map(tree.table.transferred, tree.pids))
            if self._transferred != before or not self._transferred:
                session.touch()
        for event in session.tick():
            on_event(for_user(event, self._script.pid))

    def _conclude(self, returncode: int, findings: Findings) -> Report:
        pid, raised = self._script.pid, self._ending.raised if self._ending else None
        # A library's exit() while Python shuts down still ends the script with its own status.
        is_own_status = raised is not None or returncode in (0, _FLUSH_FAILED) or returncode < 0
        completed = self._ending is not None and is_own_status
        # faulthandler's handler is gone once Python has shut down cleanly, or has called exec.
        if self._ending is None and returncode >= 0 and DUMP_SIGNAL:
            completed = process_table().catches(pid, DUMP_SIGNAL) is False
        lines = tuple(self._output.last_lines(died=not completed))
        evidence = Evidence(pid, returncode, completed, raised, lines, findings, self._channels.read_dump())
        report = conclude_safely(evidence)
        if report.outcome == "raised" and raised and raised.exception.type == "SystemExit":
            report = replace(report, outcome="exited")
        return replace(report, exit_code=returncode) if returncode >= 0 else report


def _of_script(report: Report, argv: tuple[str, ...], has_log: bool) -> Report:
    rank = rank_from_environment(os.environ)
    threads = tuple(t if t.rank is not None else replace(t, rank=rank) for t in report.threads)
    is_shared = has_log and any(os.environ.get(name, "1") != "1" for name in _JOB_SIZES)
    if is_shared and report.output and report.outcome != "finished":
        report = replace(report, notices=(*report.notices, Notice("shared-log", text=_SHARED_LOG)))
    return replace(report, origin="script", command=argv, rank=rank, threads=threads)
