"""The kernel's side of one attempt at a cell in a child. It gathers the facts, and the runner decides on them."""

import ast
import contextlib
import importlib
import os
import secrets
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..common.logs import log, suppress
from ..errors import IsolationError
from ..monitor import Monitor, Watch
from ..monitor.stacks.cell_lines import as_comments, source_below
from ..options import IsolatedCell
from ..report import Latest, Notice, Report
from ..state import KernelSide, PackedMessage, Returned, StateError, start_in_kernel
from .child.checkpoints import LOCAL
from .child.main import serve_copy
from .interrupts import Interrupts
from .launch.process import Child, ChildDescriptors, foreign_thread
from .launch.spare import Spares
from .messages import Ended, Job, MagicCall, Position
from .relay import Relay
from .room import room_for_descriptors
from .scope import as_notices, register, registrations, scope_of
from .settings import INLINE_BACKEND, ShellSettings, plots_inline
from .streams import Streams
from .supervisor import ChildResult, ProgressDisplay, Supervisor
from .tracebacks import stand_in
from .variables import describe_variables

_NATIVE_STATE = (
    "The cell ran in a fresh interpreter, where a native library starts afresh. If an earlier cell set it "
    "up or got a pointer from it, that may be the cause: do so in this cell too."
)
# Such a function takes descriptors to keep, and a function to run in a throwaway copy of the kernel. The latter
# is given the notices of what the copy lacks.
MakeCopy = Callable[[Collection[int], Callable[[tuple[Notice, ...]], None]], Child]


@dataclass(frozen=True)
class Choice:
    """The back end that the runner has chosen for a cell."""

    backend: Literal["fork", "fresh"]
    reason: str
    ignored_hazard: str | None = None  # Why the fork that the user asked for may misbehave.


@dataclass(frozen=True)
class Resume:
    """Where a replayed retry goes on. With no position, that is the cell's start."""

    position: Position | None = None
    extras: Mapping[str, Any] = field(
        default_factory=dict
    )  # The locals of the functions around it, and more.


@dataclass(frozen=True)
class RunRequest:
    cell: IsolatedCell
    observer: ProgressDisplay | None = None
    muted: bool = False  # Show none of the cell's output.
    resume: Resume = field(default_factory=Resume)
    keeper: int | None = None  # The kernel's first pid, if a post-mortem copy is to be kept for it.
    probe: Callable[[Any], None] | None = None  # It is pickled, and the child calls it with its shell.


@dataclass(frozen=True)
class Run:
    """What came of running a cell, on either back end."""

    report: Report
    died: bool = False
    exception: BaseException | None = None  # The cell's own exception, whose traceback has been shown.
    show_held: Callable[[], object] | None = None  # This shows a traceback that waits for the report.
    # `%tb` calls this, since the exception has lost its traceback.
    show_again: Callable[[], None] | None = None
    file: str | None = None  # The file name in the cell's own frames.
    in_place: bool = False
    magics: tuple[MagicCall, ...] = ()  # The calls that the kernel is to repeat.
    checkpoints: int = 0
    resume: Resume = field(default_factory=Resume)
    names: frozenset[str] = frozenset()  # The variables that the cell could reach.
    interrupted: bool = False  # The user pressed Stop, whatever the cell made of it.


class UncopiedResult:
    """`Out` and `_` hold this in the place of a result that could not leave the child."""

    def __repr__(self) -> str:
        return "<the result of an isolated cell, which could not be brought back; run it without %%isolate>"


def with_notices(report: Report, *notices: Notice) -> Report:
    return replace(report, notices=(*report.notices, *notices))


class Isolator:
    """Starts children for one kernel, and owns its spares."""

    def __init__(self, shell: Any, monitor: Monitor, copy: MakeCopy) -> None:
        self.shell, self.monitor, self.copy = shell, monitor, copy
        self.spares = Spares(shell)
        self.streams = (sys.stdout, sys.stderr)

    @contextlib.contextmanager
    def attempt(self, request: RunRequest, choice: Choice) -> Iterator["ChildAttempt"]:
        """Prepare an attempt. If the block is left before the attempt is settled, the kernel is rolled back."""
        if os.name != "posix":
            raise IsolationError("%%isolate needs Linux or macOS. On Windows, run Jupyter under WSL.")
        try:
            room = room_for_descriptors(may_borrow=request.cell.options.discard)
            with room as limit, Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
                yield ChildAttempt(self, request, choice, limit, interrupts, cleanup)
        except StateError as error:
            # IPython keeps the error, and its frames hold tensors.
            traceback.clear_frames(error.__traceback__)
            raise IsolationError(str(error)) from None
        except OSError as error:
            raise IsolationError(
                f"The cell could not be isolated: {error}. No variable was changed."
            ) from error

    def close(self) -> None:
        self.spares.close()
        self.monitor.close()


