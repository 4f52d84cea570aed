"""The new process of a restart. `restart` describes the steps."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import io
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..common import protocol
from ..common.channel import Channel
from ..common.logs import log_exception, set_role, suppress
from ..common.packets import PacketLink
from ..common.processes.procfs import ProcTable, read_text
from ..common.processes.tree import is_janitor, send_signal
from ..compat import cpython, pools, shell_memory
from ..compat.comms import open_widgets
from ..compat.history import HistoryFile
from ..compat.ipykernel_parts import KernelParts
from ..fencing import processes
from ..fresh.launch.process import end_with_parent
from ..fresh.scope import as_notices, register
from ..monitor import Monitor
from ..report import Latest, Notice
from ..state import PackedMessage
from ..state.moving import IfFull, import_all, settle
from ..state.origins import silence
from .child import ChildKernel
from .handover import join_proxy
from .monitor_line import MonitorLine
from .program import finish_now, replaced
from .restart import Go, Load, Plan, Ready, RestartContext, RestartReady, describe, magics_of, whole_scope

_PACKAGE = __name__.partition(".")[0]
_TIMEOUT = 60.0  # The wait is bounded, in seconds, since a process that is stuck in a driver may never end.
_RESTARTED = (
    "Your variables were copied to a new process. Libraries' own state started afresh, and the old process's "
    "threads, tasks and workers have ended."
)


def main(handle: int) -> None:
    set_role("restart")
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    channel = Channel.adopt(handle)
    with _reported(channel):
        path = channel.receive()
        sys.path += [entry for entry in path if entry and entry not in sys.path]
        plan: Plan = channel.receive()
    successor = _Successor(channel, plan, path)
    try:
        plan.application.run(successor.start)
    except Exception:
        if successor.has_taken_over:
            raise
        with _reported(channel):
            raise


@contextlib.contextmanager
def _reported(channel: Channel) -> Iterator[None]:
    """Report a failure to the old process, and exit. No finaliser may run, since the objects' originals live on."""
    try:
        yield
    except BaseException as error:
        log_exception(error)
        channel.send(Ready(describe(error)))
        os._exit(1)


