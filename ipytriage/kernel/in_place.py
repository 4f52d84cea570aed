"""The steps of an isolated cell on the `fork` back end.

take a standby ──> run the cell ──> it ends: drop the standby
      │                 └── checkpoint: take another, and go on
      └── in the standby, after a death: recover, then retry from here or unwind the cell;
          with CUDA, leave either to a new child kernel

A standby resumes inside the cell's own stack, and cannot return to the runner before a retry. So the runner lends its
Decider, to which this module gives the facts of each attempt.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from .. import blackbox
from ..common import protocol
from ..common.logs import log, suppress
from ..common.signal_handlers import HeldSignals, show_undisturbed
from ..compat import dataloader, torch_cuda
from ..compat.checks import UnsupportedVersionError
from ..compat.ipython_shell import REQUEST_INPUT, SHOW_TRACEBACK
from ..compat.pools import Pools
from ..compat.shell_memory import frames_of
from ..errors import IsolationError
from ..fresh import IsolatedCell, Run, reraise
from ..fresh.child.shell import timed_sources
from ..fresh.child.streams import unbuffer_native_stdout
from ..fresh.isolator import Resume
from ..fresh.room import room_for_descriptors
from ..fresh.scope import cache_sources
from ..fresh.tracebacks import HeldOutputs, ends_cell, show_stop, synchronise_cuda
from ..monitor import describe_exception
from ..monitor.findings import Raised
from ..report import Notice, Report
from ..state import cuda_context_is_dead, is_sticky_cuda_error
from ..views import show_notices
from . import gpu, gpu_retry, gpu_takeover
from .child import ChildKernel, ChildTerminal
from .deaths import gather
from .gpu_retry import InPlaceReplay, MovedCell
from .outcome import Decider, OutcomeFacts
from .program import Program, replaced
from .recovery import Recovery
from .standby import Standbys

if TYPE_CHECKING:
    from .restart import RestartContext

_NOTICES = {
    "checkpoint-skipped": "A checkpoint was skipped, because {}. After a death the cell goes back further.",
    "gpu-not-saved": "The GPU's tensors will not be rolled back if this cell dies, because {}.",
    "caller-ended": "The retry ran in a new process, so the code that had called `%%isolate` did not go on after it.",
    "death-caught": (
        "The cell went back to its last checkpoint, and was to stop there. A bare `except:` let it run on, so "
        "your variables are from later. Write `except Exception:`."
    ),
    "clean-up-died": (
        "On the way out from the last checkpoint, the cell's `finally` or `with` blocks died too. So your "
        "variables went back to before the cell."
    ),
}


class NoStandbyError(Exception):
    """No standby could be taken, so the cell has not run."""


class _Died(BaseException):
    """Unwinds a cell from the checkpoint that it went back to, so that its `with` blocks end."""


class InPlace:
    current: ClassVar[InPlace | None] = None
    moved: ClassVar[MovedCell | None] = None  # The next cell has died in an earlier process, if this is set.

    def __init__(
        self,
        shell: Any,
        kernel: ChildKernel,
        cell: IsolatedCell,
        program: Program,
        spares: Collection[int],
        decider: Decider,
    ) -> None:
        self._shell, self._kernel, self._line, self._decider = shell, kernel, kernel.line, decider
        self._cell, self._options, self._program, self._spares = cell, cell.options, program, spares
        cache_sources(timed_sources(cell.body))
        self._standbys = Standbys(shell, kernel, lambda: spares)
        self._signals, self.thread = HeldSignals(), threading.get_ident()
        self._checkpoints = 0  # This counts the checkpoints of the current attempt.
        self._at_checkpoint = self._unwound = self._interrupted = False
        self._lacks_gpu_copy = False  # The newest standby has no copy of the GPU's memory.
        # Other code has called the magic, as opposed to the user typing it as a cell.
        self._is_called = any(frames_of(shell, "run_cell_magic"))
        self._replay: InPlaceReplay | None = None
        self._put_modes_back = gpu_retry.torch_modes()
        self._death: Report | None = None
        self._notices: list[Notice] = []
        self._held = HeldOutputs()

    async def run(self) -> Run:
        moved, InPlace.moved = InPlace.moved, None
        if moved:
            self._decider, self._notices = moved.decider, list(moved.notices)
            self._death, self._interrupted = moved.death, moved.interrupted
        if moved and self._death:
            self._program.file = moved.file
            return self._dead()
        if not torch_cuda.is_capturing() and cuda_context_is_dead():
            raise IsolationError(f"The cell has not run, because {gpu.DEAD_CONTEXT}.")
        InPlace.current = self
        self._signals.hold()
        try:
            with contextlib.ExitStack() as watching:
                try:
                    with room_for_descriptors():
                        watching.enter_context(self._kernel.capturing())
                        watching.enter_context(self._watching())
                        if self._options.retry and gpu.may_start():
                            resume, file = moved.resume if moved else Resume(), self._program.file
                            self._replay = InPlaceReplay(
                                self._shell, self._cell, file, resume, self.checkpoint
                            )
                            watching.enter_context(self._replay.following())
                        # This comes first, so that it does not count towards the cell's limits.
                        self._save_gpu(first=True)
                        self._begin()
                        if moved:
                            self._kernel.tell(protocol.Status(self._decider.status))
                        self._protect(first=True)
                except _Died:
                    return self._dead()
                except (OSError, UnsupportedVersionError) as refusal:
                    self._end(None)
                    raise NoStandbyError(getattr(refusal, "strerror", None) or str(refusal)) from None
                error = await self._run_program()
                return self._dead() if self._death else self._finished(error)
        finally:
            InPlace.current = None
            self._standbys.drop()
            self._signals.release(deliver=False)

    def checkpoint(self) -> None:
        if self._kernel.pid != os.getpid():  # A worker's state is not the kernel's.
            return
        if self._death:
            raise _Died
        if threading.get_ident() != self.thread:
            self._note("checkpoint-skipped", "it was not taken in the cell's own thread")
        else:
            self._signals.hold()
            before = self._checkpoints, self._at_checkpoint
            try:
                self._checkpoints, self._at_checkpoint = self._checkpoints + 1, True
                with room_for_descriptors():
                    self._save_gpu(first=False)
                    self._protect(first=False)
            except gpu.DeadContextError as error:  # CUDA reports errors late, and this one is the cell's.
                self._checkpoints, self._at_checkpoint = before
                raise (error.__cause__ or error).with_traceback(None) from None
            except (OSError, IsolationError, UnsupportedVersionError) as error:
                self._checkpoints, self._at_checkpoint = before
                self._note("checkpoint-skipped", f"no standby could be taken ({error})")
            finally:
                self._signals.release(deliver=self._death is None)

    def _begin(self) -> None:
        """Start an attempt."""
        monitor = self._line.connect()
        self._line.arm(fatal_dump=not blackbox.descriptors())
        self._kernel.tell(protocol.Begin(self._options.output_limit, monitor))
        self._kernel.send_sources()
        workers = [child.pid for child in Pools.find().children]
        self._line.tell("begin", os.getpid(), self._options.limits, workers, self._spares)

    def _protect(self, first: bool) -> None:
        """Take a standby. If it takes over, this returns in it for a retry, or else raises _Died."""
        starts = first
        while recovery := self._take(first, after_death=starts and bool(self._decider.attempts)):
            death, is_final = self._after_death(recovery)
            checkpoints, self._checkpoints, starts = self._checkpoints, 0, True
            is_retried = not is_final and self._decider.retry_follows(death, checkpoints, self._interrupted)
            if gpu.is_out_of_reach():
                self._move(None if is_retried else self._decider.sum_up(death))
                if is_retried:  # The move has failed, and the cell cannot go on without the GPU.
                    self._decider.attempts.pop()
                is_retried = False
            if not is_retried:
                self._death = death if is_final else self._decider.sum_up(death)
                if not first:  # The cell's own clean-up is about to run, and may die as well.
                    self._begin()
                    self._standbys.keep_only_first()
                    self._kernel.tell(protocol.DeathReport(self._death, final=True))
                    self._line.tell("start")
                raise _Died
            self._begin()
            self._kernel.tell(protocol.Status(self._decider.status))
        if starts:
            self._line.tell("start")

    def _take(self, first: bool, after_death: bool) -> Recovery | None:
        try:
            return self._standbys.take(first, rewind=self._decider.may_retry)
        except OSError:
            if not after_death:
                raise
            # The standby that was just used is still there, but does not know of this attempt.
            self._decider.retries = 0
            return None

    def _save_gpu(self, first: bool) -> None:
        problem = gpu.save(self._shell.user_ns, None)
        if problem and first:
            show_notices([Notice("gpu-not-saved", (), _NOTICES["gpu-not-saved"].format(problem))])
        elif problem and not self._lacks_gpu_copy:  # The older standby has the GPU's tensors.
            raise OSError(f"it would lack the GPU's tensors: {problem}")
        self._lacks_gpu_copy = problem is not None

    def _move(self, death: Report | None) -> None:
        """Have a new child kernel show the death, or retry if it is None. This returns only on failure."""
        replay = self._replay
        resume, risks = (replay.resume, replay.after_death) if replay else (Resume(), ())
        if self._at_checkpoint:
            risks = risks or gpu_retry.blocks_left_open(self._program.file)
        if risks:
            self._put_modes_back()
        if self._is_called and not death:
            self._note("caller-ended")
        notices, file = (*self._notices, *risks), self._program.file
        moved = MovedCell(self._decider, notices, death, file, self._interrupted, Resume(resume.position))
        then, extras = functools.partial(_go_on, self._cell, moved), None if death else dict(resume.extras)
        self._signals.release(deliver=False)  # The restart may take long, so Stop must work.
        try:
            self._notices.append(gpu_takeover.move(self._shell, self._kernel, self._standbys, then, extras))
        finally:
            self._signals.hold()

    async def _run_program(self) -> BaseException | None:
        error: BaseException | None
        try:
            try:
                self._signals.release()
                error = await self._program.run()
                if self._kernel.pid != os.getpid():
                    os._exit(0)  # The cell called os.fork(), and this copy ran on to its end.
                publisher = self._shell.display_pub
                with replaced(publisher, "publish", functools.partial(self._held.follow, publisher.publish)):
                    self._program.draw_figures()
                error = synchronise_cuda(self._shell) or error
            finally:
                self._signals.hold()
        except KeyboardInterrupt as stop:  # Stop landed just outside the cell's own code.
            self._signals.hold()
            return show_stop(self._shell, stop)
        if self._death:
            self._end(None)
            if not self._unwound:
                self._note("death-caught")
        return error

    def _finished(self, error: BaseException | None) -> Run:
        raised = None if error is None else describe_exception(error, self._shell.user_ns)
        fatal = error is not None and is_sticky_cuda_error(error)
        report, facts, _ = self._end(os.getpid(), completed=True, raised=raised, fatal=fatal)
        report, died = self._decider.decide(report, facts)
        if died and self._line.ask("has_standby"):  # Only a standby has the state to go back to.
            if not report.signal:
                self._held.release()
            self._kernel.die_with(report)
        if error is not None:
            dataloader.forget_dead_workers()
        self._notices += self._replay.notices if self._replay else ()
        report = self._decider.sum_up(report, stayed_in_place=True)
        return self._as_run(report, exception=error, show_held=self._held.release)

    def _dead(self) -> Run:
        assert self._death
        return self._as_run(self._death, died=True)

    def _as_run(self, report: Report, **facts: Any) -> Run:
        report = replace(report, notices=tuple(dict.fromkeys((*report.notices, *self._notices))))
        return Run(report, interrupted=self._interrupted, **facts)

    def _after_death(self, recovery: Recovery) -> tuple[Report, bool]:
        """Return the death's report, and whether the cell died while it was already being unwound."""
        self._notices += recovery.finish(own=self._spares)
        if self._replay:
            self._replay.took_over()
        if self._kernel.monitor.pid:
            self._line.connect()
        report, facts, summary = self._end(None)
        self._kernel.front.resend_widgets(summary.comms)
        left = summary.death_report
        if is_final := bool(left and left.final):
            self._note("clean-up-died")
        return self._decider.after_takeover(report, facts, left.report if left else None), is_final

    def _end(
        self, pid: int | None, completed: bool = False, raised: Raised | None = None, fatal: bool = False
    ) -> tuple[Report, OutcomeFacts, protocol.Summary]:
        """End an attempt, and gather what the monitor, the proxy and the black box have of it."""
        report, findings, summary = gather(self._kernel, pid, completed, raised)
        self._interrupted |= summary.interrupts > 0
        facts = OutcomeFacts(
            completed,
            interrupted=summary.interrupts > 0,
            unanswered=findings.stopped_by == "interrupt",
            fatal=fatal,
            checkpointed=self._at_checkpoint,
        )
        return report, facts, summary

    def _note(self, code: str, detail: str = "") -> None:
        if (notice := Notice(code, (), _NOTICES[code].format(detail))) not in self._notices:
            log("notice: %s", code)
            self._notices.append(notice)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Install the few hooks that see the cell's prompts, tracebacks and compiled code while it runs."""
        shell, kernel = self._shell, getattr(self._shell, "kernel", None)
        asking = [(kernel, REQUEST_INPUT.name)] if kernel else [(builtins, "input"), (getpass, "getpass")]
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            *((owner, name, self._ask_user) for owner, name in asking),
            (shell, "showtraceback", self._format_traceback),
            (shell, SHOW_TRACEBACK.name, self._show_traceback),
            (shell.compile, "cache", self._compile),
        ]
        if isinstance(self._kernel.front, ChildTerminal) and hasattr(sys.stdout, "__dict__"):
            hooks += [(sys.stdout, "write", self._print)]
        unbuffer_native_stdout()
        with contextlib.ExitStack() as stack:
            for owner, name, hook in hooks:
                if original := getattr(owner, name, None):
                    stack.enter_context(replaced(owner, name, functools.partial(hook, original)))
            yield

    def _ask_user(self, ask: Callable[..., str], *arguments: Any, **named: Any) -> str:
        """Pause the time limits while the cell waits for the user."""
        is_ours = InPlace.current is self and threading.get_ident() == self.thread and ChildKernel.here()
        self._line.tell("pause", True) if is_ours else None
        try:
            return ask(*arguments, **named)
        finally:
            self._line.tell("pause", False) if is_ours else None

    def _format_traceback(self, show: Callable[..., None], *arguments: Any, **named: Any) -> None:
        if isinstance(sys.exc_info()[1], _Died):
            self._unwound = True
        else:
            show_undisturbed(show, *arguments, **named)

    def _show_traceback(self, show: Callable[..., None], kind: type, error: object, lines: list[str]) -> None:
        self._held.release()
        if self._death:  # The cell's clean-up has raised. The death is the error to show.
            self._unwound = True
        elif ends_cell(self._shell, error, self._program.file, self._cell.body):
            self._held.hold(show, kind, error, lines)
        else:
            show(kind, error, lines)

    def _compile(self, cache: Callable[..., str], *arguments: Any, **named: Any) -> str:
        file = cache(*arguments, **named)
        self._kernel.send_sources()
        return file

    def _print(self, write: Callable[[str], int], text: str) -> int:
        """Flush each write in a terminal, where the proxy does not see stdout and a death would lose the buffer."""
        count = write(text)
        with suppress(AttributeError):
            sys.__stdout__.flush()  # type: ignore[union-attr]
        self._kernel.tell(protocol.Touch())
        return count


async def _go_on(cell: IsolatedCell, moved: MovedCell, context: RestartContext) -> None:
    """In the new child kernel, show the cell's death or retry it."""
    shell, position = context.shell, moved.resume.position
    resume = Resume(position.without(context.notices) if position else None, context.kept or {})
    InPlace.moved = replace(moved, notices=(*moved.notices, *context.notices), resume=resume)
    error = await context.controller.isolate(cell, lambda: Program.of_cell(shell, cell, may_wait=True))
    if error is not None:
        reraise(shell, error)