@dataclass
class ChildAttempt:
    """The runner calls `run`, decides what `result` comes to, and calls `settle`."""

    isolator: Isolator
    request: RunRequest
    choice: Choice
    descriptor_limit: int | None
    interrupts: Interrupts
    cleanup: contextlib.ExitStack
    result: ChildResult = field(default_factory=ChildResult)
    _kernel_side: KernelSide | None = None
    _is_settled: bool = False
    _watch: Watch | None = None  # This is set until the monitor has made its report.
    _relay: Relay = field(init=False)
    _file: str = field(init=False)

    def run(self) -> Report:
        """Run the cell, and return what the monitor saw. The kernel's variables are not changed yet."""
        shell, cell = self.isolator.shell, self.request.cell
        self.cleanup.callback(self._abandon)
        number = shell.displayhook.prompt_count
        source = _python_source(shell, cell)
        shown = source or as_comments(cell.header) + cell.body
        self._file = shell.compile.cache(shown, number, raw_code=cell.text or cell.body)
        if self.choice.backend == "fresh":
            with self.interrupts.raising():
                extras = registrations(shell) | dict(self.request.resume.extras)
                self._kernel_side = start_in_kernel(scope_of(shell), source or "", extras, self._status)
        job, attached = self._make_job(number)

        watch = self._watch = self.isolator.monitor.watch(cell.options.limits)
        ends = self.cleanup.enter_context(contextlib.closing(ChildDescriptors()))
        child = self._start(ends, watch)
        log("the cell runs in process %d", child.pid)
        streams = Streams(ends.outputs, cell.options.output_limit, self.request.muted)
        relay = self._relay = Relay(shell, self.request.muted)
        # If the attempt fails, there is no report for the cell's traceback to wait for.
        self.cleanup.push(lambda failure, *_: relay.held.release() if failure else None)
        with contextlib.closing(child):
            ends.close_theirs()
            observer, result = self.request.observer, self.result
            Supervisor(
                child, ends, watch, streams, relay, self.interrupts, observer, job, attached, result
            ).run()
        return self._finish(watch, streams)

    def settle(self, report: Report, died: bool) -> Run:
        """Bring the kernel's variables to the state that the report has been given."""
        kernel_side = self._kernel_side
        if kernel_side and kernel_side.uses_native_library and report.outcome == "crashed":
            report = with_notices(report, Notice("native-state", (), _NATIVE_STATE))
        if kernel_side and report.outcome != "finished":
            report = replace(
                report, variables=describe_variables(self.isolator.shell.user_ns, kernel_side.names)
            )
        self._is_settled = True
        if died and not report.signal:
            self._relay.held.release()
        run = self._roll_back(report) if died else self._commit(report)
        if kernel_side:
            self.isolator.spares.catch_up()
        names = kernel_side.names if kernel_side else frozenset()
        return replace(run, file=self._file, names=names, interrupted=self.interrupts.count > 0)

    def _status(self, text: str) -> None:
        if self.request.observer:
            self.request.observer.status(text)

    def _make_job(self, number: int) -> tuple[Job, tuple[int, ...]]:
        request, kernel_side = self.request, self._kernel_side
        scratch = os.path.join(_temporary_folder(), f"ipytriage-{secrets.token_hex(6)}")
        self.cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        job = Job(
            body=request.cell.body,
            header=request.cell.header,
            file=self._file,
            number=number,
            terminals=(sys.stdout.isatty(), sys.stderr.isatty()),
            scratch=scratch,
            discard=request.cell.options.discard,
            descriptor_limit=self.descriptor_limit,
            keeper=request.keeper,
            probe=request.probe,
            position=request.resume.position,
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
        return replace(job, packed=packed.data, settings=settings, last_report=last), packed.fds

    def _start(self, ends: ChildDescriptors, watch: Watch) -> Child:
        isolator, descriptors = self.isolator, [*ends.theirs, *watch.fds]
        self.interrupts.check()
        if self.choice.backend == "fresh":
            return isolator.spares.start(
                self.request.cell.options, watch.ticket, descriptors, self.interrupts
            )

        def serve(lacks: tuple[Notice, ...]) -> None:
            serve_copy(isolator.shell, watch.ticket, descriptors, isolator.streams, lacks)

        return isolator.copy(descriptors, serve)

    def _finish(self, watch: Watch, streams: Streams) -> Report:
        result, ended, notices = self.result, self.result.ended, streams.finish()
        self._watch = None
        errors = streams.last_errors(died=not ended)
        if ended:  # Once all of the changes have come, how the child then exits does not matter.
            report = watch.finish(0, True, ended.raised, errors)
        else:
            report = watch.finish(result.returncode, False, None, errors)
        if result.phase == "sending" and report.stopped_by == "memory-limit" and not result.checkpoint:
            result.failure = "The cell finished, but there is no room for a copy of its changes."
        if result.failure:
            self._relay.restore_widgets()
            crowded = self._kernel_side.crowded if self._kernel_side else None
            sentences = [result.failure, crowded, "No variable was changed. Run it without %%isolate."]
            raise IsolationError(" ".join(filter(None, sentences)))
        return with_notices(report, *notices)

    def _commit(self, report: Report) -> Run:
        """Settle a cell that came to its end. It may have sent nothing back, as under `--discard`."""
        result, ended = self.result, self.result.ended
        assert ended
        if self._kernel_side and result.packed:
            returned = _apply_changes(self.isolator.shell, self._kernel_side, result.packed, ended)
            notices, extras = as_notices(returned.notices), returned.extras
        else:
            report, notices, extras = self._roll_back(report).report, (), {}
        # A notice that names the variable says more than one that only saw a thread running.
        notices += tuple(one for one in ended.notices if not (notices and one.code == "left-running"))
        exception = extras.get("exception")
        if report.exception and not isinstance(exception, BaseException):
            exception = stand_in(report.exception.type.rpartition(".")[2], report.exception.message)
        return Run(
            with_notices(report, *notices),
            exception=exception,
            show_held=self._relay.held.release,
            show_again=self._relay.show_traceback,
            magics=ended.magics if result.packed else (),
            checkpoints=result.checkpoints,
        )

    def _roll_back(self, report: Report) -> Run:
        """Go back to the last checkpoint, or to before the cell."""
        result, resume, kernel_side = self.result, self.request.resume, self._kernel_side
        if kernel_side and result.checkpoint:
            returned = kernel_side.commit(result.checkpoint)
            notices = as_notices(returned.notices)
            kept = {name: value for name, value in returned.extras.items() if name.startswith(LOCAL)}
            resume = Resume(result.position.without(notices), kept) if result.position else Resume()
        else:
            notices = as_notices(kernel_side.rollback() if kernel_side else ())
        self._relay.restore_widgets()
        return Run(with_notices(report, *notices), died=True, checkpoints=result.checkpoints, resume=resume)

    def _abandon(self) -> None:
        self.result.close()
        if self._watch:
            self._watch.abandon()
        # IPython keeps a failure's traceback, which leads to this object. The user's tensors must not stay with it.
        kernel_side, self._kernel_side = self._kernel_side, None
        if kernel_side and not self._is_settled and (notices := kernel_side.rollback()):
            raise IsolationError(" ".join(["The cell did not finish.", *(notice.text for notice in notices)]))


def _apply_changes(shell: Any, kernel_side: KernelSide, packed: PackedMessage, ended: Ended) -> Returned:
    """Bring a finished child's work into the kernel: its variables, and all that belongs to the shell."""
    if ended.inline_plots and not plots_inline(shell):
        importlib.import_module(INLINE_BACKEND)  # It sets itself up, as it did at the cell's first plot.
    returned = kernel_side.commit(packed)
    shell.compile.flags |= ended.compiler_flags
    register(shell, returned.extras)
    for index in range(ended.results):
        result = returned.extras.get(f"result {index}", UncopiedResult())
        shell.displayhook.update_user_ns(result)
        shell.displayhook.fill_exec_result(result)
    for payload in ended.payloads:
        if payload["source"] == "ask_exit":
            shell.keepkernel_on_exit = payload["keepkernel"]
            shell.ask_exit()
        else:
            shell.payload_manager.write_payload(payload)
    return returned


def _python_source(shell: Any, cell: IsolatedCell) -> str | None:
    """Return the cell with its magics turned into calls, or None after a syntax error, which the child shows."""
    with suppress(Exception):  # Input transformers are the user's to extend, so they can raise anything.
        source = source_below(cell.header, shell.transform_cell, cell.body)
        ast.parse(source)
        return source
    return None


def _temporary_folder() -> str:
    try:
        return tempfile.gettempdir()
    except FileNotFoundError:  # No folder is writable. Only a cell that needs one has to fail.
        return os.curdir