class _Successor:
    def __init__(self, channel: Channel, plan: Plan, path: list[str]) -> None:
        self.has_taken_over = False
        self._channel, self._plan, self._path = channel, plan, path
        self._notices = [Notice("restarted", (), _RESTARTED)]
        self._extras: dict[str, Any] = {}

    def start(self, shell: Any) -> None:
        self._shell = shell
        with _reported(self._channel):
            kernel = self._join_proxy()
            self._channel.send(RestartReady(os.getpid()))
            load, descriptors = self._channel.receive_with_descriptors()
            end_with_parent(kernel.proxy)
            packed, then = PackedMessage(load.packed, descriptors), pickle.loads(load.then)
            self._prepare(load)
            self._load_in_fork(load, packed) if load.late else self._load(load, packed, "raise")
            self._channel.send(Ready())
            go: Go = self._channel.receive()
        self.has_taken_over = True
        _replace(kernel, go.ending)
        set_role("child kernel")
        self._channel.close()
        if load.late:
            with self._attempting("The variables"):
                self._load(load, packed, "use the host")
        packed.close()
        kernel.listen()
        pending = kernel.ask(protocol.Restarted(os.getpid(), load.replay))
        self._finish(load, kernel)
        kept = self._extras.pop("kept", [None])[0]
        self._extras.clear()
        context = RestartContext(shell, magics_of(shell).controller, tuple(self._notices), kept)
        if hasattr(shell, "kernel"):
            _go_on_in_jupyter(load, then, context, pending)
        else:
            _go_on_in_terminal(load, then, context, go.typed_ahead)

    def _join_proxy(self) -> ChildKernel:
        """Fork, and connect to the proxy. The fork has none of the kernel's threads, and the proxy adopts it."""
        shell, proxy_fds = self._shell, self._plan.proxy_fds
        parts = KernelParts.of(shell.kernel) if hasattr(shell, "kernel") else None
        zeromq_fds = parts.waited_on_by_zeromq() if parts else set()
        history = HistoryFile(shell.history_manager)
        history.stop_saving()
        if cpython.fork_as_is():
            os._exit(0)
        for number in (*proxy_fds.descriptors, *self._plan.trackers.values()):
            os.set_inheritable(number, False)
        line = MonitorLine(Monitor(), PacketLink.adopt(proxy_fds.monitor_link))
        kernel = join_proxy(parts, proxy_fds, PacketLink.adopt(proxy_fds.link), line, history, zeromq_fds)
        self._plan.application.take_identity(shell)
        sys.path[:] = self._path
        pools.adopt_trackers(self._plan.trackers)
        return kernel

    def _prepare(self, load: Load) -> None:
        """Set up all that comes before the variables."""
        shell, memory = self._shell, load.memory
        memory.give_history(shell)
        shell.config["TriageMagics"].black_box = False  # The old process still owns the black box.
        shell.extension_manager.load_extension(_PACKAGE)
        import_all(load.manifest.libraries)
        with silence():
            for name in memory.extensions:
                with self._attempting(f"The extension `{name}`"):
                    shell.extension_manager.load_extension(name)
            if load.settings.figure_formats is not None:
                with self._attempting("Inline plotting"):
                    shell.enable_matplotlib("inline")
            load.settings.apply(shell)
            with self._attempting("The settings of `%config`"):
                memory.give_traits(shell)
        for name, value in load.latest.items():
            setattr(Latest, name, value)

    def _load_in_fork(self, load: Load, packed: PackedMessage) -> None:
        """Make the variables in a fork that sees no GPU, to learn whether that kills a process."""
        if not (pid := cpython.fork_as_is()):
            with _reported(self._channel):
                end_with_parent(os.getppid())
                os.environ["CUDA_VISIBLE_DEVICES"] = ""
                self._load(load, packed, "leave out")
            os._exit(0)
        if os.waitpid(pid, 0)[1]:
            os._exit(1)

    def _load(self, load: Load, packed: PackedMessage, if_full: IfFull) -> None:
        shell = self._shell
        self._extras, notices = settle(whole_scope(shell), packed, load.manifest, if_full)
        self._notices += as_notices(notices)
        register(shell, self._extras)
        shell_memory.give_results(shell, self._extras["results"])
        magics_of(shell).controller.restore(self._extras["controller"])
        if self._extras["widgets"]:
            import_all(["ipywidgets"])
            open_widgets().update(self._extras["widgets"])
        load.settings.hide_variables(shell)
        with silence():
            load.memory.give_reloading(shell)

    def _finish(self, load: Load, kernel: ChildKernel) -> None:
        """Do what had to wait until this process was the only child kernel."""
        shell, magics = self._shell, magics_of(self._shell)
        kernel.line.connect()
        kernel.line.ask("has_standby")  # The wait for a new monitor must not count as the cost of a standby.
        magics.black_box = shell.config["TriageMagics"].black_box = load.black_box
        magics.start_black_box()
        if load.memory.gui and load.memory.gui != getattr(shell, "active_eventloop", None):
            with silence(), self._attempting(f"The event loop of `%gui {load.memory.gui}`"):
                shell.enable_gui(load.memory.gui)

    @contextlib.contextmanager
    def _attempting(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            log_exception(error)
            text = f"{subject} could not be carried over to the new process ({describe(error)})."
            self._notices.append(Notice("setting-lost", (), text))


def _replace(kernel: ChildKernel, ending: list[int]) -> None:
    """Become the child kernel, and return once the old one, its standbys and its workers have freed all they held."""
    table, own = ProcTable(), {os.getpid(), *processes.descendants(os.getpid())}
    kernel.tell(protocol.Succeeded(os.getpid()))
    remaining, deadline = dict.fromkeys(ending), time.monotonic() + _TIMEOUT
    while remaining and time.monotonic() < deadline:
        # A standby, and a worker whose parent has died, are the proxy's children and stay in the kernel's group.
        entries = {pid: table.entry(pid) for pid in processes.descendants(kernel.proxy) if pid not in own}
        for pid, entry in entries.items():
            is_old = entry and (entry.group == os.getpgrp() or entry.parent in remaining)
            if is_old and not is_janitor(table.command(pid)):
                remaining.setdefault(pid)
        for pid in remaining:
            send_signal(pid, signal.SIGKILL)
        time.sleep(0.002)
        remaining = {pid: None for pid in remaining if table.entry(pid)}
    kernel.tell(protocol.Heirs(()))
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        # This process had inherited the higher score of a running cell.
        score.write(read_text(f"/proc/{kernel.proxy}/oom_score_adj"))


def _go_on_in_jupyter(load: Load, then: Any, context: RestartContext, pending: str | None) -> None:
    """Run the continuation. `pending` is the id of a request that the proxy sends again, if there is one."""
    shell = context.shell
    if pending is None:
        _TASKS.append(asyncio.ensure_future(_call(then, context)))
        return
    if load.cell and load.settings.request and load.settings.request.get("msg_id") == pending:
        load.cell.take_back(shell)
    _run_instead_of_cell(then, context, lambda: shell.get_parent()["header"]["msg_id"] == pending)


_TASKS: list[asyncio.Future[Any]] = []  # A loop holds its tasks only weakly.


def _go_on_in_terminal(load: Load, then: Any, context: RestartContext, typed_ahead: str) -> None:
    shell = context.shell
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if typed_ahead:
        raw = _Prefixed(typed_ahead.encode(sys.stdin.encoding, sys.stdin.errors or "strict"))
        sys.stdin = io.TextIOWrapper(io.BufferedReader(raw), sys.stdin.encoding, sys.stdin.errors)
    if load.cell and load.replay:
        load.cell.take_back(shell)
        _run_instead_of_cell(then, context, lambda: True)
        shell.run_cell(load.cell.raw, store_history=load.cell.is_stored)
    else:
        finish_now(_call(then, context))


def _run_instead_of_cell(then: Any, context: RestartContext, is_pending: Callable[[], bool]) -> None:
    """Run the continuation in the place of the next cell, unless a takeover has made that another cell."""
    shell, hook = context.shell, contextlib.ExitStack()

    async def run(nodes: list[Any], file: str, *rest: Any, result: Any = None, **named: Any) -> Any:
        hook.close()
        if not is_pending():
            return await shell.run_ast_nodes(nodes, file, *rest, result=result, **named)
        context.statements = lambda start: shell.run_ast_nodes(
            nodes[start:], file, *rest, result=result, **named
        )
        if error := await _call(then, context):
            result.error_in_exec = error
        return not result.success

    hook.enter_context(replaced(shell, "run_ast_nodes", run))


async def _call(then: Any, context: RestartContext) -> BaseException | None:
    """Run the continuation, and return what it raised, which has been shown."""
    try:
        if inspect.isawaitable(work := then(context)):
            await work
    except BaseException as error:
        context.shell.showtraceback()
        return error
    return None


class _Prefixed(io.FileIO):
    """The standard input, after what the old process had read from it and not used."""

    def __init__(self, first: bytes) -> None:
        super().__init__(0, closefd=False)
        self._first = io.BytesIO(first)

    def readinto(self, buffer: Any) -> int | None:
        return self._first.readinto(buffer) or super().readinto(buffer)

    def readall(self) -> bytes:
        return self._first.read() + super().readall()
