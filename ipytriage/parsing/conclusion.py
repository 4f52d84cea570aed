"""Weighs the findings and writes the report. The first cause always counts, not the failures that follow from it."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence

from ..common.packages import packages_in
from ..report import ExceptionInfo, Fault, Library, Notice, Outcome, Report
from .environment import read_environment
from .findings import Ending, ParsedException, ParsedFindings, Part, Weight
from .output import relevant_lines, shortened
from .text import Line
from .threads import build_threads, seems_stuck

_NOTHING_RECOGNISED = Notice(
    "nothing-recognised",
    text="No trace, fatal message or exit code was recognised in this text. These can be read: faulthandler "
    "dumps; gdb and lldb backtraces; macOS crash reports; glibc backtraces; torch's C++ frames; py-spy and "
    "pystack dumps; Python and IPython tracebacks; torchrun, NCCL and Slurm logs; dmesg; Jupyter, Colab and "
    "VS Code kernel logs; Windows fatal exceptions; exit codes. Paste the last lines that the program "
    "printed, or run it under %%isolate or `ipytriage run`.",
)
_EXCERPTED = Notice(
    "log-excerpted",
    text="The log is long, so only its start, its end and the parts around errors were read closely. "
    "To look at one failure among many, pass that part alone.",
)
_NOT_UTF_8 = Notice(
    "not-utf-8",
    text="Some bytes of this text are not valid UTF-8, and were left out. "
    "If the report lacks something, save the text as UTF-8 and read it again.",
)
# U+FFFD stands for an invalid byte, unless it is the escape character of a colour code.
_INVALID_BYTE = re.compile(r"\ufffd(?!\[\d)")
_WORKER_DIED = re.compile(r"worker|ProcessExited|CalledProcessError|BrokenProcessPool", re.I)
_MAX_LIBRARIES = 1000
_NULL_PAGE = 4096
_CLEAN_UP_WITHIN = 60  # A "Killed" within this many lines after an exception is taken for a clean-up.
_ABORT = re.compile(r"(?:__GI_|__)?abort")


def conclude(found: ParsedFindings, lines: Sequence[Line], text: str, *, excerpted: bool) -> Report:
    """`lines` were made from `text`, which is only a part of the paste if that was `excerpted`."""
    raised = _first_cause(found.exceptions)
    endings = _credible(found, raised)
    death = _death(endings, raised)
    outcome = _outcome(found, endings, death, raised)
    signal = death.signal if death else None
    threads = build_threads(found, outcome, raised, death)
    culprit_rank = next((thread.rank for thread in threads if thread.culprit), None)
    output = relevant_lines(lines, found)
    paths = [*found.libraries, *(frame.library for thread in threads for frame in thread.frames)]
    libraries = [path for path in dict.fromkeys(paths) if path][:_MAX_LIBRARIES]
    native_exceptions = found.native_exceptions
    notices = [_NOTHING_RECOGNISED] * (not found.formats) + [_EXCERPTED] * excerpted
    notices += [_NOT_UTF_8] * bool(_INVALID_BYTE.search(text))
    return Report(
        origin="trace",
        outcome=outcome,
        signal=signal,
        exit_code=_first([e.exit_code for e in endings if e.signal == signal or not signal]),
        message=next((shortened(e.message) for e in endings if e.message), None),
        exception=_exception_info(raised) if raised else None,
        native_exception=native_exceptions[min(native_exceptions)] if native_exceptions else None,
        threads=threads,
        rank=_first([culprit_rank, *(ending.rank for ending in endings)]),
        fault=_fault(found),
        output=output,
        libraries=tuple(map(Library, libraries)),
        environment=read_environment(lines, packages_in(threads[0].frames) if threads else ()),
        formats=tuple(sorted(found.formats, key=found.formats.__getitem__)),
        notices=tuple(notices),
    )


def _first(values: Sequence[int | None]) -> int | None:
    return next((value for value in values if value is not None), None)


def _credible(found: ParsedFindings, raised: ParsedException | None) -> list[Ending]:
    """The endings, by weight and then by place. A person's words count only if no program says otherwise."""
    printed = _without_clean_up([ending for ending in found.endings if ending.weight > Weight.HEARSAY], found)
    printed += [] if any(ending.signal for ending in printed) else _aborts(found)
    has_traceback = raised and raised.type != "KeyboardInterrupt" and not seems_stuck(found.stacks)
    if has_traceback or found.paused or any(ending.signal for ending in printed):
        endings = printed
    else:
        endings = found.endings
    if not any(ending.weight == Weight.HEARSAY for ending in endings):
        found.formats.pop("prose", None)
    return sorted(endings, key=lambda ending: (-ending.weight, ending.line.number))


