"""Prepares a child process so that its crash can be reported."""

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
    """Turn on faulthandler and the monitor's query handler. A child calls this before anything else."""
    if ticket.dump_path:
        faulthandler.enable(os.open(ticket.dump_path, os.O_WRONLY | os.O_APPEND), all_threads=True)
        return
    dump, pipe = fds
    for fd in fds:
        os.set_inheritable(fd, False)
    # `enable` installs nothing if faulthandler is already on, even when a library has replaced its handlers since.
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
    """Let the monitor trace this process, since Yama allows only ancestors. Without Yama this fails harmlessly."""
    OwnSyscalls()("prctl", PR_SET_PTRACER, monitor, 0, 0, 0)


def volunteer_for_oom_kill() -> None:
    """Make the OOM killer choose this process rather than the kernel."""
    set_oom_score("self", "1000")
