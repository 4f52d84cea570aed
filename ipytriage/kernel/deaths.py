"""A death outside an isolated cell: what the kernel was doing, and how far back the variables went."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ..common.logs import suppress
from ..common.protocol import Request
from ..compat import cpython
from ..report import Notice, Report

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

    number: int  # That of the last request which it has.
    words: str  # It follows "your variables are as they were".
    is_before_cell: bool = False  # Nothing of the user's has run between it and the start of the next cell.


@dataclass(frozen=True)
class UnisolatedDeath:
    report: Report
    requests: tuple[Request, ...]  # Those since the standby, whose effects are lost.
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
    """A task or a timer that crashed is back with the variables, and would do so again."""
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
            source = cell.code
            with suppress(Exception):  # Input transformers are the user's, and can raise anything.
                source = shell.transform_cell(cell.code)
            shell.history_manager.store_inputs(cell.count, source, cell.code)
            shell.execution_count = cell.count + 1


def show_as_error(shell: Any, error: BaseException) -> None:
    """A death has no traceback, and leaves that of the last exception as it leaves the variables."""
    earlier = vars(sys).get("last_traceback")
    shell.showtraceback((type(error), error, None))
    shell.last_execution_succeeded = False
    if earlier:
        sys.last_traceback = earlier
