"""The sentences that every form of the report shares."""

import difflib
import re
import shlex
from collections.abc import Sequence

from ..common.signals import SIGNALS
from ..common.units import duration_text, size_text
from ..report import Attempt, ExceptionInfo, Frame, Notice, Report, Workaround
from .phrases import clip, count, one_line, printable
from .places import in_this_cell, line_label

_STOPS = {
    "timeout": "Timed out",
    "hang": "Hung",
    "memory-limit": "Stopped at the memory limit",
    "interrupt": "Interrupted",
}
_OUTCOMES = {
    "finished": "Finished",
    "raised": "An exception was raised",
    "crashed": "Crashed",
    "killed": "Killed",
    "exited": "Exited",
    "hung": "Hung",
    "interrupted": "Interrupted",
    "unknown": "Ended for an unknown reason",
}
_STATES = {
    "rolled-back": "your variables are as they were",
    "checkpoint": "your variables are as they were at the last checkpoint",
    "committed": "its changes to your variables were kept",
}
_PHASES = {
    "receiving": "while receiving your variables",
    "sending": "while sending your variables back",
    "exiting": "while exiting",
}
EFFECTS = {"fixes": "fixes the bug", "avoids": "avoids the bug", "reveals": "reveals the cause"}


def headline(report: Report) -> str:
    """What happened, where, and what became of the variables."""
    return "; ".join(part for part in (event(report), consequence(report)) if part)


def event(report: Report) -> str:
    return printable(" ".join(part for part in (_what(report), _where(report)) if part) + _activity(report))


def _activity(report: Report) -> str:
    if not report.activity:
        return ""
    return f"{',' if _where(report) else ''} {one_line(report.activity, 80)}"


def consequence(report: Report) -> str:
    if report.origin == "black-box":
        return "the kernel died, and its variables are lost"
    if report.restored:
        return f"{_STATES['rolled-back']} {one_line(report.restored, 80)}"
    return _STATES[report.state] if report.state else ""


def _what(report: Report) -> str:
    if report.stopped_by:
        return _STOPS[report.stopped_by]
    if report.signal:
        known = SIGNALS.get(report.signal)
        what = known.title if known and known.title else f"Ended by {one_line(report.signal, 40)}"
        if report.signal == "SIGKILL" and report.memory.oom_killed:
            what = "Killed for lack of memory"
        return f"A worker died: {what[0].lower()}{what[1:]}" if report.outcome == "raised" else what
    if report.outcome == "raised" and report.exception:
        return one_line(report.exception.type, 80)
    if report.outcome == "exited" and report.exit_code is not None:
        return f"Exited with status {report.exit_code}"
    if report.outcome == "finished" and report.duration is not None:
        return f"Finished in {duration_text(report.duration)}"
    if report.outcome == "unknown" and report.origin == "trace":
        found = report.threads or report.message or report.diagnoses
        return "The text does not say how the program ended" if found else "No crash was recognised"
    return _OUTCOMES[report.outcome]


def _where(report: Report) -> str:
    if report.phase in _PHASES and report.outcome != "finished":
        return _PHASES[report.phase]
    frame = report.blamed_frame
    if frame and frame != report.user_frame:
        return f"with memory filled by {line_label(report, frame.file, frame.line)}"
    if frame is None or report.outcome == "finished" or not (place := _user_place(report, frame)):
        return ""
    if report.outcome == "unknown" and report.origin == "trace":
        return f"(it was in {place})"
    caller = cell_frame(report)
    if caller and not in_this_cell(report, frame.file):
        return f"in {place}, reached from {line_label(report, caller.file, caller.line)}"
    return f"in {place}"


def _user_place(report: Report, frame: Frame) -> str:
    place = line_label(report, frame.file, frame.line)
    if frame.function and not frame.function.startswith("<") and not in_this_cell(report, frame.file):
        return f"{one_line(frame.function, 60)}(), {place}".removesuffix(", ")
    return place


def cell_frame(report: Report) -> Frame | None:
    """The innermost frame that is in the report's own cell."""
    threads = sorted(report.threads, key=lambda thread: not thread.culprit)
    frames = (frame for thread in threads for frame in thread.frames)
    return next((frame for frame in frames if in_this_cell(report, frame.file)), None)


