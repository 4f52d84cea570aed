"""A restart: the variables move to a new interpreter, which becomes the child kernel behind the same proxy.

    this process                              the new one (`restart_main`)
    start it ───────────── Plan ────────────> builds the same kind of shell, and joins the proxy
    pack the variables ─── Load ────────────> makes them
    wait <──────────────── Ready ──────────── it holds them all
    agree ──────────────── Go ──────────────> ends this process and its helpers, and runs the continuation

Until Go, nothing here has changed, and any failure or Stop ends the new process instead.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from IPython.core.error import UsageError

from .. import views
from ..common.channel import Channel
from ..common.commands import python_command
from ..common.debugger import not_followed
from ..common.logs import log, log_exception, suppress
from ..common.processes.tree import send_signal
from ..common.signal_handlers import HeldSignals, in_main_thread
from ..common.units import size_text
from ..compat import pools, shell_memory
from ..compat.applications import Application, application_of
from ..compat.comms import open_widgets
from ..compat.cpython import interpreter_flags
from ..compat.shell_memory import RunningCell, ShellMemory
from ..errors import BriefError
from ..fresh.child.streams import flush_native_streams
from ..fresh.room import room_for_descriptors
from ..fresh.scope import registrations, scope_of
from ..fresh.settings import ShellSettings, search_path
from ..monitor import Ceiling
from ..report import Latest, Notice
from ..state import Scope, StateError
from ..state.moving import Manifest, Move
from . import gpu
from .child import ChildKernel, ProxyDescriptors
from .program import StoppedEarly

_GOES_ON = "The kernel goes on as it was."
_NOT_A_STATEMENT = (
    "`%triage restart` must be a line of its own at the top level of a cell, and not inside a function, a block, "
    "another magic or a script. Run it in a cell by itself."
)


class RestartError(BriefError, RuntimeError):
    """The variables were not moved, and this process is still the kernel."""


@dataclass
class RestartContext:
    """What a continuation is given in the new process."""

    shell: Any
    controller: Any
    notices: tuple[Notice, ...]  # These have not been shown yet.
    kept: Any
    statements: Callable[[int], Awaitable[object]] | None = None

    @property
    def in_cell(self) -> bool:
        """Whether the continuation runs in the place of a cell's statements. What it raises then fails the cell."""
        return self.statements is not None

    async def run_cell(self, start: int = 0) -> None:
        """Run that cell, from this one of its statements, as any cell is run. Its failure fails the request."""
        assert self.statements
        await self.statements(start)


Continuation = Callable[[RestartContext], Awaitable[None] | None]


@dataclass(frozen=True)
class Plan:
    application: Application
    proxy_fds: ProxyDescriptors
    trackers: dict[str, int]


@dataclass(frozen=True)
class RestartReady:
    pid: int


@dataclass(frozen=True)
class Load:
    packed: bytes
    manifest: Manifest
    memory: ShellMemory
    settings: ShellSettings
    latest: dict[str, Any]  # The attributes of `Latest`.
    then: bytes
    cell: RunningCell | None
    black_box: bool
    late: bool
    replay: bool


@dataclass(frozen=True)
class Ready:
    failure: str | None = None


@dataclass(frozen=True)
class Go:
    # The processes to end: the monitor, and the old child kernel.
    ending: list[int] = field(default_factory=list)
    typed_ahead: str = ""


def command(shell: Any) -> None:
    """Run `%triage restart`. The rest of its cell runs in the new process."""
    _check(shell)
    code, start = _calling_statement(shell)
    protection = magics_of(shell).controller.runner.protection
    if protection and (death := protection.protect_now(code)):  # Reading a damaged heap may crash.
        raise death
    then = functools.partial(_finish_cell, start)
    with _explained(), gpu.sending(shell) as late:
        restart(shell, then, late=late)


def restart(
    shell: Any, then: Continuation, *, keep: object = None, late: bool = False, replay: bool = True
) -> NoReturn:
    """Move the variables and `keep` to a new child kernel, and call `then` there. `then` must be picklable.

    If that fails or is stopped, this raises RestartError or KeyboardInterrupt. It needs no other thread.

    With `late` the variables are only tried out while this process lives, and are made once it has freed its
    devices. With `replay` an unfinished cell is finished by `then`, and other unfinished requests fail. Without
    it `then` runs outside any request, and has to end them itself.
    """
    kernel = _check(shell)
    with _explained(), room_for_descriptors(), contextlib.ExitStack() as undo:
        channel, process = _start(shell, kernel, undo)
        move = Move(whole_scope(shell), _extras(shell, keep), outlives_sender=late)
        undo.callback(move.rollback)
        _check_room(*move.sizes(), late)
        packed = undo.enter_context(contextlib.closing(move.pack()))
        latest = {name: value for name, value in vars(Latest).items() if not name.startswith("__")}
        memory, settings = ShellMemory.of(shell), ShellSettings.of(shell)
        load = Load(
            packed.data,
            move.manifest(),
            memory,
            settings,
            latest,
            pickle.dumps(then),
            RunningCell.of(shell),
            magics_of(shell).black_box,
            late,
            replay,
        )
        successor = _receive(channel, "as it started", "The kernel's log may say why.").pid
        undo.callback(send_signal, successor, signal.SIGKILL)
        process.wait()  # That process has left a fork of itself, which the proxy has now adopted.
        log("the variables move to process %d", successor)
        channel.send(load, packed.fds)
        _receive(channel, "while it loaded the variables", "If one is damaged, delete it and try again.")
        _flush()
        signals = HeldSignals()
        signals.hold()
        undo.callback(signals.release)
        channel.send(Go([*filter(None, [kernel.monitor.pid]), os.getpid()], _typed_ahead(shell)))
        _receive(channel, "as it took over")
    raise AssertionError("The new process sends nothing after Ready.")


