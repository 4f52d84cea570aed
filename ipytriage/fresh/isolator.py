"""Run one cell in a child, from the kernel's side."""

import ast
import contextlib
import dataclasses
import os
import secrets
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..monitor import Monitor, Watch
from ..monitor.stacks.cell_lines import as_comments, source_below
from ..options import IsolatedCell
from ..outcome import OutcomeFacts, decide
from ..report import Latest, Notice, Report
from ..state import KernelSide, StateError, depart
from . import commit
from .child import serve_copy
from .child.checkpoints import LOCAL
from .interrupts import Interrupts
from .launch import Child, ChildDescriptors, Choice, Spares, foreign_thread
from .messages import Job, MagicCall, Position
from .registrations import registrations
from .relay import Relay
from .reraise import stand_in
from .room import IsolationError, room_for_descriptors
from .scope import scope_of
from .settings import ShellSettings
from .streams import Streams
from .supervisor import ChildResult, ProgressDisplay, Supervisor
from .variables import describe_variables

# It runs a function in a throwaway copy of the kernel, which keeps these descriptors and is told what it lacks.
Copier = Callable[[Collection[int], Callable[[tuple[Notice, ...]], None]], Child]


@dataclass(frozen=True)
class Resume:
    """Where a retry goes on."""

    position: Position
    locals: Mapping[str, Any]


@dataclass(frozen=True)
class RunRequest:
    cell: IsolatedCell
    observer: ProgressDisplay | None = None
    muted: bool = False  # Show none of the cell's output.
    resume: Resume | None = None
    keeper: int | None = None  # For whom a post-mortem copy is kept, if one is wanted.
    probe: Callable[[Any], None] | None = None  # The child calls it with its shell. It is pickled.
    retries_left: bool = False  # A worker's death then rolls back too, so that the retry starts clean.


@dataclass(frozen=True)
class Run:
    report: Report
    died: bool = False
    exception: BaseException | None = None  # The cell's own. Its traceback has been shown.
    show_held: Callable[[], object] | None = None  # Shows a traceback that was to follow the report.
    show_again: Callable[[], None] | None = None  # For `%tb`, where the exception has lost its traceback.
    file: str | None = None  # Of the cell's own frames.
    in_place: bool = False
    magics: tuple[MagicCall, ...] = ()  # For `commit.repeat_magics`.
    checkpoints: int = 0
    resume: Resume | None = None
    names: frozenset[str] = frozenset()  # The variables that the cell could reach.
    interrupted: bool = False  # The user pressed Stop, whatever the cell made of it.


class Isolator:
    """One a kernel. It owns the spares."""

    def __init__(self, shell: Any, monitor: Monitor, copy: Copier) -> None:
        self.shell, self.monitor, self.copy = shell, monitor, copy
        self.spares = Spares(shell)
        self.streams = (sys.stdout, sys.stderr)

    def run(self, request: RunRequest, choice: Choice) -> Run:
        if os.name != "posix":
            raise IsolationError("%%isolate needs Linux or macOS. On Windows, run Jupyter under WSL.")
        try:
            room = room_for_descriptors(may_borrow=request.cell.options.discard)
            with room as limit, Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
                return _Attempt(self, request, choice, limit, interrupts, cleanup).run()
        except StateError as error:
            traceback.clear_frames(error.__traceback__)  # IPython keeps the error, and they hold tensors.
            raise IsolationError(str(error)) from None
        except OSError as error:
            raise IsolationError(
                f"The cell could not be isolated: {error}. No variable was changed."
            ) from error

    def close(self) -> None:
        self.spares.close()
        self.monitor.close()


