"""Re-runs whose output and changes are thrown away, within a budget of time."""

import tempfile
import time
from collections.abc import Callable
from typing import Any

from ..fresh import IsolatedCell, Options, RunRequest
from ..kernel.references import names_used
from ..kernel.runner import Runner
from ..report import Report
from . import retry_rerun
from .seeds import reseeding

Progress = Callable[
    [int, int, str], None
]  # Runs done, the most to come in all or 0, and what is running now.
HANG = 10.0  # Nobody is there to press Stop, so a re-run that stands still for this long has hung.


class ExperimentError(Exception):
    """Nothing was learnt. The message says why, and what to do."""


class OutOfTimeError(Exception):
    pass


class Rerunner:
    def __init__(self, runner: Runner, defaults: Options, budget: float) -> None:
        self.budget = budget
        self.runs = 0
        self._runner, self._defaults = runner, defaults
        self._began = time.monotonic()

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    def original(self, report: Report, body: str | None = None) -> IsolatedCell:
        """The report's cell, or another body under the same options."""
        return IsolatedCell.of_words(
            report.options, body if body is not None else report.cell or "", self._defaults
        )

    def parse(self, text: str) -> IsolatedCell:
        return IsolatedCell.from_text(text, self._defaults)

    def transform(self, body: str) -> str:
        """The body with its magics made calls."""
        source: str = self._runner.isolator.shell.transform_cell(body)
        return source

    def names_used(self, body: str) -> frozenset[str]:
        """The variables that the body names, and those that it can lead the notebook's functions to read."""
        return names_used(self.transform(body), self.namespace)

    @property
    def namespace(self) -> dict[str, Any]:
        variables: dict[str, Any] = self._runner.isolator.shell.user_ns
        return variables

    def reseeded(self, cell: IsolatedCell, seed: int) -> IsolatedCell:
        """Seed 0 keeps the kernel's random state, which is the one that the cell failed with."""
        return IsolatedCell(reseeding(seed) + self.transform(cell.body), cell.options) if seed else cell

    def run(self, cell: IsolatedCell, share: float = 1, probe: Callable[[Any], None] | None = None) -> Report:
        """Raises OutOfTimeError if it needs more than its share of the time left, and KeyboardInterrupt on Stop."""
        cell = cell.with_options(discard=True, retry=0, hang=cell.options.hang or HANG)
        return self._run(cell, share, probe)

    def run_with_retries(self, cell: IsolatedCell, share: float = 1) -> Report:
        cell = cell.with_options(discard=False, hang=cell.options.hang or HANG)
        with tempfile.TemporaryDirectory() as folder:
            outer = retry_rerun.cast(cell, self.transform(cell.body), folder)
            report = self._run(outer.with_options(timeout=None), share)
            return retry_rerun.review(folder) or report

    def _run(self, cell: IsolatedCell, share: float, probe: Callable[[Any], None] | None = None) -> Report:
        left, own = (self.budget - self.spent) * share, cell.options.timeout
        if left <= 0:
            raise OutOfTimeError
        cell = cell.with_options(timeout=min(own or left, left))
        run = self._runner.run_elsewhere(RunRequest(cell, muted=True, probe=probe))
        self.runs += 1
        if run.interrupted:
            raise KeyboardInterrupt
        if run.report.stopped_by == "timeout" and (own is None or own > left):
            raise OutOfTimeError
        return run.report


def patience(report: Report) -> float | None:
    """A timeout for a cell that was stopped by hand. If it spins, it never stands still."""
    return max(HANG, 3 * (report.duration or 0)) + HANG / 2 if report.outcome == "interrupted" else None


def ending(report: Report) -> tuple[str, str | None]:
    """How a run ended, in terms that two runs can be compared by. One that was stopped by hand had hung."""
    if report.outcome in ("hung", "interrupted"):
        return "hung", None
    return report.outcome, report.signal or (report.exception.type if report.exception else None)


def describe(report: Report) -> str:
    outcome, cause = ending(report)
    if report.stopped_by == "timeout":
        text = f"was still running after {report.duration or 0:.0f} s"
    elif report.stopped_by == "memory-limit":
        text = "was stopped at the memory limit"
    elif outcome == "raised" and report.exception and not report.signal:
        first, *rest = report.exception.message.strip().split("\n")
        # torch puts a worker's traceback between its own line and the worker's error.
        line = rest[-1].removeprefix(f"{cause}: ") if rest and first.startswith("Caught ") else first
        text = f"raised {cause}: {line[:160].rstrip('.')}"
    else:
        lost_worker = outcome in ("raised", "finished") and cause
        verb = "lost a worker" if lost_worker else "was killed" if outcome == "killed" else outcome
        text = f"{verb} ({cause})" if cause else verb
    return f"{text} in the last of {len(report.attempts) + 1} attempts" if report.attempts else text
