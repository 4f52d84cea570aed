"""Shows a cell's report in the notebook, fails the cell, and runs the commands that act on the report later."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from . import experiments, fresh, views
from .common.logs import suppress
from .common.signal_handlers import in_main_thread
from .diagnosis import diagnose
from .errors import CellCrashed
from .experiments import Drift, ExperimentError, Progress, Rerunner
from .fresh.isolator import with_notices
from .kernel.intercept import Interceptor
from .kernel.last_death import LastDeath, PostMortemError
from .kernel.program import Program, StoppedEarly, replaced
from .kernel.runner import Runner, running_cell
from .monitor import Monitor, is_heap_damaged
from .options import IsolatedCell, Options, parse_options
from .report import Latest, Notice, Report

_SHORTEST_BUDGET = 300.0
_RUNS_IN_BUDGET = 15
_DAMAGE = ("heap-corruption", "refcount")
_DAMAGE_MAY_STAY = (
    "If an earlier cell did the damage, the kernel still has it. Should other cells crash too, "
    "`%triage restart` moves your variables to a clean process."
)
_HEAP_DAMAGED = (
    "The kernel's heap was already damaged at the point that your variables went back to, so the cause may be in "
    "code that ran earlier. Other cells may crash too. `%triage restart` moves your variables to a clean process."
)
_SHARED_STANDBY = (
    "An isolated cell is running on a subshell, and this cell shares its standby and its limits. Once that cell "
    "ends, this one is not protected. To protect it fully, run it again then."
)


@dataclass
class ControllerState:
    """What the controller of a restarted kernel has to know. It travels with the variables."""

    failed: dict[object, Drift]
    unchanged: list[Any]  # For each Drift in `failed`, the variables that have not changed since.
    shown: views.ShownReports
    automatic: Sequence[str] | None
    failure: Report | None
    passed_over: Report | None
    death: Report | None


class Controller:
    def __init__(self, shell: Any, defaults: Callable[[], Options], monitor: Monitor) -> None:
        self._shell, self._defaults = shell, defaults
        self.runner = Runner(shell, monitor)
        self.isolator = self.runner.isolator
        self.interceptor = Interceptor(shell, defaults, self.isolate)
        self.shown = views.ShownReports()
        self._failed: dict[object, Drift] = {}  # Each run that has failed in this kernel has an entry.
        self._deferred: list[Callable[[], None]] = []
        self._failure: Report | None = None
        self._passed_over: Report | None = None  # This is the last report, if it did not replace `_failure`.
        self.last_death = LastDeath(shell, lambda: self.runner.first_pid)
        # These are the ids of the exceptions after which `%debug` opens the dead cell's frames.
        self._errors_at_death: tuple[int, ...] = ()
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(replaced(shell, "debugger", functools.partial(self._debug, shell.debugger)))

    def close(self) -> None:
        self.shown.close()
        self.interceptor.close()
        self._hooks.close()
        self.last_death.close()
        self.when_free(self.runner.close)

    @property
    def last_failure(self) -> Report | None:
        """The report that `%triage verify` and its like act on. `_replaces` decides which that is."""
        is_passed_over = self._passed_over and views.is_same_run(Latest.report, self._passed_over)
        return self._failure if is_passed_over else Latest.report

    def _debug(self, own: Callable[..., None], force: bool = False) -> None:
        """Replaces IPython's debugger, which `%debug` and `%pdb` call."""
        error = getattr(sys, "last_value", None)
        is_about_death = isinstance(error, (CellCrashed, UsageError)) or id(error) in self._errors_at_death
        if not (self.last_death.is_debuggable and is_about_death and (force or self._shell.call_pdb)):
            own(force)
            return
        # After a takeover between requests, ipykernel has not redirected input(), so no prompt could be answered.
        if hasattr(self._shell, "kernel") and inspect.isbuiltin(input):
            print("Run `%debug` to open the dead cell's frames.", file=sys.stderr)
            return
        try:
            self.last_death.debug()
        except PostMortemError as refusal:
            print(refusal, file=sys.stderr)

    async def isolate(self, cell: IsolatedCell, program: Callable[[], Program]) -> BaseException | None:
        """Run an isolated cell. Return its exception if it ran in place, and otherwise raise that."""
        if running := running_cell():
            if in_main_thread() and running.thread != threading.get_ident():
                views.show_notices([Notice("shared-standby", (), _SHARED_STANDBY)])
            return await program().run()
        try:
            return await self._isolate(cell, program)
        finally:
            deferred, self._deferred = self._deferred, []
            for action in deferred if not isinstance(sys.exc_info()[1], CellCrashed) else ():
                action()

    def when_free(self, action: Callable[[], None]) -> None:
        """Run an action that needs the monitor to itself: now, or when the running isolated cell ends."""
        if running_cell():
            self._deferred.append(action)
        else:
            action()

    async def _isolate(self, cell: IsolatedCell, program: Callable[[], Program]) -> BaseException | None:
        gauge = views.Gauge()
        try:
            run = await self.runner.run(cell, program, gauge)
        except KeyboardInterrupt:  # Stop came before the child had started.
            raise StoppedEarly from None
        finally:
            gauge.close()
        report = self._record(run)
        if run.died or report.diagnoses or report.signal:
            self.show(report)
        else:
            retries = (
                views.attempt_line(number, attempt) for number, attempt in enumerate(report.attempts, 1)
            )
            views.show_notices(
                [*(Notice("retried", (), f"{line}. It was retried.") for line in retries), *report.notices]
            )
        if run.died:
            raise CellCrashed(report)
        fresh.repeat_magics(self._shell, run.magics)
        if run.show_held:
            run.show_held()
        if run.exception is not None and not run.in_place:
            fresh.reraise(self._shell, run.exception, run.show_again)
        return run.exception

    def show_death(self, report: Report, code: str | None, file: str | None) -> Report:
        """Show a death outside an isolated cell. `code` is the text of the cell that was running, if one was."""
        cell = None if code is None else self._as_cell(code)
        report = self._record(self.runner.describe_death(report, cell, file))
        self.show(report)
        return report

    def runs_beside_standby(self, code: str) -> bool:
        """Whether this cell is isolated in place, and so takes a standby of its own."""
        with suppress(UsageError):
            if code.lstrip().startswith("%%isolate"):
                return self.runner.is_in_place(IsolatedCell.from_text(code, self._defaults()).options)
            if (words := self.interceptor.automatic) is not None and not fresh.is_for_the_kernel(code):
                return self.runner.is_in_place(parse_options(words, self._defaults()))
        return False

    def _as_cell(self, code: str) -> IsolatedCell:
        with suppress(UsageError):
            return IsolatedCell.from_text(code, self._defaults())
        return IsolatedCell(code)

    def _record(self, run: fresh.Run) -> Report:
        report, earlier = diagnose(run.report), self.last_failure
        if run.died and report.backend == "fork" and (damage := _remaining_damage(report)):
            report = with_notices(report, damage)
        Latest.report = report = self.last_death.record(report, run.died, run.exception)
        if self.last_death.death is report:
            self._errors_at_death = id(getattr(sys, "last_value", None)), id(run.exception or report)
        if report.outcome != "finished" and report.cell is not None:
            self._failed[views.run_of(report)] = Drift(self._shell, run.names, report.state != "rolled-back")
        is_next = earlier is None or self._replaces(report, earlier)
        self._failure, self._passed_over = (report, None) if is_next else (earlier, report)
        return report

    def _replaces(self, report: Report, earlier: Report) -> bool:
        """Whether later commands act on this report. Under `%isolate on`, a typo must not displace a crash."""
        if report.outcome == "finished":
            return bool(report.workarounds)
        return self.interceptor.automatic is None or _is_plain_error(earlier) or not _is_plain_error(report)

    def show(self, report: Report) -> None:
        self.shown.show(report, self._actions(report) if self.can_rerun(report) else None)

    def state(self) -> ControllerState:
        unchanged = [drift.unchanged() for drift in self._failed.values()]
        reports = self._failure, self._passed_over, self.last_death.death
        return ControllerState(self._failed, unchanged, self.shown, self.interceptor.automatic, *reports)

    def restore(self, state: ControllerState) -> None:
        self._failed, self.shown, self.interceptor.automatic = state.failed, state.shown, state.automatic
        self._failure, self._passed_over = state.failure, state.passed_over
        self.last_death.death, self.last_death.is_debuggable = state.death, state.death is not None
        for drift, names in zip(state.failed.values(), state.unchanged, strict=True):
            drift.accept(names)

    def can_rerun(self, report: Report) -> bool:
        """Whether the cell failed in this kernel. The cell of a loaded report is somebody else's code."""
        return views.run_of(report) in self._failed

    def warning(
        self, report: Report, command: str, budget: float | None = None, allow_writes: bool = False
    ) -> str:
        text = experiments.warning(command, budget or _budget(report), allow_writes)
        return " ".join(filter(None, [text, self.drift_warning(report)]))

    def drift_warning(self, report: Report) -> str | None:
        drift = self._failed.get(views.run_of(report))
        return drift.warning() if drift and report.origin == "cell" else None

    def verify(
        self, report: Report, progress: Progress, only: str | None = None, budget: float | None = None
    ) -> Report:
        return self._update(
            report, experiments.verify(report, self._rerunner(report, budget), progress, only)
        )

    def minimize(
        self, report: Report, progress: Progress, budget: float | None = None, allow_writes: bool = False
    ) -> Report:
        rerunner = self._rerunner(report, budget)
        return self._update(report, experiments.minimize(report, rerunner, progress, allow_writes))

    def locate(self, report: Report, progress: Progress, budget: float | None = None) -> Report:
        from .experiments.locate import locate  # It needs the whole catalogue, which most cells never load.

        return self._update(report, locate(report, self._rerunner(report, budget), progress))

    def _rerunner(self, report: Report, budget: float | None) -> Rerunner:
        if not self.can_rerun(report):
            raise ExperimentError("There is no failed cell to run again. Run one under %%isolate first.")
        return Rerunner(self.runner, self._defaults(), budget or _budget(report))

    def _actions(self, first: Report) -> views.Actions:
        latest = [first]

        def verify(progress: Progress, only: str | None = None) -> Report:
            latest[0] = self.verify(latest[0], progress, only)
            return latest[0]

        def minimize(progress: Progress) -> Report:
            latest[0] = self.minimize(latest[0], progress)
            return latest[0]

        def locate(progress: Progress) -> Report:
            latest[0] = self.locate(latest[0], progress)
            return latest[0]

        def keep(names: Sequence[str]) -> list[Notice]:
            if not views.is_same_run(self.last_death.death, first):
                raise PostMortemError("Another cell has died since, so the copy of this one is gone.")
            return self.last_death.keep(names)

        return views.Actions(verify, minimize, lambda command: self.warning(latest[0], command), locate, keep)

    def _update(self, old: Report, new: Report) -> Report:
        if views.is_same_run(self.last_failure, old) or views.is_same_run(Latest.report, old):
            Latest.report = new
        return new


def _is_plain_error(report: Report) -> bool:
    """Whether the cell did no more than raise or answer Stop, so that no report was shown."""
    has_findings = report.diagnoses or report.signal or report.stopped_by
    return report.outcome in ("finished", "raised", "interrupted") and not has_findings


def _remaining_damage(report: Report) -> Notice | None:
    """Warn of a damaged heap. The standby is a copy from before the death, with whatever damage there was then."""
    if is_heap_damaged():
        return Notice("heap-damaged", (), _HEAP_DAMAGED)
    if any(diagnosis.family in _DAMAGE for diagnosis in report.diagnoses):
        return Notice("damage-may-stay", (), _DAMAGE_MAY_STAY)
    return None


def _budget(report: Report) -> float:
    return max(_SHORTEST_BUDGET, _RUNS_IN_BUDGET * (report.duration or 0))
