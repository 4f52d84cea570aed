"""What is decided as the extension loads, before most of it has been imported."""

import sys
from typing import Any

from ..common.logs import suppress
from ..monitor.watch import Monitor


def hands_over_at_once(shell: Any) -> bool:
    """A program that only embeds a shell keeps its process until a cell is isolated."""
    return getattr(shell, "kernel", None) is not None or type(shell).__name__ == "TerminalInteractiveShell"


def ready_monitor(shell: Any) -> Monitor:
    """The monitor for this shell. It starts while the rest is imported, so that the first cell need not wait."""
    if sys.platform != "linux":
        return Monitor()
    from .child import ChildKernel

    kernel = ChildKernel.here()
    monitor = kernel.monitor if kernel else Monitor()
    if hands_over_at_once(shell):
        with suppress(OSError):  # The first isolated cell tries again, and says what went wrong.
            monitor.ensure_started()
    return monitor