def magics_of(shell: Any) -> Any:
    return shell.magics_manager.registry["TriageMagics"]


def whole_scope(shell: Any) -> Scope:
    """Return a restart's scope. The controller is an anchor, so that a shown report's buttons get the new one."""
    scope, controller = scope_of(shell), magics_of(shell).controller
    anchors = {**scope.anchors, **shell_memory.own_containers(shell), "controller": controller}
    return Scope(scope.module, scope.namespace, anchors, scope.ignored, scope.history)


def _check(shell: Any) -> ChildKernel:
    kernel = ChildKernel.here()
    if kernel is None or application_of(shell) is None:
        raise UsageError(
            "`%triage restart` works only in Jupyter and in terminal IPython, and this shell is part of another "
            "program. Save your work and start that program again instead."
        )
    if not in_main_thread():
        raise UsageError("`%triage restart` cannot run on a subshell or in a thread. Run it in the notebook.")
    return kernel


def _calling_statement(shell: Any) -> tuple[CodeType, int]:
    """Return the code of the statement that called the magic, and the index of the next. No deeper call can move."""
    cell, call = RunningCell.of(shell), next(shell_memory.frames_of(shell, "run_line_magic"), None)
    caller = call and call.f_back
    is_scripted = not hasattr(shell, "kernel") and not any(shell_memory.frames_of(shell, "interact"))
    if cell and caller and caller.f_code.co_filename == cell.file:
        statements = ast.parse(cell.source).body
        # An isolated cell's file starts with the lines that the editor has above its body.
        line = caller.f_lineno - max(len(linecache.getlines(cell.file)) - len(cell.source.splitlines()), 0)
        on_line = [one for one in statements if one.lineno <= line <= (one.end_lineno or 0)]
        match on_line:
            case [ast.Expr(ast.Call(ast.Attribute(_, "run_line_magic"))) as found] if not is_scripted:
                return caller.f_code, statements.index(found) + 1
    raise UsageError(_NOT_A_STATEMENT)


async def _finish_cell(start: int, context: RestartContext) -> None:
    views.show_notices(context.notices)
    if context.in_cell:
        await context.run_cell(start)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise StoppedEarly(f"the restart was stopped. {_GOES_ON}") from None
    except (RestartError, UsageError):
        raise
    except Exception as error:  # Taking the variables apart runs their own code, which can raise anything.
        log_exception(error)
        raise RestartError(f"The variables could not be moved ({describe(error)}). {_GOES_ON}") from None


def describe(error: BaseException) -> str:
    text = str(error) if isinstance(error, StateError) else f"{type(error).__name__}: {error}"
    return text.rstrip(".: ")


def _start(
    shell: Any, kernel: ChildKernel, undo: contextlib.ExitStack
) -> tuple[Channel, subprocess.Popen[bytes]]:
    plan = Plan(Application.of(shell), kernel.proxy_fds, pools.trackers())
    channel, theirs = Channel.pair()
    undo.callback(channel.close)
    options = interpreter_flags()
    # The new process inherits the mask, so only this one answers Stop.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        with not_followed(), contextlib.closing(theirs):
            process = subprocess.Popen(
                python_command("kernel.restart_main", theirs.fileno(), *options),
                cwd=_folder(),
                stdout=kernel.first_stream(1),
                stderr=kernel.first_stream(2),
                pass_fds=[theirs.fileno(), *plan.proxy_fds.descriptors, *plan.trackers.values()],
            )
        undo.callback(process.wait)
        undo.callback(process.kill)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    channel.send(search_path())
    channel.send(plan)
    return channel, process


def _folder() -> str | None:
    """Return another folder to start in, if the current one has been removed. IPython would not start there."""
    try:
        os.getcwd()
    except FileNotFoundError:
        return home if os.path.isdir(home := os.path.expanduser("~")) else os.sep
    return None


def _receive(channel: Channel, when: str, advice: str = "") -> Any:
    try:
        message = channel.receive()
    except EOFError:
        raise RestartError(f"The new process died {when}. {_GOES_ON} {advice}".strip()) from None
    if isinstance(message, Ready) and message.failure:
        raise RestartError(f"The new process failed {when} ({message.failure}). {_GOES_ON}")
    return message


def _extras(shell: Any, keep: object) -> dict[str, Any]:
    """Return what moves besides the variables. Each container arrives even if something in it does not."""
    kernel = getattr(shell, "kernel", None)
    return registrations(shell) | {
        "kept": [keep],
        "results": shell_memory.results(shell),
        "controller": magics_of(shell).controller.state(),
        # A widget that is shown lives on without a variable.
        "widgets": list(open_widgets().items()) if "ipywidgets.widgets.widget" in sys.modules else [],
        "comms": list(kernel.comm_manager.comms.values()) if kernel else [],
    }


def _check_room(on_host: int, on_devices: int, late: bool) -> None:
    ceiling = Ceiling.find()
    needed, room = 2 * on_host + on_devices if late else on_host, ceiling.room()
    if room is not None and needed > max(room - ceiling.margin, 0):
        raise RestartError(
            f"Moving the variables needs {size_text(needed)} more memory for a moment, and {size_text(room)} are "
            f"free. {_GOES_ON} Delete what you no longer need, and try again."
        )


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    flush_native_streams()


def _typed_ahead(shell: Any) -> str:
    """Return what `sys.stdin` has buffered. If IPython reads its cells from a pipe, that holds the next ones."""
    if hasattr(shell, "kernel") or os.isatty(0):
        return ""
    source = os.dup(0)
    try:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        return sys.stdin.read()
    finally:
        os.dup2(source, 0)
        os.close(source)
