"""Starts the script and its watcher, in one of the two arrangements."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from ..common.channel import Channel
from ..common.commands import python_command
from ..common.logs import log, log_problem, set_role, suppress
from ..monitor.agent.channels import Ticket, open_channels
from ..monitor.agent.script import ScriptJob
from ..monitor.findings import Event
from ..monitor.limits import Limits
from ..report import Report
from .forwarding import Forwarder, exit_like
from .output import ScriptOutput
from .processes import close_all_but, detach, move_to_high_number
from .watcher import ScriptProcess, Watcher, exit_status

_POSIX = sys.platform != "win32"


def run_script(
    argv: Sequence[str],
    limits: Limits,
    on_event: Callable[[Event], None],
    on_report: Callable[[Report], None],
    report_fd: int | None = None,
) -> NoReturn:
    """Become `python *argv`, where argv is a script or `-m MODULE`, and then its arguments.

    The callbacks run in the watcher, which keeps only stderr and `report_fd` of this process's descriptors.
    """
    if not argv or list(argv) == ["-m"]:
        raise ValueError("Name a script to run, like `ipytriage run train.py`.")
    if argv[0] not in ("-m", "-") and not os.path.exists(argv[0]):
        raise FileNotFoundError(f"There is no script {argv[0]!r}. Give the path of a Python file.")
    if (problem := log_problem()) and sys.stderr:
        print(f"ipytriage: {problem}", file=sys.stderr, flush=True)
    blocked, ignores_children = _hold_signals()
    _fill_closed_streams()
    is_detached = limits.trace and _can_detach_watcher()
    output = ScriptOutput()
    channels, fds, dump_path = open_channels()
    ours, theirs = socket.socketpair()
    handle, *handed = map(move_to_high_number, (theirs.detach(), *fds))
    command = [*python_command("monitor.agent.script", handle), *argv]
    link, pid = Channel(ours), os.getpid()

    def watch(script: ScriptProcess) -> int:
        set_role("watcher")
        log("watching script %s, %s", script.pid, "from another session" if is_detached else "as its parent")
        close_all_but(
            report_fd, link.fileno(), channels.dump, channels.pipe, *output.descriptors, *script.descriptors
        )
        ticket = Ticket(os.getpid(), dump_path, protects_kernel=False)
        job = ScriptJob(tuple(argv), ticket, tuple(handed), blocked, ignores_children, not is_detached)
        report, returncode = Watcher(script, link, channels, output, limits).run(job, on_event)
        on_report(report)
        return exit_status(report.stopped_by, returncode)

    if is_detached:
        detach(lambda: watch(_process(pid, None)))
        for stream, inlet in output.inlets.items():
            os.dup2(inlet, stream)
        os.execve(sys.executable, command, _original_environment())
    child = subprocess.Popen(
        command,
        stdout=output.inlets.get(1),
        stderr=output.inlets.get(2),
        close_fds=False,
        env=_original_environment(),
    )
    status = watch(_process(child, Forwarder(child.pid) if _POSIX else None))
    if dump_path:
        channels.close()
        with suppress(OSError):
            os.remove(dump_path)
    exit_like(status)


def _process(script: int | subprocess.Popen[bytes], forwarder: Forwarder | None) -> ScriptProcess:
    if sys.platform != "linux":
        return ScriptProcess(script, forwarder)
    from .tracing import LinuxProcess

    return LinuxProcess(script, forwarder)


def _can_detach_watcher() -> bool:
    if sys.platform != "linux":
        return False
    from .tracing import can_detach_watcher

    return can_detach_watcher()


def _hold_signals() -> tuple[frozenset[int], bool]:
    """Block every signal. The watcher's processes keep them blocked, and the script does until its first line.

    Returns what the script has to put back: the signals that were blocked, and whether SIGCHLD was ignored.
    """
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # The console sends Ctrl-C to the script too.
        return frozenset(), False
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    return frozenset(blocked), signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN


def _fill_closed_streams() -> None:
    """Keep ipytriage's descriptors off the numbers 0 to 2. The script finds those streams closed again."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def _original_environment() -> Mapping[str, str]:
    """The environment without the LC_CTYPE that this interpreter adds in the C locale (PEP 538)."""
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        first = dict(os.fsdecode(entry).partition("=")[::2] for entry in file.read().split(b"\0"))
        others = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
        return {**os.environ, "LC_CTYPE": first["LC_CTYPE"]} if "LC_CTYPE" in first else others
    return os.environ
