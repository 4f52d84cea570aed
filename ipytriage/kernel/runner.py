"""An isolated cell's life, from the choice of its back end to its report.

    choose a back end ──┬── fork ──────────> `in_place`: here, beside a standby
                        ├── fork, discard ─> `fresh`: in a throwaway copy
                        └── fresh ─────────> `fresh`: in a new interpreter
    decide the outcome ──> keep the changes or roll back ──> retry, or describe the cell in its report

A back end only gathers the facts. The runner decides what they come to, by the rules in `outcome`.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .. import blackbox
from ..common.logs import log
from ..fresh import IsolatedCell, Isolator, Options, ProgressDisplay, Run, RunRequest
from ..fresh.isolator import Choice, with_notices
from ..fresh.launch.process import Child
from ..fresh.variables import describe_variables
from ..monitor import Monitor
from ..monitor.agent.holders import with_earlier_sizes
from ..monitor.stacks.cell_lines import counted_in_body
from ..report import Notice, Report
from ..state import cuda_fork_hazard
from .loading import ProtectionSettings as ProtectionSettings
from .outcome import Decider, OutcomeFacts, decide
from .program import Program, as_python
from .references import names_used

if TYPE_CHECKING:  # These need Linux, so they are imported where they are used.
    from .child import ChildKernel
    from .in_place import InPlace
    from .protection import Notebook, Protection

_NOT_LINUX = "a standby needs Linux"
_ASKED = "it was asked for"
_LOAD_FIRST = "`%load_ext ipytriage` belongs in the first cell."
_UNPROTECTED = f"Only cells under `%%isolate` are protected, because {{}}. {_LOAD_FIRST}"
_FRESH = (
    "This cell ran in a fresh interpreter, because {}. Your variables are copied there and back, but "
    "libraries' own state does not travel."
)


def running_cell() -> InPlace | None:
    """Return the isolated cell that runs in this process now, if there is one."""
    module = sys.modules.get(f"{__package__}.in_place")
    return module.InPlace.current if module else None


class Runner:
    """Runs isolated cells. Each `%load_ext` makes a new runner, and the child kernel outlives it."""

    def __init__(self, shell: Any, monitor: Monitor, nested: bool = False) -> None:
        self._shell, self._nested = shell, nested
        self._kernel: ChildKernel | None = None
        self.protection: Protection | None = None
        self._protect: Callable[[ChildKernel], Protection] | None = None
        self._refusal = None if sys.platform == "linux" else _NOT_LINUX
        self._refusal_shown, self._fresh_shown = self._refusal is not None, False
        if self._refusal is None:
            from .child import ChildKernel

            self._kernel = ChildKernel.here()
        self.isolator = Isolator(shell, monitor, self._copy)

    @property
    def first_pid(self) -> int:
        """The pid of the process that was started as the kernel."""
        return self._kernel.proxy if self._kernel else os.getpid()

    @property
    def protection_notices(self) -> list[Notice]:
        """Why ordinary cells are not protected, where the user could change that."""
        is_avoidable = self._refusal not in (None, _NOT_LINUX)
        return [Notice("unprotected", (), _UNPROTECTED.format(self._refusal))] if is_avoidable else []

    def hand_over(self) -> None:
        """Go on in a child kernel, unless this is one already or there can be none."""
        if self._kernel is None and self._refusal is None:
            from .handover import HandoverError, hand_over

            try:
                with blackbox.kept_in_forks():
                    self._kernel = hand_over(
                        self._shell, self.isolator.monitor, self.isolator.spares.pids, self._nested
                    )
                blackbox.take_over()
            except HandoverError as error:
                self._refusal = str(error)
                log("there is no handover, because %s", error)
        if self._kernel and self._protect and not self.protection:
            self.protection = self._protect(self._kernel)

    def protect(self, notebook: Notebook, settings: Callable[[], ProtectionSettings]) -> None:
        """Protect ordinary cells too, from the handover on."""

        def start(kernel: ChildKernel) -> Protection:
            from .protection import Protection

            return Protection(self._shell, kernel, notebook, settings, lambda: self.isolator.spares.pids)

        self._protect = start

    def is_in_place(self, options: Options) -> bool:
        return self.choose(options).backend == "fork" and not options.discard

    def close(self) -> None:
        if self.protection:
            self.protection.close()
        self.isolator.close()
        if self._kernel:
            self._kernel.line.reset()

    def choose(self, options: Options) -> Choice:
        if options.env or options.guard:
            return Choice("fresh", f"{'--guard' if options.guard else '--env'} needs a new interpreter")
        if options.backend == "fresh":
            return Choice("fresh", _ASKED)
        self.hand_over()
        if self._refusal:
            return Choice("fresh", self._refusal)
        # A fork cannot use CUDA. So a throwaway copy is of no use, and a standby only if it can restart the kernel.
        if (hazard := cuda_fork_hazard()) and (options.discard or not _can_restart(self._shell)):
            return Choice("fork", _ASKED, hazard) if options.backend == "fork" else Choice("fresh", hazard)
        return Choice("fork", _ASKED if options.backend == "fork" else "it is the default")

    async def run(
        self, cell: IsolatedCell, program: Callable[[], Program], observer: ProgressDisplay | None
    ) -> Run:
        """Run a cell with its retries. With no observer, the output of a cell in another process is not shown."""
        choice, notices = self.choose(cell.options), []
        log("an isolated cell starts on the %s back end, because %s", choice.backend, choice.reason)
        if self._kernel and choice.backend == "fork" and not cell.options.discard:
            from .in_place import NoStandbyError

            try:
                return await self._run_in_place(self._kernel, cell, program(), choice)
            except NoStandbyError as error:
                choice = Choice("fresh", f"no standby could be taken ({error})")
                log("the cell falls back to the fresh back end, because %s", choice.reason)
                self._fresh_shown = True
                notices.append(Notice("no-standby", (), _FRESH.format(choice.reason)))
        elif self._refusal and choice.reason == self._refusal and not self._refusal_shown:
            self._refusal_shown = self._fresh_shown = True
            reason = f"ipytriage could not keep a standby: {self._refusal}"
            notices.append(Notice("no-handover", (), f"{_FRESH.format(reason)} {_LOAD_FIRST}"))
        elif choice.backend == "fresh" and cell.options.backend != "fresh" and not self._fresh_shown:
            self._fresh_shown = True
            notices.append(Notice("fresh", (), _FRESH.format(choice.reason)))
        keeper = self.first_pid if observer else None
        run = self._retry_elsewhere(RunRequest(cell, observer, muted=observer is None, keeper=keeper), choice)
        return replace(run, report=with_notices(run.report, *notices))

    async def _run_in_place(
        self, kernel: ChildKernel, cell: IsolatedCell, program: Program, choice: Choice
    ) -> Run:
        from .in_place import InPlace

        decider = Decider(cell.options.retry, inherits_damage=True)
        with self.protection.suspended() if self.protection else contextlib.nullcontext():
            run = await InPlace(self._shell, kernel, cell, program, self.isolator.spares.pids, decider).run()
        return self._describe(replace(run, file=program.file, in_place=True), cell, choice)

    def _retry_elsewhere(self, request: RunRequest, choice: Choice) -> Run:
        decider = Decider(request.cell.options.retry)
        while True:
            run = self.run_elsewhere(request, choice, decider.may_retry)
            if not run.died or not decider.retry_follows(run.report, run.checkpoints, run.interrupted):
                return replace(run, report=decider.sum_up(run.report))
            request = replace(request, resume=run.resume)
            if request.observer:
                request.observer.status(decider.status)

    def run_elsewhere(
        self, request: RunRequest, choice: Choice | None = None, may_retry: bool = False
    ) -> Run:
        """Make one attempt, in a throwaway copy or a new interpreter."""
        choice = choice or self.choose(request.cell.options)
        delegating = self.protection.delegating() if self.protection else contextlib.nullcontext()
        with delegating, self.isolator.attempt(request, choice) as attempt:
            report, result = attempt.run(), attempt.result
            facts = OutcomeFacts(
                completed=result.ended is not None,
                phase=result.phase,
                interrupted=attempt.interrupts.count > 0,
                unanswered=result.stopped,
                fatal=bool(result.ended and result.ended.fatal),
                has_changes=result.packed is not None,
                checkpointed=result.checkpoint is not None,
            )
            run = attempt.settle(*decide(report, facts, may_retry))
        return self._describe(run, request.cell, choice)

    def describe_death(self, report: Report, cell: IsolatedCell | None, file: str | None) -> Run:
        """Complete the report of a death outside an isolated cell."""
        choice = Choice("fork", "every cell is protected")
        if cell is None:
            return Run(replace(report, backend=choice.backend, backend_reason=choice.reason), died=True)
        return self._describe(Run(report, died=True, file=file), cell, choice)

    def _describe(self, run: Run, cell: IsolatedCell, choice: Choice) -> Run:
        """Add the cell's text, its options, its back end and its variables to the report."""
        report, names = run.report, run.names
        if report.outcome != "finished" and choice.backend == "fork":
            names = names_used(as_python(self._shell, cell.body), self._shell.user_ns)
            report = replace(report, variables=describe_variables(self._shell.user_ns, names))
        if run.died and report.state == "rolled-back" and report.memory.holders:
            holders = with_earlier_sizes(report.memory.holders, self._shell.user_ns)
            report = replace(report, memory=replace(report.memory, holders=holders))
        report = replace(
            report,
            cell=cell.body,
            cell_file=run.file,
            cell_offset=cell.offset,
            options=cell.words,
            backend=choice.backend,
            backend_reason=choice.reason,
            notices=report.notices + _hazard_notices(choice, report),
        )
        body_file = self._cache_body(cell, run.file) if cell.header and run.file and report.threads else None
        return replace(run, report=counted_in_body(report, cell.header, body_file), names=names)

    def _cache_body(self, cell: IsolatedCell, file: str) -> str:
        """Return a file that holds the body alone, in which the lines of the report's frames can be looked up."""
        source = "".join(linecache.getlines(file)[cell.offset :])
        name: str = self._shell.compile.cache(
            source, self._shell.displayhook.prompt_count, raw_code=cell.body
        )
        # Searches of earlier cells start at the end of the cache, and have to meet the typed cell first.
        if file in linecache.cache:
            linecache.cache[file] = linecache.cache.pop(file)
        return name

    def _copy(self, kept: Collection[int], serve: Callable[[tuple[Notice, ...]], None]) -> Child:
        from .standby import throwaway_copy

        assert self._kernel
        return throwaway_copy(self._shell, self._kernel, kept, serve)


def _can_restart(shell: Any) -> bool:
    from ..compat.applications import application_of

    return application_of(shell) is not None


def _hazard_notices(choice: Choice, report: Report) -> tuple[Notice, ...]:
    if not choice.ignored_hazard or report.outcome == "finished":
        return ()
    text = f"`--backend fork` may be the cause, or have cost you the GPU: {choice.ignored_hazard}. Try without it."
    return (Notice("fork-was-unsafe", (), text),)