@dataclass
class _Attempt:
    isolator: Isolator
    request: RunRequest
    choice: Choice
    descriptor_limit: int | None
    interrupts: Interrupts
    cleanup: contextlib.ExitStack
    ending: ChildResult = field(default_factory=ChildResult)
    unsettled: KernelSide | None = None  # Neither committed nor rolled back yet.
    unfinished: Watch | None = None

    def run(self) -> Run:
        shell, cell = self.isolator.shell, self.request.cell
        self.cleanup.callback(self._abandon)
        number = shell.displayhook.prompt_count
        source = _python_source(shell, cell)
        shown = source or as_comments(cell.header) + cell.body
        file = shell.compile.cache(shown, number, raw_code=cell.text or cell.body)
        kernel_side = None
        if self.choice.backend == "fresh":
            with self.interrupts.raising():
                extras = registrations(shell) | dict(
                    self.request.resume.locals if self.request.resume else {}
                )
                kernel_side = self.unsettled = depart(scope_of(shell), source or "", extras, self._status)
        job, descriptors = self._make_job(kernel_side, file, number)

        watch = self.unfinished = self.isolator.monitor.watch(cell.options.limits)
        child_descriptors = self.cleanup.enter_context(contextlib.closing(ChildDescriptors()))
        child = self._start(child_descriptors, watch)
        streams = Streams(child_descriptors.outputs, cell.options.output_limit, self.request.muted)
        relay = Relay(shell, self.request.muted)
        # If the attempt fails, there is no report for the cell's traceback to wait for.
        self.cleanup.push(lambda failure, *_: relay.held.release() if failure else None)
        with contextlib.closing(child):
            child_descriptors.hand_over()
            observer = self.request.observer
            Supervisor(
                child,
                child_descriptors,
                watch,
                streams,
                relay,
                self.interrupts,
                observer,
                job,
                descriptors,
                self.ending,
            ).run()
        notices = streams.finish()
        report, died = self._finish(watch, streams)
        if self.ending.failure:
            relay.restore_widgets()
            crowded = f" {kernel_side.crowded}" if kernel_side and kernel_side.crowded else ""
            raise IsolationError(
                f"{self.ending.failure}{crowded} No variable was changed. Run it without %%isolate."
            )
        report = dataclasses.replace(
            report, notices=report.notices + notices + _native_notices(report, kernel_side)
        )
        if kernel_side and report.outcome != "finished":
            report = dataclasses.replace(
                report, variables=describe_variables(shell.user_ns, kernel_side.names)
            )
        self.unsettled = None
        if died and not report.signal:
            relay.held.release()
        run = (self._roll_back if died else self._commit)(report, kernel_side, relay)
        if kernel_side:
            self.isolator.spares.catch_up()
        names = kernel_side.names if kernel_side else frozenset()
        return dataclasses.replace(run, file=file, names=names, interrupted=self.interrupts.count > 0)

    def _status(self, text: str) -> None:
        if self.request.observer:
            self.request.observer.status(text)

    def _make_job(
        self, kernel_side: KernelSide | None, file: str, number: int
    ) -> tuple[Job, tuple[int, ...]]:
        request = self.request
        scratch = os.path.join(_temporary_folder(), f"ipytriage-{secrets.token_hex(6)}")
        self.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        job = Job(
            body=request.cell.body,
            header=request.cell.header,
            file=file,
            number=number,
            terminals=(sys.stdout.isatty(), sys.stderr.isatty()),
            scratch=scratch,
            discard=request.cell.options.discard,
            descriptor_limit=self.descriptor_limit,
            keeper=request.keeper,
            probe=request.probe,
            position=request.resume.position if request.resume else None,
        )
        if kernel_side is None:
            return job, ()
        with self.interrupts.raising():
            thread = foreign_thread()
            # The driver's and autograd's native threads touch no tensor while the kernel waits.
            kernel_side.make_way(thread if any(one.name == thread for one in threading.enumerate()) else None)
            packed = self.cleanup.enter_context(
                contextlib.closing(kernel_side.pack(undisturbed=thread is None))
            )
        settings, last = ShellSettings.of(self.isolator.shell), Latest.report
        return dataclasses.replace(job, packed=packed.data, settings=settings, last_report=last), packed.fds

    def _start(self, child_descriptors: ChildDescriptors, watch: Watch) -> Child:
        isolator, descriptors = self.isolator, [*child_descriptors.theirs, *watch.fds]
        self.interrupts.check()
        if self.choice.backend == "fresh":
            return isolator.spares.start(
                self.request.cell.options, watch.ticket, descriptors, self.interrupts
            )

        def serve(lacks: tuple[Notice, ...]) -> None:
            serve_copy(isolator.shell, watch.ticket, descriptors, isolator.streams, lacks)

        return isolator.copy(descriptors, serve)

    def _finish(self, watch: Watch, streams: Streams) -> tuple[Report, bool]:
        ending, ended = self.ending, self.ending.ended
        self.unfinished = None
        # Once all of the changes have come, how the child then exits does not matter.
        returncode = 0 if ended else ending.returncode
        report = watch.finish(
            returncode,
            ended is not None,
            ended.raised if ended else None,
            streams.last_errors(died=not ended),
        )
        if ending.phase == "sending" and report.stopped_by == "memory-limit" and not ending.checkpoint:
            ending.failure = "The cell finished, but there is no room for a copy of its changes."
        facts = OutcomeFacts(
            completed=ended is not None,
            phase=ending.phase,
            interrupted=self.interrupts.count > 0,
            unanswered=ending.stopped,
            fatal=bool(ended and ended.fatal),
            retries_left=self.request.retries_left,
            discard=self.request.cell.options.discard,
            checkpointed=ending.checkpoint is not None,
        )
        return decide(report, facts)

    def _commit(self, report: Report, kernel_side: KernelSide | None, relay: Relay) -> Run:
        """For a cell that came to its end. It may have sent nothing back, as under `--discard`."""
        shell, ending, ended = self.isolator.shell, self.ending, self.ending.ended
        assert ended
        if kernel_side and ending.packed:
            returned = commit.commit(shell, kernel_side, ending.packed, ended)
            notices, extras = commit.as_notices(returned.notices), returned.extras
        else:
            report = dataclasses.replace(report, state="checkpoint" if ending.checkpoint else "rolled-back")
            report, notices, extras = self._roll_back(report, kernel_side, relay).report, (), {}
        # A notice that names the variable says more than one that only saw a thread running.
        notices += tuple(
            notice for notice in ended.notices if not (notices and notice.code == "left-running")
        )
        exception = extras.get("exception")
        if report.exception and not isinstance(exception, BaseException):
            exception = stand_in(report.exception.type.rpartition(".")[2], report.exception.message)
        return Run(
            dataclasses.replace(report, notices=report.notices + notices),
            exception=exception,
            show_held=relay.held.release,
            show_again=relay.show_traceback,
            magics=ended.magics if ending.packed else (),
            checkpoints=ending.checkpoints,
        )

    def _roll_back(self, report: Report, kernel_side: KernelSide | None, relay: Relay) -> Run:
        ending, resume = self.ending, self.request.resume
        if kernel_side and ending.checkpoint:
            returned = kernel_side.commit(ending.checkpoint)
            notices, resume = commit.as_notices(returned.notices), None
            if ending.position:
                lost = ending.position.lost.union(*(notice.names for notice in notices))
                kept = {name: value for name, value in returned.extras.items() if name.startswith(LOCAL)}
                resume = Resume(dataclasses.replace(ending.position, lost=lost), kept)
        else:
            notices = commit.as_notices(kernel_side.rollback() if kernel_side else ())
        relay.restore_widgets()
        report = dataclasses.replace(report, notices=report.notices + notices)
        return Run(report, died=True, checkpoints=ending.checkpoints, resume=resume)

    def _abandon(self) -> None:
        self.ending.close()
        if self.unfinished:
            self.unfinished.abandon()
        if self.unsettled and (notices := self.unsettled.rollback()):
            raise IsolationError(" ".join(["The cell did not finish.", *(notice.text for notice in notices)]))


def _python_source(shell: Any, cell: IsolatedCell) -> str | None:
    """The cell with its magics made calls. None if it has a syntax error, which the child then shows."""
    try:
        source = source_below(cell.header, shell.transform_cell, cell.body)
        ast.parse(source)
    except Exception:  # Input transformers are the user's to extend, so they can raise anything.
        return None
    return source


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # None is writable. Only a cell that needs one has to fail.
        return os.curdir


def _native_notices(report: Report, kernel_side: KernelSide | None) -> tuple[Notice, ...]:
    if not (kernel_side and kernel_side.uses_native_library and report.outcome == "crashed"):
        return ()
    text = (
        "The cell ran in a fresh interpreter, where a native library starts afresh. If an earlier cell set it "
        "up or got a pointer from it, that may be the cause: do so in this cell too."
    )
    return (Notice("native-state", (), text),)
