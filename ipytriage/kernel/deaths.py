"""Gathers the evidence of how a cell ended. For a death outside an isolated cell, it also says what was lost."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from .. import blackbox
from ..common import protocol
from ..common.protocol import Request
from ..compat import cpython
from ..fresh.child.shell import timed_sources
from ..fresh.scope import cache_sources
from ..monitor.conclusion import Evidence, conclude_safely
from ..monitor.findings import Findings, Raised
from ..monitor.watch import MONITOR_DIED
from ..report import Notice, Report
from .child import ChildKernel
from .program import as_python

_ACTIVITIES = {
    "execute_request": "in code that the front end ran",
    "complete_request": "in a completion",
    "inspect_request": "in a look-up of help",
}
_CALLBACK = "in a widget callback"
_TASK_ENDED = (
    "The background task {} was cancelled, since it would crash again. Start it anew once that is fixed."
)
_CELLS_UNDONE = (
    "A standby is dear with this much memory, or had to wait for a subshell, so the last one was older than {}. "
    "Run {} again. Output, files and the network stay as they are."
)


@dataclass(frozen=True)
class Moment:
    """When a standby was taken."""

    number: int  # The number of the last request whose effects it has.
    words: str  # The words that follow "your variables are as they were" in a report.
    is_before_cell: bool = False  # Nothing of the user's has run between it and the start of the next cell.


@dataclass(frozen=True)
class UnisolatedDeath:
    report: Report
    requests: tuple[Request, ...]  # The requests since the standby was taken, whose effects are lost.
    finished: frozenset[str]  # The ids of the requests that have ended.

    @property
    def unfinished(self) -> list[Request]:
        return [request for request in self.requests if request.id not in self.finished]

    @property
    def cell(self) -> Request | None:
        return next((request for request in self.unfinished if request.code is not None), None)

    @property
    def cells(self) -> list[Request]:
        return [request for request in self.requests if request.code is not None]


def place(death: UnisolatedDeath, moment: Moment, in_other_thread: bool, in_task: bool) -> UnisolatedDeath:
    """Say in the report what was running, and to when the variables went back, unless that is the cell's start."""
    cell, report = death.cell, death.report
    if cell:
        activity = None
    elif death.unfinished and not in_other_thread:
        activity = _ACTIVITIES.get(death.unfinished[-1].kind, _CALLBACK)
    else:
        background = (
            "in a background thread " if in_other_thread else "in a background task " if in_task else ""
        )
        activity = f"{background}between cells"
    undone = [request for request in death.cells if request is not cell]
    if undone:
        text = _CELLS_UNDONE.format(_cells(undone), "them" if len(undone) > 1 else "it")
        report = replace(report, notices=(Notice("cells-undone", (), text), *report.notices))
    is_plain = moment.is_before_cell and death.requests == (cell,)
    return replace(
        death, report=replace(report, activity=activity, restored=None if is_plain else moment.words)
    )


def _cells(cells: list[Request]) -> str:
    counts = [cell.count for cell in cells if cell.count is not None]
    if len(counts) != len(cells):
        return f"the last {len(cells)} cells" if len(cells) > 1 else "the last cell"
    return f"cells [{counts[0]}] to [{counts[-1]}]" if len(counts) > 1 else f"cell [{counts[0]}]"


def cancel_crashed_tasks(report: Report) -> Iterator[Notice]:
    """Cancel each task or timer that crashed. It came back with the variables, and would crash again."""
    frames = report.culprit.frames if report.culprit else ()
    places = {(frame.file, frame.function) for frame in frames if frame.user}
    for code, work in cpython.scheduled_work() if places else ():
        if (code.co_filename, code.co_name) in places:
            work.cancel()
            yield Notice("task-ended", (), _TASK_ENDED.format(f"`{code.co_name}`"))


def catch_up(shell: Any, death: UnisolatedDeath) -> None:
    """Give the standby the numbers and the history of the cells that it has missed."""
    for cell in death.cells:
        if cell.count is not None and cell.count >= shell.execution_count:
            shell.history_manager.store_inputs(cell.count, as_python(shell, cell.code or ""), cell.code)
            shell.execution_count = cell.count + 1


def show_as_error(shell: Any, error: BaseException) -> None:
    """Show a death as a cell's error. It has no traceback, so `sys.last_traceback` stays as it was."""
    earlier = vars(sys).get("last_traceback")
    shell.showtraceback((type(error), error, None))
    shell.last_execution_succeeded = False
    if earlier:
        sys.last_traceback = earlier


def gather(
    kernel: ChildKernel, pid: int | None = None, completed: bool = False, raised: Raised | None = None
) -> tuple[Report, Findings, protocol.Summary]:
    """Gather what the monitor, the proxy and the black box have seen into a report, which has no outcome yet.

    This ends the watch over a cell that has `completed` in this process, or over the process that has died.
    """
    watched, findings = kernel.line.ask("finish") or (pid, Findings(untraced=MONITOR_DIED))
    summary = kernel.ask(protocol.End()) or protocol.Summary()
    cache_sources(summary.sources)
    for request in summary.requests:
        cache_sources(timed_sources(request.code or ""))
    dump = "" if completed else kernel.line.channels.read_dump() + blackbox.take_over()
    returncode = 0 if completed else summary.returncode
    report = conclude_safely(Evidence(watched, returncode, completed, raised, summary.errors, findings, dump))
    return replace(report, notices=report.notices + summary.notices), findings, summary
