"""Keeps a standby at all times, so that a death outside an isolated cell is survived too.

In Jupyter the standby is taken between requests, and one serves both the time after a cell and the start of
the next. When it takes over, it learns from the proxy what has happened since, and ends the request that died.

    request ──> renew the standby, if it is out of date ──> run it ──> renew the standby, now or when idle

Where no request is seen to start (in a terminal, in the cell that loads ipytriage, after an isolated part of
a cell), one is taken before the cell's next statement. That one fails the cell from the inside.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import termios
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any, Protocol

from .. import blackbox
from ..common import protocol
from ..common.logs import log
from ..common.protocol import Request
from ..common.signal_handlers import HeldSignals, in_main_thread
from ..compat import cpython, torch_cuda
from ..compat.checks import UnsupportedVersionError
from ..compat.ipykernel_requests import Requests
from ..errors import CellCrashed, IsolationError
from ..fresh.isolator import with_notices
from ..fresh.room import room_for_descriptors
from ..monitor import Limits
from ..monitor.stacks.cell_lines import header_of
from ..report import Notice, Report
from ..state import cuda_context_is_dead
from ..views import headline, show_notices
from . import deaths, gpu, gpu_takeover, leaving
from .child import ChildKernel, kernel_threads
from .deaths import Moment, UnisolatedDeath, gather
from .loading import ProtectionSettings
from .outcome import OutcomeFacts, decide
from .pace import Pace, check_room
from .program import StoppedEarly, replaced
from .recovery import Recovery
from .standby import Standbys

_RECENT = 0.25  # For this many seconds, the standby from one cell's end also serves the start of the next.
_SOON = 0.02  # The next cell of a Run All arrives within this many seconds.
_QUIET = 0.1  # After this many seconds without a request, the kernel counts as idle.
# This many bytes of shared memory are rolled back, which is enough for locks and counters.
_MOST_SHARED = 2**20
_UNPROTECTED = "No standby could be taken ({}), so until one can, a death ends the kernel."


class Notebook(Protocol):
    def show_death(self, report: Report, code: str | None, file: str | None) -> Report: ...
    def runs_beside_standby(self, code: str) -> bool: ...


class Protection:
    def __init__(
        self,
        shell: Any,
        kernel: ChildKernel,
        notebook: Notebook,
        settings: Callable[[], ProtectionSettings],
        spares: Callable[[], Collection[int]],
    ) -> None:
        self._shell, self._kernel, self._notebook = shell, kernel, notebook
        self._settings, self._spares = settings, spares
        self._requests = Requests(parts) if (parts := getattr(kernel.front, "parts", None)) else None
        self._standbys: Standbys | None = None
        self._moment: Moment | None = None  # When the standby was taken, if there is one.
        self._taken = 0.0
        self._is_inside = False  # Whether the standby was taken within a cell.
        self._is_behind = False  # Whether a cell, or a request that can change variables, has run since.
        self.pace = Pace()
        self._standby_lock = threading.RLock()  # A subshell's request waits here while a standby is taken.
        self._number = self._active = self._depth = self._suspended = self._repeats = 0
        self._ended: set[str] = set()  # An earlier child kernel has ended the requests with these ids.
        self._last_cell = self._requests.current() if self._requests else None
        self._last_count: int | None = None
        running = shell.displayhook.exec_result
        # This is IPython's result for the cell that is running.
        self._cell: Any = running if _is_cell(running) else None
        self._is_stopped = self._is_watched = self._refusal_shown = self._is_closed = False
        self._reminder: Notice | None = None
        self._hooks = contextlib.ExitStack()
        self._install()

    def close(self) -> None:
        self._is_closed = True
        self._hooks.close()
        self._drop()

    def apply_settings(self) -> None:
        """Drop the standby. The next statement, or the end of this cell, takes one under the new settings."""
        if self._is_ours() and not self._suspended:
            self._drop()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Keep no standby within the block. This is for an isolated cell, which has standbys of its own."""
        is_counted = False
        try:  # A Stop can raise as the lock is released.
            with self._standby_lock:
                self._check_cuda(has_run=False)
                self._drop()
                self._suspended, is_counted = self._suspended + 1, True
            yield
        finally:
            if is_counted:
                self._suspended -= 1

    @contextlib.contextmanager
    def delegating(self) -> Iterator[None]:
        """Pause the watch while a cell runs in another process, which has its own watch and its own memory."""
        is_watched = self._moment is not None and self._may_take()
        if is_watched:
            self._kernel.line.tell("pause", True)
        try:
            yield
        finally:
            if is_watched:
                self._kernel.line.tell("ignore", self._spares())
                self._kernel.line.tell("pause", False)

    def protect_now(self, code: Any) -> BaseException | None:
        """Take a standby for `%triage restart`, even if protection is off. After a takeover, return the error."""
        is_needed = not self._moment and not self._suspended and self._cell is not None
        return self._protect_rest(code, self._cell, is_first=False) if is_needed else None

    def conclude(self, death: UnisolatedDeath) -> None:
        """Show a death that a standby from between requests has survived, and end what was running."""
        if not self._requests:
            print()
            self._notebook.show_death(death.report, None, None)
            return
        shell, cell, requests = self._shell, death.cell, self._requests
        deaths.catch_up(shell, death)
        self._ended |= death.finished | {request.id for request in death.unfinished}
        self._number = max([self._number, *(request.number for request in death.requests)])
        self._last_cell = cell or next(reversed(death.cells), self._last_cell)
        if self._last_cell:  # A front end shows output only under a cell.
            requests.show_under(self._last_cell)
        code, file = (cell.code, cell.file) if cell else (None, None)
        error = CellCrashed(self._notebook.show_death(death.report, code, file))
        if cell:
            deaths.show_as_error(shell, error)
        else:
            text = (
                f"The kernel survived a death before this cell. {headline(error.report)}. `%triage` shows it."
            )
            self._reminder = Notice("died-earlier", (), text)
        requests.keep_aborting()
        for request in death.unfinished:
            requests.fail(request, error, error._render_traceback_())

    def _install(self) -> None:
        shell, hooks = self._shell, self._hooks
        hooks.enter_context(leaving.announced(shell, self._leave))
        hooks.enter_context(
            replaced(shell, "run_code", functools.partial(self._run_statement, shell.run_code))
        )
        shell.events.register("post_run_cell", self._end_cell)
        hooks.callback(shell.events.unregister, "post_run_cell", self._end_cell)
        if self._requests:
            hooks.enter_context(self._requests.wrapped(self._around_request))
            self._renew_when_idle(0)
        elif prompt := getattr(shell, "prompt_for_code", None):
            hooks.enter_context(replaced(shell, "prompt_for_code", functools.partial(self._prompt, prompt)))

    def _is_ours(self) -> bool:
        """Whether the hooks apply in this process. A worker and a throwaway copy have inherited them too."""
        return self._kernel.pid == os.getpid() and not self._is_closed

    def _may_take(self) -> bool:
        return self._is_ours() and in_main_thread() and not self._suspended and self._settings().protect

    def _leave(self) -> None:
        if self._is_ours() and not self._suspended:
            self._kernel.tell(protocol.Leaving())

    # The next methods handle requests, in Jupyter.

    @contextlib.contextmanager
    def _around_request(self, message: dict[str, Any], idents: list[bytes]) -> Iterator[bool]:
        assert self._requests
        with self._undisturbed() as signals:
            request = self._requests.describe(message, idents)
            is_due = request.id not in self._ended and self._is_due(request)
            if is_due and self._renew():
                self._requests.show_under(request)
                request = self._requests.describe(message, idents)
            if is_wanted := request.id not in self._ended:
                self._begin_request(request)
                self._is_stopped |= signals.has_stop and request.code is not None
        try:
            yield is_wanted
        finally:
            if is_wanted:
                with self._undisturbed():
                    self._end_request(request)

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[HeldSignals]:
        """No subshell starts a request meanwhile, and no signal's handler raises. The caller answers Stop."""
        signals = HeldSignals()
        signals.hold()
        try:
            with self._standby_lock:
                yield signals
        finally:
            if signals.has_ended_child and self._requests:
                self._requests.call_later(0, functools.partial(signal.raise_signal, signal.SIGCHLD))
            signals.release(deliver=False)

    def _is_due(self, request: Request) -> bool:
        now = time.monotonic()
        if request.code is None:
            return self._moment is None or (self._is_behind and not self.pace.wait(now))
        if self._notebook.runs_beside_standby(request.code):
            return False
        if self._moment is None:
            return True
        if self.pace.is_cheap:
            return self._is_behind or now - self._taken > _RECENT
        return (self._is_behind and not self.pace.wait(now)) or not self._kernel.line.ask("has_standby")

    def _begin_request(self, request: Request) -> None:
        self._number, self._active = self._number + 1, self._active + 1
        if request.code is not None:
            log("cell [%s] starts, %s a standby", request.count, "with" if self._moment else "without")
            self._last_cell = request
            if reminder := self._reminder:
                self._reminder = None
                show_notices([reminder])
        if self._moment and self._is_ours():
            request = replace(request, number=self._number)
            if self._active == 1 and in_main_thread():
                self._watch(request)
            else:  # The main thread may be using the line to the monitor.
                self._kernel.tell(protocol.Alongside(request))

    def _end_request(self, request: Request) -> None:
        self._active -= 1
        self._is_stopped = False
        if request.code is not None:
            self._is_behind, self._repeats, self._last_count = True, 0, request.count
        elif request.kind not in ("complete_request", "inspect_request"):
            self._is_behind = True
        wait = self.pace.wait(time.monotonic())
        self._when_idle(_SOON, self._watch_idle_time)
        if self._active or not self._may_take():
            self._renew_when_idle(_QUIET)
        elif request.code is None:
            self._renew_when_idle(max(_QUIET, wait))
        elif self._moment is None and not _has_background_work():
            self._renew_when_idle(_SOON)  # Wait, since an isolated cell that follows would not use it.
        elif self.pace.is_cheap or not wait:
            self._renew()
        else:
            self._renew_when_idle(_QUIET)

    def _when_idle(self, delay: float, action: Callable[[], None]) -> None:
        """Run an action after a delay, unless another request starts first."""
        number = self._number

        def act() -> None:
            with self._undisturbed():
                if number == self._number and not self._active and self._cell is None:
                    action()

        if self._requests and self._is_ours():
            self._requests.call_later(delay, act)

    def _renew_when_idle(self, delay: float) -> None:
        def renew() -> None:
            if self._moment is None or self._is_behind:
                self._check_cuda()
                self._renew()

        self._when_idle(delay, renew)

    def _renew(self) -> bool:
        """Take a standby between requests, and return whether this process is one that has taken over."""
        assert self._requests
        if self._active or not self._may_take():
            return False
        has_died = False
        while death := self._take(Moment(self._number, self._words_for_now(), is_before_cell=True)):
            has_died = True
            self.conclude(death)
        # Only the process that began to cancel waiting cells is sure to be told when to stop.
        self._is_behind = self._requests.is_aborting
        return has_died

    def _words_for_now(self) -> str:
        cell = "the last cell" if self._last_count is None else f"cell [{self._last_count}]"
        return f"after {cell}"

    # The next methods handle statements and the prompt, in any shell.

    async def _run_statement(self, run_code: Any, code: Any, result: Any = None, **named: Any) -> Any:
        if not in_main_thread() or not self._is_ours():
            return await run_code(code, result, **named)
        if self._moment or self._may_take():
            self._kernel.send_sources()
        is_outermost = _is_cell(result) and not self._depth and not self._suspended
        if is_outermost and (error := self._before_statement(code, result)):
            result.error_in_exec = error
            deaths.show_as_error(self._shell, error)
            return True
        self._depth += 1
        try:
            return await run_code(code, result, **named)
        finally:
            self._depth -= 1

    def _before_statement(self, code: Any, result: Any) -> BaseException | None:
        is_first, self._cell = result is not self._cell, result
        if is_first and self._is_inside:  # The program that ran the last cell did not say that it had ended.
            self._drop()
        if self._moment and is_first:
            self._kernel.tell(protocol.Compiled(code.co_filename))
            self._check_cuda(has_run=False)
        elif (
            not self._moment
            and self._active <= 1
            and self._may_take()
            and (is_first or not self._refusal_shown)
        ):
            return self._protect_rest(code, result, is_first)
        is_stopped, self._is_stopped = self._is_stopped, False
        return StoppedEarly() if is_stopped else None

    def _protect_rest(self, code: Any, result: Any, is_first: bool) -> BaseException | None:
        raw, file = result.info.raw_cell, code.co_filename
        line = min((line for _, _, line in code.co_lines() if line), default=1) + header_of(raw).count("\n")
        moment = Moment(self._number, f"before line {line} of this cell", is_before_cell=is_first)
        with self._undisturbed() as signals:
            if death := self._take(moment, inside=Request("execute_request", code=raw, file=file)):
                return CellCrashed(self._notebook.show_death(death.report, raw, file))
            return StoppedEarly() if signals.has_stop else None

    def _end_cell(self, result: Any) -> None:
        if in_main_thread() and self._is_ours() and not self._depth and not self._suspended:
            self._check_cuda(getattr(result, "error_in_exec", None))
            self._cell, self._last_count = None, getattr(result, "execution_count", None)
            if self._is_inside:
                self._drop()
            if not self._active:
                self._renew_when_idle(0)

    def _prompt(self, prompt: Callable[[], str]) -> str:
        """Prompt in a terminal. The standby that is taken first covers completions and background threads."""
        if not self._may_take():
            return prompt()
        modes = termios.tcgetattr(0) if os.isatty(0) else None
        with self._undisturbed():
            while death := self._take(Moment(self._number, self._words_for_now())):
                if modes:
                    termios.tcsetattr(0, termios.TCSANOW, modes)
                self.conclude(death)
        try:
            return prompt()
        finally:
            self._repeats = 0
            self._drop()

    # The rest take, revive and drop the standby.

    def _watch(self, request: Request | None) -> None:
        line, self._is_watched = self._kernel.line, True
        self._kernel.tell(protocol.Protecting(line.connect(), request))
        limits = Limits(trace=self._settings().trace, stall_note=None)
        line.tell("protect", os.getpid(), limits, self._spares(), request is not None)

    def _watch_idle_time(self) -> None:
        if self._moment and self._may_take():
            self._watch(None)

    def _check_cuda(self, error: BaseException | None = None, has_run: bool = True) -> None:
        """Treat a dead CUDA context as a death."""
        if self._moment and self._may_take():
            gpu_takeover.end_if_context_is_dead(self._shell, self._kernel, error, has_run)

    def _take(self, moment: Moment, inside: Request | None = None) -> UnisolatedDeath | None:
        """Take a standby. Return None now, and the death if it takes over. `inside` is the running cell."""
        began = time.monotonic()
        if self._moment and not torch_cuda.is_capturing() and cuda_context_is_dead():
            return None  # Only the older standby has the GPU's tensors.
        if self._standbys and self._standbys.are_forked and not gpu.is_started():
            self._drop()  # The monitor is asked anew, since a debugger may have detached.
        try:
            check_room()
            gpu.save(self._shell.user_ns, self._settings().gpu_copy_limit)
            with room_for_descriptors():
                if self._standbys is None:
                    waiting = time.monotonic()
                    self._kernel.line.connect()
                    self._kernel.line.ask("has_standby")
                    began += time.monotonic() - waiting  # A monitor's start is no part of a standby's cost.
                    self._kernel.line.arm(fatal_dump=not blackbox.descriptors())
                    self._standbys = Standbys(self._shell, self._kernel, self._spares, _MOST_SHARED)
                if inside or not (self._is_watched and self._kernel.line.is_connected):
                    self._watch(inside)
                recovery = self._standbys.take(first=True, rewind=False, repeats=self._repeats)
        except (OSError, IsolationError, UnsupportedVersionError) as refusal:
            log("no standby could be taken: %s", refusal)
            self._drop()
            if not self._refusal_shown:
                self._refusal_shown = True
                reason = getattr(refusal, "strerror", None) or refusal
                show_notices([Notice("no-standby", (), _UNPROTECTED.format(reason))])
            return None
        self._moment, self._is_inside, self._refusal_shown = moment, inside is not None, False
        if recovery:
            death = self._recover(recovery, moment, inside)
            if gpu.is_out_of_reach():
                death = gpu_takeover.move_after(
                    death, self._shell, self._kernel, self._standbys, bool(inside)
                )
                self._drop()
            return death
        self._kernel.tell(protocol.Renewed())
        self._taken = time.monotonic()
        self.pace.spend(began, self._taken)
        return None

    def _recover(self, recovery: Recovery, moment: Moment, inside: Request | None) -> UnisolatedDeath:
        self._is_watched = False
        cpython.discard_native_stdout()  # The process that died may have written it since.
        notices = recovery.finish(own=self._spares())
        self._kernel.line.connect()
        report, findings, summary = gather(self._kernel)
        self._kernel.front.resend_widgets(summary.comms)
        self._kernel.line.arm(fatal_dump=not blackbox.descriptors())
        if summary.death_report:
            report = summary.death_report.report
        report, _ = decide(
            report, OutcomeFacts(completed=False, unanswered=findings.stopped_by == "interrupt")
        )
        cancelled = tuple(deaths.cancel_crashed_tasks(report))
        # While the cause of an idle death remains, the monitor ends more threads each time, and at last gives up.
        self._repeats = 0 if cancelled or recovery.has_ended_thread else self._repeats + 1
        since = tuple(request for request in summary.requests if request.number > moment.number)
        report = with_notices(report, *notices, *cancelled)
        death = UnisolatedDeath(report, (inside,) if inside else since, summary.finished)
        if death.unfinished:
            self._repeats = 0
        culprit = report.culprit
        elsewhere = bool(culprit and culprit.tid not in (None, culprit.pid) and not death.unfinished)
        return deaths.place(death, moment, elsewhere or recovery.has_ended_thread, bool(cancelled))

    def _drop(self) -> None:
        standbys, self._standbys, self._moment, self._is_inside = self._standbys, None, None, False
        self._is_watched = False
        if standbys and self._kernel.pid == os.getpid():
            standbys.drop()
            self._kernel.ask(protocol.End())


def _is_cell(result: Any) -> bool:
    """Whether this result is a cell's. Code that is run silently is none, and IPython does not tell of its end."""
    return result is not None and result.info is not None and not result.info.silent


def _has_background_work() -> bool:
    """Whether a thread of the user's is alive, which could die at any moment."""
    own = kernel_threads() | {threading.get_native_id()}
    return any(thread.native_id not in own for thread in cpython.all_threads())
