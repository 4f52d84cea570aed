"""Gathers what the monitor, the proxy and the black box have seen into a report."""

from __future__ import annotations

import linecache
from dataclasses import replace

from .. import blackbox
from ..common import protocol
from ..fresh.child.shell import timed_sources
from ..monitor.conclusion import Evidence, conclude_safely
from ..monitor.findings import Findings, Raised
from ..monitor.watch import MONITOR_DIED
from ..report import Report
from .child import ChildKernel
from .proxy import as_cache_entries


def gather(
    kernel: ChildKernel, pid: int | None = None, completed: bool = False, raised: Raised | None = None
) -> tuple[Report, Findings, protocol.Summary]:
    """End the watch over a cell that has `completed` in this process, or over the process that has died."""
    watched, findings = kernel.line.ask("finish") or (pid, Findings(untraced=MONITOR_DIED))
    summary = kernel.ask(protocol.End()) or protocol.Summary()
    linecache.cache.update(as_cache_entries(summary.sources))
    for request in summary.requests:
        linecache.cache.update(as_cache_entries(timed_sources(request.code or "")))
    dump = "" if completed else kernel.line.channels.read_dump() + blackbox.take_over()
    returncode = 0 if completed else summary.returncode
    report = conclude_safely(Evidence(watched, returncode, completed, raised, summary.errors, findings, dump))
    return replace(report, notices=report.notices + summary.notices), findings, summary
