"""Combines what the monitor saw and what the child said into a Report."""

from __future__ import annotations

import re
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..common.fatal_lines import fatal_lines
from ..common.faulthandler_dump import FATAL, parse_dump
from ..common.logs import log, log_exception
from ..common.packages import packages_in
from ..common.signals import FAULT_SIGNALS, WINDOWS_STATUSES, signal_name, signal_named
from ..report import Memory, Notice, Outcome, Report, StopReason, Thread
from .environment import describe_environment
from .findings import Death, Findings, Observation, Raised
from .stacks.tidy import blame, sample_with_source, stuck_threads, tidy, with_waits

_STOPS: dict[StopReason, Outcome] = {
    "timeout": "hung",
    "hang": "hung",
    "memory-limit": "killed",
    "interrupt": "interrupted",
}
_ABOUT_WORKERS = re.compile(r"worker|process|EOFError|Pipe|Connection|signal|exit ?code", re.IGNORECASE)
_ALWAYS_SHOWN = ("setuid-ignored", "standby-dropped")
_RECENT = 2.0  # An exception within this many seconds of a worker's crash is taken to follow from it.


@dataclass(frozen=True)
class Evidence:
    child: int | None
    returncode: int | None
    completed: bool
    raised: Raised | None
    output: tuple[str, ...]
    findings: Findings
    dump: str  # This is what faulthandler printed.


def conclude_safely(evidence: Evidence) -> Report:
    try:
        return conclude(evidence)
    except Exception as error:
        # The evidence was read from memory that may be corrupt, and an error here must not lose the cell's work.
        log_exception(error)
        text = f"The stacks and the timeline could not be read ({error!r}). Run the cell again to get them."
        bare = Findings(stopped_by=evidence.findings.stopped_by, duration=evidence.findings.duration)
        report = conclude(replace(evidence, findings=bare, dump=""))
        return replace(report, notices=(Notice("unreadable", (), text),))


def conclude(evidence: Evidence) -> Report:
    findings, raised = evidence.findings, evidence.raised
    own_death = next((death for death in findings.deaths if death.pid == evidence.child), None)
    returncode = own_death.returncode if evidence.returncode is None and own_death else evidence.returncode
    stopped_by = None if evidence.completed and returncode == 0 else findings.stopped_by
    outcome = _STOPS[stopped_by] if stopped_by else _outcome(returncode, evidence.completed, raised)
    log("process %s: outcome %s, status %s, stopped by %s", evidence.child, outcome, returncode, stopped_by)
    report = Report(
        outcome=outcome,
        exception=raised.exception if raised else None,
        memory=_memory(findings.memory, raised),
        duration=findings.duration,
        stopped_by=stopped_by,
        output=evidence.output,
    )
    if stopped_by or (outcome == "interrupted" and findings.observation.threads):
        observation = findings.observation
        observation = replace(observation, threads=stuck_threads(observation.threads, evidence.child))
    elif outcome in ("crashed", "killed", "exited", "unknown"):
        death = own_death or _death_from_dump(evidence, returncode)
        report, observation = _with_death(report, death, evidence.child)
        # A launcher often ends a script that has raised and is shutting down, which says nothing of the cause.
        if outcome == "killed" and raised and not Report(threads=observation.threads).user_frame:
            observation = _where_raised(evidence)
    else:
        observation = _where_raised(evidence)
    notices = _notices(findings, outcome)
    if worker := _dead_worker(evidence, outcome):
        if _explains(worker, report):
            report, died = _with_death(report, worker, evidence.child)
            others = tuple(replace(thread, culprit=False) for thread in observation.threads)
            if died.threads:
                observation = replace(died, threads=died.threads + others, keepable=observation.keepable)
        elif _has_crashed(worker):
            notices.append(_worker_notice(worker, evidence.child))
    involved = packages_in(
        frame for thread in observation.threads if thread.culprit for frame in thread.frames
    )
    return replace(
        report,
        threads=observation.threads,
        libraries=observation.libraries,
        flaws=observation.flaws,
        keepable=observation.keepable,
        memory=replace(report.memory, holders=observation.holders),
        environment={**describe_environment(observation.variables, involved), **findings.versions},
        notices=tuple(notices),
    )


def report_from_dump(pid: int, returncode: int | None, dump: str, memory: Memory) -> Report:
    """Report on a process that was not watched. If its status is unknown, faulthandler's dump names the signal."""
    if returncode is None:
        names = filter(None, map(signal_named, re.findall(rf"{FATAL}([\w -]+)", dump)))
        returncode = next((-getattr(signal, name, signal.SIGSEGV) for name in names), None)
    return conclude(Evidence(pid, returncode, False, None, (), Findings(memory), dump))


def _fatal_signal(returncode: int | None) -> str | None:
    if sys.platform == "win32":
        return WINDOWS_STATUSES[returncode].signal if returncode in WINDOWS_STATUSES else None
    return signal_name(-returncode) if returncode and returncode < 0 else None


def _outcome(returncode: int | None, completed: bool, raised: Raised | None) -> Outcome:
    name = _fatal_signal(returncode)
    # After an uncaught KeyboardInterrupt, Python kills itself with SIGINT.
    if raised and raised.exception.type == "KeyboardInterrupt" and name in (None, "SIGINT"):
        return "interrupted"
    if name:
        return "crashed" if name in FAULT_SIGNALS else "killed"
    if completed:
        return "raised" if raised else "finished"
    return "unknown" if returncode is None else "exited"


