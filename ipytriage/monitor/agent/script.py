"""Runs a script as `python SCRIPT` would, once it is being watched."""

from __future__ import annotations

import marshal
import os
import pkgutil
import signal
import sys
import types
from dataclasses import dataclass
from importlib.machinery import PathFinder, SourceFileLoader, SourcelessFileLoader

from ...common.channel import Channel
from ...common.logs import set_role, suppress
from ...common.syscalls import PR_SET_PDEATHSIG, OwnSyscalls
from ...common.user_code import is_own_file
from ...compat.cpython_stdlib import module_runner
from ..findings import Raised
from .arming import arm
from .channels import Ticket
from .exceptions import describe_exception

ARMED, GO = "armed", "go"
_PYC_HEADER = 16


@dataclass(frozen=True)
class ScriptJob:
    argv: tuple[str, ...]
    ticket: Ticket
    fds: tuple[int, ...]
    # The script must get back the signal state that the command inherited.
    blocked_signals: frozenset[int]
    ignores_children: bool
    ends_with_parent: bool  # The parent is the watcher, which cannot pass SIGKILL on.


@dataclass(frozen=True)
class ScriptEnded:
    """The message that the script sends when its code has ended by itself."""

    raised: Raised | None


def main(handle: int) -> None:
    set_role("script")
    link = Channel.adopt(handle)
    job: ScriptJob = link.receive()
    if job.ends_with_parent and sys.platform == "linux":
        OwnSyscalls()("prctl", PR_SET_PDEATHSIG, signal.SIGKILL)
    arm(job.ticket, job.fds)
    with suppress(EOFError):  # The script runs even if its watcher has gone.
        link.send(ARMED)
        link.receive()
    namespace, pid, raised = vars(sys.modules["__main__"]), os.getpid(), None
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    try:
        if job.ignores_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        if sys.platform != "win32":
            signal.pthread_sigmask(signal.SIG_SETMASK, job.blocked_signals)
        _execute(job.argv, namespace)
    except BaseException as exception:
        if not (isinstance(exception, SystemExit) and not exception.code):
            raised = describe_exception(exception, namespace)
        _hide_our_frames()
        raise
    finally:
        if os.getpid() == pid:
            with suppress(OSError):  # The script may have closed every descriptor.
                link.send(ScriptEnded(raised))
        link.socket.detach()  # Python would otherwise warn that it was left open.


def _execute(argv: tuple[str, ...], namespace: dict[str, object]) -> None:
    run_module = module_runner()
    sys.orig_argv[1:], sys.argv = argv, list(argv)
    if argv[0] == "-m":
        del sys.argv[1]
        _search_first(os.getcwd())
        run_module(argv[1])
    elif argv[0] == "-":
        _search_first("")
        namespace.update(__file__="<stdin>", __cached__=None)
        exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec", dont_inherit=True), namespace)
    # The script is a folder or a zip file.
    elif pkgutil.get_importer(path := os.path.join(os.getcwd(), argv[0])):
        _search_first(path, always=True)
        run_module("__main__", alter_argv=False)
    else:
        _search_first(os.path.dirname(os.path.realpath(path) if os.path.isfile(path) else path))
        is_compiled = path.endswith(".pyc")
        loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
        namespace.update(__file__=path, __loader__=loader, __cached__=None)
        data = loader.get_data(path)
        if is_compiled:
            exec(marshal.loads(data[_PYC_HEADER:]), namespace)
        else:
            exec(compile(data, path, "exec", dont_inherit=True), namespace)


def _search_first(folder: str, always: bool = False) -> None:
    """Put a folder first on the path, and unload any module that a file in it, such as `random.py`, shadows."""
    if getattr(sys.flags, "safe_path", False) and not always:
        return
    sys.path.insert(0, folder)
    names, package = list(sys.modules), __name__.partition(".")[0]
    # The modules up to `site` were loaded as the interpreter started, as they would be under plain `python`.
    ours = names[names.index("site") + 1 :]
    shadowed = {name for name in ours if "." not in name and _is_shadowed(sys.modules[name], folder)}
    for name in ours:
        if name.partition(".")[0] in shadowed - {package}:
            del sys.modules[name]


def _is_shadowed(module: types.ModuleType, folder: str) -> bool:
    spec = getattr(module, "__spec__", None)
    found = spec and spec.has_location and PathFinder.find_spec(spec.name, [folder])
    return bool(found and found.origin)


def _hide_our_frames() -> None:
    """Remove ipytriage's frames from the traceback that the interpreter is about to print."""
    hook = sys.excepthook

    def print_exception(
        kind: type[BaseException], error: BaseException, trace: types.TracebackType | None
    ) -> None:
        trace = trace and trace.tb_next  # Skip the frame of `python -c`.
        while trace and is_own_file(trace.tb_frame.f_code.co_filename):
            trace = trace.tb_next
        hook(kind, error.with_traceback(trace), trace)

    sys.excepthook = print_exception
