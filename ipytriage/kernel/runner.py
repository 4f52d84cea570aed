"""Runs an isolated cell, from the choice of its back end to its report.

    choose a back end ──┬── fork ─────────> `in_place`: here, beside a standby
                        ├── fork, discard ─> `isolation`: in a throwaway copy
                        └── fresh ─────────> `isolation`: in a new interpreter, and copy the changes back

Each gathers the facts, and `outcome` decides what they come to.
"""

from __future__ import annotations

import contextlib
import linecache
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from .. import blackbox
from ..common.logs import suppress
from ..fresh import IsolatedCell, Isolator, Options, ProgressDisplay, Run, RunRequest
from ..fresh.launch import Child, Choice
from ..fresh.variables import describe_variables
from ..monitor import Monitor
from ..monitor.agent.holders import with_earlier_sizes
from ..monitor.stacks.cell_lines import counted_in_body
from ..outcome import Retries
from ..report import Notice, Report
from ..state import cuda_fork_hazard
from .program import Program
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


@dataclass(frozen=True)
class ProtectionSettings:
    """Those for the protection of ordinary cells."""

    protect: bool
    trace: bool
    gpu_copy_limit: int


def running_cell() -> InPlace | None:
    """The isolated cell that runs in this process now."""
    module = sys.modules.get(f"{__package__}.in_place")
    return module.InPlace.current if module else None


class Runner:
    """There is one for each time that the extension is loaded. The child kernel outlives it."""

    def __init__(self, shell: Any, monitor: Monitor, nested: bool = False) -> None:
        self._shell, self._nested = shell, nested
        self._kernel: ChildKernel | None = None
        self.protection: Protection | None = None
        self._protect: Callable[[ChildKernel], Protection] | None = None
        self._refusal = None if sys.platform == "linux" else _NOT_LINUX
        self._refusal_told, self._fresh_told = self._refusal is not None, False
        if self._refusal is None:
            from .child import ChildKernel

            self._kernel = ChildKernel.here()
        self.isolator = Isolator(shell, monitor, self._copy)

    @property
    def first_pid(self) -> int:
        """That of the process which was started as the kernel."""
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

    def describe_death(self, report: Report, cell: IsolatedCell | None, file: str | None) -> Run:
        """For one outside an isolated cell."""
        choice = Choice("fork", "every cell is protected")
        if cell is None:
            return Run(replace(report, backend=choice.backend, backend_reason=choice.reason), died=True)
        return self._describe(Run(report, died=True, file=file), cell, choice)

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
        """With no observer, the output of a cell that runs in another process is not shown."""
        choice, notices = self.choose(cell.options), []
        if self._kernel and choice.backend == "fork" and not cell.options.discard:
            from .in_place import InPlace, NoStandbyError

            code = program()
            try:
                with self.protection.suspended() if self.protection else contextlib.nullcontext():
                    run = await InPlace(
                        self._shell, self._kernel, cell, code, self.isolator.spares.pids
                    ).run()
                return replace(self._describe(replace(run, file=code.file), cell, choice), in_place=True)
            except NoStandbyError as error:
                choice = Choice("fresh", f"no standby could be taken ({error})")
                self._fresh_told = True
                notices.append(Notice("no-standby", (), _FRESH.format(choice.reason)))
        elif self._refusal and choice.reason == self._refusal and not self._refusal_told:
            self._refusal_told = self._fresh_told = True
            reason = f"ipytriage could not keep a standby: {self._refusal}"
            notices.append(Notice("no-handover", (), f"{_FRESH.format(reason)} {_LOAD_FIRST}"))
        elif choice.backend == "fresh" and cell.options.backend != "fresh" and not self._fresh_told:
            self._fresh_told = True
            notices.append(Notice("fresh", (), _FRESH.format(choice.reason)))
        request = RunRequest(
            cell, observer, muted=observer is None, keeper=self.first_pid if observer else None
        )
        retries = Retries(cell.options.retry)
        while True:
            run = self.run_elsewhere(replace(request, retries_left=retries.are_left), choice)
            if not run.died or not retries.follow(run.report, run.checkpoints, run.interrupted):
                report = retries.sum_up(run.report)
                return replace(run, report=replace(report, notices=(*report.notices, *notices)))
            request = replace(request, resume=run.resume)
            if observer:
                observer.status(retries.status)

    def run_elsewhere(self, request: RunRequest, choice: Choice | None = None) -> Run:
        """One attempt, in a throwaway copy or a new interpreter."""
        choice = choice or self.choose(request.cell.options)
        with self.protection.delegating() if self.protection else contextlib.nullcontext():
            run = self.isolator.run(request, choice)
        return self._describe(run, request.cell, choice)

    def _describe(self, run: Run, cell: IsolatedCell, choice: Choice) -> Run:
        """Add what is known of the cell before it runs."""
        report, names = run.report, run.names
        if report.outcome != "finished" and choice.backend == "fork":
            source = cell.body
            with suppress(Exception):  # Input transformers are the user's, and can raise anything.
                source = self._shell.transform_cell(source)
            names = names_used(source, self._shell.user_ns)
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
        """Returns a file that holds the body alone, in which the lines of the report's frames can be looked up."""
        source = "".join(linecache.getlines(file)[cell.offset :])
        name: str = self._shell.compile.cache(
            source, self._shell.displayhook.prompt_count, raw_code=cell.body
        )
        if (
            file in linecache.cache
        ):  # Searches of earlier cells start at the end, and are to meet the typed one.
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