def _without_clean_up(endings: Sequence[Ending], found: ParsedFindings) -> list[Ending]:
    """Drop the shell's "Killed" that follows when a server kills its process tree because one part raised."""
    failures = sorted(raised.line.number for raised in found.exceptions if _is_own_failure(raised))

    def cleans_up(ending: Ending) -> bool:
        if ending.signal != "SIGKILL" or not (ending.message or "").lower().startswith("killed"):
            return False
        before = bisect.bisect_left(failures, ending.line.number)
        near = before > 0 and ending.line.number - failures[before - 1] <= _CLEAN_UP_WITHIN
        return near and ending.weight == Weight.STATUS

    return [ending for ending in endings if not cleans_up(ending)]


def _aborts(found: ParsedFindings) -> list[Ending]:
    """An ending for each stack inside abort(), which shows the signal even if no pasted line names it."""
    return [
        Ending(stack.line, Weight.STATUS, "crashed", signal="SIGABRT")
        for stack in found.stacks
        if stack.part in (Part.SHOWN, Part.FAULTED)
        and any(f.kind == "native" and _ABORT.fullmatch(f.function or "") for f in stack.frames[:6])
    ]


def _death(endings: Sequence[Ending], raised: ParsedException | None) -> Ending | None:
    """The account of the fatal signal. One that was reported beats one that a message implies."""
    signalled = [ending for ending in endings if ending.signal]
    # Launchers send these to the survivors, once something else has gone wrong.
    own = [ending for ending in signalled if ending.signal not in ("SIGTERM", "SIGINT", "SIGHUP")]
    if own:
        return next((ending for ending in own if ending.weight == Weight.STATUS), own[0])
    if raised and not (_LAUNCHER_ERROR.search(raised.type) or _is_about_worker(raised)):
        return None
    return signalled[0] if signalled else None


def _is_about_worker(raised: ParsedException) -> bool:
    return bool(_WORKER_DIED.search(f"{raised.type} {raised.message}"))


def _outcome(
    found: ParsedFindings, endings: Sequence[Ending], death: Ending | None, raised: ParsedException | None
) -> Outcome:
    if death:
        return "raised" if raised and _is_about_worker(raised) else death.outcome
    if endings and endings[0].weight >= Weight.STATUS and not endings[0].signal:
        in_exception = raised and (raised.line == endings[0].line or endings[0].outcome == "unknown")
        return "raised" if in_exception else endings[0].outcome
    stated = [ending.outcome for ending in endings if not ending.signal]
    if (
        not found.paused
        and "crashed" not in stated
        and seems_stuck(found.stacks)
        and (not raised or "hung" in stated)
    ):
        return "hung"
    if raised and raised.type == "KeyboardInterrupt":
        return "hung" if "hung" in stated else "interrupted"
    if "crashed" in stated:
        return "crashed"
    if raised:
        return "raised"
    return stated[0] if stated else "unknown"


def _fault(found: ParsedFindings) -> Fault | None:
    address = found.fault_address
    if found.stack_overflow:
        return Fault(address, "guard-page")
    return None if address is None else Fault(address, "null" if address < _NULL_PAGE else None)


_LAUNCHER_ERROR = re.compile(r"ChildFailedError|SignalException|DeadKernelError")

# A process raises these because another one failed first.
_ECHO = re.compile(
    r"Connection (?:reset|closed|refused)|Broken ?[Pp]ipe|EOFError|KeyboardInterrupt|SystemExit|Empty:"
    r"|remote process exited|communicator was aborted|CalledProcessError|ProcessRaisedException"
    r"|killed by signal: Terminated"
)
_LOST = re.compile(r"\bdied\b|Died|Dead|\b[Kk]illed|SIGKILL|unexpectedly|abruptly")
_GRAVE = re.compile(r"cuda|cudnn|cublas|nccl|memory|DataLoader worker|symbol|\.so\b|DLL|open files", re.I)
_MAX_CAUSES = 10


def _first_cause(exceptions: Sequence[ParsedException]) -> ParsedException | None:
    """The exception to report: the earliest of the most informative ones that did not cause another."""
    causes = {raised.cause for raised in exceptions}
    return min((raised for raised in exceptions if raised not in causes), key=_order, default=None)


def _order(raised: ParsedException) -> tuple[int, ...]:
    text = f"{raised.type}: {raised.message}"
    return (
        bool(_LAUNCHER_ERROR.search(raised.type)),
        raised.ignored,
        bool(_ECHO.search(text)),
        not _GRAVE.search(text),
        raised.stack is None,
        raised.line.number,
    )


def _is_own_failure(raised: ParsedException) -> bool:
    """Whether it ended its process for a reason of its own, and not because another had gone."""
    text = f"{raised.type}: {raised.message}"
    return not (
        raised.ignored or _LAUNCHER_ERROR.search(raised.type) or _ECHO.search(text) or _LOST.search(text)
    )


def _exception_info(raised: ParsedException) -> ExceptionInfo:
    causes: list[str] = []
    cause = raised.cause
    while cause and len(causes) < _MAX_CAUSES:
        causes.append(f"{cause.type}: {cause.message}".removesuffix(": "))
        cause = cause.cause
    return ExceptionInfo(raised.type, raised.message, tuple(causes))
