"""Prepares the child for its own death."""

from __future__ import annotations

import faulthandler
import os
import sys
from collections.abc import Sequence

from ...common.processes.procfs import set_oom_score
from ...common.syscalls import PR_SET_PTRACER, OwnSyscalls
from . import allocator, query_handler
from .channels import DUMP_SIGNAL, Sender, Ticket


def arm(ticket: Ticket, fds: Sequence[int], copier: query_handler.Copier | None = None) -> None:
    """The first thing that a child does."""
    if ticket.dump_path:
        faulthandler.enable(os.open(ticket.dump_path, os.O_WRONLY | os.O_APPEND), all_threads=True)
        return
    dump, pipe = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    # Enabling it twice would keep handlers that a library has put over it since.
    faulthandler.disable()
    faulthandler.enable(dump, all_threads=True)
    if DUMP_SIGNAL:
        faulthandler.register(DUMP_SIGNAL, dump, all_threads=True)
    sender = Sender(pipe)
    allocator.start_stream(lambda reading: sender.send("allocator", vars(reading)))
    if sys.platform == "linux":
        if ticket.protects_kernel:
            volunteer_for_oom_kill()
        if ticket.monitor:
            allow_tracing(ticket.monitor)
            query_handler.install(sender, copier)


def allow_tracing(monitor: int) -> None:
    """Yama lets only ancestors trace, unless the process names another. Without Yama this fails."""
    OwnSyscalls()("prctl", PR_SET_PTRACER, monitor, 0, 0, 0)


def volunteer_for_oom_kill() -> None:
    """If the system must kill for memory, let it be this process and not the kernel."""
    set_oom_score("self", "1000")
