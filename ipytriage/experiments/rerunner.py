"""Re-runs a cell within a budget of time, and throws its output and its changes away."""

import pickle
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..common.logs import log
from ..fresh import IsolationError, RunRequest
from ..kernel.program import Program, finish_now
from ..kernel.references import names_used
from ..kernel.runner import Runner
from ..monitor import Monitor
from ..options import IsolatedCell, Options
from ..report import Report

# It receives the number of runs done, the most that there will be (0 if that is unknown), and what runs now.
Progress = Callable[[int, int, str], None]
Probe = Callable[
    [Any], None
]  # It is pickled, and called with the shell of the process that re-runs the cell.
HANG = 10.0  # Nobody is there to press Stop, so a re-run with no progress for this many seconds has hung.


class ExperimentError(Exception):
    """The re-runs gave no result. The message says why, and what to do."""


class OutOfTimeError(Exception):
    """The budget, or one run's share of it, has been used up."""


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
        """Return the report's cell, or a cell with the same options and another body."""
        body = (report.cell or "") if body is None else body
        return IsolatedCell.of_words(report.options, body, self._defaults)

    def parse(self, text: str) -> IsolatedCell:
        return IsolatedCell.from_text(text, self._defaults)

    def transform(self, body: str) -> str:
        """Turn the body's magics into Python calls."""
        source: str = self._runner.isolator.shell.transform_cell(body)
        return source

    def names_used(self, body: str) -> frozenset[str]:
        """Return the variables that the body names, and those that the notebook's functions may read for it."""
        return names_used(self.transform(body), self.namespace)

    @property
    def namespace(self) -> dict[str, Any]:
        variables: dict[str, Any] = self._runner.isolator.shell.user_ns
        return variables

    def reseeded(self, cell: IsolatedCell, seed: int) -> IsolatedCell:
        """Give the cell other random numbers. Seed 0 keeps the random state that the cell failed with.

        From one random state, a crash that comes with one batch in ten would come every time, and any workaround
        that merely drew other batches would pass every time.
        """
        if not seed:
            return cell
        first_line = f"from {__name__} import reseed as _reseed; _reseed({seed})\n"
        return IsolatedCell(first_line + self.transform(cell.body), cell.options)

    def run(self, cell: IsolatedCell, share: float = 1, probe: Probe | None = None) -> Report:
        """Run the cell once, in at most this share of the time left. Raises OutOfTimeError or KeyboardInterrupt."""
        cell = cell.with_options(discard=True, retry=0, hang=cell.options.hang or HANG)
        return self._run(cell, share, probe)

    def run_with_retries(self, cell: IsolatedCell, share: float = 1) -> Report:
        """Run a cell that has `--retry`. A kernel must hold its checkpoints, so a throwaway copy acts as one."""
        cell = cell.with_options(discard=False, hang=cell.options.hang or HANG)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "cell").write_bytes(pickle.dumps(cell))
            # That call never returns. The body follows it only so that the body's variables reach the copy.
            call = f"from {__name__} import run_as_kernel as _run_as_kernel; _run_as_kernel({folder!r})"
            outer = IsolatedCell(f"{call}\n{self.transform(cell.body)}", cell.options)
            # Only one monitor can trace a process, and the limits are meant for the inner cell.
            outer = outer.with_options(trace=False, timeout=None, hang=None, memory_limit=None)
            report = self._run(outer.with_options(env=(), guard=False, retry=0, discard=True), share)
            try:
                result: Report | IsolationError = pickle.loads(Path(folder, "result").read_bytes())
            except (FileNotFoundError, EOFError, pickle.UnpicklingError):
                return report  # The copy was ended before the inner cell's last attempt was.
        if isinstance(result, IsolationError):
            raise result
        return result

    def _run(self, cell: IsolatedCell, share: float, probe: Probe | None = None) -> Report:
        left, own = (self.budget - self.spent) * share, cell.options.timeout
        if left <= 0:
            raise OutOfTimeError
        cell = cell.with_options(timeout=min(own or left, left))
        run = self._runner.run_elsewhere(RunRequest(cell, muted=True, probe=probe))
        self.runs += 1
        log("re-run %d: %s (%s), %.1f s spent", self.runs, *ending(run.report), self.spent)
        if run.interrupted:
            raise KeyboardInterrupt
        if run.report.stopped_by == "timeout" and (own is None or own > left):
            raise OutOfTimeError
        return run.report


def reseed(seed: int) -> None:
    """The first line of a reseeded cell calls this."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy.random"):
        numpy.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def run_as_kernel(folder: str) -> NoReturn:
    """Run the cell that `run_with_retries` left in the folder, and leave the last attempt's report there."""
    from IPython.core.getipython import get_ipython

    cell, shell = pickle.loads(Path(folder, "cell").read_bytes()), get_ipython()
    runner = Runner(shell, Monitor(), nested=True)
    try:
        result: Any = finish_now(runner.run(cell, lambda: Program.of_body(shell, cell.body), None)).report
    except IsolationError as error:
        result = error
    finally:
        runner.close()
    Path(folder, "result").write_bytes(pickle.dumps(result))
    raise SystemExit


def rerun_timeout(report: Report) -> float | None:
    """A cell that the user stopped needs a timeout, because a busy loop never counts as a hang."""
    return max(HANG, 3 * (report.duration or 0)) + HANG / 2 if report.outcome == "interrupted" else None


def ending(report: Report) -> tuple[str, str | None]:
    """Return a run's outcome and its signal or exception, to compare runs by. Stop counts as a hang."""
    if report.outcome in ("hung", "interrupted"):
        return "hung", None
    return report.outcome, report.signal or (report.exception.type if report.exception else None)


def describe(report: Report) -> str:
    """Say how a run ended, in words that can follow "It"."""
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