def facts(report: Report) -> list[str]:
    """Short things that were seen, for the line under the headline."""
    fault, ended = report.fault, report.outcome != "finished"
    found = [
        report.signal,
        report.exit_code is not None and ended and f"exit status {report.exit_code}",
        fault
        and fault.address is not None
        and f"address {fault.address:#x}" + (f" ({fault.kind})" if fault.kind else ""),
        fault and fault.mapping and f"in {fault.mapping}",
        report.stopped_by == "memory-limit"
        and report.memory.limit
        and f"limit {size_text(report.memory.limit)}",
        report.rank is not None and f"rank {report.rank}",
        report.duration is not None and ended and f"after {duration_text(report.duration)}",
    ]
    return [one_line(fact, 120) for fact in found if fact]


def cause_heading(report: Report) -> str | None:
    """The heading over the cause's line, or None if there is no line to show besides the headline's."""
    cause = report.cause
    if cause is None or cause.kind == "memory" or not (cause.source or cause.locals):
        return None
    place = line_label(report, cause.file, cause.line)
    what = f"The cause: item {cause.item.index}" if cause.item else "The cause"
    return f"{what}{', at' if cause.item else ':'} {place}" if place else what


def keep_command(report: Report) -> str:
    return " ".join(["%triage keep", *report.keepable])


def holder_rows(report: Report) -> list[tuple[str, str]]:
    """Each variable's size, and what it is. A report from before holders were counted has only GPU tensors."""
    if not report.memory.holders:
        return [
            (size_text(one.size), one_line(f"{one.name}: {one.summary}", 200))
            for one in report.memory.tensors[:15]
        ]
    summaries = {tensor.name: tensor.summary for tensor in report.memory.tensors}
    rows = []
    for holder in report.memory.holders[:15]:
        made = holder.filled_by
        parts = [
            summaries.get(holder.name, holder.summary),
            holder.graph and f"{size_text(holder.graph)} in autograd graphs",
            made and f"from {line_label(report, made.file, made.line)}",
        ]
        rows.append(
            (
                size_text(holder.size),
                one_line(f"{holder.name}: {'; '.join(part for part in parts if part)}", 240),
            )
        )
    return rows


def fatal_lines(report: Report) -> list[str]:
    """The program's exception with its causes, and its fatal message."""
    lines = [_exception_line(error) for error in (report.exception, report.native_exception) if error]
    if report.exception:
        lines += [f"caused by {cause}" for cause in report.exception.causes[:5]]
    if report.message and not any(report.message in line for line in lines):
        lines.append(report.message)
    return [clip("\n".join(line.strip().split("\n")[:8]), 1200) for line in lines]


def _exception_line(error: ExceptionInfo) -> str:
    return f"{error.type}: {error.message}" if error.message else error.type


def trial(report: Report, workaround: Workaround) -> str:
    """The counts from verify: 'Unchanged, it failed 5 of 5 runs; with this, 0 of 5.'"""
    verified = workaround.verified
    if verified is None or not verified.runs:
        return one_line(verified.detail or "") if verified else ""
    if workaround.effect == "reveals" and verified.detail:
        return one_line(verified.detail, 400)
    failed = f"{verified.runs - verified.passed} of {verified.runs}"
    text = f"With this, the cell failed {failed} runs."
    if baseline := verified.baseline or report.baseline:
        text = f"Unchanged, the cell failed {baseline.failed} of {baseline.runs} runs; with this, {failed}."
    return f"{text} {one_line(verified.detail or '')}".strip()


def _notice(report: Report, *codes: str) -> str | None:
    return next((notice.text for notice in report.notices if notice.code in codes), None)


def verify_status(report: Report, only: str | None = None) -> str:
    """How the last Verify ended. `only` is the id of the one workaround that it tried."""
    if problem := _notice(report, "verify-unfinished", "verify-could-not-tell"):
        return problem
    results = (found.verified for found in report.workarounds if only in (None, found.id))
    tried = [verified for verified in results if verified and verified.runs]
    proven = sum(verified.verdict == "proven" for verified in tried)
    return f"Done: {proven} proven of {len(tried)} tried. The counts are on each workaround."


