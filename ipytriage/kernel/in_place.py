"""A cell's life on the `fork` back end.

take a standby ──> run the cell ──> it ends: drop the standby
      │                 └── checkpoint: take another, and go on
      └── in the standby, after a death: recover, then retry from here or unwind the cell;
          with CUDA, leave either to a new child kernel
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import getpass
import linecache
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from .. import blackbox
from ..common import protocol
from ..common.logs import suppress
from ..compat import dataloader, torch_cuda
from ..compat.pools import Pools
from ..compat.shell_memory import frames_of
from ..fresh import IsolatedCell, Run, reraise
from ..fresh.child.main import synchronise_cuda
from ..fresh.child.shell import timed_sources
from ..fresh.child.streams import unbuffer_native_stdout
from ..fresh.held import HeldOutputs, ends_cell
from ..fresh.room import IsolationError, room_for_descriptors
from ..monitor import describe_exception
from ..monitor.findings import Raised
from ..outcome import OutcomeFacts, Retries, decide
from ..report import Notice, Report
from ..state import cuda_context_is_dead, is_sticky_cuda_error
from ..views import show_notices
from . import gpu, gpu_retry, gpu_takeover
from .child import ChildKernel, ChildTerminal
from .evidence import gather
from .gpu_retry import Follower, Place, Sequel
from .program import Program, replaced
from .proxy import as_cache_entries
from .recovery import Recovery
from .signals import HeldSignals, handled_by
from .standby import Standbys

if TYPE_CHECKING:
    from .restart import Arrival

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
    """None could be taken, so the cell has not run."""


class _Died(BaseException):
    """Unwinds a cell from the checkpoint that it went back to, so that its `with` blocks end."""


class InPlace:
    current: ClassVar[InPlace | None] = None
    sequel: ClassVar[Sequel | None] = None  # For the next cell, which has died in an earlier process.

    def __init__(
        self, shell: Any, kernel: ChildKernel, cell: IsolatedCell, program: Program, spares: Collection[int]
    ) -> None:
        self._shell, self._kernel, self._line = shell, kernel, kernel.line
        self._cell, self._options, self._program, self._spares = cell, cell.options, program, spares
        linecache.cache.update(as_cache_entries(timed_sources(cell.body)))
        self._standbys = Standbys(shell, kernel, lambda: spares)
        self._retries = Retries(cell.options.retry, inherits_damage=True)
        self._signals, self.thread = HeldSignals(), threading.get_ident()
        self._checkpoints = 0  # Of this attempt.
        self._at_checkpoint = self._unwound = self._interrupted = False
        self._lacks_gpu_copy = False  # Of the newest standby.
        self._is_called = any(frames_of(shell, "run_cell_magic"))  # By other code, and not typed as a cell.
        self._follower: Follower | None = None
        self._put_modes_back = gpu_retry.torch_modes()
        self._death: Report | None = None
        self._notices: list[Notice] = []
        self._held = HeldOutputs()

    async def run(self) -> Run:
        sequel, InPlace.sequel = InPlace.sequel, None
        if sequel:
            self._retries, self._notices = sequel.retries, list(sequel.notices)
            self._death, self._interrupted = sequel.death, sequel.interrupted
        if sequel and self._death:
            self._program.file = sequel.file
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
                            place, file = sequel.place if sequel else Place(), self._program.file
                            self._follower = Follower(self._shell, self._cell, file, place, self.checkpoint)
                            watching.enter_context(self._follower.following())
                        self._save_gpu(first=True)  # It must not count towards the cell's limits.
                        self._begin()
                        if sequel:
                            self._kernel.tell(protocol.Status(self._retries.status))
                        self._protect(first=True)
                except _Died:
                    return self._dead()
                except OSError as refusal:
                    self._end(None)
                    raise NoStandbyError(refusal.strerror or str(refusal)) from None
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
            except (OSError, IsolationError) as error:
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
        """Take a standby. In that standby, after a death, this returns for a retry or else raises _Died."""
        starts = first
        while recovery := self._take(first, after_death=starts and bool(self._retries.attempts)):
            death, is_final = self._after_death(recovery)
            checkpoints, self._checkpoints, starts = self._checkpoints, 0, True
            is_retried = not is_final and self._retries.follow(death, checkpoints, self._interrupted)
            if gpu.is_out_of_reach():
                self._move(None if is_retried else self._retries.sum_up(death))
                if is_retried:  # The move has failed, and the cell cannot go on without the GPU.
                    self._retries.attempts.pop()
                is_retried = False
            if not is_retried:
                self._death = death if is_final else self._retries.sum_up(death)
                if not first:  # The cell's own clean-up is about to run, and may die as well.
                    self._begin()
                    self._standbys.keep_only_first()
                    self._kernel.tell(protocol.Testament(self._death, final=True))
                    self._line.tell("start")
                raise _Died
            self._begin()
            self._kernel.tell(protocol.Status(self._retries.status))
        if starts:
            self._line.tell("start")

    def _take(self, first: bool, after_death: bool) -> Recovery | None:
        try:
            return self._standbys.take(first, rewind=self._retries.are_left)
        except OSError:
            if not after_death:
                raise
            # The standby that was just used is still there, but does not know of this attempt.
            self._retries.allowed = 0
            return None

    def _save_gpu(self, first: bool) -> None:
        problem = gpu.save(self._shell.user_ns, None)
        if problem and first:
            show_notices([Notice("gpu-not-saved", (), _NOTICES["gpu-not-saved"].format(problem))])
        elif problem and not self._lacks_gpu_copy:  # The older standby has the GPU's tensors.
            raise OSError(f"it would lack the GPU's tensors: {problem}")
        self._lacks_gpu_copy = problem is not None

    def _move(self, death: Report | None) -> None:
        """A new child kernel shows the death, or with none, retries. This returns only if that fails."""
        follower = self._follower
        place, risks = (follower.place, follower.after_death) if follower else (Place(), ())
        if self._at_checkpoint:
            risks = risks or gpu_retry.blocks_left_open(self._program.file)
        if risks:
            self._put_modes_back()
        if self._is_called and not death:
            self._note("caller-ended")
        notices, file = (*self._notices, *risks), self._program.file
        sequel = Sequel(self._retries, notices, death, file, self._interrupted, Place(place.position))
        then, extras = functools.partial(_go_on, self._cell, sequel), None if death else dict(place.extras)
        self._signals.release(deliver=False)  # The move may take long, and Stop ends it.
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
                if (
                    self._kernel.pid != os.getpid()
                ):  # The cell called os.fork(), and that copy ran on to its end.
                    os._exit(0)
                publisher = self._shell.display_pub
                with replaced(publisher, "publish", functools.partial(self._held.follow, publisher.publish)):
                    self._program.draw_figures()
                error = synchronise_cuda(self._shell) or error
            finally:
                self._signals.hold()
        except KeyboardInterrupt as interrupt:  # It landed just outside the cell's own code.
            self._signals.hold()
            self._shell._showtraceback(KeyboardInterrupt, interrupt, ["KeyboardInterrupt"])
            return interrupt
        if self._death:
            self._end(None)
            if not self._unwound:
                self._note("death-caught")
        return error

    def _finished(self, error: BaseException | None) -> Run:
        raised = None if error is None else describe_exception(error, self._shell.user_ns)
        fatal = error is not None and is_sticky_cuda_error(error)
        report, died = decide(*self._end(os.getpid(), completed=True, raised=raised, fatal=fatal)[:2])
        if died and self._line.ask("has_standby"):  # Only a standby has the state to go back to.
            if not report.signal:
                self._held.release()
            self._kernel.tell(protocol.Testament(report))
            os.kill(os.getpid(), signal.SIGKILL)
        if error is not None:
            dataloader.forget_dead_workers()
        self._notices += self._follower.notices if self._follower else ()
        report = self._retries.sum_up(replace(report, state="committed"))
        return self._as_run(report, exception=error, show_held=self._held.release)

    def _dead(self) -> Run:
        assert self._death
        return self._as_run(self._death, died=True)

    def _as_run(self, report: Report, **facts: Any) -> Run:
        report = replace(report, notices=tuple(dict.fromkeys((*report.notices, *self._notices))))
        return Run(report, interrupted=self._interrupted, **facts)

    def _after_death(self, recovery: Recovery) -> tuple[Report, bool]:
        """Returns the death's report, and whether it is that of a cell which is already being unwound."""
        self._notices += recovery.finish(own=self._spares)
        if self._follower:
            self._follower.took_over()
        if self._kernel.monitor.pid:
            self._line.connect()
        report, facts, summary = self._end(None)
        self._kernel.front.resend_widgets(summary.comms)
        if summary.testament is None:
            return decide(report, facts)[0], False
        report = summary.testament.report
        if summary.testament.final:
            self._note("clean-up-died")
        return replace(
            report, state="checkpoint" if self._at_checkpoint else "rolled-back"
        ), summary.testament.final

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
            retries_left=self._retries.are_left and not self._interrupted,
            checkpointed=self._at_checkpoint,
        )
        return report, facts, summary

    def _note(self, code: str, detail: str = "") -> None:
        if (notice := Notice(code, (), _NOTICES[code].format(detail))) not in self._notices:
            self._notices.append(notice)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """The few things that have to be seen from inside while the cell runs."""
        shell, kernel = self._shell, getattr(self._shell, "kernel", None)
        asking = [(kernel, "_input_request")] if kernel else [(builtins, "input"), (getpass, "getpass")]
        hooks: list[tuple[Any, str, Callable[..., Any]]] = [
            (owner, name, self._ask_user) for owner, name in asking
        ]
        hooks += [
            (shell, "showtraceback", self._format_traceback),
            (shell, "_showtraceback", self._show_traceback),
        ]
        hooks += [(shell.compile, "cache", self._compile)]
        if isinstance(self._kernel.front, ChildTerminal) and hasattr(sys.stdout, "__dict__"):
            hooks += [(sys.stdout, "write", self._print)]
        unbuffer_native_stdout()
        with contextlib.ExitStack() as stack:
            for owner, name, hook in hooks:
                if original := getattr(owner, name, None):
                    stack.enter_context(replaced(owner, name, functools.partial(hook, original)))
            yield

    def _ask_user(self, ask: Callable[..., str], *arguments: Any, **named: Any) -> str:
        """The time limits do not run while the cell waits for the user."""
        is_ours = InPlace.current is self and threading.get_ident() == self.thread and ChildKernel.here()
        self._line.tell("pause", True) if is_ours else None
        try:
            return ask(*arguments, **named)
        finally:
            self._line.tell("pause", False) if is_ours else None

    def _format_traceback(self, show: Callable[..., None], *arguments: Any, **named: Any) -> None:
        if isinstance(sys.exc_info()[1], _Died):
            self._unwound = True
            return
        # IPython gives up on a traceback if anything is raised meanwhile, as torch does for each dead worker.
        with handled_by(lambda *_: None, *filter(lambda n: callable(signal.getsignal(n)), [signal.SIGCHLD])):
            show(*arguments, **named)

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
        """In a terminal the proxy does not see stdout, and a buffer would lose the last of it."""
        count = write(text)
        with suppress(AttributeError):
            sys.__stdout__.flush()  # type: ignore[union-attr]
        self._kernel.tell(protocol.Touch())
        return count


async def _go_on(cell: IsolatedCell, sequel: Sequel, arrival: Arrival) -> None:
    """In the new child kernel."""
    shell, position = arrival.shell, sequel.place.position
    if position:
        position = replace(position, lost=position.lost.union(*(notice.names for notice in arrival.notices)))
    place = Place(position, arrival.kept or {})
    InPlace.sequel = replace(sequel, notices=(*sequel.notices, *arrival.notices), place=place)
    error = await arrival.controller.isolate(cell, lambda: Program.of_cell(shell, cell, may_wait=True))
    if error is not None:
        reraise(shell, error)