def _where_raised(evidence: Evidence) -> Observation:
    observation = evidence.raised.observation if evidence.raised else Observation()
    return replace(observation, threads=tidy(observation.threads, evidence.child))


def _with_death(report: Report, death: Death, child: int | None) -> tuple[Report, Observation]:
    name = _fatal_signal(death.returncode)
    # The last fatal line counts, since a cell may print such text long before it dies.
    fatal = list(fatal_lines(report.output))[::-1] if name in (None, *FAULT_SIGNALS) else []
    uncaught = (line.exception for line in fatal if line.exception and name == "SIGABRT")
    report = replace(
        report,
        signal=name,
        exit_code=None if name or report.outcome == "unknown" else death.returncode,
        message=death.message or (fatal[0].text if fatal else None),
        fault=death.fault,
        native_exception=next(uncaught, None),
    )
    threads = with_waits(tidy(death.observation.threads, child))
    if any(thread.culprit for thread in threads):
        threads = tuple(replace(t, wait=None) if t.culprit else t for t in threads)
        threads = tuple(sorted(threads, key=lambda thread: not thread.culprit))
    else:  # No thread faulted, so the process was killed from outside.
        threads = blame(threads)
    return report, replace(death.observation, threads=threads)


def _death_from_dump(evidence: Evidence, returncode: int | None) -> Death:
    """Read the stacks from faulthandler's dump, or from stderr, where Py_FatalError prints them instead."""
    threads: Sequence[Thread] = ()
    if _fatal_signal(returncode) in FAULT_SIGNALS:
        for text in (evidence.dump.replace("Windows fatal exception: ", FATAL), "\n".join(evidence.output)):
            if FATAL in text and not threads:
                threads = parse_dump(text.rpartition(FATAL)[2], evidence.child, crashed=True)
        # The thread that crashed has no Python frames.
        if threads and not any(thread.culprit for thread in threads):
            threads = [Thread(pid=evidence.child, culprit=True), *threads]
    return Death(evidence.child or 0, returncode or 0, time.monotonic(), Observation(tuple(threads)))


def _dead_worker(evidence: Evidence, outcome: Outcome) -> Death | None:
    """Choose the worker that the exception names, else the first that crashed, else the first that died."""
    workers = [d for d in evidence.findings.deaths if d.pid != evidence.child and _was_cut_short(d)]
    if not workers or outcome in ("crashed", "exited"):
        return None
    text = evidence.raised.exception.message if evidence.raised else ""
    numbers = set(re.findall(r"\d+", text))
    return min(workers, key=lambda death: (str(death.pid) not in numbers, not _has_crashed(death)))


def _has_crashed(death: Death) -> bool:
    return _fatal_signal(death.returncode) in FAULT_SIGNALS


def _was_cut_short(death: Death) -> bool:
    """Whether it died in mid-run. A Python program that exits with an error status has no Python frames left."""
    frames = (frame for thread in death.observation.threads for frame in thread.frames)
    return death.returncode < 0 or any(frame.kind == "python" for frame in frames)


def _explains(worker: Death, report: Report) -> bool:
    """Whether the cell's end follows from this death. It may not, since pools routinely kill their workers."""
    crashed = _has_crashed(worker)
    if report.outcome == "raised" and report.exception:
        words = " ".join((report.exception.type, report.exception.message, *report.exception.causes))
        return bool(_ABOUT_WORKERS.search(words)) or (crashed and time.monotonic() - worker.time < _RECENT)
    return report.outcome in ("hung", "interrupted")


def _worker_notice(worker: Death, child: int | None) -> Notice:
    frame = Report(threads=tidy(worker.observation.threads, child)).user_frame
    place = f" at `{frame.source}`" if frame and frame.source else ""
    text = f"Worker {worker.pid} died of {_fatal_signal(worker.returncode)}{place}. Its work may be missing."
    return Notice("worker-died", text=text)


def _notices(findings: Findings, outcome: Outcome) -> list[Notice]:
    """A cell that finished needs no stacks, so it gets no notices about missing ones."""
    notices = [n for n in findings.notices if outcome != "finished" or n.code in _ALWAYS_SHOWN]
    if findings.untraced and outcome not in ("finished", "raised"):
        notices.append(Notice("no-trace", text=f"There are no native frames: {findings.untraced}"))
    if findings.leftovers and outcome in ("finished", "raised"):
        programs = ", ".join(f"`{command[:80]}`" for command in findings.leftovers[:3])
        text = f"{programs} was still running, and was ended too. Start it outside isolation to keep it."
        notices.append(Notice("processes-ended", text=text))
    return notices


def _memory(memory: Memory, raised: Raised | None) -> Memory:
    samples = [sample_with_source(sample) for sample in memory.samples]
    if raised is None:
        return replace(memory, samples=tuple(samples))
    if samples and raised.descriptors:  # The descriptors may have run out between two samples.
        most = max(raised.descriptors, samples[-1].descriptors or 0)
        samples[-1] = replace(samples[-1], descriptors=most)
    limit = raised.descriptor_limit or memory.descriptor_limit
    return replace(memory, samples=tuple(samples), tensors=raised.tensors, descriptor_limit=limit)