def minimize_status(report: Report) -> str:
    """How the last Minimize ended."""
    return _notice(report, "minimize-unfinished", "minimize-needs-writes") or "Done."


def locate_status(report: Report) -> str:
    """How the last Locate ended."""
    return "Found: the cause is shown above." if report.cause else "It could not tell. A note above says why."


def effect(workaround: Workaround) -> str:
    """What the workaround is meant to do. It is empty once Verify has shown that it does not."""
    verified = workaround.verified
    return "" if verified and verified.verdict == "failed" else EFFECTS[workaround.effect]


def verdict(workaround: Workaround) -> str:
    failed = "revealed nothing" if workaround.effect == "reveals" else "did not help"
    verdicts = {"proven": "proven", "failed": failed, "unclear": "could not tell"}
    verified = workaround.verified
    return verdicts[verified.verdict] if verified and verified.runs else "not tried"


def traits(workaround: Workaround) -> str:
    unsafe = ["unsafe"] if workaround.unsafe else []
    return ", ".join(filter(None, [effect(workaround), *unsafe, verdict(workaround)]))


def notice_lines(notices: Sequence[Notice], most: int = 30) -> list[str]:
    """Each notice's text, led by the variables that the text does not name itself."""
    lines = []
    for notice in notices[:most]:
        unnamed = ", ".join(name for name in notice.names if name not in notice.text)
        lines.append(clip(": ".join(part for part in (unnamed, notice.text or notice.code) if part), 1500))
    if rest := [name for notice in notices[most:] for name in notice.names or [notice.code]]:
        lines.append(clip(f"{count(len(notices) - most, 'more notice')}, about {', '.join(rest)}", 1500))
    return lines


def attempt_line(number: int, attempt: Attempt) -> str:
    parts = [
        attempt.signal or attempt.outcome,
        attempt.source and f"at {attempt.source}",
        attempt.checkpoints and f"after {count(attempt.checkpoints, 'checkpoint')}",
    ]
    return one_line(f"Attempt {number}: " + " ".join(part for part in parts if part))


def whole_cell(report: Report) -> str:
    """The cell with the lines above its body, so that each line has the number that the report cites."""
    above = shlex.join(["%%isolate", *report.options]) + "\n" * report.cell_offset
    return (above if report.cell_offset else "") + (report.cell or "")


def changes(report: Report, workaround: Workaround) -> list[tuple[str, str]]:
    """The workaround as a diff of (sign, line), where the sign is one of '+- …'. Empty with no cell."""
    if report.cell is None or workaround.cell is None:
        return []
    before, after = report.cell.rstrip().split("\n"), workaround.cell.rstrip().split("\n")
    if re.match(r"%%isolate\b", after[0]):
        before.insert(0, shlex.join(["%%isolate", *report.options]))
    lines = list(difflib.unified_diff(before, after, n=1, lineterm=""))[3:]
    return [("…", "") if line.startswith("@@") else (line[0], line[1:]) for line in lines]


def environment(report: Report) -> list[tuple[str, str]]:
    """Names and values: how it ran, versions, devices and environment variables."""
    rows: list[tuple[str, object]] = []
    if report.command:
        rows.append(("command", shlex.join(report.command)))
    if report.backend:
        reason = f" ({report.backend_reason})" if report.backend_reason else ""
        rows.append(("back end", report.backend + reason))
    if report.formats:
        rows.append(("read as", report.formats))
    for name, value in report.environment.items():
        rows += value.items() if isinstance(value, dict) else [(name, value)]
    for device in report.memory.devices:
        rows.append(
            (f"GPU {device.id}", [device.name or "unknown", device.total and size_text(device.total)])
        )
    return [(one_line(str(name), 60), one_line(_value(value), 400)) for name, value in rows[:80]]


def _value(value: object) -> str:
    if isinstance(value, (list, tuple)):
        return ", ".join(str(item) for item in value if item is not None)
    return "unknown" if value is None else str(value)
