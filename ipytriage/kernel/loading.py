"""The first steps of `%load_ext`, before most of the package has been imported."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from ..common.logs import log_problem, suppress
from ..monitor.watch import Monitor


@dataclass(frozen=True)
class ProtectionSettings:
    """The settings for the protection of ordinary cells."""

    protect: bool
    trace: bool
    gpu_copy_limit: int


@functools.cache
def show_log_problem() -> None:
    """Say why the log cannot be written, if it cannot. Loading the extension again does not repeat that."""
    if problem := log_problem():
        print(problem, file=sys.stderr)


def hands_over_at_once(shell: Any) -> bool:
    """Whether the handover happens on loading. A program that only embeds a shell waits for an isolated cell."""
    return getattr(shell, "kernel", None) is not None or type(shell).__name__ == "TerminalInteractiveShell"


def ready_monitor(shell: Any) -> Monitor:
    """Return the shell's monitor. It starts while the rest is imported, so that the first cell need not wait."""
    if sys.platform != "linux":
        return Monitor()
    from .child import ChildKernel

    kernel = ChildKernel.here()
    monitor = kernel.monitor if kernel else Monitor()
    if hands_over_at_once(shell):
        with suppress(OSError):  # The first isolated cell tries again, and says what went wrong.
            monitor.ensure_started()
    return monitor
